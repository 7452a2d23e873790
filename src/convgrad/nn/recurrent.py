"""The Elman recurrent network."""

import numpy as np
from numpy.typing import DTypeLike

from convgrad import autograd
from convgrad.autograd import Tensor, as_tensor
from convgrad.autograd.tensor import beside
from convgrad.geometry.options import parse_int
from convgrad.nn.activations import ReLU, Tanh
from convgrad.nn.arguments import Input, Random, one_of, uniform_parameter
from convgrad.nn.basic import Dropout, Linear, linear
from convgrad.nn.module import Module

_ACTIVATIONS = {"tanh": Tanh(), "relu": ReLU()}


class RNN(Module):
    """`h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)` at each step.

    >>> outputs, last = RNN(3, 8, output_size=2, rng=0)(np.ones((10, 4, 3), "float32"))
    >>> outputs.shape, last.shape
    ((10, 4, 2), (1, 4, 8))

    The input is (time, batch, features), (batch, time, features) if `batch_first`, or
    (time, features). The outputs are the top layer's states; with `output_size` they go through
    a Linear layer named `output`, and then through `output_activation` if one is given.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        output_size: int | None = None,
        output_activation: Module | None = None,
        device: str = "cpu",
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        self.input_size = parse_int("input_size", input_size, 1)
        self.hidden_size = hidden = parse_int("hidden_size", hidden_size, 1)
        self.num_layers = parse_int("num_layers", num_layers, 1)
        self.nonlinearity = one_of("nonlinearity", nonlinearity, tuple(_ACTIVATIONS))
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        rng, width = np.random.default_rng(rng), hidden * len(self._directions)
        for layer in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (hidden, width if layer else input_size),
                "weight_hh": (hidden, hidden),
            }
            if bias:
                shapes.update(bias_ih=(hidden,), bias_hh=(hidden,))
            for direction in self._directions:
                for name, shape in shapes.items():
                    parameter = uniform_parameter(shape, hidden, dtype, rng)
                    setattr(self, f"{name}_l{layer}{direction}", parameter)
        self.dropout = Dropout(dropout, rng=rng) if dropout else None
        self.output = None
        if output_size is not None:
            self.output = Linear(width, output_size, bias, dtype=dtype, rng=rng)
        self.output_activation = output_activation
        self.to(device)

    def forward(self, x: Input, hx: Input | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the last states as (layers * directions, batch, hidden_size).

        `hx` holds the first states in that shape, and is zero by default.
        """
        x = as_tensor(x)
        if x.ndim not in (2, 3):
            raise ValueError(f"RNN takes an input with 2 or 3 axes, not one of shape {x.shape}")
        swapped = self.batch_first and x.ndim == 3
        x = x.transpose((1, 0, 2)) if swapped else x
        if not x.shape[0]:
            raise ValueError("RNN needs at least one time step")
        shape = (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size)
        first = beside(np.zeros(shape, next(self.parameters()).dtype) if hx is None else hx, x)
        if first.shape != shape:
            raise ValueError(f"hx must have the shape {shape}, not {first.shape}")
        last: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer and self.dropout is not None:
                x = self.dropout(x)
            passes = []
            for direction in self._directions:
                order = slice(None, None, -1 if direction else 1)
                states = self._scan(x[order], first[len(last)], f"_l{layer}{direction}")
                last.append(states[-1])
                passes.append(autograd.stack(states[order]))
            x = autograd.concatenate(passes, axis=-1)
        x = x.transpose((1, 0, 2)) if swapped else x
        for head in self.output, self.output_activation:
            x = x if head is None else head(x)
        return x, autograd.stack(last)

    def _scan(self, x: Tensor, state: Tensor, suffix: str) -> list[Tensor]:
        held, activation = vars(self), _ACTIVATIONS[self.nonlinearity]
        driven = linear(x, held["weight_ih" + suffix], held.get("bias_ih" + suffix))
        if (bias := held.get("bias_hh" + suffix)) is not None:
            driven = driven + bias
        feedback, states = held["weight_hh" + suffix].T, []
        for step in _steps(driven):
            state = activation(step + state @ feedback)
            states.append(state)
        return states


def _steps(x: Tensor) -> list[Tensor]:
    """`list(x)`, by halves: the gradient of each `x[t]` would be as large as all of `x`."""
    if len(x) <= 8:
        return [x[t] for t in range(len(x))]
    return _steps(x[: len(x) // 2]) + _steps(x[len(x) // 2 :])
