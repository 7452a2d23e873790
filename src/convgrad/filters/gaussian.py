"""A Gaussian's taps, and a filter with them along each axis."""

import functools
import numbers
import operator
from collections.abc import Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.filters import arrays, linear
from convgrad.filters.arrays import DType
from convgrad.filters.borders import Border, Borders
from convgrad.geometry import Array

_LEAST_SIGMA = 1e-15  # SciPy leaves an axis with a smaller one alone
_MOST_RADIUS = 2**21 - 1
# Up to here a whole kernel, which the planner finds to be separable, saves trips to memory.
_MOST_JOINED = 1 << 12


class Bell(NamedTuple):
    axis: int
    sigma: Any  # a float, or an array that may want a gradient
    order: int
    radius: int
    mode: str

    @property
    def border(self) -> Border:
        return Border(self.radius, self.radius, self.mode)


def bell(axis: int, sigma: Any, order: Any, radius: Any, mode: str, truncate: float) -> Bell | None:
    """Check one axis's arguments. Return None if it is not filtered."""
    width = sigma
    if not isinstance(sigma, float | int):
        sigma = arrays.adopt("sigma", sigma)
        if sigma.ndim or arrays.type_of(sigma).kind == "c":
            raise TypeError(f"sigma must be one real number for each axis, not {sigma!r}")
        width = arrays.known(sigma)
    if type(sigma) is np.ndarray or width is sigma:
        sigma = width = float(sigma)
    if width is not None and not isfinite(width):
        raise ValueError(f"sigma must be finite, not {width}")
    if width is not None and width <= _LEAST_SIGMA:
        return None
    if radius is None:
        if width is None:
            raise ValueError("sigma has no value yet, as under jit or vmap, so pass radius= too")
        radius = int(truncate * float(width) + 0.5)
    if not (type(radius) is int or isinstance(radius, numbers.Integral)) or radius < 0:
        raise ValueError(f"radius must be a nonnegative integer, not {radius!r}")
    if radius > _MOST_RADIUS:
        raise ValueError(f"the radius {radius} is too large: the limit is {_MOST_RADIUS}")
    if (order := operator.index(order)) < 0:
        raise ValueError(f"order must be non-negative, not {order}")
    return Bell(axis, sigma, order, int(radius), mode)


def taps_of(sigma: Any, order: int, radius: int) -> Any:
    """Sample the derivative of a bell whose samples add up to one, as taps to correlate with."""
    places = np.arange(radius, -radius - 1, -1.0)
    if type(sigma) is not float:
        sigma = sigma * 1.0
        places = arrays.beside(places, sigma)
    variance = sigma * sigma
    taps = -0.5 / variance * places**2
    taps = arrays.functions(taps).exp(taps)
    lower, taps = 0, taps / taps.sum()
    for n in range(order):  # Hermite's recurrence
        lower, taps = taps, -(taps * places + n * lower) / variance
    return taps


@functools.lru_cache(maxsize=64)
def _joined(bells: tuple[Bell, ...], rank: int, real: DType) -> tuple[Array, Borders]:
    kernel, borders = np.ones([1] * rank), dict.fromkeys(range(rank))
    for each in bells:
        line, _ = linear.on_axis(rank, each.axis, taps_of(*each[1:4]), each.border)
        kernel, borders[each.axis] = kernel * line, each.border
    return kernel.astype(real), tuple(borders.values())


def blur(x: Any, bells: Sequence[Bell], cval: Any, dtype: DType, out: Array | None) -> Any:
    is_fixed = all(type(each.sigma) is float for each in bells)
    if is_fixed and 0 < len(bells) <= 4 and dtype.kind not in "biu" and not cval and all(x.shape):
        if prod(2 * each.radius + 1 for each in bells) <= _MOST_JOINED:
            real = linear.sum_type(arrays.type_of(x), dtype)
            return linear.weighted(x, *_joined(tuple(bells), x.ndim, real), 0, real, out=out)
    lines = [(each.axis, taps_of(*each[1:4]), each.border) for each in bells]
    return linear.along_axes(x, lines, cval, dtype, out)
