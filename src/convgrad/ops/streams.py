"""Filtering a signal that arrives in blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convgrad.geometry import Array, as_array
from convgrad.geometry.padding import SAME, resolve_padding
from convgrad.geometry.shapes import Layer
from convgrad.geometry.window import spread
from convgrad.ops import dense, dispatch


class Stream:
    """What `Filter.stream` returns. It holds one signal's state, so it is for one thread at a time.

    That state is the cells that later windows will read, and where in them the next window starts.
    """

    def __init__(self, layer: Layer, apply: Callable[[Array, int], Any]) -> None:
        if len(layer.axes) != 1:
            raise ValueError(f"a stream needs a 1-D filter, not one with {len(layer.axes)} axes")
        (axis,) = layer.axes
        self._extent = spread(axis.kernel, axis.dilation)
        before, after = resolve_padding(axis.padding, 0, self._extent, axis.stride)
        if after or (axis.padding in SAME and self._extent > 1):
            raise ValueError(
                f"a stream has no end to pad, but padding is {axis.padding!r}; "
                f"prepare the filter with padding='causal'"
            )
        if axis.mode != "zeros" and before > 0:
            raise ValueError(f"a stream starts from zeros, not from padding_mode {axis.mode!r}")
        self._apply, self._stride, self._gap = apply, axis.stride, axis.input_dilation
        self._time = layer.data_axes[2]
        # The padding is held as cells of zeros, so that every block of one length is the same call.
        self._zeros = -(-max(before, 0) // self._gap)
        self._start = self._zeros * self._gap - before
        self._held: Array | None = None

    def __call__(self, block: ArrayLike) -> Any:
        """Return the outputs whose windows end in this block. There may be none."""
        cells = self._joined(block if type(block) is np.ndarray else _adopted(block))
        length, start, gap = cells.shape[self._time], self._start, self._gap
        count = max((spread(length, gap) - start - self._extent) // self._stride + 1, 0)
        if count:
            result = self._apply(cells, -start)
        else:  # one window of padding has the result's type and other axes, and checks the block
            result = self._from(self._apply(self._from(cells, length), self._extent), 1)
        start += count * self._stride
        spent = min(start // gap, length)
        self._held, self._start = self._from(cells, spent), start - spent * gap
        return result

    def _from(self, cells: Array, first: int) -> Array:
        return cells[(slice(None),) * self._time + (slice(first, None),)]

    def _joined(self, block: Array) -> Array:
        """A copy of the held cells and the block, which the caller may then reuse."""
        held, time = self._held, self._time
        if block.ndim != 3:
            raise ValueError(
                f"a block must have a batch, a channel and a time axis, but its shape is "
                f"{block.shape}; add the first two to a bare signal with [None, None]"
            )
        if held is None:
            held = np.zeros(
                (*block.shape[:time], self._zeros, *block.shape[time + 1 :]), block.dtype
            )
        if block.dtype != held.dtype:
            raise TypeError(
                f"a {block.dtype} block does not continue this stream of {held.dtype}; "
                f"convert it with .astype"
            )
        try:
            return np.concatenate((held, block), time, dtype=held.dtype)
        except ValueError:
            raise ValueError(
                f"a block of shape {block.shape} does not continue this stream: apart from its "
                f"length, its shape must be that of the blocks before it"
            ) from None


def _adopted(block: ArrayLike) -> Array:
    if dispatch.find([block]) is not dense:
        raise TypeError(
            f"a stream takes NumPy arrays and passes no gradient, but the block is a "
            f"{type(block).__name__}; convert it, or call the filter on the whole signal"
        )
    return as_array("block", block)
