"""Single passes over (batch, channels, *space) arrays: `activation(normalised + residual)`.

Normalisation is `(x - pivot) * scale + shift`, with one of each in a table for every channel. The
pivot is near the mean and exact in the array's type, so a large offset cancels before anything is
rounded. The gradient passes work the activation's input out again, so it need not be kept.
"""

import functools
from typing import Any, Literal

import numpy as np

from convgrad.cpu.kernels import activations
from convgrad.cpu.pointwise.kernels import Formula
from convgrad.cpu.pointwise.sweep import evaluate
from convgrad.geometry import Array
from convgrad.jit.values import Value

Stored = Literal["", "g", "g * scale"]

_PIVOT_SAMPLES = 32
_FURTHEST_PIVOT = 4  # in variances; a squared distance beyond this costs digits


def _powers(x: Value, pivot: Value) -> tuple[Value, ...]:
    centred = x - pivot
    return centred, centred * centred


_POWERS = Formula(_powers, 1, 1, stores=False, sums=2)
_TOTAL = Formula(lambda x: (x,), 1, stores=False, sums=1)


def _function(name: str, x: Value) -> activations.Activation:
    return activations.activation(name, x.type.bits)


@functools.lru_cache(maxsize=256)
def _forward(activation: str, normalises: bool, adds: bool) -> Formula:
    def compute(x: Value, *rest: Value) -> tuple[Value]:
        if normalises:
            pivot, scale, shift = rest[adds:]
            x = (x - pivot) * scale + shift
        return (_function(activation, x).value(x + rest[0] if adds else x),)

    return Formula(compute, 1 + adds, 3 * normalises)


def apply(
    x: Array,
    table: Any = None,
    residual: Array | None = None,
    activation: str = "",
    out: Array | None = None,
) -> Any:
    """`table` has the pivot, the scale and the shift. Any of the three parts may be absent."""
    formula = _forward(activation, table is not None, residual is not None)
    return evaluate(formula, [x] if residual is None else [x, residual], table, out)[0]


@functools.lru_cache(maxsize=256)
def _through(activation: str, sums: bool) -> Formula:
    def compute(x: Value, grad: Value) -> list[Value]:
        return [_function(activation, x).backward(x, grad)] * (1 + sums)

    return Formula(compute, 2, sums=int(sums))


def activation_grad(grad: Array, x: Array, activation: str, sums: bool = False) -> tuple[Any, Any]:
    """`grad` taken through the activation at `x`, and if asked each channel's sum of that."""
    no_lines = np.empty((0, x.shape[1]), x.dtype) if sums else None
    return evaluate(_through(activation, sums), [x, grad], no_lines)


@functools.lru_cache(maxsize=256)
def _sums(activation: str, has_result: bool, stored: Stored) -> Formula:
    def compute(x: Value, grad: Value, *rest: Value) -> list[Value]:
        pivot, scale, shift = rest[has_result:]
        at = rest[0] if has_result else (x - pivot) * scale + shift
        g = _function(activation, x).backward(at, grad)
        return [*{"": [], "g": [g], "g * scale": [g * scale]}[stored], g, g * (x - pivot)]

    return Formula(compute, 2 + has_result, 3, bool(stored), 2)


def gradient_sums(
    grad: Array, x: Array, table: Any, activation: str, y: Array | None = None, stored: Stored = ""
) -> tuple[Any, Any]:
    """What is `stored`, and each channel's sums of `g` and `g * (x - pivot)`.

    `g` is `grad` taken through the activation. After a residual, that needs the result `y`.
    """
    formula = _sums(activation, y is not None, stored)
    return evaluate(formula, [x, grad] if y is None else [x, grad, y], table)


@functools.lru_cache(maxsize=256)
def _backward(activation: str) -> Formula:
    def compute(x: Value, grad: Value, *table: Value) -> tuple[Value]:
        pivot, scale, shift, slope, level = table
        g = _function(activation, x).backward((x - pivot) * scale + shift, grad)
        return (g * scale + ((x - pivot) * slope + level),)

    return Formula(compute, 2, 5)


def input_gradient(
    grad: Array, x: Array, table: Any, activation: str, out: Array | None = None
) -> Any:
    """`g * scale + (x - pivot) * slope + level`; `table` has slope and level after its three."""
    return evaluate(_backward(activation), [x, grad], table, out)[0]


def totals(x: Array, each: bool = False) -> Any:
    """Each channel's sum in float64, for the batch or for `each` example."""
    return evaluate(_TOTAL, [x], np.empty((0, *x.shape[1 - each : 2]), x.dtype))[1][0]


def moments(x: Array, each: bool = False) -> tuple[Array, Array, Array]:
    """Each channel's pivot, its mean's offset from the pivot, and its biased variance."""
    middle = [size // 2 for size in x.shape[2:]]

    def around(estimate: Array) -> tuple[Array, Array, Array]:
        pivot = estimate.astype(x.dtype)
        offset, square = evaluate(_POWERS, [x], pivot[None])[1] * (pivot.size / x.size)
        return pivot, offset, np.maximum(square - offset * offset, 0)

    # One line through the middle: of the batch, or of each example's first axis.
    if each and middle:
        step = -(-x.shape[2] // _PIVOT_SAMPLES)
        sample = np.moveaxis(x[(*[slice(None)] * 2, slice(None, None, step), *middle[1:])], 2, 0)
    else:
        sample = x[None] if each else x[(slice(_PIVOT_SAMPLES), slice(None), *middle)]
    with np.errstate(invalid="ignore", over="ignore"):
        pivot, offset, variance = around(np.add.reduce(sample, 0, np.float64) / len(sample))
        if (offset * offset > _FURTHEST_PIVOT * variance).any():
            return around(pivot + offset)
    return pivot, offset, variance
