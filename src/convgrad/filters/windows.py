"""The mean, maximum and minimum of a window at every cell, as pooling."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from convgrad.filters import arrays, linear
from convgrad.filters.arrays import DType, cast, type_of
from convgrad.filters.borders import Border, extended
from convgrad.filters.linear import Sweep
from convgrad.filters.sliding import Shape, truncated
from convgrad.geometry import Array
from convgrad.geometry.layout import SPATIAL_LETTERS
from convgrad.geometry.options import AS_MEAN
from convgrad.ops.pooling import avg_pool, max_pool, min_pool

Box = Mapping[int, Border]
"""The axes along which a window has more than one cell."""
Line = tuple[int, int, int, int]
"""An axis, a window's cells along it, and the padding before and after."""

# By the bytes in a sum. With more, pooling's constant time for each cell is ahead of adding them.
_FEW_CELLS = {4: 40, 8: 28}
_MOST_GROWTH = 4
_SMALL_BYTES, _SHORT_RUN = 1 << 17, 3


@lru_cache(maxsize=256)
def _described(shape: Shape, window: tuple[Line, ...]) -> tuple[Shape, Shape, Any, Shape]:
    """Return the view to pool, its window and padding, and the result's shape."""
    lines, first, result = {axis: rest for axis, *rest in window}, min(window)[0], list(shape)
    sizes, pooled = [], []
    for slides, run in groupby(range(first, len(shape)), lines.__contains__):
        axes = list(run)
        sizes += [shape[a] for a in axes] if slides else [prod(shape[a] for a in axes)]
        pooled += [lines[a] for a in axes] if slides else [[1, 0, 0]]
    for axis, cells, before, after in window:
        result[axis] += before + after + 1 - cells
    taps, padding = zip(*((cells, tuple(pads)) for cells, *pads in pooled), strict=True)
    return (prod(shape[:first]), 1, *sizes), taps, padding, tuple(result)


def _pooled(pool: Callable[..., Any], x: Any, *window: Line) -> Any:
    view, taps, padding, shape = _described(tuple(x.shape), window)
    if len(taps) > len(SPATIAL_LETTERS):
        return _pooled(pool, _pooled(pool, x, window[0]), *window[1:])
    return pool(x.reshape(view), taps, stride=1, padding=padding).reshape(shape)


def mean(x: Any, box: Box, cval: Any, dtype: DType) -> Any:
    if not box or 0 in x.shape:
        return x
    real, widest = linear.sum_type(type_of(x), dtype), max([b[0] + b[1] for b in box.values()])
    if _is_short(type_of(x)) and _is_short(dtype) and _holds(type_of(x), cval):
        real = linear.SINGLE  # which holds their sums, and tells a mean from the next whole number
    if widest < _FEW_CELLS[real.itemsize] and dtype.kind != "c":
        for axis, border in box.items():
            x = _summed(x.ndim, axis, border, cval, real, dtype)(x)
        return x
    if dtype.kind in "biu":
        return arrays.without_gradient(partial(_whole_mean, box, cval, dtype), [x], x.shape, dtype)
    for part in _in_parts(x.shape, box):
        x = _pooled_mean(linear.widened(x, real), part, cval)
    return x


def _is_short(dtype: DType) -> bool:
    return dtype.kind in "biu" and dtype.itemsize <= 2


@lru_cache(maxsize=64)
def _summed(rank: int, axis: int, border: Border, cval: Any, real: DType, dtype: DType) -> Sweep:
    cells = border.before + border.after + 1
    kernel, borders = linear.on_axis(rank, axis, np.full(cells, 1 / cells, real), border)
    return Sweep(kernel, borders, cval, real, dtype, AS_MEAN)


def _in_parts(shape: Shape, box: Box) -> list[Box]:
    """Split a box into its axes if the margins of all of them at once would swell the array."""
    growth = prod(1 + (border.before + border.after) / shape[a] for a, border in box.items())
    return [box] if growth <= _MOST_GROWTH else [{axis: border} for axis, border in box.items()]


def _pooled_mean(x: Any, box: Box, cval: Any) -> Any:
    for axis, border in box.items():
        x = extended(x, axis, *border[:3], cval)
    return _pooled(avg_pool, x, *[(a, b.before + b.after + 1, 0, 0) for a, b in box.items()])


