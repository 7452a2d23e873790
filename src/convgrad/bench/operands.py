"""The arrays of a step, and the two layouts they are timed in."""

import math

import numpy as np

from convgrad.bench.layer import Layer, Shape
from convgrad.geometry import Array

# A step takes (x, weight, grad) and gives (y, weight gradient, input gradient).
Arrays = tuple[Array, Array, Array]
LAYOUTS = ("first", "last")


def _noise(shape: Shape, dtype: str, period: int) -> Array:
    # Repeating a block is far quicker than drawing every value. Periods are distinct primes,
    # so that no shift by a row, a channel or an example maps an operand onto itself.
    count = min(math.prod(shape), period)
    block = np.random.default_rng(period).standard_normal(count).astype(dtype)
    return np.resize(block, shape)


def make_operands(layer: Layer) -> Arrays:
    """The same channels-first Gaussian operands in every process."""
    return (
        _noise(layer.input_shape, layer.dtype, 262139),
        _noise(layer.weight_shape, layer.dtype, 262133),
        _noise(layer.output_shape, layer.dtype, 262127),
    )


def axis_letters(rank: int, layout: str) -> tuple[str, str]:
    """
    >>> axis_letters(2, "last")
    ('NHWC', 'HWIO')
    """
    space = "TDHW"[-rank:]
    return (f"NC{space}", f"OI{space}") if layout == "first" else (f"N{space}C", f"{space}IO")


def _reorder(arrays: Arrays, source: str, target: str) -> Arrays:
    rank = arrays[0].ndim - 2
    data, weight = (
        [old.index(letter) for letter in new]
        for old, new in zip(axis_letters(rank, source), axis_letters(rank, target), strict=True)
    )
    return arrays[0].transpose(data), arrays[1].transpose(weight), arrays[2].transpose(data)


def to_layout(arrays: Arrays, layout: str) -> Arrays:
    """Contiguous arrays in `layout` from channels-first ones."""
    x, weight, grad = map(np.ascontiguousarray, _reorder(arrays, "first", layout))
    return x, weight, grad


def from_layout(arrays: Arrays, layout: str) -> Arrays:
    """Channels-first views of arrays in `layout`."""
    return _reorder(arrays, layout, "first")


def relative_error(results: Arrays, expected: Arrays) -> float:
    """The largest relative L2 error of the three; infinite for a NaN or a wrong shape."""

    def squares(array: Array) -> float:
        # Not a BLAS norm, whose thread pool would go on spinning into the next timing.
        return float(np.square(array).sum())

    worst = 0.0
    for result, truth in zip(results, expected, strict=True):
        if result.shape != truth.shape:
            return math.inf
        error = math.sqrt(squares(result - truth) / (squares(truth) or 1.0))
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
