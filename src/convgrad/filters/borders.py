"""What lies past the ends of an axis, in a copy, where an `Op` cannot supply it."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from convgrad.filters.arrays import along, beside, functions, is_dask
from convgrad.geometry import Array
from convgrad.geometry.window import NUMPY_MODES, Window

LINEAR_MODES = ("antisymmetric", "antireflect", "smooth", "line")
"""Those of `upfirdn` whose cells are not copies."""
_MIRRORS = ("symmetric", "reflect", "circular")


class Border(NamedTuple):
    """How a kernel meets one axis. The fields are those of a `Window`."""

    before: int
    after: int
    mode: str = "zeros"
    stride: int = 1
    input_dilation: int = 1

    def outputs(self, size: int, taps: int) -> int:
        padded = (size - 1) * self.input_dilation + 1 + self.before + self.after
        return (padded - taps) // self.stride + 1


Borders = tuple[Border | None, ...]
"""One for each axis. Where there is None, the signal and the kernel broadcast."""


def extended(x: Any, axis: int, before: int, after: int, mode: str, value: Any = 0) -> Any:
    """Return `x` with cells added along an axis. Mode "zeros" adds cells of `value`."""
    size, before, after = x.shape[axis], max(before, 0), max(after, 0)
    if not (before or after):
        return x
    if type(x) is np.ndarray and mode in _MIRRORS and max(before, after) < size:
        return np.concatenate(
            [x[index] for index in _slices(axis, size, before, after, mode)], axis
        )
    ends = np.arange(-before, 0), np.arange(size, size + after)
    first, last = ([_outside(x, axis, at, mode, value)] if len(at) else [] for at in ends)
    return functions(x).concatenate([*first, x, *last], axis)


@functools.lru_cache(maxsize=256)
def _slices(axis: int, size: int, before: int, after: int, mode: str) -> list[tuple[slice, ...]]:
    """Slices are copied several times as fast as listed cells."""
    copies = Window(size, 1, before=before, after=after, mode=mode).copies(
        range(-before, size + after)
    )
    stops = [(first, first + length * step, step) for first, length, step in copies]
    return [(*[slice(None)] * axis, slice(a, b if b >= 0 else None, step)) for a, b, step in stops]


def _outside(x: Any, axis: int, places: Array, mode: str, value: Any) -> Any:
    size = x.shape[axis]

    def column(values: Any) -> Any:
        return beside(np.reshape(values, (-1, *[1] * (x.ndim - axis - 1))), x)

    def cell(index: int) -> Any:
        return along(x, axis, slice(index % size, index % size + 1))

    if mode == "zeros":
        shape = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
        if is_dask(x):
            chunks = (*x.chunks[:axis], -1, *x.chunks[axis + 1 :])
            return sys.modules["dask.array"].full(shape, value, dtype=x.dtype, chunks=chunks)
        if type(x) is np.ndarray:
            return np.full(shape, value, x.dtype)
        return functions(x).broadcast_to(beside(np.array(value), x), shape)
    if mode in NUMPY_MODES:
        return along(x, axis, _copied(places, size, mode))
    if mode == "antisymmetric":
        return along(x, axis, _copied(places, size, "symmetric")) * column(
            1 - places // size % 2 * 2
        )
    if size == 1:
        raise ValueError(f"mode {mode!r} needs a slope, and so at least two samples")
    if mode == "antireflect":  # a mirror about each end's value, which climbs with every period
        turns, ends = places // (size - 1), (cell(0), cell(-1))
        odd = turns % 2
        mirrored = along(x, axis, _copied(places, size, "reflect")) * column(1 - 2 * odd)
        return mirrored + ends[1] * column(turns + odd) - ends[0] * column(turns - odd)
    end, steps = (0, places) if places[0] < 0 else (-1, places - (size - 1))
    if mode == "line":
        return cell(end) + (cell(-1) - cell(0)) / (size - 1) * column(steps)
    return cell(end) + (cell(1) - cell(0) if end == 0 else cell(-1) - cell(-2)) * column(steps)


def _copied(places: Array, size: int, mode: str) -> Array:
    """Return the cell that each place shows."""
    if mode == "replicate" or size == 1:
        return np.full(len(places), 0 if places[0] < 0 else size - 1)
    period = {"circular": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode]
    phase = places % period
    return np.where(phase < size, phase, period - phase - (mode == "symmetric"))


def filled(x: Any, borders: Borders, value: Any) -> tuple[Any, Borders]:
    """Put `value` where the borders have zeros. Return the array and the borders that are left."""
    left = list(borders)
    for axis, border in enumerate(borders):
        if border and border.mode == "zeros":
            x = extended(x, axis, border.before, border.after, "zeros", value)
            left[axis] = border._replace(before=min(border.before, 0), after=min(border.after, 0))
    return x, tuple(left)
