"""The transforms of F(m, r), which gives m results of r taps from m + r - 1 cells:

    result = outputs @ ((weights @ w) * (inputs @ x))

The weight gradient uses the same three matrices with their roles exchanged:

    dw = weights.T @ ((outputs.T @ g) * (inputs @ x))

Real points take one product for each cell, but past eight of them the error grows too fast. Points
on the unit circle take half as many again, and a tile of any length stays accurate.
"""

import functools
from fractions import Fraction
from math import cos, prod, sqrt, tau
from typing import NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd.stages import Matrix, butterflies
from convgrad.geometry import Array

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


def products_for(cells: int) -> int:
    return cells if cells in _POINTS else cells * 3 // 2 - 2


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients, lowest first, of the product of (x - root)."""
    terms = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *terms], [*terms, Fraction(0)]
        terms = [low - root * high for low, high in zip(raised, kept, strict=True)]
    return terms


def _on_the_line(results: int, taps: int) -> list[Matrix]:
    """From the cells, the taps and the results to real points, derived in exact arithmetic."""
    points = [Fraction(point) for point in _POINTS[results + taps - 1].split()]
    inputs, weights, outputs = [], [], []
    for point in points:
        others = [other for other in points if other != point]
        # The sign makes the rows of p and -p mirror each other, which the kernel exploits.
        sign = -1 if point < 0 and len(others) % 2 else 1
        scale = sign * prod(point - other for other in others)
        inputs.append([*(sign * term for term in _polynomial(others)), Fraction(0)])
        weights.append([point**k / scale for k in range(taps)])
        outputs.append([point**k for k in range(results)])
    inputs.append(_polynomial(points))
    for rows, count in ((weights, taps), (outputs, results)):
        rows.append([Fraction(k == count - 1) for k in range(count)])
    return [Matrix(np.array(rows, float)) for rows in (inputs, weights, outputs)]


def _fourier(length: int, count: int) -> Array:
    """For the first few cells: each frequency's cosine and sine, and then the two real ones."""
    quarter = [cos(tau * k / length) for k in range(length // 4)]
    half = [*quarter, 0, *(-c for c in quarter[:0:-1])]  # so that equal sizes have equal bits
    turn = np.array([*half, *(-c for c in half)])
    waves = [(f, shift) for f in range(1, length // 2) for shift in (0, length // 4)]
    waves += [(0, 0), (length // 2, 0)]
    return np.array([turn[(f * np.arange(count) - shift) % length] for f, shift in waves])


def _beside(matrix: Array, count: int) -> Array:
    """The same matrix, with so many more values that pass through."""
    wider = np.zeros(np.add(matrix.shape, count))
    wider[:-count, :-count], wider[-count:, -count:] = matrix, np.eye(count)
    return wider


def _on_the_circle(results: int, taps: int) -> list[Matrix]:
    """The same for a circular convolution of all but the two outer cells.

    It is wrong in one term of the first result and one of the last, which two more products mend.
    A complex product takes three real ones, of its factors' shadows on lines 120 degrees apart.
    """
    length = results + taps - 3
    pairs, cell = length // 2 - 1, np.eye(length + 2)
    scales = np.array([*[8 / 3, -1 / 3, -1 / 3] * pairs, 1, 1, length, length]) / length

    def matrix(first: Array, slope: float, factors: Array | float = 1.0) -> Matrix:
        fourier = [_beside(stage, 2) for stage in butterflies(_fourier(length, len(first) - 2))]
        shadows = _beside(np.kron(np.eye(pairs), [[1, 0], [1, slope], [1, -slope]]), 4)
        return Matrix(first, *fourier, shadows * factors)

    def with_ends(count: int) -> Array:
        return np.eye(count)[[*range(count), 0, -1]]

    wrapped = [cell[length], *cell[1:length], cell[0] - cell[length], cell[-1] - cell[1]]
    return [
        matrix(np.array(wrapped), -sqrt(3)),  # a correlation takes the cells' conjugates
        matrix(with_ends(taps), sqrt(3), scales[:, None]),
        matrix(with_ends(results), sqrt(3)),
    ]


@functools.cache
def transforms(results: int, taps: int) -> Transforms:
    way = _on_the_line if results + taps - 1 in _POINTS else _on_the_circle
    inputs, weights, outputs = matrices = way(results, taps)
    b, g, a = (np.square(matrix.dense) for matrix in matrices)
    growth = sqrt((a.sum(1) * b.sum(1) * g.sum(1)).sum() / (results * taps))
    spike = sqrt(max((a.T * g.sum(1) @ b).max(), (a.T * b.sum(1) @ g).max()))
    return Transforms(inputs, weights, outputs.transposed, growth, spike)
