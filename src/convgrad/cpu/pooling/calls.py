"""From a pooling's `Op` and arrays to a layer and its sizes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from convgrad.cpu.parts.problem import DType, arithmetic_type, scalar_of
from convgrad.cpu.pooling import folding, kernels, tiling
from convgrad.cpu.pooling.grid import Layer, Slide
from convgrad.cpu.pooling.kernels import LOOKUPS, Operation, Task
from convgrad.cpu.pooling.walk import DX, OUT, WINNERS, X
from convgrad.cpu.runtime.plan import Plan, Write
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.pooling import Pooling, check_index_range
from convgrad.jit.values import F64, I32, I64

_LONGEST_FLOAT32_SUM = 1024
_MOST_COMPARED_TAPS = 9

# The operation, and the stream of each array.
_KINDS: dict[Kind, tuple[Operation, tuple[int, ...]]] = {
    Kind.EXTREME: (kernels.extreme, (X, OUT, WINNERS)),
    Kind.EXTREME_GRAD: (kernels.extreme_grad, (OUT, X, WINNERS, DX)),
    Kind.AVERAGE: (kernels.average, (X, OUT)),
    Kind.AVERAGE_GRAD: (kernels.average_grad, (OUT, DX)),
    Kind.IM2COL: (kernels.im2col, (X, OUT)),
    Kind.COL2IM: (kernels.col2im, (OUT, DX)),
    Kind.GATHER: (kernels.gather, (X, WINNERS, OUT)),
    Kind.SCATTER: (kernels.scatter, (OUT, WINNERS, DX)),
}

_MOST_UNROLLED_TAPS = 32
# Adaptive pooling goes through all windows, and each one that is unrolled costs a compilation.
_UNROLLED_IF_ADAPTIVE = {(2,), (3,), (4,), (2, 2), (1, 2, 2), (2, 2, 2)}


class _View(NamedTuple):
    """An argument as (N, C, *space), or columns as (N, C, *taps, *positions)."""

    place: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def flattened(self) -> _View:
        """With one spatial axis, if the step from each cell to the next is always the same."""
        axes = [(n, s) for n, s in zip(self.shape[2:], self.strides[2:], strict=True) if n != 1]
        if any(axes[a][1] != prod(axes[a + 1]) for a in range(len(axes) - 1)):
            return self
        shape, step = (*self.shape[:2], prod(self.shape[2:])), axes[-1][1] if axes else 0
        return _View(self.place, self.dtype, shape, (*self.strides[:2], step))


def _overlap(pool: Pooling) -> int:
    """The most windows that cover a cell."""
    return prod(min(-(-w.extent // w.stride), w.kernel, w.output_size) for w in pool.windows)


class _Lookup(Plan):
    """Its kernels doubt an index that is out of range."""

    def __init__(self, op: Op, operation: Operation, views: dict[int, _View], count: int) -> None:
        flat = {stream: view.flattened() for stream, view in views.items()}
        if flat[OUT].shape != flat[WINNERS].shape:
            flat |= {OUT: views[OUT], WINNERS: views[WINNERS]}
        # It walks over the indices as if each were a window of one tap. Any number of them may
        # meet in a cell, but those of a pooling do so only as often as its windows overlap.
        slides = [Slide.over(size) for size in flat[OUT].shape[2:]]
        overlap = max(_overlap(op.geometry), 2)
        super().__init__(*_describe(op, operation, flat, slides, overlap), count)
        self._place, self._cells = views[WINNERS].place, prod(w.size for w in op.geometry.windows)

    def run(self, *arrays: Any) -> bool:
        if super().run(*arrays):
            check_index_range(arrays[self._place], self._cells)
            raise ValueError("indices changed while they were being read")
        return False


def plan(op: Op, arrays: Sequence[Array | None]) -> Plan:
    operation, streams = _KINDS[op.kind]
    pool: Pooling = op.geometry
    views, redo = {}, None
    for place, (stream, array) in enumerate(zip(streams, arrays, strict=False)):
        if array is not None:
            if stream == OUT and op.kind in (Kind.IM2COL, Kind.COL2IM):
                # Splitting axes never copies, whatever the strides.
                view = array.reshape(pool.batch, pool.channels, *pool.kernel, *pool.positions)
            else:
                view = array.transpose(pool.data_axes)
            views[stream] = _View(place, view.dtype, view.shape, view.strides)
    if WINNERS in views and DX in views:
        views.pop(X, None)
        operation, redo = kernels.credit, partial(_Lookup, op, kernels.scatter, views, len(arrays))
        # Comparing each tap with the index beats a scatter in small windows, if they are separate
        # or whole vectors of channels lie side by side.
        small = prod(pool.kernel) <= _MOST_COMPARED_TAPS and views[WINNERS].dtype.kind == "i"
        deep = pool.channels >= 8 and views[DX].strides[1] == views[DX].dtype.itemsize
        if not small or (not deep and any(w.extent > w.stride for w in pool.windows)):
            return redo()
    elif operation is kernels.gather:
        return _Lookup(op, operation, views, len(arrays))
    elif operation is kernels.extreme and views[X].dtype.kind == "b":
        operation = kernels.any_or_all
    slides = [
        Slide(n, w.kernel, w.stride, w.dilation, w.before, w.real_end, w.size + w.after)
        for n, w in zip(pool.positions, pool.windows, strict=True)
    ]
    again: Any = redo and (lambda *_: [redo()])
    return Plan(*_describe(op, operation, views, slides, _overlap(pool)), len(arrays), again)


def _describe(
    op: Op, operation: Operation, views: dict[int, _View], slides: list[Slide], overlap: int
) -> tuple[Write, Layer, list[Sequence[int]]]:
    """At most `overlap` terms add up in a cell of a gradient."""
    # A gradient is walked in its own order, so that no operand's strides decide that of a sum.
    _, dtype, shape, strides = views[DX if DX in views else X]
    kernel = tuple([slide.taps for slide in slides])
    small = prod(kernel) <= _MOST_UNROLLED_TAPS
    unrolled = kernel in _UNROLLED_IF_ADAPTIVE if op.geometry.adaptive else small
    last = op.geometry.data_axes[1] == len(op.geometry.data_axes) - 1 and shape[1] >= 8
    folded = folding.pays(operation, slides, shape[2:], last, unrolled)
    unrolled, lookup = unrolled and not folded, operation in LOOKUPS
    tiled = unrolled and not lookup and all(map(Slide.tiles, slides, shape[2:]))
    adds = DX in views and not tiled and not (folded and operation is kernels.average_grad)
    task, wide = Task(operation, largest=op.largest, count_padding=op.count_padding), False
    if DX in views or operation is kernels.average:
        terms, result = (overlap, dtype) if DX in views else (prod(kernel), views[OUT].dtype)
        # Folded sums are trees, whose error hardly grows.
        long = terms > _LONGEST_FLOAT32_SUM and (adds or not folded)
        sums = F64 if long else scalar_of(arithmetic_type(result))
        task, item = task._replace(sums=sums), dtype.itemsize >> (dtype.kind == "c")
        wide = adds and overlap > 1 and sums.size > item
    compared = views[X].dtype if X in views else dtype
    # A fold knows a gradient's cells by their offsets in bytes, which may be those of wide sums.
    places = prod(shape[2:])
    if folded and adds:
        places = max(8 * prod(shape), sum(map(operator.mul, shape, strides)))
    position = I64 if places >= 2**31 or compared.itemsize == 8 else I32
    task = task._replace(position=position, lookup_rank=len(shape) - 2 if lookup else 1)
    steps = [abs(stride) for n, stride in zip(shape, strides, strict=True) if n > 1]
    # The stride of an axis of length 1 is arbitrary.
    order = sorted(range(len(shape)), key=lambda a: (shape[a] > 1, -strides[a]))
    layer = Layer(
        task,
        tuple([(stream, view.place, view.dtype) for stream, view in views.items()]),
        kernel if lookup or unrolled else (0,) * len(kernel),
        shape[1] > 1 and abs(strides[1]) == min(steps),
        tuple(order) if DX in views else (),
        adds,
        wide,
    )
    sizes: list[Sequence[int]] = [shape, *[view.strides for view in views.values()], *slides]
    return folding.write if folded else tiling.write, layer, sizes
