"""A constant matrix as a product of sparse ones, and the code that multiplies by it.

Real points come in pairs (p, -p), whose rows or columns differ only in signs, so within a stage
each pair shares the sums of its even and odd terms.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations

import numpy as np

from convgrad.cache import Remembered
from convgrad.geometry import Array
from convgrad.jit.values import Value

Term = tuple[float, Value]


class Matrix:
    """Its stages come in the order in which they are applied. Kernels know it by its identity."""

    def __init__(self, *stages: Array) -> None:
        self._stages, self.dense = stages, reduce(np.matmul, reversed(stages))

    @Remembered
    def transposed(self) -> "Matrix":
        return Matrix(*(stage.T for stage in reversed(self._stages)))

    def times(self, values: list[Value]) -> list[Value]:
        for stage in self._stages:
            values = _multiply(stage.tolist(), values)
        return values


def _folded(matrix: Array) -> tuple[Array, Array]:
    """Two factors. The second takes the sum and the difference of each two inputs whose columns
    differ only in signs, which leaves the first with half of their terms."""
    rest, fold, free = matrix.copy(), np.eye(matrix.shape[1]), np.count_nonzero(matrix, 0) > 1
    sizes = [column.tobytes() for column in abs(matrix.T)]
    for i, j in combinations(range(len(fold)), 2):
        if free[i] and free[j] and sizes[i] == sizes[j]:
            free[i] = free[j] = False
            fold[i, j], fold[j, i], fold[j, j] = 1, 1, -1
            rest[:, i], rest[:, j] = (
                (matrix[:, i] + matrix[:, j]) / 2,
                (matrix[:, i] - matrix[:, j]) / 2,
            )
    return rest[:, rest.any(0)], fold[rest.any(0)]


def butterflies(matrix: Array) -> list[Array]:
    """Stages whose product is the matrix. For a Fourier matrix they are those of an FFT."""
    sides: list[list[Array]] = [[], []]
    for side in sides:
        rest, fold = _folded(matrix)
        while np.count_nonzero(rest) < np.count_nonzero(matrix):
            side.append(fold)
            rest, fold = _folded(matrix := rest)
        matrix = matrix.T
    return [*sides[0], matrix, *(fold.T for fold in reversed(sides[1]))]


def _factored(terms: Sequence[Term]) -> Term:
    """The sum as (scale, value), which takes one multiply-add for each term after the first."""
    (scale, total), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    for factor, value in rest:
        total = total + value * (factor / scale)
    return scale, total


def _dot(terms: Sequence[Term]) -> Value:
    scale, total = _factored(terms)
    return total if scale == 1 else total * scale


def _mirrored(a: Sequence[float], b: Sequence[float]) -> bool:
    return (
        any(a[::2])
        and any(a[1::2])
        and all(y == x * (-1) ** i for i, (x, y) in enumerate(zip(a, b, strict=True)))
    )


def _multiply(matrix: list[list[float]], values: list[Value]) -> list[Value]:
    columns = list(zip(*matrix, strict=True))
    for_even, for_odd = list(values), list(values)
    skipped = set()
    for j in range(len(values) - 1):
        if len(matrix) < len(values) and _mirrored(columns[j], columns[j + 1]):
            for_even[j], for_odd[j] = values[j] + values[j + 1], values[j] - values[j + 1]
            skipped.add(j + 1)
    results: list[Value] = []
    for i, row in enumerate(matrix):
        if i < len(results):
            continue
        inputs = for_odd if i % 2 else for_even
        terms = [(0 if j in skipped else factor, inputs[j]) for j, factor in enumerate(row)]
        if not skipped and i + 1 < len(matrix) and _mirrored(row, matrix[i + 1]):
            even, (scale, odd) = _dot(terms[::2]), _factored(terms[1::2])
            results += [even + odd * scale, even + odd * -scale]
        else:
            results.append(_dot(terms))
    return results
