"""A part of the full convolution of two arrays, either of which may serve as the kernel."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np

from convgrad.filters import arrays, integers, linear, sliding
from convgrad.filters.arrays import DType, cast, type_of
from convgrad.filters.borders import Border, Borders, filled
from convgrad.geometry.layout import SPATIAL_LETTERS
from convgrad.ops.convolution import conv_grad_weight
from convgrad.ops.threads import get_num_threads

Parts = Sequence[range | None]
"""The cells wanted along each axis of the full result, or None where the arrays broadcast."""

_LONG = 256  # taps, from which a kernel's length is rounded up
_FEW_LAGS = 256  # results, up to which their defining sums beat an FFT
_HUGE = 1 << 17  # taps, from which one transform of everything can beat transforms of pieces


def convolve(first: Any, second: Any, parts: Parts, dtype: DType, algorithm: str = "auto") -> Any:
    """Convolve with zeros past the edges."""
    axes = [axis for axis, part in enumerate(parts) if part]
    cells = [prod([each.shape[axis] for axis in axes]) for each in (first, second)]
    x, kernel = (first, second) if cells[0] >= cells[1] else (second, first)
    wanted = prod([len(part) for part in parts if part])
    if wanted <= _FEW_LAGS and min(cells) >= _LONG and _are_lags(x, kernel, parts, dtype):
        return _at_lags(x, kernel, parts, dtype)
    is_plain = type(x) is np.ndarray and type(kernel) is np.ndarray and algorithm == "auto"
    if is_plain and min(cells) >= _LONG and _is_finite(x) and _is_finite(kernel):
        is_alike = max(cells) < 16 * min(cells) and wanted > 1024
        if min(cells) >= _HUGE and is_alike and dtype.kind not in "biu":
            return _in_one_transform(x, kernel, parts, dtype)
        kernel = lengthened(kernel, axes)
    return extend_and_convolve(x, kernel, parts, dtype, "zeros", 0, algorithm)


def extend_and_convolve(
    x: Any, kernel: Any, parts: Parts, dtype: DType, mode: str, fill: Any, algorithm: str = "auto"
) -> Any:
    """Convolve with what `mode` puts past the edges of `x`."""
    borders: Borders = tuple(
        [
            part and Border(taps - 1 - part.start, part.stop - size, mode)  # type: ignore[misc]
            for part, size, taps in zip(parts, x.shape, kernel.shape, strict=True)
        ]
    )
    kernel = arrays.flip(kernel, [axis for axis, part in enumerate(parts) if part])
    if fill:
        x, borders = filled(cast(x, dtype), borders, fill)
    if dtype.kind in "biu":
        return integers.correlate(x, kernel, borders, dtype)
    return cast(sliding.correlate(*in_precision(x, kernel, dtype), borders, algorithm), dtype)


def in_precision(x: Any, kernel: Any, dtype: DType) -> tuple[Any, Any]:
    """Make the operands give sums as precise as `dtype`. A real one stays real, to save work."""
    if type(x) is np.ndarray and type(kernel) is np.ndarray and x.dtype == kernel.dtype == dtype:
        return x, kernel
    real = linear.sum_type(dtype, dtype)
    is_read_as_it_is = type(x) is np.ndarray and type(kernel) is np.ndarray
    return x if is_read_as_it_is else linear.widened(x, real), linear.widened(kernel, real)


def _are_lags(x: Any, kernel: Any, parts: Parts, dtype: DType) -> bool:
    """Tell whether one kernel lies wholly within one signal for every wanted cell."""
    sizes = zip(parts, x.shape, kernel.shape, strict=True)
    is_inside = all(part == range(k - 1, n) if part else n == k == 1 for part, n, k in sizes)
    return is_inside and dtype.kind not in "biu" and x.ndim <= len(SPATIAL_LETTERS)


def _at_lags(x: Any, kernel: Any, parts: Parts, dtype: DType) -> Any:
    """A few long sums are a weight gradient, whose one program serves every length of kernel."""
    x, kernel = in_precision(x, arrays.flip(kernel, range(x.ndim)), dtype)
    shape = 1, 1, *[len(part) if part else 1 for part in parts]
    operands = kernel[None, None], arrays.conjugate(x)[None, None]
    return cast(conv_grad_weight(*operands, shape, algorithm="direct")[0, 0], dtype)


def _is_finite(array: Any) -> bool:
    return type_of(array).kind in "biu" or bool(np.isfinite(array).all())


def lengthened(array: Any, axes: Sequence[int]) -> Any:
    """Add zeros up to one of eight lengths in an octave, since a new length is slow to plan."""
    shape = list(array.shape)
    for axis in axes:
        if shape[axis] > 32:
            shape[axis] += -shape[axis] % (1 << shape[axis].bit_length() - 4)
    if tuple(shape) == array.shape:
        return array
    longer = np.zeros(shape, array.dtype)
    longer[tuple(map(slice, array.shape))] = array
    return longer


def _in_one_transform(x: Any, kernel: Any, parts: Parts, dtype: DType) -> Any:
    from scipy import fft

    axes = [axis for axis, part in enumerate(parts) if part]
    is_real = dtype.kind != "c"
    forward, backward = (fft.rfftn, fft.irfftn) if is_real else (fft.fftn, fft.ifftn)
    # What wraps around may land on cells that are not wanted.
    lengths = [
        fft.next_fast_len(max(n + k - 1 - part.start, part.stop, n, k), is_real)
        for part, n, k in zip(parts, x.shape, kernel.shape, strict=True)
        if part
    ]
    work, options = np.promote_types(dtype, np.float32), {"workers": get_num_threads()}
    with ThreadPoolExecutor(min(get_num_threads(), 2)) as pool:  # one line takes just one worker
        first, second = pool.map(
            lambda a: forward(cast(a, work), lengths, axes, **options), (x, kernel)
        )
    y = backward(first * second, lengths, axes, overwrite_x=True, **options)
    crop = tuple([slice(part.start, part.stop) if part else slice(None) for part in parts])
    return y[crop].astype(dtype, order="C")
