"""`scipy.ndimage`'s weighted sums, in the arithmetic that the result's type asks for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from convgrad.filters import arrays, sliding
from convgrad.filters.arrays import DType, cast, type_of
from convgrad.filters.borders import Border, Borders, filled
from convgrad.geometry import Array
from convgrad.geometry.options import BY_LINE, BY_TAP

DOUBLE = np.dtype(np.float64)

_LEAST_TAP = 2.0**-52  # SciPy leaves out smaller ones
_FEW_TAPS = 64  # with more, a fast algorithm may be ahead of leaving out the zeros
_SAFE_GAINS = 1e-30, 1e30  # within which float32 holds all the taps that matter


@functools.lru_cache(maxsize=256)
def sum_type(given: DType, result: DType) -> DType:
    """Return the real type in which an array is summed to give a result."""
    is_exact = np.can_cast(given, np.complex64) or given.itemsize == 2
    is_narrow = result.kind not in "biu" and result.itemsize < (16 if result.kind == "c" else 8)
    return np.dtype(np.float32) if is_exact and is_narrow else DOUBLE


def widened(array: Any, real: DType) -> Any:
    """Convert to a real type, or to the complex type that goes with it."""
    is_complex = type_of(array).kind == "c"
    return cast(array, np.promote_types(real, np.complex64) if is_complex else real)


def on_axis(rank: int, axis: int, taps: Any, border: Border) -> tuple[Any, Borders]:
    """Return a line of taps as a kernel, with its borders."""
    before, after = (1,) * axis, (1,) * (rank - axis - 1)
    borders = (None,) * len(before) + (border,) + (None,) * len(after)
    return taps.reshape((*before, -1, *after)), borders


def correlate(
    x: Any,
    kernel: Any,
    borders: Borders,
    cval: Any,
    dtype: DType,
    by_line: bool = False,
    out: Array | None = None,
) -> Any:
    """Do what `ndimage.correlate` does, or `by_line`, what `correlate1d` does."""
    if 0 in x.shape:
        return x
    if dtype.kind in "biu":
        function = functools.partial(_truncated_sums, borders, cval, by_line)
        return arrays.without_gradient(function, x.shape, x, kernel, dtype)
    real, values = sum_type(type_of(x), dtype), arrays.known(kernel)
    if values is not None and real != DOUBLE and values.dtype.char in "dD":
        gain = abs(values).max()
        real = real if not gain or _SAFE_GAINS[0] < gain < _SAFE_GAINS[1] else DOUBLE
    taps = 0 if by_line or values is None else int(np.count_nonzero(values))
    has_gaps = values is not None and not by_line and taps < values.size
    return weighted(x, widened(kernel, real), borders, cval, real, taps if has_gaps else None, out)


def weighted(
    x: Any,
    kernel: Any,
    borders: Borders,
    cval: Any,
    real: DType,
    taps: int | None = None,
    out: Array | None = None,
) -> Any:
    """Sum in the kernel's precision. If only so many `taps` are not zero, they alone are read."""
    if cval or type(x) is not np.ndarray or type(kernel) is not np.ndarray:
        x = widened(x, real)
    if cval:
        x, borders = filled(x, borders, cval)
    if taps is None or type_of(x).kind in "biu" or not arrays.is_on_host(x):
        return sliding.correlate(x, kernel, borders, out=out)
    if taps > _FEW_TAPS and type(x) is np.ndarray and np.isfinite(x).all():
        return sliding.correlate(x, kernel, borders, out=out)
    return sliding.correlate(x, kernel, borders, BY_TAP, out=out)


def _truncated_sums(
    borders: Borders, cval: Any, by_line: bool, x: Any, kernel: Any, dtype: DType
) -> Any:
    kernel = kernel.astype(DOUBLE, copy=False)
    if not by_line:
        kernel = np.where(abs(kernel) > _LEAST_TAP, kernel, 0.0)
    if cval:
        x, borders = filled(cast(x, DOUBLE), borders, cval)
    stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    return cast(
        sliding.correlate(x, kernel, borders, BY_LINE if by_line else BY_TAP, stored), dtype
    )


def along_axes(
    x: Any,
    lines: Sequence[tuple[int, Any, Border]],
    cval: Any,
    dtype: DType,
    out: Array | None = None,
) -> Any:
    """Apply a line of taps along each of some axes, in turn."""
    for number, (axis, taps, border) in enumerate(lines, 1 - len(lines)):
        kernel, borders = on_axis(x.ndim, axis, taps, border)
        x = correlate(x, kernel, borders, cval, dtype, True, None if number else out)
    return x
