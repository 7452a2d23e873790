"""Convolution of bare signals and images, with the arguments and results of `scipy.signal`.

>>> from convgrad import signal
>>> signal.convolve([1, 2, 3], [1, 1])
array([1, 3, 5, 3])

They take NumPy, Tensor, PyTorch, JAX, Dask and xarray arrays, and pass gradients to both operands.
`mode` says how much of the result is wanted: "full" for all, "same" for the middle with the first
operand's shape, or "valid" for the cells that read no padding.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np

from convgrad.filters import arrays, products, rates
from convgrad.filters.arguments import check_constant, parse_axis, parse_cval
from convgrad.filters.arrays import adopt, cast, promoted, type_of
from convgrad.ops.labels import is_labelled, labelled

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]

_METHODS = {"auto": "auto", "fft": "auto", "direct": "direct"}
_BOUNDARIES = {
    **dict.fromkeys(("fill", "pad"), "zeros"),
    **dict.fromkeys(("wrap", "circular"), "circular"),
    **dict.fromkeys(("symm", "symmetric"), "symmetric"),
}


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Convolve two arrays of the same rank. Integers give exact integers.

    >>> convolve([0.0, 1.0, 0.0], [1.0, 2.0, 3.0], mode="same")
    array([1., 2., 3.])

    `method="direct"` takes the defining sums. "auto" and "fft" take whatever is fastest.
    """
    return _convolve(in1, in2, mode, method, correlates=False)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Cross-correlate two arrays: `convolve` with `in2` flipped and conjugated.

    >>> correlate([1, 2, 4], [-1, 1], mode="valid")
    array([1, 2])
    """
    return _convolve(in1, in2, mode, method, correlates=True)


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """Convolve along some `axes`, by default all, and broadcast along the others.

    >>> fftconvolve([[1, 2], [3, 4]], [[1, 1]], axes=1)
    array([[1., 3., 2.],
           [3., 7., 4.]])

    The result is inexact, and the algorithm is whatever is fastest.
    """
    a, b = _operands(in1, in2)
    if a.ndim and (0 in a.shape or 0 in b.shape):
        return arrays.zeros([0], cast(a, np.dtype(np.float64)))
    live = [n for n in _fft_axes(axes, a.ndim, in1) if a.shape[n] > 1 and b.shape[n] > 1]
    for n, sizes in enumerate(zip(a.shape, b.shape, strict=True)):
        if n not in live and sizes[0] != sizes[1] and 1 not in sizes:
            raise ValueError(
                f"incompatible shapes for in1 and in2: {tuple(a.shape)} and {tuple(b.shape)} do "
                f"not broadcast on axis {n}"
            )
        if mode == "same" and sizes[0] == 1 < sizes[1]:
            b = arrays.along(b, n, slice((sizes[1] - 1) // 2, (sizes[1] + 1) // 2))
    types = [type_of(a), type_of(b)]
    if live:
        types = [promoted(t, np.dtype(float if t.kind in "biu" else np.float32)) for t in types]
    y = products.convolve(a, b, _parts(mode, a.shape, b.shape, live), promoted(*types))
    return _labelled(y, in1, in2)


def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """The same as `fftconvolve`, which already works in blocks where that is faster.

    >>> oaconvolve([1.0, 2.0, 3.0], [1.0, 1.0], mode="valid")
    array([3., 5.])
    """
    return fftconvolve(in1, in2, mode, axes)


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    """Convolve two matrices.

    >>> convolve2d([[1, 2, 3]], [[1, 1]], boundary="wrap")
    array([[4, 3, 5, 4]])

    Past the edges of `in1` lies `fillvalue` ("fill"), its other end ("wrap"), or its mirror image
    with the edge repeated ("symm").
    """
    return _convolve2d(in1, in2, mode, boundary, fillvalue, correlates=False)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    """Cross-correlate two matrices, with the options of `convolve2d`.

    >>> correlate2d([[1, 2, 4]], [[-1, 1]], mode="same", boundary="symm")
    array([[1, 2, 0]])
    """
    return _convolve2d(in1, in2, mode, boundary, fillvalue, correlates=True)


def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: Any = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Any:
    """Put `up - 1` zeros between samples, convolve with `h`, and keep every `down`-th result.

    >>> upfirdn([0.5, 1.0, 0.5], [2.0, 4.0], up=2)
    array([1., 2., 3., 4., 2.])

    `mode` extends the signal: "constant" with `cval`; "symmetric", "reflect", "edge" or "wrap" as
    in `numpy.pad`; "antisymmetric" or "antireflect" with a change of sign; "smooth" along each
    end's slope; or "line" along the line through both ends.
    """
    taps, signal = adopt("h", h), adopt("x", x)
    if taps.ndim != 1 or not taps.shape[0]:
        raise ValueError(f"h must be 1-D with non-zero length, not of shape {tuple(taps.shape)}")
    (up, down), axis = _rates(up, down), parse_axis(axis, signal.ndim, x)
    if (edge := rates.MODES.get(str(mode).lower())) is None:
        raise ValueError(f"mode must be one of {tuple(rates.MODES)}, not {mode!r}")
    wanted = range(0, (signal.shape[axis] - 1) * up + taps.shape[0], down)
    cval = parse_cval(cval, promoted(type_of(signal), type_of(taps)))
    return labelled(rates.resampled(signal, taps, axis, (up, down), wanted, edge, cval), x)


def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: Any = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Any:
    """Change a signal's rate by `up / down`, through a low-pass filter with no delay.

    >>> resample_poly(np.ones(441), 160, 147, padtype="edge").shape
    (480,)

    `window` is what `scipy.signal.firwin` designs the filter with, or a list or array of its taps.
    `padtype` is a mode of `upfirdn`, or the signal's "mean", "median", "minimum" or "maximum".
    """
    signal = adopt("x", x)
    (up, down), axis = _rates(up, down), parse_axis(axis, signal.ndim, x)
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}")
    if padtype not in rates.MODES and padtype not in rates.LEVELS:
        raise ValueError(f"padtype must be one of {(*rates.LEVELS, *rates.MODES)}, not {padtype!r}")
    common, dtype = gcd(up, down), type_of(signal)
    up, down = up // common, down // common
    if up == down:
        return labelled(arrays.copied(signal), x)
    if isinstance(window, list) or (hasattr(window, "ndim") and window.ndim > 0):
        taps = adopt("window", window)
        if taps.ndim != 1 or not taps.shape[0]:
            raise ValueError(f"window must be 1-D and not empty, not of shape {tuple(taps.shape)}")
        taps = cast(taps, np.dtype(float)) * up if type_of(taps).kind in "biu" else taps * up
    else:
        real = float if dtype.kind in "biu" else np.empty(0, dtype).real.dtype
        taps = rates.low_pass(up, down, window, np.dtype(real))
    delay, count = (taps.shape[0] - 1) // 2, -(-signal.shape[axis] * up // down)
    wanted, level = range(delay, delay + count * down, down), None
    if padtype in rates.LEVELS and count:
        level = rates.level_of(signal, axis, padtype)
        signal = signal - level
    edge, cval = rates.MODES.get(padtype, "zeros"), parse_cval(0 if cval is None else cval, dtype)
    y = rates.resampled(signal, taps, axis, (up, down), wanted, edge, cval)
    return labelled(y if level is None else y + level, x)


def _rates(up: Any, down: Any) -> tuple[int, int]:
    for name, rate in (("up", up), ("down", down)):
        if rate != int(rate) or rate < 1:
            raise ValueError(f"{name} must be an integer of at least 1, not {rate!r}")
    return int(up), int(down)


def _operands(in1: Any, in2: Any) -> tuple[Any, Any]:
    a, b = adopt("in1", in1), adopt("in2", in2)
    if a.ndim != b.ndim:
        raise ValueError(
            f"in1 and in2 should have the same dimensionality, but their shapes are "
            f"{tuple(a.shape)} and {tuple(b.shape)}; add axes of length 1 with [None]"
        )
    return a, b


def _labelled(y: Any, in1: Any, in2: Any) -> Any:
    if not y.ndim and type(y) is np.ndarray and not is_labelled(in1):
        return y[()]
    return labelled(y, in1 if is_labelled(in1) else in2)


def _fft_axes(axes: Any, rank: int, given: Any) -> Sequence[int]:
    if axes is None or not rank:
        return range(rank)
    items = list(axes) if np.iterable(axes) and not isinstance(axes, str) else [axes]
    if not items:
        raise ValueError("when provided, axes cannot be empty")
    try:
        numbers = [parse_axis(axis, rank, given) for axis in items]
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers, not {axes!r}") from None
    except np.exceptions.AxisError:
        raise ValueError(f"axes exceeds dimensionality of input: {axes!r} of {rank}") from None
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"all axes must be unique, but they are {axes!r}")
    return numbers


def _parts(
    mode: str, first: Sequence[int], second: Sequence[int], axes: Sequence[int], late: bool = False
) -> list[range | None]:
    """Return what a mode wants of the full result. An even kernel's middle may be `late`."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', not {mode!r}")
    if 0 in first or 0 in second:
        raise ValueError(f"neither array may be empty: the shapes are {first} and {second}")
    parts: list[range | None] = [None] * len(first)
    for axis in axes:
        n, k = first[axis], second[axis]
        if mode == "valid":
            parts[axis] = range(min(n, k) - 1, max(n, k))
        else:
            start = (k - 1 + late) // 2
            parts[axis] = range(n + k - 1) if mode == "full" else range(start, start + n)
    if mode == "valid" and len({first[a] > second[a] for a in axes if first[a] != second[a]}) > 1:
        raise ValueError(
            f"For 'valid' mode, one must be at least as large as the other in every dimension, "
            f"but the shapes are {tuple(first)} and {tuple(second)}"
        )
    return parts


