"""Layers of point and of deformable convolution."""

from math import prod
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from convgrad.autograd import Tensor, as_tensor
from convgrad.geometry import Ints, Padding
from convgrad.geometry.points import layer_shape
from convgrad.nn.arguments import Input, Random, uniform_parameter
from convgrad.nn.convolution import Conv2d
from convgrad.nn.module import Module
from convgrad.ops import points
from convgrad.ops.deformable import deform_conv


class _PointLayer(Module):
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        shape = layer_shape(in_channels, out_channels, kernel_size, self._transposed)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, shape[2:]
        fan_in, rng = prod(shape[1:]), np.random.default_rng(rng)
        self.weight = uniform_parameter(shape, fan_in, dtype, rng)
        self.bias = uniform_parameter((out_channels,), fan_in, dtype, rng) if bias else None

    def forward(self, features: Input, pairs: points.Pairs) -> Tensor:
        function = points.conv_transpose if self._transposed else points.conv
        result: Tensor = function(as_tensor(features), self.weight, pairs, self.bias)
        return result


class PointConv(_PointLayer):
    """`convgrad.points.conv`. The pairs settle the stride, the padding and the dilation.

    >>> pairs = points.neighbours([[0, 1, 1, 1], [0, 1, 1, 2]], 3, submanifold=True)
    >>> PointConv(4, 8, 3, rng=0)(np.ones((2, 4), "float32"), pairs).shape
    (2, 8)

    `kernel_size` has an int for each axis, or is one int for three axes. The weight is
    (out_channels, in_channels, *kernel_size).
    """


class PointConvTranspose(_PointLayer):
    """`convgrad.points.conv_transpose`, from the pairs' outputs back to their inputs.

    The weight is (in_channels, out_channels, *kernel_size). See `PointConv`.
    """

    _transposed = True


class DeformConv2d(Module):
    """`convgrad.deform_conv`, with the arguments and the parameters of torchvision's layer.

    >>> x, offset = np.ones((2, 3, 5, 5), "float32"), np.zeros((2, 18, 5, 5), "float32")
    >>> DeformConv2d(3, 8, 3, padding=1, rng=0)(x, offset).shape
    (2, 8, 5, 5)
    """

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
        *,
        dtype: DTypeLike = "float32",
        rng: Random = None,
    ) -> None:
        common = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        plain = Conv2d(*common, dtype=dtype, rng=rng)
        self.in_channels, self.out_channels = plain.in_channels, plain.out_channels
        self.kernel_size, self.stride, self.padding = plain.kernel_size, plain.stride, padding
        self.dilation, self.groups = plain.dilation, plain.groups
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Input, offset: Input, mask: Input | None = None) -> Tensor:
        options = {
            name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")
        }
        result: Tensor = deform_conv(
            as_tensor(x), offset, self.weight, self.bias, mask=mask, **options
        )
        return result
