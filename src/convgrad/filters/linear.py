"""`scipy.ndimage`'s weighted sums, in the arithmetic that the result's type asks for."""

import functools
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.filters import arrays, sliding
from convgrad.filters.arrays import DType, cast, type_of
from convgrad.filters.borders import Border, Borders, filled
from convgrad.geometry import Array
from convgrad.geometry.options import BY_LINE, BY_TAP

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

_LEAST_TAP = 2.0**-52  # SciPy leaves out smaller ones
_FEW_TAPS = 96  # with more, a fast algorithm may be ahead of ordered sums
_SAFE_GAINS = 1e-30, 1e30  # within which float32 holds all the taps that matter


@functools.lru_cache(maxsize=256)
def sum_type(given: DType, result: DType) -> DType:
    """Return the real type in which an array is summed to give a result."""
    is_exact = np.can_cast(given, np.complex64) or given.itemsize == 2
    is_narrow = result.kind not in "biu" and result.itemsize < (16 if result.kind == "c" else 8)
    return SINGLE if is_exact and is_narrow else DOUBLE


def widened(array: Any, real: DType) -> Any:
    """Convert to a real type, or to the complex type that goes with it."""
    is_complex = type_of(array).kind == "c"
    return cast(array, np.promote_types(real, np.complex64) if is_complex else real)


def on_axis(rank: int, axis: int, taps: Any, border: Border) -> tuple[Any, Borders]:
    """Return a line of taps as a kernel, with its borders."""
    before, after = (1,) * axis, (1,) * (rank - axis - 1)
    borders = (None,) * len(before) + (border,) + (None,) * len(after)
    return taps.reshape((*before, -1, *after)), borders


class Sweep(NamedTuple):
    """One kernel's pass over an array. It holds nothing about the array's shape."""

    kernel: Any  # of the type `real`, or the complex one that goes with it
    borders: Borders
    cval: Any
    real: DType
    result: DType
    algorithm: str = "auto"
    is_large: bool = False  # its order is only there to keep NaN from its zero taps

    def __call__(self, x: Any, out: Array | None = None) -> Any:
        if 0 in x.shape:
            return x
        is_plain = type(x) is np.ndarray and type(self.kernel) is np.ndarray
        if self.result.kind in "biu":
            return arrays.without_gradient(self._truncated, (x, self.kernel), x.shape, self.result)
        algorithm, borders = self.algorithm, self.borders
        if self.cval or not is_plain:
            x = widened(x, self.real)
            algorithm = algorithm if arrays.is_on_host(x) else "auto"
        if self.cval:
            x, borders = filled(x, borders, self.cval)
        if self.is_large and is_plain and np.isfinite(x).all():
            algorithm = "auto"
        rounds = algorithm == BY_LINE and self.result == SINGLE
        stored = SINGLE if rounds else None
        y = sliding.correlate(x, self.kernel, borders, algorithm, stored, out)
        return cast(y, self.result) if self.result.kind == "c" else y  # after each axis, as SciPy

    def _truncated(self, x: Any, kernel: Any) -> Any:
        borders, dtype = self.borders, self.result
        if self.algorithm == BY_TAP:
            kernel = np.where(abs(kernel) > _LEAST_TAP, kernel, 0.0)
        if self.cval:
            x, borders = filled(cast(x, DOUBLE), borders, self.cval)
        stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype
        return cast(sliding.correlate(x, kernel, borders, self.algorithm, stored), dtype)


def sweep(
    kernel: Any,
    borders: Borders,
    cval: Any,
    types: tuple[DType, DType],
    by_line: bool,
    cancels: bool = False,
) -> Sweep:
    """Plan what `ndimage.correlate` does, or `by_line`, what `correlate1d` does.

    `types` are those of the array and the result. A kernel that `cancels` is summed in float64.
    """
    given, result = types
    real, order = DOUBLE if cancels else sum_type(given, result), BY_LINE if by_line else BY_TAP
    if result.kind in "biu":
        return Sweep(cast(kernel, DOUBLE), borders, cval, DOUBLE, result, order)
    values, is_large = arrays.known(kernel), False
    if real is SINGLE and values is not None and values.dtype.char in "dD":
        gain = abs(values).max()
        real = SINGLE if not gain or _SAFE_GAINS[0] < gain < _SAFE_GAINS[1] else DOUBLE
    if by_line:
        is_ordered = real is DOUBLE and result.kind != "c" and prod(kernel.shape) <= _FEW_TAPS
    elif is_ordered := values is not None and given.kind not in "biu":
        taps = np.count_nonzero(values)
        is_ordered, is_large = bool(taps < np.size(values)), bool(taps > _FEW_TAPS)
    algorithm = order if is_ordered else "auto"
    return Sweep(
        widened(kernel, real), borders, cval, real, result, algorithm, is_ordered and is_large
    )
