"""Filters for bare images and volumes, with the arguments and results of `scipy.ndimage`.

>>> from convgrad import ndimage
>>> ndimage.convolve1d([2, 8, 0, 4], [1, 3], mode="mirror")
array([14, 24,  4, 12])

They take NumPy, Tensor, PyTorch, JAX, Dask and xarray arrays, and pass gradients to the input, the
weights and `sigma`. The arguments that they share are:

    output: The result's type, or a NumPy array to fill. By default it has the input's type, so
        the results for an integer image are truncated, and wrap around.
    mode: What lies past an edge `a b c`: "reflect" `c b a`, "mirror" `c b`, "nearest" `a a a`,
        "wrap" the other end, or "constant" `cval`.
    origin: How many cells to the left the window is moved.
    axes: The axes to filter, by default all. Those of a DataArray may be given by name.
"""

import operator
import warnings
from typing import Any

import numpy as np

from convgrad.filters import arrays, gaussian, linear, windows
from convgrad.filters.arguments import (
    Output,
    border_of,
    parse_axes,
    parse_axis,
    parse_cval,
    parse_mode,
    per_axis,
    remembered,
)
from convgrad.filters.borders import Border, Borders

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "maximum_filter",
    "minimum_filter",
    "uniform_filter",
]

_KEPT_TAPS = 1024  # a kernel up to this size is recognised by its bytes


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Slide `weights` over `input`, conjugated if complex. Taps of zero are not read.

    >>> correlate([[1.0, 2.0, 4.0]], [[-1.0, 0.0, 1.0]], mode="nearest")
    array([[1., 3., 2.]])
    """
    return _slide(input, weights, output, mode, cval, origin, axes, flips=False)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Slide the flipped `weights` over `input`. Taps of zero are not read.

    >>> convolve([[0.0, 1.0, 0.0]], [[1.0, 2.0, 3.0]])
    array([[1., 2., 3.]])
    """
    return _slide(input, weights, output, mode, cval, origin, axes, flips=True)


def correlate1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Slide a line of `weights` along one axis, conjugated if complex.

    >>> correlate1d([1.0, 2.0, 4.0], [-1.0, 1.0])
    array([0., 1., 2.])
    """
    return _slide(input, weights, output, mode, cval, origin, axis, flips=False, by_line=True)


def convolve1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Slide a flipped line of `weights` along one axis.

    >>> convolve1d([1.0, 2.0, 4.0], [1.0, -1.0])
    array([1., 2., 0.])
    """
    return _slide(input, weights, output, mode, cval, origin, axis, flips=True, by_line=True)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Blur with a Gaussian, or take the derivative of that `order` of the blur.

    >>> gaussian_filter([0.0, 0.0, 1.0, 0.0, 0.0], 0.5).round(3)
    array([0.   , 0.106, 0.787, 0.106, 0.   ])

    `sigma`, `order`, `mode` and `radius` are each one value, or one for each axis. The kernel ends
    `radius` cells from its centre, by default at `truncate` standard deviations. `sigma` may be a
    tensor that needs a gradient; under `jit` or `vmap` it has no value, so give `radius` too.
    """
    x = arrays.adopt("input", input)
    result, axes = Output(output, input, x), parse_axes(axes, x.ndim, input)
    form = x.ndim, arrays.type_of(x), result.dtype, axes
    sweeps = _blurs(*form, cval, truncate, sigma, order, radius, mode)
    for sweep in sweeps:
        x = sweep(x, result.array if sweep is sweeps[-1] else None)
    return result.deliver(x)


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Return the mean of a box around each cell.

    >>> uniform_filter([3.0, 0.0, 6.0, 0.0], 3, mode="constant")
    array([1., 3., 2., 2.])

    `size`, `mode` and `origin` are each one value, or one for each axis.
    """
    x = arrays.adopt("input", input)
    result = Output(output, input, x)
    box = _box(size, origin, mode, parse_axes(axes, x.ndim, input))
    cval = _constant(cval, arrays.type_of(x), [border.mode for border in box.values()])
    return result.deliver(windows.mean(x, box, cval, result.dtype))


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Return the largest cell of a box of this `size`, or under a `footprint`, at each cell.

    >>> maximum_filter([1, 5, 2, 0, 0, 3], 3)
    array([5, 5, 5, 2, 3, 3])

    NaN counts as the largest. A box may have a `mode` for each axis.
    """
    return _extreme(input, size, footprint, output, mode, cval, origin, axes, largest=True)


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Return the smallest cell of a box of this `size`, or under a `footprint`, at each cell.

    >>> minimum_filter([1, 5, 2, 4], footprint=[True, False, True])
    array([1, 1, 4, 2])

    NaN counts as the smallest. A box may have a `mode` for each axis.
    """
    return _extreme(input, size, footprint, output, mode, cval, origin, axes, largest=False)


def _constant(cval: Any, given: Any, modes: list[str]) -> Any:
    return parse_cval(cval, given) if "zeros" in modes else 0


