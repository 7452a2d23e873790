"""The mean, maximum and minimum of a window at every cell, as pooling."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from convgrad.filters import arrays, linear
from convgrad.filters.arrays import DType, cast, type_of
from convgrad.filters.borders import Border, extended
from convgrad.filters.sliding import truncated
from convgrad.geometry import Array
from convgrad.ops.pooling import avg_pool, max_pool, min_pool

Box = Mapping[int, Border]
"""The axes along which a window has more than one cell."""


def _pooled(pool: Callable[..., Any], x: Any, window: Mapping[int, tuple[int, int, int]]) -> Any:
    """`window` has the cells, and the padding before and after, along some axes."""
    shape, first = list(x.shape), min(window)
    sizes, lines = [], []
    for slides, run in groupby(range(first, x.ndim), window.__contains__):
        axes = list(run)
        sizes += [shape[a] for a in axes] if slides else [prod(shape[a] for a in axes)]
        lines += [window[a] for a in axes] if slides else [(1, 0, 0)]
    if len(sizes) > 4:
        rest = {axis: line for axis, line in window.items() if axis != first}
        return _pooled(pool, _pooled(pool, x, {first: window[first]}), rest)
    for axis, (cells, before, after) in window.items():
        shape[axis] += before + after + 1 - cells
    x = x.reshape((prod(shape[:first]), 1, *sizes))
    taps, padding = tuple([line[0] for line in lines]), tuple([line[1:] for line in lines])
    return pool(x, taps, stride=1, padding=padding).reshape(tuple(shape))


def mean(x: Any, box: Box, cval: Any, dtype: DType) -> Any:
    if not box or 0 in x.shape:
        return x
    if dtype.kind in "biu":
        return arrays.without_gradient(partial(_whole_mean, box, cval, dtype), [x], x.shape, dtype)
    return _mean(linear.widened(x, linear.sum_type(type_of(x), dtype)), box, cval)


def _mean(x: Any, box: Box, cval: Any) -> Any:
    for axis, border in box.items():
        x = extended(x, axis, *border[:3], cval)
    return _pooled(avg_pool, x, {a: (b.before + b.after + 1, 0, 0) for a, b in box.items()})


def _whole_mean(box: Box, cval: Any, dtype: DType, x: Any) -> Any:
    """Each axis's mean is truncated, as in SciPy."""
    for axis, border in box.items():
        is_whole = x.dtype.kind in "biu" and not cval % 1
        y = _mean(cast(x, linear.DOUBLE) if cval or not is_whole else x, {axis: border}, cval)
        if is_whole:  # so the sum is whole too, whatever the division did to it
            cells = border.before + border.after + 1
            y = np.rint(y * cells) / cells
        x = truncated(y, dtype)
    return x


def extreme(x: Any, box: Box, cval: Any, dtype: DType, largest: bool) -> Any:
    if not box or 0 in x.shape:
        return x
    if not _holds(type_of(x), cval) or not np.can_cast(type_of(x), dtype):
        for axis, border in box.items():  # SciPy converts after each axis, which may wrap around
            x = x if _holds(type_of(x), cval) else cast(x, linear.DOUBLE)
            x = truncated(_extreme(x, {axis: border}, cval, largest), dtype)
        return x
    return _extreme(x, box, cval, largest)


def _holds(dtype: DType, cval: Any) -> bool:
    if dtype.kind not in "biu":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= cval <= high and not cval % 1)


def _extreme(x: Any, box: Box, cval: Any, largest: bool) -> Any:
    window = {}
    for axis, (before, after, mode, *_) in box.items():
        # Two lengths away, every mode has shown all that it has.
        before, after = (min(reach, 2 * x.shape[axis]) for reach in (before, after))
        window[axis] = before + after + 1, before, after
        # Pooling ignores padding, which is right where it copies only cells of the same window.
        slack = {"replicate": before + after, "symmetric": 1, "reflect": 0}.get(mode, -1)
        if abs(before - after) > slack:
            x, window[axis] = extended(x, axis, before, after, mode, cval), (window[axis][0], 0, 0)
    return _pooled(max_pool if largest else min_pool, x, window)


def extreme_under(x: Any, footprint: Array, box: Box, cval: Any, largest: bool) -> Any:
    """A footprint is runs of cells along its last axis. Each length of run is pooled once."""
    if 0 in x.shape:
        return x
    shape, last = tuple(x.shape), max(box)
    cval = truncated(np.array(cval), type_of(x))  # as SciPy does, but only for a footprint
    for axis, border in box.items():
        x = extended(x, axis, *border[:3], cval)
    edges = np.diff(np.moveaxis(footprint, last, -1).astype(np.int8), prepend=0, append=0)
    starts, stops = np.argwhere(edges > 0), np.argwhere(edges < 0)
    lengths, result = stops[:, -1] - starts[:, -1], None
    library = arrays.functions(x)
    join = library.maximum if largest else library.minimum
    for length in map(int, np.unique(lengths)):
        runs = x
        if length > 1:
            runs = _pooled(max_pool if largest else min_pool, x, {last: (length, 0, 0)})
        for *corner, start in starts[lengths == length].tolist():
            corner.insert(last, start)
            part = runs[tuple([slice(at, at + n) for at, n in zip(corner, shape, strict=True)])]
            if result is None:
                result = part.copy() if type(part) is np.ndarray else part
            elif type(result) is np.ndarray:
                join(result, part, out=result)
            else:
                result = join(result, part)
    return result
