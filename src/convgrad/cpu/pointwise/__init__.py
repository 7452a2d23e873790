"""Fused, threaded passes of ReLU and batch normalisation, on (batch, channels, *space) arrays.

Normalisation is `(x - pivot) * scale + shift`, with one of each for a channel. The pivot is near
the mean and exact in the array's type, so a large offset cancels before anything is rounded.
The gradient passes work out again which cells ReLU let through, so its output need not be kept.
"""

from collections.abc import Sequence

import numpy as np

from convgrad.cpu.pointwise.kernels import Formula
from convgrad.cpu.pointwise.sweep import channel_sums, evaluate
from convgrad.cpu.pointwise.sweep import supports as supports
from convgrad.geometry import Array
from convgrad.jit.values import Value, select

_PIVOT_SAMPLES = 32
_FURTHEST_PIVOT = 4  # in variances; a squared distance beyond this costs digits


def _gate(y: Value, value: Value) -> Value:
    return select(y <= 0, 0, value)  # this way round, NaN gets through


def _powers(x: Value, pivot: Value) -> tuple[Value, ...]:
    centred = x - pivot
    return centred, centred * centred


def _formulas(rectify: bool) -> tuple[Formula, Formula, Formula]:
    def gated(value: Value, x: Value, pivot: Value, scale: Value, shift: Value) -> Value:
        return _gate((x - pivot) * scale + shift, value) if rectify else value

    def forward(x: Value, pivot: Value, scale: Value, shift: Value) -> tuple[Value, ...]:
        y = (x - pivot) * scale + shift
        return (_gate(y, y) if rectify else y,)

    def sums(x: Value, grad: Value, pivot: Value, scale: Value, shift: Value) -> tuple[Value, ...]:
        grad = gated(grad, x, pivot, scale, shift)
        return grad, grad * (x - pivot)

    def backward(x: Value, grad: Value, *table: Value) -> tuple[Value, ...]:
        pivot, scale, shift, slope, level = table
        return (gated(grad, x, pivot, scale, shift) * scale + ((x - pivot) * slope + level),)

    return Formula(forward, 1, 3), Formula(sums, 2, 3), Formula(backward, 2, 5)


# Each is indexed by whether ReLU follows.
_FORWARD, _SUMS, _BACKWARD = zip(_formulas(False), _formulas(True), strict=True)
_POWERS = Formula(_powers, 1, 1)
_RELU = Formula(lambda x: (_gate(x, x),), 1)
_RELU_GRAD = Formula(lambda y, grad: (_gate(y, grad),), 2)


def relu(x: Array) -> Array:
    """Zero in place of the negative cells."""
    return evaluate(_RELU, [x])


def relu_grad(grad: Array, y: Array) -> Array:
    """`grad` where `y`, ReLU's input or output, is positive, and zero elsewhere."""
    return evaluate(_RELU_GRAD, [y, grad])


def moments(x: Array) -> tuple[Array, Array, Array]:
    """Each channel's pivot, its mean's offset from the pivot, and its biased variance."""
    count = x.size // x.shape[1]
    middle = (size // 2 for size in x.shape[2:])
    sample = x[(slice(_PIVOT_SAMPLES), slice(None), *middle)]

    def around(estimate: Array) -> tuple[Array, Array, Array]:
        pivot = estimate.astype(x.dtype)
        offset, square = channel_sums(_POWERS, [x], [pivot]) / count
        return pivot, offset, np.maximum(square - offset * offset, 0)

    with np.errstate(invalid="ignore", over="ignore"):
        pivot, offset, variance = around(sample.sum(0, np.float64) / len(sample))
        if (offset * offset > _FURTHEST_PIVOT * variance).any():
            return around(pivot + offset)
    return pivot, offset, variance


def normalise(x: Array, table: Sequence[Array], rectify: bool) -> Array:
    """Apply `table`, which is (pivot, scale, shift), and then ReLU if `rectify`."""
    return evaluate(_FORWARD[rectify], [x], table)


def gradient_sums(grad: Array, x: Array, table: Sequence[Array], rectify: bool) -> Array:
    """Each channel's sums of `g` and `g * (x - pivot)`, where `g` is `grad` taken through ReLU."""
    return channel_sums(_SUMS[rectify], [x, grad], table)


def input_gradient(grad: Array, x: Array, table: Sequence[Array], rectify: bool) -> Array:
    """`g * scale + (x - pivot) * slope + level`; `table` has slope and level after its three."""
    return evaluate(_BACKWARD[rectify], [x, grad], table)