@remembered
def _blurs(
    rank: int, given: Any, result: Any, axes: Any, cval: Any, truncate: Any, *options: Any
) -> list[linear.Sweep]:
    named = zip(("sigma", "order", "radius", "mode"), options, strict=True)
    columns = [per_axis(name, value, len(axes)) for name, value in named]
    bells = [
        each
        for axis, sigma, order, radius, mode in zip(axes, *columns, strict=True)
        if (each := gaussian.bell(axis, sigma, order, radius, parse_mode(mode), truncate))
    ]
    cval = _constant(cval, given, [each.mode for each in bells])
    return gaussian.sweeps(bells, rank, cval, (given, result))


def _spread(name: str, kernel: Any, axes: Any, rank: int) -> Any:
    """Give a kernel the input's rank. As in SciPy, its axes go to `axes` in ascending order."""
    if kernel.ndim != len(axes) or 0 in kernel.shape:
        raise RuntimeError(
            f"{name}.ndim ({kernel.ndim}) must match len(axes) ({len(axes)}), and no axis may be "
            f"empty, but its shape is {tuple(kernel.shape)}; name the axes to filter with axes="
        )
    if kernel.ndim == rank:
        return kernel
    sizes = iter(kernel.shape)
    return kernel.reshape(tuple([next(sizes) if a in axes else 1 for a in range(rank)]))


def _centred(shape: tuple[int, ...], axes: Any, origin: Any, mode: str, flips: bool) -> Borders:
    # With all the axes, SciPy takes the origins in the array's order, whatever that of `axes`.
    axes = axes if len(axes) < len(shape) else range(len(shape))
    origins = zip(axes, per_axis("origin", origin, len(axes)), strict=True)
    borders = {axis: border_of(shape[axis], shift, mode, flips) for axis, shift in origins}
    return tuple(map(borders.get, range(len(shape))))


def _slide(
    input: Any,
    weights: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    flips: bool,
    by_line: bool = False,
) -> Any:
    x, kernel = arrays.adopt("input", input), arrays.adopt("weights", weights)
    result = Output(output, input, x, arrays.type_of(kernel).kind == "c")
    axes = (parse_axis(axes, x.ndim, input),) if by_line else parse_axes(axes, x.ndim, input)
    options = x.ndim, arrays.type_of(x), result.dtype, axes, mode, cval, origin, flips, by_line
    if type(kernel) is np.ndarray and kernel.size <= _KEPT_TAPS:
        sweep = _kept_sweep(kernel.tobytes(), kernel.dtype, kernel.shape, *options)
    else:
        sweep = _sweep(kernel, *options)
    return result.deliver(sweep(x, result.array))


def _sweep(
    kernel: Any,
    rank: int,
    given: Any,
    result: Any,
    axes: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    flips: bool,
    by_line: bool,
) -> linear.Sweep:
    cval = _constant(cval, given, [mode := parse_mode(mode)])
    if by_line and (kernel.ndim != 1 or 0 in kernel.shape):
        raise RuntimeError(f"weights must be 1-D and not empty, not of shape {tuple(kernel.shape)}")
    kernel = _spread("weights", kernel, axes, rank)
    borders = _centred(tuple(kernel.shape), axes, origin, mode, flips)
    kernel = arrays.flip(kernel, axes) if flips else arrays.conjugate(kernel)
    return linear.sweep(kernel, borders, cval, (given, result), by_line)


@remembered
def _kept_sweep(taps: bytes, dtype: Any, shape: Any, *options: Any) -> linear.Sweep:
    return _sweep(np.ndarray(shape, dtype, taps), *options)


@remembered
def _box(size: Any, origin: Any, mode: Any, axes: Any) -> dict[int, Border]:
    named = ("size", size), ("origin", origin), ("mode", mode)
    columns = [per_axis(name, value, len(axes)) for name, value in named]
    return {
        axis: border_of(int(cells), operator.index(shift), parse_mode(edge))
        for axis, cells, shift, edge in zip(axes, *columns, strict=True)
        if cells > 1
    }


def _extreme(
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    largest: bool,
) -> Any:
    if footprint is not None:
        if size is not None:
            warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
        footprint = arrays.known(arrays.adopt("footprint", footprint))
        if footprint is None:
            raise TypeError("footprint must have its values already; pass a NumPy array")
        if not (footprint := footprint != 0).any():
            raise ValueError("an all-zero footprint is not supported")
        size = footprint.shape if footprint.all() else None
    elif size is None:
        raise RuntimeError("no footprint provided; pass size= or footprint=")
    x = arrays.adopt("input", input)
    if arrays.type_of(x).kind == "c":
        raise TypeError("complex numbers have no order; filter abs(input) or input.real")
    result, axes = Output(output, input, x), parse_axes(axes, x.ndim, input)
    if size is not None:
        size = size if footprint is None else per_axis("footprint.shape", size, len(axes))
        box = _box(size, origin, mode, axes)
        cval = _constant(cval, arrays.type_of(x), [border.mode for border in box.values()])
        return result.deliver(windows.extreme(x, box, cval, result.dtype, largest))
    mode, footprint = parse_mode(mode), np.asarray(_spread("footprint", footprint, axes, x.ndim))
    borders = _centred(footprint.shape, axes, origin, mode, False)
    cval = _constant(cval, arrays.type_of(x), [mode])
    box = {axis: border for axis, border in enumerate(borders) if border}
    return result.deliver(windows.extreme_under(x, footprint, box, cval, largest))
