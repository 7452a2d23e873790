"""Linear, dropout and the layers that only change a shape."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from convgrad.autograd import Tensor, as_tensor
from convgrad.geometry.options import parse_int
from convgrad.nn.arguments import Input, Random, fraction, uniform_parameter
from convgrad.nn.fused import affine
from convgrad.nn.inplace import Overwriting
from convgrad.nn.module import Module


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, as one matrix product whatever the leading axes."""
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"the input's last axis must have {inputs} features, but it is {x.shape}")
    if not x.size:  # the convolution inside `affine` needs at least one row
        return x @ weight.T if bias is None else x @ weight.T + bias
    y: Tensor = affine(x if x.ndim == 2 else x.reshape(-1, inputs), weight, bias)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], outputs)


class Linear(Module):
    """An affine map of the last axis. The weight is (out_features, in_features).

    >>> Linear(3, 5, rng=0)(np.ones((2, 3), "float32")).shape
    (2, 5)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: str = "cpu",
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        self.in_features = inputs = parse_int("in_features", in_features, 1)
        self.out_features = outputs = parse_int("out_features", out_features, 1)
        rng = np.random.default_rng(rng)
        self.weight = uniform_parameter((outputs, inputs), inputs, dtype, rng)
        self.bias = uniform_parameter((outputs,), inputs, dtype, rng) if bias else None
        self.to(device)

    def forward(self, x: Input) -> Tensor:
        return linear(as_tensor(x), self.weight, self.bias)


class Dropout(Overwriting):
    """In training, zero each cell with probability `p` and scale the rest to keep the mean.

    >>> Dropout(0.5, rng=0)(np.ones(4)).numpy()
    array([2., 2., 2., 0.])

    The Generator is kept as `rng`.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rng: Random = None) -> None:
        super().__init__(inplace)
        self.p = fraction("p", p)
        self.rng = np.random.default_rng(rng)

    def forward(self, x: Input) -> Tensor:
        given = as_tensor(x)
        if not self.training or self.p == 0:
            return given
        kept = self.rng.random(given.shape, np.float32) >= self.p
        scale = 1 / (1 - self.p) if self.p < 1 else 0.0
        mask = np.multiply(kept, scale, dtype=np.result_type(given.dtype, scale))
        return self._deliver(x, given * mask)


class Identity(Module):
    """A placeholder that returns its input."""

    def forward(self, x: Input) -> Tensor:
        return as_tensor(x)


class Flatten(Module):
    """Merge the axes from `start_dim` to `end_dim`, both included.

    >>> Flatten()(np.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = parse_int("start_dim", start_dim)
        self.end_dim = parse_int("end_dim", end_dim)

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        start = normalize_axis_index(self.start_dim, x.ndim, "start_dim")
        stop = normalize_axis_index(self.end_dim, x.ndim, "end_dim") + 1
        if start >= stop:
            raise ValueError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim}")
        return x.reshape((*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


class Unflatten(Module):
    """Split axis `dim` into `unflattened_size`, where one size may be -1.

    >>> Unflatten(1, (3, -1))(np.ones((2, 12))).shape
    (2, 3, 4)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = parse_int("dim", dim)
        self.unflattened_size = tuple(
            parse_int("unflattened_size", n, -1) for n in unflattened_size
        )

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        axis = normalize_axis_index(self.dim, x.ndim, "dim")
        # Resolved on the one axis, which also works for an empty batch.
        sizes = np.broadcast_to(0, x.shape[axis]).reshape(self.unflattened_size).shape
        return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
