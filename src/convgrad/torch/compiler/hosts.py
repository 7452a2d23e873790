"""Where a step gets its memory and leaves its work: done at once, or put on a tape for later."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convgrad.cpu.pointwise.sweep import Order, empty_in
from convgrad.cpu.runtime.memory import LINE
from convgrad.geometry import Array, Op
from convgrad.ops import dense


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _copy(source: Array, target: Array) -> None:
    torch.from_numpy(target).copy_(torch.from_numpy(source))  # threaded, unlike NumPy's


class Host:
    """Steps may look at the forms of arrays, but leave all work on their cells to the host."""

    def new(self, shape: Sequence[int], dtype: Any, order: Order | None = None) -> Array:
        return empty_in(shape, dtype, order or tuple(range(len(shape))))

    def call(self, function: Callable[..., Any], *arrays: Array | None) -> Any:
        return function(*arrays)

    def run(self, op: Op, *arrays: Array | None, kept: Any = None) -> None:
        dense.fill(op, *arrays)

    def dense(self, x: Array, order: Order | None = None) -> Array:
        """`x`, or a copy of it, with no gaps and its axes in this order."""
        if (x.transpose(order) if order else x).flags.c_contiguous:
            return x
        self.call(_copy, x, result := self.new(x.shape, x.dtype, order))
        return result


NOW = Host()


class Place(NamedTuple):
    """An array as a part of one of a tape's buffers."""

    buffer: int
    offset: int
    form: dict[str, Any]


class Tape(Host):
    """Its arrays are stand-ins whose memory is never touched, and so costs nothing."""

    def __init__(self, constants: Sequence[Array]) -> None:
        self.buffers: list[Array] = []
        self.work: list[tuple[Callable[..., Any], list[Any]]] = []
        """Each argument is a `Place`, a constant or None."""
        self.nbytes = 0
        self._numbers: dict[int, int] = {}
        self._constants = {id(_owner(array)) for array in constants}

    def stand_in(self, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Array:
        span = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + dtype.itemsize
        self.buffers.append(buffer := np.empty(span, np.uint8))
        self._numbers[id(buffer)] = len(self.buffers) - 1
        return np.ndarray(shape, dtype, buffer, 0, strides)

    def new(self, shape: Sequence[int], dtype: Any, order: Order | None = None) -> Array:
        strides = dense_strides(shape, order or tuple(range(len(shape))))
        return self.stand_in(shape, dtype, [step * dtype.itemsize for step in strides])

    def place(self, array: Array | None) -> Any:
        if array is None or id(owner := _owner(array)) in self._constants:
            return array
        form = {**array.__array_interface__, "strides": array.strides}
        return Place(self._numbers[id(owner)], array.ctypes.data - owner.ctypes.data, form)

    def call(self, function: Callable[..., Any], *arrays: Array | None) -> None:
        self.work.append((function, list(map(self.place, arrays))))

    def run(self, op: Op, *arrays: Array | None, kept: Any = None) -> None:
        plan = dense.plan(op, *arrays, kept=kept)
        self.nbytes += plan.nbytes
        self.call(plan.run, *arrays)

    def share(self, apart: set[int]) -> tuple[dict[int, int], int]:
        """Place buffers in an arena, over those no longer needed. Return offsets and its size."""
        uses = [{a.buffer for a in arrays if type(a) is Place} - apart for _, arrays in self.work]
        last = {buffer: turn for turn, used in enumerate(uses) for buffer in used}
        offsets: dict[int, int] = {}
        live: list[tuple[int, int, int]] = []
        size = 0
        for turn, used in enumerate(uses):
            live = [each for each in live if last[each[2]] >= turn]
            for buffer in sorted(used - offsets.keys()):
                start, length = 0, -(-self.buffers[buffer].nbytes // LINE) * LINE
                for low, high, _ in sorted(live):
                    start = start if start + length <= low else max(start, high)
                live.append((start, start + length, buffer))
                offsets[buffer], size = start, max(size, start + length)
        return offsets, size


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
