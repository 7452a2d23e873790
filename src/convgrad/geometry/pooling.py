"""What a pooling or a patch extraction computes, and the checks on its arrays."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.keys import remembered
from convgrad.geometry.layout import Axes, check_rank, declared_order, parse_layouts
from convgrad.geometry.limits import check_elements
from convgrad.geometry.operands import Array
from convgrad.geometry.options import (
    Ints,
    Padding,
    Shape,
    check_limit,
    parse_flag,
    parse_ints,
    parse_shape,
)
from convgrad.geometry.padding import parse_padding, resolve_padding
from convgrad.geometry.window import Window, spread


@dataclass(frozen=True)
class PoolWindow(Window):
    """One spatial axis. With `ceil_mode`, the last window may hang over the padding's end."""

    ceil_mode: bool = False

    @property
    def output_size(self) -> int:
        whole, rest = divmod(self.padded_size - self.extent, self.stride)
        starts_inside = (whole + 1) * self.stride - self.before < self.real_end
        return whole + 1 + (self.ceil_mode and rest > 0 and starts_inside)

    @property
    def real_end(self) -> int:
        """One past the last input cell that cropping leaves."""
        return self.size + min(self.after, 0)


@dataclass(frozen=True)
class Pooling:
    """Windows over every channel of every example. `data_axes` transposes to (N, C, *space)."""

    batch: int
    channels: int
    windows: tuple[PoolWindow, ...]
    data_axes: Axes
    adaptive: bool = False
    """Whether the windows follow the input's size, so that a kernel for them may not be reused."""
    positions: tuple[int, ...] = field(init=False, compare=False, repr=False)
    input_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)
    output_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        planes, axes = (self.batch, self.channels), self.data_axes
        sizes = [window.size for window in self.windows]
        object.__setattr__(self, "positions", tuple([w.output_size for w in self.windows]))
        object.__setattr__(self, "input_shape", declared_order((*planes, *sizes), axes))
        object.__setattr__(self, "output_shape", declared_order(planes + self.positions, axes))

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(window.kernel for window in self.windows)

    @property
    def columns_shape(self) -> tuple[int, int, int]:
        return self.batch, self.channels * math.prod(self.kernel), math.prod(self.positions)


def describe_pooling(
    input_shape: Shape,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
    ceil_mode: bool = False,
    adaptive: bool = False,
) -> Pooling:
    """Check a pooling's shape and options, and return its description.

    >>> describe_pooling((1, 3, 7, 7), 2, ceil_mode=True).output_shape
    (1, 3, 4, 4)
    """
    shape = parse_shape("input_shape", input_shape)
    check_rank("the input", shape)
    rank = len(shape) - 2
    letters, axes, windows = _layer(rank, window, stride, padding, dilation, layout, ceil_mode)
    batch, channels, *sizes = [shape[axis] for axis in axes]
    sized = []
    for size, (letter, kernel, step, gap, pads, ceil) in zip(sizes, windows, strict=True):
        before, after = resolve_padding(pads, size, spread(kernel, gap), step)
        axis = PoolWindow(size, kernel, step, gap, 1, before, after, "zeros", ceil)
        sized.append(_checked(axis, letter, letters))
    pooling = Pooling(batch, channels, tuple(sized), axes, adaptive)
    check_elements("input", shape)
    check_elements("output", pooling.output_shape)
    return pooling


@remembered
def _layer(
    rank: int, window: Any, stride: Any, padding: Any, dilation: Any, layout: Any, ceil_mode: Any
) -> tuple[str, Axes, list[tuple[Any, ...]]]:
    """Parse all that does not depend on sizes: the layout, its axes, and each axis's options."""
    layouts = parse_layouts(layout, None, rank)
    kernel = parse_ints("window", window, rank, 1)
    strides = kernel if stride is None else parse_ints("stride", stride, rank, 1)
    dilations, paddings = parse_ints("dilation", dilation, rank, 1), parse_padding(padding, rank)
    ceil = [parse_flag("ceil_mode", ceil_mode)] * rank
    options = zip(layouts.space, kernel, strides, dilations, paddings, ceil, strict=True)
    return layouts.data, layouts.data_axes, list(options)


def _checked(window: PoolWindow, letter: str, layout: str) -> PoolWindow:
    check_limit(f"the window's extent (with dilation) on axis {letter}", window.extent)
    check_limit(f"the size (with padding) on axis {letter}", window.padded_size)
    if not window.fits:
        raise ValueError(
            f"the window is larger than the input on axis {letter} of layout {layout!r}: it spans "
            f"{window.extent} ({window.kernel} taps, dilation {window.dilation}), but the input "
            f"spans {window.padded_size} (size {window.size}, padding "
            f"{(window.before, window.after)}); pad more or use a smaller window"
        )
    return window


def kept_type(name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of a result that only copies elements."""
    check_dtype(name, dtype)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def ordered_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of a maximum or minimum."""
    if dtype.kind == "c":
        raise TypeError(f"x is {dtype}, and complex numbers have no order; pool abs(x) or x.real")
    return kept_type("x", dtype)


def worst_value(dtype: np.dtype[Any], largest: bool) -> float:
    """Return the maximum (or minimum) of no elements."""
    if dtype.kind == "b":
        return int(not largest)
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min if largest else np.iinfo(dtype).max)
    return -math.inf if largest else math.inf


def check_index_range(indices: Array, cells: int) -> None:
    """Require every index to be -1 or one of a channel's `cells` cells."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -1 <= index < cells:
            raise ValueError(
                f"indices must be -1 or positions among the {cells} cells of the flattened "
                f"spatial axes, but one is {index}"
            )
