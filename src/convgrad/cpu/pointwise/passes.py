"""Single passes over (batch, channels, *space) arrays: `activation(normalised + residual)`.

Normalisation is `(x - pivot) * scale + shift`, with one of each in a table for every channel. The
pivot is near the mean and exact in the array's type, so a large offset cancels before anything is
rounded. The gradient passes work the activation's input out again, so it need not be kept.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from convgrad.cpu.kernels import activations
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.kernels import Formula
from convgrad.cpu.pointwise.sweep import evaluate
from convgrad.cpu.runtime.tapes import NOW, Host
from convgrad.geometry import Array
from convgrad.jit.values import F64, Value, select

Stored = Literal["", "g", "g * scale"]


def _powers(x: Value, pivot: Value) -> tuple[Value, ...]:
    centred = (x - pivot).to(F64)
    return centred, centred * centred


_POWERS = Formula(_powers, 1, 1, stores=False, sums=2, wide=True)
_TOTAL = Formula(lambda x: (x,), 1, stores=False, sums=1)
_SHIFTED = Formula(lambda x, term: (x + term,), 1, 1)


def _function(name: str, x: Value) -> activations.Activation:
    return activations.activation(name, x.type.bits)


def _is_long(name: str) -> bool:
    return not activations.activation(name).gates


@functools.lru_cache(maxsize=256)
def _forward(activation: str, normalises: bool, adds: bool) -> Formula:
    def compute(x: Value, *rest: Value) -> tuple[Value]:
        if normalises:
            pivot, scale, shift = rest[adds:]
            x = (x - pivot) * scale + shift
        return (_function(activation, x).value(x + rest[0] if adds else x),)

    return Formula(compute, 1 + adds, 3 * normalises, is_long=_is_long(activation))


def apply(
    x: Array,
    table: Any = None,
    residual: Array | None = None,
    activation: str = "",
    out: Array | None = None,
    host: Host = NOW,
) -> Any:
    """`table` has the pivot, the scale and the shift. Any of the three parts may be absent."""
    formula = _forward(activation, table is not None, residual is not None)
    return evaluate(formula, [x] if residual is None else [x, residual], table, out, host)[0]


@functools.lru_cache(maxsize=256)
def _scaled(activation: str) -> Formula:
    def compute(x: Value, factor: Value) -> tuple[Value]:
        return (_function(activation, x).value(x * factor),)

    return Formula(compute, 1, 1, is_long=_is_long(activation))


def scaled(x: Array, factors: Array, activation: str, host: Host = NOW) -> Any:
    """`activation(x * factors)`, with a factor for each channel of each example."""
    return evaluate(_scaled(activation), [x], factors[None], host=host)[0]


def shifted(x: Array, terms: Array, host: Host = NOW) -> Any:
    """With a term for each channel of each example."""
    return evaluate(_SHIFTED, [x], terms[None], host=host)[0]


def prelu(x: Value, slope: Value) -> Value:
    return select(x > 0, x, x * slope)


def _back_sloped(x: Value, grad: Value, slope: Value) -> tuple[Value, Value]:
    return select(x > 0, grad, grad * slope), select(x > 0, 0, grad * x)


_SLOPED = Formula(lambda x, slope: (prelu(x, slope),), 1, 1)
_BACK_SLOPED = Formula(_back_sloped, 2, 1, sums=1)


def sloped(x: Array, table: Array, host: Host = NOW) -> Any:
    """PReLU, with the channels' slopes as the table's one line."""
    return evaluate(_SLOPED, [x], table, host=host)[0]


def sloped_grad(grad: Array, x: Array, table: Array, host: Host = NOW) -> tuple[Any, Any]:
    """The gradients of `x` and, in float64, of the table."""
    return evaluate(_BACK_SLOPED, [x, grad], table, host=host)


@functools.lru_cache(maxsize=256)
def _gated(names: tuple[str, ...], goes_back: bool) -> Formula:
    def compute(x: Value, other: Value, *grad: Value) -> tuple[Value]:
        own, factor = _function(names[0], x), _function(names[1], x).value(other)
        return (own.backward(x, grad[0] * factor) if goes_back else own.value(x) * factor,)

    return Formula(compute, 2 + goes_back, is_long=any(map(_is_long, names)))


def gated(pair: Sequence[Array], names: tuple[str, ...], host: Host = NOW) -> Any:
    """The product of two arrays, each after its activation."""
    return evaluate(_gated(names, False), pair, host=host)[0]


def gated_grad(
    grad: Array, pair: Sequence[Array], names: tuple[str, ...], out: Any = None, host: Host = NOW
) -> Any:
    """The gradient of the first."""
    return evaluate(_gated(names, True), [*pair, grad], None, out, host)[0]


@functools.lru_cache(maxsize=256)
def _through(activation: str, sums: bool) -> Formula:
    def compute(x: Value, grad: Value) -> list[Value]:
        return [_function(activation, x).backward(x, grad)] * (1 + sums)

    return Formula(compute, 2, sums=int(sums))


def activation_grad(
    grad: Array, x: Array, activation: str, sums: bool = False, host: Host = NOW
) -> tuple[Any, Any]:
    """`grad` taken through the activation at `x`, and if asked each channel's sum of that."""
    no_lines = np.empty((0, x.shape[1]), x.dtype) if sums else None
    return evaluate(_through(activation, sums), [x, grad], no_lines, host=host)


