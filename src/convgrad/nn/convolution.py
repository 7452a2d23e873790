"""Convolution layers. Inputs are (batch, channels, *space), and the batch axis may be left out."""

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from convgrad.autograd import Tensor, as_tensor
from convgrad.geometry import Ints, Modes, Padding, parse_algorithm
from convgrad.geometry.options import parse_int, parse_ints, parse_modes
from convgrad.nn.arguments import Input, Random, is_batched, uniform_parameter
from convgrad.nn.module import Module
from convgrad.ops.convolution import conv, conv_transpose


def convolve(
    name: str, rank: int, function: Any, x: Input, weight: Input, bias: Input | None, **options: Any
) -> Tensor:
    """Call `conv` or `conv_transpose` on an input that may lack its batch axis."""
    x = as_tensor(x)
    batched = is_batched(name, x, rank)
    y: Tensor = function(x if batched else x[None], weight, bias, **options)
    return y if batched else y[0]


class _Layer(Module):
    """What a convolution and its transpose have in common."""

    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Modes = "zeros",
        *,
        algorithm: str = "auto",
        device: str = "cpu",
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        self.in_channels = parse_int("in_channels", in_channels, 1)
        self.out_channels = parse_int("out_channels", out_channels, 1)
        self.kernel_size = tuple(parse_ints("kernel_size", kernel_size, self._rank, 1))
        self.stride = tuple(parse_ints("stride", stride, self._rank, 1))
        self.padding = padding
        self.dilation = tuple(parse_ints("dilation", dilation, self._rank, 1))
        self.groups = parse_int("groups", groups, 1)
        parse_modes(padding_mode, self._rank)
        self.padding_mode = padding_mode
        self.algorithm = parse_algorithm(algorithm)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide in_channels ({in_channels}) "
                f"and out_channels ({out_channels})"
            )
        first, second = (out_channels, in_channels)[:: -1 if self._transposed else 1]
        shape = (first, second // groups, *self.kernel_size)
        fan_in, rng = prod(shape[1:]), np.random.default_rng(rng)
        self.weight = uniform_parameter(shape, fan_in, dtype, rng)
        self.bias = uniform_parameter((out_channels,), fan_in, dtype, rng) if bias else None
        self.to(device)

    def _apply(self, function: Any, x: Input, **options: Any) -> Tensor:
        for name in ("stride", "padding", "dilation", "groups", "padding_mode", "algorithm"):
            options[name] = getattr(self, name)
        name = type(self).__name__
        return convolve(name, self._rank, function, x, self.weight, self.bias, **options)


class _Conv(_Layer):
    def forward(self, x: Input) -> Tensor:
        return self._apply(conv, x)


class _ConvTranspose(_Layer):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: Modes = "zeros",
        *,
        algorithm: str = "auto",
        device: str = "cpu",
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        common = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            *common, padding_mode, algorithm=algorithm, device=device, dtype=dtype, rng=rng
        )
        self.output_padding = tuple(parse_ints("output_padding", output_padding, self._rank, 0))

    def forward(self, x: Input, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, a spatial size or a whole shape, overrides `output_padding`."""
        if output_size is None:
            return self._apply(conv_transpose, x, output_padding=self.output_padding)
        return self._apply(conv_transpose, x, output_size=tuple(output_size)[-self._rank :])


class Conv1d(_Conv):
    """Convolution over (batch, channels, length). See `Conv2d`."""

    _rank = 1


class Conv2d(_Conv):
    """Convolution over (batch, channels, height, width).

    >>> Conv2d(3, 8, 3, padding="same", rng=0)(np.ones((2, 3, 5, 5), "float32")).shape
    (2, 8, 5, 5)

    The weight is (out_channels, in_channels / groups, *kernel_size). `padding`, `padding_mode`
    and `algorithm` take all that `convgrad.conv` does.
    """

    _rank = 2


class Conv3d(_Conv):
    """Convolution over (batch, channels, depth, height, width). See `Conv2d`."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """Transposed convolution over (batch, channels, length). See `ConvTranspose2d`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution over (batch, channels, height, width).

    >>> ConvTranspose2d(8, 3, 2, stride=2, rng=0)(np.ones((2, 8, 5, 5), "float32")).shape
    (2, 3, 10, 10)

    The weight is (in_channels, out_channels / groups, *kernel_size).
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Transposed convolution over (batch, channels, depth, height, width)."""

    _rank = 3
