"""Pooling layers. Inputs are (batch, channels, *space), and the batch axis may be left out."""

from math import prod
from typing import Any, ClassVar

import numpy as np

from convgrad.autograd import Tensor, as_tensor, multiply, operation, where
from convgrad.cpu.pooling import uneven
from convgrad.geometry import Ints, Kind, Padding
from convgrad.geometry.options import parse_int, parse_ints, per_axis
from convgrad.nn.arguments import Input, is_batched
from convgrad.nn.module import Module
from convgrad.ops.dispatch import call
from convgrad.ops.pooling import avg_pool, max_pool


class _Pool(Module):
    _rank: ClassVar[int]

    def __init__(
        self, kernel_size: Ints, stride: Ints | None, padding: Padding, ceil_mode: bool
    ) -> None:
        self.kernel_size = tuple(parse_ints("kernel_size", kernel_size, self._rank, 1))
        stride = kernel_size if stride is None else stride
        self.stride = tuple(parse_ints("stride", stride, self._rank, 1))
        self.padding, self.ceil_mode = padding, ceil_mode

    def _apply(self, function: Any, x: Input, **options: Any) -> Any:
        x = as_tensor(x)
        batched = is_batched(type(self).__name__, x, self._rank)
        options.update(stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode)
        y = function(x if batched else x[None], self.kernel_size, **options)
        if batched:
            return y
        return tuple(part[0] for part in y) if isinstance(y, tuple) else y[0]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = tuple(parse_ints("dilation", dilation, self._rank, 1))
        self.return_indices = return_indices

    def forward(self, x: Input) -> Any:
        return self._apply(max_pool, x, dilation=self.dilation, return_indices=self.return_indices)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Input) -> Any:
        return self._apply(avg_pool, x, count_padding=self.count_include_pad)


@operation
def _means(x: Any, *, counts: tuple[int, ...]) -> Any:
    return uneven.means(x, counts)


@operation
def _shares(grad: Any, *, sizes: tuple[int, ...]) -> Any:
    return uneven.shares(grad, sizes)


_means.rule(saves="", fresh=True)(lambda grad, call: _shares(grad, sizes=call.shapes[0][2:]))
_shares.rule(saves="", fresh=True)(lambda grad, call: _means(grad, counts=call.shapes[0][2:]))


def _maxima(x: Tensor, counts: tuple[int, ...]) -> Tensor:
    places = uneven.places(x.data, counts)
    planes = np.arange(0, x.size, prod(x.shape[2:])).reshape(*x.shape[:2], *[1] * len(counts))
    return x.reshape(-1)[places + planes]


class _AdaptivePool(Module):
    _rank: ClassVar[int]
    _averages: ClassVar[bool] = False

    def __init__(self, output_size: Ints | tuple[int | None, ...]) -> None:
        sizes = per_axis("output_size", output_size, self._rank)
        self.output_size = tuple(n if n is None else parse_int("output_size", n, 1) for n in sizes)

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        batched = is_batched(type(self).__name__, x, self._rank)
        y: Any = x if batched else x[None]
        if 0 in y.shape[2:]:
            raise ValueError(f"cannot pool an input with an empty spatial axis: {x.shape}")
        counts = tuple(n or size for n, size in zip(self.output_size, y.shape[2:], strict=True))
        ragged = [axis for axis, count in enumerate(counts, start=2) if y.shape[axis] % count]
        pooled: Tensor
        is_half = x.dtype.itemsize == 2 and x.dtype.kind not in "iu"
        if is_narrow := is_half and self._averages and bool(ragged):
            y = y.astype(np.float32)
        if ragged and uneven.supports(y.data, counts):
            pooled = _means(y, counts=counts) if self._averages else _maxima(y, counts)
        else:
            for axis in ragged:
                y = self._evened(y, axis, counts[axis - 2])
            window = [size // count for size, count in zip(y.shape[2:], counts, strict=True)]
            kind = Kind.AVERAGE if self._averages else Kind.EXTREME
            pooled = call(kind, (y,), (window,), adaptive=True)
        pooled = pooled.astype(x.dtype) if is_narrow else pooled
        return pooled if batched else pooled[0]

    def _evened(self, x: Tensor, axis: int, count: int) -> Tensor:
        """Lay the windows end to end at one length, so that ordinary pooling can finish."""
        edges = np.arange(count + 1) * x.shape[axis]
        starts, stops = edges[:-1, None] // count, -(-edges[1:, None] // count)
        longest = (stops - starts).max()
        cells = starts + np.arange(longest)
        # A short window repeats its last cell, which changes no maximum and gets no weight.
        spread = x[(slice(None),) * axis + (np.minimum(cells, stops - 1).ravel(),)]
        if not self._averages:
            return spread
        shape, counted = (-1, *[1] * (x.ndim - axis - 1)), cells < stops
        weights = (counted * longest / (stops - starts)).astype(np.result_type(x.dtype, 1.0))
        return multiply(where(counted.reshape(shape), spread, 0), weights.reshape(shape))


class MaxPool1d(_MaxPool):
    """The largest cell of each window over (batch, channels, length)."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest cell of each window over (batch, channels, height, width).

    >>> MaxPool2d(2)([[[[1.0, 2.0], [3.0, 6.0]]]]).numpy()
    array([[[[6.]]]])
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest cell of each window over (batch, channels, depth, height, width)."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window over (batch, channels, length)."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window over (batch, channels, height, width).

    >>> AvgPool2d(2)([[[[1.0, 2.0], [3.0, 6.0]]]]).numpy()
    array([[[[3.]]]])
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window over (batch, channels, depth, height, width)."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptivePool):
    """Maxima of `output_size` windows over (batch, channels, length)."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptivePool):
    """Maxima of `output_size` windows over (batch, channels, height, width).

    >>> AdaptiveMaxPool2d(1)([[[[1.0, 2.0], [3.0, 6.0]]]]).numpy()
    array([[[[6.]]]])

    An `output_size` of 1 is global pooling.
    """

    _rank = 2


class AdaptiveMaxPool3d(_AdaptivePool):
    """Maxima of `output_size` windows over (batch, channels, depth, height, width)."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptivePool):
    """Means of `output_size` windows over (batch, channels, length)."""

    _rank = 1
    _averages = True


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means of `output_size` windows over (batch, channels, height, width).

    >>> AdaptiveAvgPool2d(1)([[[[1.0, 2.0], [3.0, 6.0]]]]).numpy()
    array([[[[3.]]]])

    An `output_size` of 1 is global pooling.
    """

    _rank = 2
    _averages = True


class AdaptiveAvgPool3d(_AdaptivePool):
    """Means of `output_size` windows over (batch, channels, depth, height, width)."""

    _rank = 3
    _averages = True