def _whole_mean(box: Box, cval: Any, dtype: DType, x: Any) -> Any:
    """Each axis's mean is truncated, as in SciPy. A nudge keeps a whole one from falling short."""
    for axis, border in box.items():
        is_whole = x.dtype.kind in "biu" and _holds(x.dtype, cval)
        y = _pooled_mean(x if is_whole else cast(x, linear.DOUBLE), {axis: border}, cval)
        x = truncated(y * (1 + 2.0**-51) if is_whole else y, dtype)
    return x


def extreme(x: Any, box: Box, cval: Any, dtype: DType, largest: bool) -> Any:
    if not box or 0 in x.shape:
        return x
    if not _holds(type_of(x), cval) or not np.can_cast(type_of(x), dtype):
        for axis, border in box.items():  # SciPy converts after each axis, which may wrap around
            x = x if _holds(type_of(x), cval) else cast(x, linear.DOUBLE)
            x = truncated(_extreme(x, {axis: border}, cval, largest), dtype)
        return x
    for part in _in_parts(x.shape, box):
        x = _extreme(x, part, cval, largest)
    return x


def _holds(dtype: DType, cval: Any) -> bool:
    if not cval or dtype.kind not in "biu":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= cval <= high and not cval % 1)


def _extreme(x: Any, box: Box, cval: Any, largest: bool) -> Any:
    window = []
    for axis, (before, after, mode, *_) in box.items():
        # Two lengths away, every mode has shown all that it has.
        before, after = (min(reach, 2 * x.shape[axis]) for reach in (before, after))
        cells = before + after + 1
        # Pooling ignores padding, which is right where it copies only cells of the same window.
        slack = {"replicate": before + after, "symmetric": 1, "reflect": 0}.get(mode, -1)
        if abs(before - after) > slack:
            x, before, after = extended(x, axis, before, after, mode, cval), 0, 0
        window.append((axis, cells, before, after))
    return _pooled(max_pool if largest else min_pool, x, *window)


@lru_cache(maxsize=32)
def _runs(cells: bytes, size: Shape, axis: int, shape: Shape, short: int) -> dict[int, list[Any]]:
    """For each length, the parts of the array at which a footprint's runs along an axis begin.

    A `short` run is taken cell by cell.
    """
    footprint, found = np.frombuffer(cells, np.int8).reshape(size), defaultdict(list)
    edges = np.diff(np.moveaxis(footprint, axis, -1), prepend=0, append=0)
    starts, stops = np.argwhere(edges > 0).tolist(), np.nonzero(edges < 0)[-1].tolist()
    for (*rest, start), stop in zip(starts, stops, strict=True):
        length = stop - start if stop - start > short else 1
        for first in range(start, stop, length):
            corner = zip([*rest[:axis], first, *rest[axis:]], shape, strict=True)
            found[length].append(tuple([slice(at, at + n) for at, n in corner]))
    return found


def extreme_under(x: Any, footprint: Array, box: Box, cval: Any, largest: bool) -> Any:
    """A footprint is runs of cells along its last axis. Each length of run is pooled once."""
    if 0 in x.shape:
        return x
    shape, last, dtype = tuple(x.shape), max(box), type_of(x)
    if arrays.is_torch(x) and dtype.kind == "u" and dtype.itemsize > 1:  # which it cannot compare
        return arrays.without_gradient(
            lambda a: extreme_under(a, footprint, box, cval, largest), [x], shape, dtype
        )
    cval = truncated(np.array(cval), dtype)  # as SciPy does, but only for a footprint
    for axis, border in box.items():
        x = extended(x, axis, *border[:3], cval)
    library, result = arrays.functions(x), None
    join = library.maximum if largest else library.minimum
    # On a small array, a few more joins cost less than a call to pool.
    is_small = type(x) is np.ndarray and x.nbytes <= _SMALL_BYTES
    cells = footprint.tobytes(), footprint.shape
    for length, parts in _runs(*cells, last, shape, _SHORT_RUN if is_small else 1).items():
        runs = x
        if length > 1:
            runs = _pooled(max_pool if largest else min_pool, x, (last, length, 0, 0))
        for part in map(runs.__getitem__, parts):
            if result is None:
                result = part.copy() if type(part) is np.ndarray else part
            elif type(result) is np.ndarray:
                join(result, part, out=result)
            else:
                result = join(result, part)
    return result
