"""Filters that change a signal's rate."""

import functools
from typing import Any

import numpy as np

from convgrad.filters import arrays, linear, sliding
from convgrad.filters.arguments import remembered
from convgrad.filters.arrays import DType, along, cast
from convgrad.filters.borders import LINEAR_MODES, Border, extended
from convgrad.filters.products import in_precision, lengthened
from convgrad.geometry import Array
from convgrad.geometry.window import NUMPY_MODES

MODES = {
    "constant": "zeros",
    **{name: mode for mode, name in NUMPY_MODES.items()},
    **{mode: mode for mode in LINEAR_MODES},
}
LEVELS = ("maximum", "mean", "median", "minimum")
"""What `resample_poly` can take off a signal, to pad the rest with zeros."""

_MOST_TAPS = 2**22
_FEW_TAPS = 32  # in each phase, for each input cell between results; an FFT needs more to gain
_MANY_PHASES, _MOST_PHASES = 32, 1024
_CLIP_CELLS = 1 << 17


@functools.partial(remembered, most=16)
def low_pass(up: int, down: int, window: Any, dtype: DType) -> Array:
    """Design `resample_poly`'s filter, which takes longer than applying it to a short clip."""
    from scipy.signal import firwin

    if (taps := 20 * max(up, down) + 1) > _MOST_TAPS:
        raise ValueError(
            f"resampling by {up}/{down} needs {taps} taps, and the limit is 2**22; "
            f"use a nearby ratio of smaller numbers"
        )
    designed: Array = firwin(taps, 1.0 / max(up, down), window=window).astype(dtype) * up
    return designed


def resampled(
    x: Any, taps: Any, axis: int, rates: tuple[int, int], wanted: range, mode: str, cval: Any
) -> Any:
    """Return the `wanted` cells of the full convolution. `rates` are up and down."""
    up, size = rates[0], x.shape[axis]
    dtype = arrays.promoted(arrays.type_of(x), arrays.type_of(taps), np.dtype(np.float32))
    if not wanted or 0 in x.shape:
        shape = (*x.shape[:axis], len(wanted), *x.shape[axis + 1 :])
        return arrays.zeros(shape, cast(x, dtype))
    before, after = taps.shape[0] - 1 - wanted[0], wanted[-1] - (size - 1) * up
    if cval if mode == "zeros" else up > 1 or mode in LINEAR_MODES:
        cells = max(before, 0) // up, max(after, 0) // up
        x = extended(cast(x, dtype), axis, *cells, mode, cval)
        before, after, mode = before - cells[0] * up, after - cells[1] * up, "zeros"
    # The planner would change its choice with the length, and each change costs a new program.
    is_short = taps.shape[0] <= _FEW_TAPS * up * rates[1] and up <= _MOST_PHASES
    algorithm = "rows" if is_short and arrays.is_on_host(x) else "auto"
    # With many phases, setting up a new length takes longer than filtering a short clip.
    is_plain = type(x) is np.ndarray and type(taps) is np.ndarray
    if is_clip := is_plain and is_short and up >= _MANY_PHASES and x.size <= _CLIP_CELLS:
        x, after = lengthened(x, [axis]), max(after, taps.shape[0] - 1)
    border = Border(before, after, mode, rates[1], up)
    kernel, borders = linear.on_axis(x.ndim, axis, arrays.flip(taps, [0]), border)
    y = sliding.correlate(*in_precision(x, kernel, dtype), borders, algorithm)
    return np.ascontiguousarray(along(y, axis, slice(len(wanted)))) if is_clip else y


def level_of(x: Any, axis: int, name: str) -> Any:
    """Return one of the `LEVELS` of each signal."""
    x = cast(x, linear.DOUBLE) if arrays.type_of(x).kind in "biu" else x
    library, size = arrays.functions(x), x.shape[axis]
    if name == "median" and arrays.is_torch(x):  # its own takes the lower of the middle two
        return x.sort(axis).values.narrow(axis, (size - 1) // 2, 2 - size % 2).mean(axis, True)
    if name == "median" and arrays.is_from("convgrad.autograd", "Tensor", x):
        index = list(np.indices(x.shape, sparse=True))
        index[axis] = along(np.argsort(x.numpy(), axis), axis, [(size - 1) // 2, size // 2])
        return np.mean(x[tuple(index)], axis, keepdims=True)
    names = {"maximum": "max", "minimum": "min"}
    prefix = "a" * (name in names and arrays.is_torch(x))  # its `max` gives the indices too
    return getattr(library, prefix + names.get(name, name))(x, axis, keepdims=True)
