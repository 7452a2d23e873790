"""Filtering a signal that arrives in blocks."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convgrad.geometry import Array, as_array
from convgrad.geometry.padding import SAME, resolve_padding
from convgrad.geometry.shapes import Layer
from convgrad.geometry.window import spread
from convgrad.ops import dense, dispatch

Planner = Callable[[Array, int], tuple[dense.Call, dense.Operands]]


class _Steady(NamedTuple):
    """For blocks that all leave the stream as they found it, but for the held cells' values.

    `run` reads one buffer, of the held cells and then the `room` for a block. Its `tail` is what
    is held next.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    room: Array
    tail: Array
    run: Callable[[], Array]


class Stream:
    """What `Filter.stream` returns. It holds one signal's state, so it is for one thread at a time.

    That state is the cells that later windows will read, and where in them the next window starts.
    """

    def __init__(self, layer: Layer, planner: Planner) -> None:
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
        self._planner, self._stride, self._gap = planner, axis.stride, axis.input_dilation
        self._time = layer.data_axes[2]
        # The padding is held as cells of zeros, so that every block of one length is the same call.
        self._zeros = -(-max(before, 0) // self._gap)
        self._start = self._zeros * self._gap - before
        self._held: Any = None
        self._last_length = -1
        self._steady: _Steady | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not share the buffer that a steady stream writes to.
        return vars(self) | {"_held": copy(self._held), "_steady": None}

    def __call__(self, block: ArrayLike) -> Any:
        """Return the outputs whose windows end in this block. There may be none."""
        if type(block) is not np.ndarray:
            block = _adopted(block)
        if self._steady:
            shape, dtype, room, tail, run = self._steady
            if block.shape == shape and block.dtype == dtype:
                room[...] = block
                result = run()
                self._held[...] = tail
                return result
        return self._advance(block)

    def _advance(self, block: Array) -> Any:
        cells, self._steady = self._joined(block), None
        length, start, gap = cells.shape[self._time], self._start, self._gap
        count = max((spread(length, gap) - start - self._extent) // self._stride + 1, 0)
        if count:
            call, arrays = self._planner(cells, -start)
            result = call.run(arrays, None)
        else:  # one window of padding has the result's type and other axes, and checks the block
            call, arrays = self._planner(self._from(cells, length), self._extent)
            result = self._from(call.run(arrays, None), 1)
        moved = count * self._stride
        spent = min((start + moved) // gap, length)
        tail, new = self._from(cells, spent), block.shape[self._time]
        self._held, self._start = tail, start + moved - spent * gap
        if count and new == spent == self._last_length and self._start == start:
            head, room = np.split(cells, [length - new], self._time)
            run = call.plan.repeater(arrays, result)
            steady = _Steady(block.shape, block.dtype, room, tail, run)
            self._held = tail.copy()  # for an interrupt, as the two may overlap
            head[...] = self._held
            self._held, self._steady = head, steady
        self._last_length = new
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
