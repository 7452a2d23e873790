"""Preparing each pooling call, with the cases that kernels leave to Python.

Each function returns a plan whose `run` takes the same arrays, and fills the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.calls import arithmetic_type
from convgrad.cpu.conv.passes import NOTHING, Prepared
from convgrad.cpu.parts.problem import Array
from convgrad.cpu.parts.tiles import scalar_of
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.kernels import Task
from convgrad.cpu.pooling.tiling import Tiling, flat_stride
from convgrad.cpu.pooling.walk import DX, OUT, WINNERS, X
from convgrad.geometry import Axes
from convgrad.geometry.pooling import Pooling, PoolWindow, check_index_range
from convgrad.jit.pool import ARRAYS

DType = np.dtype[Any]
Arrays = dict[int, Array]
View = Callable[[int, Array], Array]

_LONGEST_FLOAT32_SUM = 1024
_MOST_COMPARED_TAPS = 9
_SLAB_CELLS = 1 << 19


class _StrayIndexError(ValueError):
    """A kernel refused an index that is in range."""


def extreme(pool: Pooling, largest: bool, x: Array, *results: Array) -> Prepared:
    """The results are the values, and then the indices if those are wanted."""
    task = Task(kernels.any_or_all if x.dtype.kind == "b" else kernels.extreme, largest=largest)
    return _windowed(task, pool, dict(zip((X, OUT, WINNERS), (x, *results), strict=False)))


def extreme_grad(pool: Pooling, grad: Array, x: Array, dx: Array, largest: bool) -> Prepared:
    return _windowed(Task(kernels.extreme_grad, largest=largest), pool, {OUT: grad, X: x, DX: dx})


def indexed_grad(pool: Pooling, grad: Array, indices: Array, dx: Array) -> Prepared:
    """In small, separate windows, comparing each tap with the index beats a scatter."""
    overlapping = any(window.extent > window.stride for window in pool.windows)
    if overlapping or prod(pool.kernel) > _MOST_COMPARED_TAPS or indices.dtype.kind == "u":
        return scatter(grad, indices, dx, pool.data_axes)
    plan = _windowed(Task(kernels.credit), pool, {OUT: grad, WINNERS: indices, DX: dx})

    def run(grad: Array, indices: Array, dx: Array) -> None:
        try:
            plan.run(grad, indices, dx)
        except _StrayIndexError:
            scatter(grad, indices, dx, pool.data_axes).run(grad, indices, dx)

    return Prepared(run, plan.nbytes)


def average(pool: Pooling, x: Array, out: Array, count_padding: bool) -> Prepared:
    sums = scalar_of(_sum_type(out.dtype, prod(pool.kernel)))
    task = Task(kernels.average, sums=sums, count_padding=count_padding)
    return _windowed(task, pool, {X: x, OUT: out})


def average_grad(pool: Pooling, grad: Array, dx: Array, count_padding: bool) -> Prepared:
    task = Task(kernels.average_grad, count_padding=count_padding)
    return _windowed(task, pool, {OUT: grad, DX: dx})


def im2col(pool: Pooling, x: Array, columns: Array) -> Prepared:
    return _windowed(Task(kernels.im2col), pool, {X: x, OUT: columns})


def col2im(pool: Pooling, columns: Array, dx: Array) -> Prepared:
    return _windowed(Task(kernels.col2im), pool, {OUT: columns, DX: dx})


def gather(x: Array, indices: Array, out: Array, axes: Axes) -> Prepared:
    return _indexed(Task(kernels.gather), axes, {X: x, WINNERS: indices, OUT: out})


def scatter(values: Array, indices: Array, dx: Array, axes: Axes) -> Prepared:
    return _indexed(Task(kernels.scatter), axes, {OUT: values, WINNERS: indices, DX: dx})


def _sum_type(dtype: DType, terms: int) -> DType:
    return np.dtype(np.float64) if terms > _LONGEST_FLOAT32_SUM else arithmetic_type(dtype)


def _windowed(task: Task, pool: Pooling, operands: Arrays) -> Prepared:
    def view(slot: int, array: Array) -> Array:
        if slot == OUT and task.operation in (kernels.im2col, kernels.col2im):
            # Splitting axes never copies, whatever the strides.
            return array.reshape(pool.batch, pool.channels, *pool.kernel, *pool.positions)
        return array.transpose(pool.data_axes)

    overlap = prod(min(-(-w.extent // w.stride), w.kernel, w.output_size) for w in pool.windows)
    return _prepare(task, pool.windows, view, operands, overlap)


def _indexed(task: Task, axes: Axes, operands: Arrays) -> Prepared:
    """A lookup walks over the indices as if each were a window of one tap."""
    walked = [operands[WINNERS], operands[OUT]]
    sizes = operands[WINNERS].transpose(axes).shape[2:]
    flat = all(flat_stride(array.transpose(axes)) is not None for array in walked)
    if flat:
        sizes = (prod(sizes),)

    def view(slot: int, array: Array) -> Array:
        array = array.transpose(axes)
        return array.reshape(*array.shape[:2], *sizes) if slot in (OUT, WINNERS) else array

    # Any number of indices may meet, but those of a pooling seldom do: float32 is enough.
    return _prepare(task, [PoolWindow(size, 1) for size in sizes], view, operands, 2)


def _prepare(
    task: Task,
    space: Sequence[PoolWindow],
    view: View,
    operands: Arrays,
    overlap: int,
) -> Prepared:
    """`view` makes an array (N, C, ...). At most `overlap` terms add up in a cell of a gradient."""

    def views(arrays: Arrays) -> Arrays:
        return {slot: view(slot, array) for slot, array in arrays.items()}

    sample = views(operands)
    wide = None
    if DX in operands:
        sums = _sum_type(operands[DX].dtype, overlap)
        task = task._replace(sums=scalar_of(sums))
        if overlap > 1 and sums.itemsize > sample[DX].real.itemsize:
            wide = sums
    idle = not sample[OUT].size
    whole = wide is None and all(array.dtype.kind != "c" for array in sample.values())
    cells = prod(sample[X if X in sample else DX].shape[2:])

    passes: dict[tuple[int, ...], _Pass] = {}
    for piece, _ in () if idle else _pieces(sample, wide):
        if piece[OUT].shape not in passes:
            passes[piece[OUT].shape] = _Pass(Tiling(task, space, piece))
    only = next(iter(passes.values()), None) if whole else None
    slots = tuple(operands)

    def run(*given: Array) -> None:
        arrays = dict(zip(slots, given, strict=True))
        refused = False
        if only is not None:
            refused = only(arrays)  # a view starts where its array does
        elif not idle:
            for piece, target in _pieces(views(arrays), wide):
                refused |= passes[piece[OUT].shape](piece)
                if target is not None:
                    with np.errstate(over="ignore"):
                        target[...] = piece[DX]
        elif DX in arrays:
            arrays[DX].fill(0)
        if refused:
            check_index_range(arrays[WINNERS], cells)
            raise _StrayIndexError("indices changed while they were being read")

    return Prepared(run, sum(one.program.nbytes for one in passes.values()))


class _Pass:
    """A program on real arrays. It returns whether it refused an index."""

    def __init__(self, tiling: Tiling) -> None:
        self.program = tiling.build()
        self._fills = DX in tiling.arrays and not tiling.clears

    def __call__(self, arrays: Arrays) -> bool:
        if self._fills:
            arrays[DX].fill(0)
        return bool(self.program(*[arrays.get(slot, NOTHING) for slot in range(ARRAYS)]))


def _pieces(arrays: Arrays, wide: DType | None) -> Iterator[tuple[Arrays, Array | None]]:
    """The real arrays of each pass, and where its gradient is then to be rounded to.

    Complex numbers take a pass for each part. A gradient that must be summed in a `wide` type
    is made a few channels at a time.
    """
    split = [slot for slot, array in arrays.items() if array.dtype.kind == "c"]
    for part in ("real", "imag") if split else ("real",):
        real = arrays | {slot: getattr(arrays[slot], part) for slot in split}
        if wide is None:
            yield real, None
            continue
        batch, channels, *sizes = real[DX].shape
        planes = max(_SLAB_CELLS // max(prod(sizes), 1), 1)
        examples = max(planes // channels, 1)
        for n, c in product(range(0, batch, examples), range(0, channels, planes)):
            slab = {slot: array[n : n + examples, c : c + planes] for slot, array in real.items()}
            yield slab | {DX: np.empty_like(slab[DX], wide)}, slab[DX]
