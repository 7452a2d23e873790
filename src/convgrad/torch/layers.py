"""PyTorch modules for point and deformable convolution. They match those in `convgrad.nn`."""

from math import prod
from typing import Any

import torch

from convgrad.geometry import Ints
from convgrad.geometry.points import layer_shape
from convgrad.ops import points
from convgrad.ops.deformable import deform_conv
from convgrad.torch.host import Tensor

_OPTIONS = ("stride", "padding", "dilation", "groups")


class _Layer(torch.nn.Module):  # type: ignore[misc]
    def reset_parameters(self) -> None:
        """Draw the weight and the bias as PyTorch's convolutions do."""
        bound = prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def _describe(self, *names: str) -> str:
        options = [f"{name}={getattr(self, name)!r}" for name in ("kernel_size", *names)]
        options += ["bias=False"] * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {', '.join(options)}"


class _PointLayer(_Layer):
    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        bias: bool = True,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        shape = layer_shape(in_channels, out_channels, kernel_size, self._transposed)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, shape[2:]
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        self.bias = torch.nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.reset_parameters()

    def extra_repr(self) -> str:
        return self._describe()

    def forward(self, features: Tensor, pairs: points.Pairs) -> Tensor:
        function = points.conv_transpose if self._transposed else points.conv
        return function(features, self.weight, pairs, self.bias)


class PointConv(_PointLayer):
    """`convgrad.nn.PointConv` as a PyTorch module.

    >>> pairs = points.neighbours([[0, 1, 1, 1], [0, 1, 1, 2]], 3, submanifold=True)
    >>> PointConv(4, 8, 3)(torch.ones(2, 4), pairs).shape
    torch.Size([2, 8])
    """


class PointConvTranspose(_PointLayer):
    """`convgrad.nn.PointConvTranspose` as a PyTorch module."""

    _transposed = True


class DeformConv2d(_Layer):
    """In place of `torchvision.ops.DeformConv2d`, whose saved states it loads.

    >>> DeformConv2d(3, 8, 3, padding=1)(torch.ones(2, 3, 5, 5), torch.zeros(2, 18, 5, 5)).shape
    torch.Size([2, 8, 5, 5])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        common = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        plain = torch.nn.Conv2d(*common, dtype=dtype, device=device)
        for name in ("in_channels", "out_channels", "kernel_size", *_OPTIONS, "weight", "bias"):
            setattr(self, name, getattr(plain, name))

    def extra_repr(self) -> str:
        return self._describe(*_OPTIONS)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor = None) -> Tensor:
        options = {name: getattr(self, name) for name in _OPTIONS}
        return deform_conv(input, offset, self.weight, self.bias, mask=mask, **options)
