"""NETS's layers. Parameters are float64, and are set in alphabetical order, as NETS lists them."""

import math
from collections.abc import Sequence

import numpy as np

import convgrad as cg
from convgrad import autograd
from convgrad.compat._arguments import integers
from convgrad.compat._operands import Operand, cast, operand, values
from convgrad.compat.nets.tensors import Parameter, Tensor
from convgrad.geometry import Array
from convgrad.geometry.options import parse_int, parse_ints
from convgrad.nn.module import Module


class Linear(Module):
    """`x @ weight + bias`, with a weight of shape (input_dim, output_dim).

    >>> Linear(5, 10)(np.ones((2, 5))).shape
    (2, 10)
    """

    def __init__(self, input_dim: int, output_dim: int) -> None:
        self.input_dim = parse_int("input_dim", input_dim, 1)
        self.output_dim = parse_int("output_dim", output_dim, 1)
        self.bias = Parameter.zeros(output_dim)
        self.weight = Parameter.scaled_weight(input_dim, output_dim)

    def forward(self, x: Operand) -> Operand:
        """Map the last axis of `x` from input_dim to output_dim."""
        return autograd.matmul(x, self.weight) + self.bias


class RNN(Module):
    """A recurrent layer whose outputs have the size of its inputs.

    >>> outputs, states = RNN(3, 8)(np.ones((10, 4, 3)))
    >>> outputs.shape, states.shape
    ((10, 4, 3), (11, 4, 8))

    From `h = 0`, each step sets `h = tanh(x @ weight_ih + h @ weight_hh + bias_h)` and puts out
    `sigmoid(h @ weight_ho + bias_o)`.
    """

    def __init__(self, input_dim: int, hidden_dim: int) -> None:
        self.input_dim = parse_int("input_dim", input_dim, 1)
        self.hidden_dim = parse_int("hidden_dim", hidden_dim, 1)
        self.bias_h = Parameter.zeros(hidden_dim)
        self.bias_o = Parameter.zeros(input_dim)
        self.weight_hh = Parameter.orthogonal((hidden_dim, hidden_dim))
        self.weight_ho = Parameter.orthogonal((hidden_dim, input_dim))
        self.weight_ih = Parameter.orthogonal((input_dim, hidden_dim))

    def forward(self, inputs: Operand) -> tuple[autograd.Tensor, autograd.Tensor]:
        """Return the outputs for (time, batch, input_dim) inputs, and the states, zeros first."""
        x = operand("inputs", inputs, 3)
        if x.shape[2] != self.input_dim:
            raise ValueError(f"inputs must be (time, batch, {self.input_dim}), not {x.shape}")
        states: list[autograd.Tensor] = [Tensor(np.zeros((x.shape[1], self.hidden_dim)))]
        for step in x:
            driven = autograd.matmul(step, self.weight_ih) + self.bias_h
            states.append(autograd.tanh(driven + states[-1] @ self.weight_hh))
        hidden = autograd.stack(states)
        return autograd.sigmoid(hidden[1:] @ self.weight_ho + self.bias_o), hidden


class _WindowLayer(Module):
    """A layer over (N, C, H, W) images that keeps its last input for a manual `backward`."""

    def __init__(self, stride: int, pad: int) -> None:
        self.stride = parse_int("stride", stride, 1)
        self.pad = parse_int("pad", pad, 0)
        self._input: Array | None = None

    def _remember(self, x: Operand) -> None:
        # A copy, because the caller may refill its batch before calling backward.
        self._input = values(x).copy()

    def _recall(self) -> Array:
        if self._input is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs a forward call first")
        return self._input


class Conv2d(_WindowLayer):
    """Cross-correlation with a weight of shape (out_channels, in_channels, *filter_size).

    >>> layer = Conv2d(3, 8, (3, 3), stride=2, pad=1)
    >>> y = layer(np.ones((4, 3, 9, 9)))
    >>> y.shape, layer.backward(y).shape
    ((4, 8, 5, 5), (4, 3, 9, 9))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        filter_size: Sequence[int],
        stride: int = 1,
        pad: int = 0,
    ) -> None:
        self.in_channels = parse_int("in_channels", in_channels, 1)
        self.out_channels = parse_int("out_channels", out_channels, 1)
        self.filter_size = integers("filter_size", filter_size, [2], 1)
        super().__init__(stride, pad)
        bound = 1 / (in_channels * math.prod(self.filter_size))
        self.bias = Parameter.zeros(out_channels)
        self.weight = Parameter.uniform((out_channels, in_channels, *filter_size), -bound, bound)
        # NETS programs read the last manual gradients from this attribute.
        self._grads: dict[str, Tensor] = {}

    def forward(self, inputs: Operand) -> Operand:
        """Convolve (N, C, H, W) images and add the bias."""
        x = operand("inputs", inputs, 4)
        y = cg.conv(x, self.weight, self.bias, stride=self.stride, padding=self.pad)
        self._remember(x)
        return y

    def backward(self, dout: Operand) -> Tensor:
        """Return the gradient of the last input, and add the parameters' to their `.grad`."""
        grad, weight = values(operand("dout", dout)), values(self.weight)
        found = cg.conv_backward(grad, self._recall(), weight, stride=self.stride, padding=self.pad)
        for name in ("weight", "bias"):
            parameter, gradient = getattr(self, name), getattr(found, name)
            self._grads[name] = Tensor(gradient)
            parameter.grad = gradient + (0 if parameter.grad is None else parameter.grad)
        return Tensor(found.input)


class MaxPool2d(_WindowLayer):
    """The maximum of each window. The stride is 1 by default, and padding competes as zeros.

    >>> layer = MaxPool2d((1, 2))
    >>> layer([[[[1, 9, 2]]]])
    Tensor([[[[9., 9.]]]])
    >>> layer.backward([[[[10, 20]]]])
    Tensor([[[[ 0., 30.,  0.]]]])
    """

    def __init__(self, pool_size: int | Sequence[int], stride: int = 1, pad: int = 0) -> None:
        self.pool_size = tuple(parse_ints("pool_size", pool_size, 2, 1))
        super().__init__(stride, pad)

    def forward(self, x: Operand) -> Operand:
        """Pool (N, C, H, W) images."""
        widths = [(0, 0)] * 2 + [(self.pad, self.pad)] * 2
        padded = autograd.pad(cast(operand("x", x, 4), np.float64), widths)
        y = cg.max_pool(padded, self.pool_size, stride=self.stride)
        self._remember(padded)
        return y

    def backward(self, dout: Operand) -> Tensor:
        """Return the gradient of the last input."""
        grad = cast(values(operand("dout", dout)), np.float64)
        padded = cg.max_pool_grad(grad, self._recall(), self.pool_size, stride=self.stride)
        inside = slice(self.pad, -self.pad or None)
        return Tensor(np.ascontiguousarray(padded[:, :, inside, inside]))
