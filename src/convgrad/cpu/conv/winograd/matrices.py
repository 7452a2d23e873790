"""The transforms of F(m, r), derived from interpolation points in exact arithmetic.

With n = m + r - 1 products, m results of r taps are

    result = outputs @ ((weights @ w) * (inputs @ x))

and the weight gradient uses the same three matrices with their roles exchanged:

    dw = weights.T @ ((outputs.T @ g) * (inputs @ x))
"""

import functools
from fractions import Fraction
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd.transform import Matrix

# Infinity is always the last point. Points of like size around 1 keep the error low.
_POINTS = {
    1: "",
    4: "0 1 -1",
    5: "2/5 -2/5 4/3 -4/3",
    6: "0 2/3 -2/3 3/2 -3/2",
    7: "2/7 -2/7 5/6 -5/6 7/4 -7/4",
    8: "0 1/2 -1/2 1 -1 2 -2",
}


class Transforms(NamedTuple):
    inputs: Matrix
    weights: Matrix
    outputs: Matrix
    growth: float
    """How much larger the rounding error is than a direct sum's, on Gaussian data."""
    spike: float
    """The most that one large cell or tap grows on its way to a result, if the other operand's
    magnitudes are all 1."""


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients, lowest first, of the product of (x - root)."""
    terms = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *terms], [*terms, Fraction(0)]
        terms = [low - root * high for low, high in zip(raised, kept, strict=True)]
    return terms


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@functools.cache
def transforms(results: int, taps: int) -> Transforms:
    points = [Fraction(point) for point in _POINTS[results + taps - 1].split()]
    inputs, weights, outputs = [], [], []
    for point in points:
        others = [other for other in points if other != point]
        # The sign makes the rows of p and -p mirror each other, which the kernel exploits.
        sign = -1 if point < 0 and len(others) % 2 else 1
        scale = sign * prod(point - other for other in others)
        inputs.append((*(float(sign * term) for term in _polynomial(others)), 0.0))
        weights.append(tuple(float(point**k / scale) for k in range(taps)))
        outputs.append(tuple(float(point**k) for k in range(results)))
    inputs.append(tuple(map(float, _polynomial(points))))
    weights.append((0.0,) * (taps - 1) + (1.0,))
    outputs.append((0.0,) * (results - 1) + (1.0,))
    power = sum(
        prod(sum(x * x for x in row) for row in rows)
        for rows in zip(inputs, weights, outputs, strict=True)
    )
    growth = sqrt(power / (results * taps))
    a, b, g = (np.square(matrix) for matrix in (outputs, inputs, weights))
    spike = sqrt(max((a.T * g.sum(1) @ b).max(), (a.T * b.sum(1) @ g).max()))
    return Transforms(tuple(inputs), tuple(weights), transposed(tuple(outputs)), growth, spike)