def _reversed(array: Any) -> Any:
    array = arrays.flip(array, range(array.ndim))
    return arrays.conjugate(array)


def _convolve(in1: Any, in2: Any, mode: str, method: str, correlates: bool) -> Any:
    a, b = _operands(in1, in2)
    if method not in _METHODS:
        raise ValueError(f"acceptable method flags are 'auto', 'direct', or 'fft', not {method!r}")
    parts, dtype = _parts(mode, a.shape, b.shape, range(a.ndim)), promoted(type_of(a), type_of(b))
    y = products.convolve(a, _reversed(b) if correlates else b, parts, dtype, _METHODS[method])
    return _labelled(y, in1, in2)


def _convolve2d(
    in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, correlates: bool
) -> Any:
    a, b = adopt("in1", in1), adopt("in2", in2)
    if not a.ndim == b.ndim == 2:
        raise ValueError(
            f"{'correlate2d' if correlates else 'convolve2d'} inputs must both be 2-D arrays, but "
            f"their shapes are {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if boundary not in _BOUNDARIES:
        raise ValueError(
            f"acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' "
            f"(or 'symm'), not {boundary!r}"
        )
    parts, dtype = (
        _parts(mode, a.shape, b.shape, (0, 1), correlates),
        promoted(type_of(a), type_of(b)),
    )
    edge = _BOUNDARIES[boundary]
    fill = _fill(fillvalue, dtype) if edge == "zeros" else 0
    b = _reversed(b) if correlates else b
    if mode == "valid" or (edge == "zeros" and not fill):
        y = products.convolve(a, b, parts, dtype)
    else:
        y = products.extend_and_convolve(a, b, parts, dtype, edge, fill)
    if correlates and mode == "valid" and tuple(a.shape) < tuple(b.shape) and dtype.kind == "c":
        y = arrays.conjugate(y)  # SciPy exchanges the two, and then conjugates the other one
    return _labelled(y, in1, in2)


def _fill(value: Any, dtype: np.dtype[Any]) -> Any:
    if type(value) is int and not value:
        return 0
    check_constant("fillvalue", value)
    if np.asarray(value).size != 1:
        raise ValueError(f"`fillvalue` must be scalar or an array with one element, not {value!r}")
    if np.iscomplexobj(value) and dtype.kind != "c":
        raise ValueError(f"could not cast `fillvalue` directly to the output type {dtype}")
    return np.asarray(value).astype(dtype).item()
