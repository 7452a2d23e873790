"""A Gaussian's taps, and a filter with them along each axis."""

import functools
import operator
from collections.abc import Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.filters import arrays, linear
from convgrad.filters.arrays import DType
from convgrad.filters.borders import Border
from convgrad.filters.linear import SINGLE, Sweep

_LEAST_SIGMA = 1e-15  # SciPy leaves an axis with a smaller one alone
_MOST_RADIUS = 2**21 - 1
# Up to here a whole kernel, which the planner finds to be separable, saves trips to memory.
_MOST_JOINED = 200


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
        # A single tap keeps the result of sigma's kind, with a gradient of zero.
        return None if type(sigma) is float else Bell(axis, sigma * 0 + 1, 0, 0, mode)
    if radius is None:
        if width is None:
            raise ValueError("sigma has no value yet, as under jit or vmap, so pass radius= too")
        radius = int(truncate * float(width) + 0.5)
    if not isinstance(radius, int | np.integer) or radius < 0:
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
        sigma = arrays.cast(sigma, linear.DOUBLE)  # its type must not limit the result's digits
        places = arrays.beside(places, sigma)
    variance = sigma * sigma
    taps = -0.5 / variance * places**2
    taps = arrays.functions(taps).exp(taps)
    lower, taps = 0, taps / taps.sum()
    for n in range(order):  # Hermite's recurrence
        lower, taps = taps, -(taps * places + n * lower) / variance
    return taps


def sweeps(bells: Sequence[Bell], rank: int, cval: Any, types: tuple[DType, DType]) -> list[Sweep]:
    """Plan the passes for an array of this rank. `types` are its own and the result's."""
    lines = [linear.on_axis(rank, b.axis, taps_of(*b[1:4]), b.border) for b in bells]
    cancels, taps = any(b.order for b in bells), prod(2 * b.radius + 1 for b in bells)
    is_fixed = all(type(b.sigma) is float for b in bells)
    is_single = linear.sum_type(*types) == SINGLE and not cancels
    if is_fixed and is_single and not cval and len(bells) > 1 and taps <= _MOST_JOINED:
        kernel = functools.reduce(np.multiply, [line for line, _ in lines]).astype(SINGLE)
        borders = tuple(map({b.axis: b.border for b in bells}.get, range(rank)))
        return [Sweep(kernel, borders, 0, SINGLE, types[1])]
    given = [types[0], *[types[1]] * len(lines)]
    return [
        linear.sweep(*line, cval, (dtype, types[1]), True, cancels)
        for line, dtype in zip(lines, given, strict=False)
    ]