@functools.lru_cache(maxsize=256)
def _sums(activation: str, has_result: bool, stored: Stored) -> Formula:
    def compute(x: Value, grad: Value, *rest: Value) -> list[Value]:
        pivot, scale, shift = rest[has_result:]
        at = rest[0] if has_result else (x - pivot) * scale + shift
        g = _function(activation, x).backward(at, grad)
        return [*{"": [], "g": [g], "g * scale": [g * scale]}[stored], g, g * (x - pivot)]

    return Formula(compute, 2 + has_result, 3, bool(stored), 2, is_long=_is_long(activation))


def gradient_sums(
    grad: Array,
    x: Array,
    table: Any,
    activation: str,
    y: Array | None = None,
    stored: Stored = "",
    host: Host = NOW,
) -> tuple[Any, Any]:
    """What is `stored`, and each channel's sums of `g` and `g * (x - pivot)`.

    `g` is `grad` taken through the activation. After a residual, that needs the result `y`.
    """
    formula = _sums(activation, y is not None, stored)
    return evaluate(formula, [x, grad] if y is None else [x, grad, y], table, host=host)


@functools.lru_cache(maxsize=256)
def _backward(activation: str) -> Formula:
    def compute(x: Value, grad: Value, *table: Value) -> tuple[Value]:
        pivot, scale, shift, slope, level = table
        g = _function(activation, x).backward((x - pivot) * scale + shift, grad)
        return (g * scale + ((x - pivot) * slope + level),)

    return Formula(compute, 2, 5, is_long=_is_long(activation))


def input_gradient(
    grad: Array, x: Array, table: Any, activation: str, out: Array | None = None, host: Host = NOW
) -> Any:
    """`g * scale + (x - pivot) * slope + level`; `table` has slope and level after its three."""
    return evaluate(_backward(activation), [x, grad], table, out, host)[0]


def totals(x: Array, each: bool = False, host: Host = NOW) -> Any:
    """Each channel's sum in float64, for the batch or for `each` example."""
    return evaluate(_TOTAL, [x], np.empty((0, *x.shape[1 - each : 2]), x.dtype), host=host)[1][0]


def powers(x: Array, each: bool = False, host: Host = NOW) -> tuple[Array, Array]:
    """A value for each channel, and the sums of the cells' distances from it and of their squares.

    The sums are float64. For float32 cells that leaves digits to spare, so any cell will do.
    """
    around = host.new((1, *x.shape[1 - each : 2]), x.dtype)
    if x.dtype == np.float64:
        assign(host, around, totals(x, each, host), around.size / x.size)
    else:
        assign(host, around, x[slice(None) if each else 0, :, *[0] * (x.ndim - 2)])
    return around[0], evaluate(_POWERS, [x], around, host=host)[1]
