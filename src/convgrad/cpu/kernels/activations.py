"""Activation functions and their derivatives, as kernels compute them.

A name may be followed by numbers, as in "leaky_relu 0.1". NaN gets through every one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convgrad.jit.values import Type, Value, select

# Φ(-x) = exp(-x²/2) t P(t) with t = 1 / (1 + 0.3 x), within 1.6e-7 of itself until it underflows.
_TAIL = (
    *(0.119621865, 0.12087174, 0.09915249, 0.13116257),
    *(-0.05877304, 0.21207127, -0.16062914, 0.036522236),
)
_LN2_HEAD, _LN2_TAIL = 355 / 512, -2.1219444005469058e-4  # a multiple of the head is exact
_FORMATS = {32: (23, 127), 64: (52, 1023)}  # the fraction's bits, and the exponent's bias
# exp(x) for |x| <= ln(2) / 2. The first is a minimax fit, within 1e-7 of itself.
_EXPONENTIAL = {
    32: (1, 0.9999997, 0.4999915, 0.16667637, 0.041897967, 0.0082903085),
    64: tuple(1 / math.factorial(k) for k in range(13)),
}
_CUBIC, _STEEPNESS = 0.044715, math.sqrt(8 / math.pi)


class Activation(NamedTuple):
    value: Callable[[Value], Value]
    backward: Callable[[Value, Value], Value]
    """`backward(x, grad)`. For one that `gates`, the result does as well as `x`."""
    gates: bool = False
    most_bits: int = 64


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split(x: Value) -> tuple[Value, Value]:
    """`exp(-x)` is `exp(rest)` times a power of two, whose exponent has to fit its type."""
    fraction, bias = _FORMATS[x.type.bits]
    # Adding this leaves the nearest whole number, plus the exponent's bias, in the lowest bits.
    magic = 1.5 * 2.0**fraction + bias
    shifted = x * -math.log2(math.e) + magic
    whole = shifted - magic
    rest = (whole * -_LN2_HEAD - x) - whole * _LN2_TAIL
    power = (shifted.view(Type(False, x.type.bits)) << fraction).view(x.type.times(1))
    return rest, power


def _reduced(x: Value) -> tuple[Value, Value]:
    """The same as a factor near 1 and that power."""
    rest, power = _split(x)
    return _polynomial(rest, _EXPONENTIAL[x.type.bits]), power


def _fall(x: Value) -> Value:
    """`exp(-x) - 1` for x >= 0, with all its digits near zero."""
    rest, power = _split(select(x > 40, 40, x))
    series = [1 / math.factorial(k) for k in range(1, 8 if x.type.bits == 32 else 14)]
    return rest * _polynomial(rest, series) * power + (power - 1)


def _decay(x: Value) -> Value:
    """`exp(-x)` for x >= 0. It is zero where it would be denormal, since those are slow."""
    factor, power = _reduced(x)
    return select(x > (_FORMATS[x.type.bits][1] - 7) * math.log(2), 0, factor * power)


def _odds(x: Value) -> Value:
    """`1 + exp(-x)`, which is one over the sigmoid. It is infinite a little early."""
    fraction, bias = _FORMATS[x.type.bits]
    factor, power = _reduced(_clamped(x, -(bias + 1) * math.log(2), fraction))
    return factor * power + 1


def _logistic(x: Value) -> tuple[Value, Value]:
    """The sigmoid and its derivative, with all their digits in both tails."""
    small = _decay(abs(x))
    large = x.type(1) / (small + 1)
    return select(x < 0, small * large, large), small * large * large


def _normal(x: Value) -> tuple[Value, Value]:
    """The normal distribution function, and `exp(-x²/2)`."""
    t, bell = x.type(1) / (abs(x) * 0.3 + 1), _decay(x * x * 0.5)
    tail = bell * t * _polynomial(t, _TAIL)
    return select(x < 0, tail, 1 - tail), bell


def _gelu_backward(x: Value, grad: Value) -> Value:
    share, bell = _normal(x)
    return grad * (x * bell * (1 / math.sqrt(math.tau)) + share)


def _near(x: Value) -> Value:
    """Within the range where the approximate GELU bends, so that a cube stays finite."""
    return _clamped(x, -40, 40)


def _steep(near: Value) -> Value:
    return near * (near * near * (_CUBIC * _STEEPNESS) + _STEEPNESS)


def _gelu_tanh_backward(x: Value, grad: Value) -> Value:
    share, slope = _logistic(_steep(near := _near(x)))
    return grad * (near * slope * (near * near * (3 * _CUBIC * _STEEPNESS) + _STEEPNESS) + share)


def _silu_backward(x: Value, grad: Value) -> Value:
    share = x.type(1) / _odds(x)  # `1 - share` loses digits only where it no longer counts
    return grad * share * (x * (1 - share) + 1)


def _tanh(x: Value) -> Value:
    fall = _fall(abs(x) * 2)
    return select(x < 0, fall, 0 - fall) / (fall + 2)


def _softened(x: Value) -> tuple[Value, Value]:
    """`tanh(softplus(x))` and its derivative, from `exp(x)` as a ratio that cannot overflow."""
    small = _decay(abs(x))
    up, down = select(x < 0, small, 1), select(x < 0, 1, small)
    rise = up * (down * 2 + up)
    share = x.type(1) / (down * down * 2 + rise)
    return rise * share, (down * share) * (down * share) * (up * (up + down) * 4)


def _mish_backward(x: Value, grad: Value) -> Value:
    share, slope = _softened(x)
    return grad * (x * slope + share)


def _elu(alpha: float) -> Activation:
    return Activation(
        lambda x: select(x > 0, x, _fall(abs(x)) * alpha),
        lambda x, grad: select(x > 0, grad, grad * _decay(abs(x)) * alpha),
    )


def _clamped(x: Value, low: float, high: float) -> Value:
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _clamp(low: float, high: float) -> Activation:
    return Activation(
        lambda x: _clamped(x, low, high),
        lambda x, grad: select((x <= low) | (x >= high), 0, grad),
        gates=True,
    )


def _leaky_relu(slope: float) -> Activation:
    return Activation(
        lambda x: select(x > 0, x, x * slope),
        lambda x, grad: select(x > 0, grad, grad * slope),
        gates=slope >= 0,
    )


def _rectified(x: Value, value: Value) -> Value:
    return select(x <= 0, 0, value)


def _ramp(x: Value) -> Value:
    return _clamped(x + 3, 0, 6) / 6


def _hardswish_backward(x: Value, grad: Value) -> Value:
    return select(x <= -3, 0, select(x >= 3, grad, grad * (x / 3 + 0.5)))


_PLAIN = {
    "": Activation(lambda x: x, lambda x, grad: grad, gates=True),
    "relu": Activation(lambda x: _rectified(x, x), _rectified, gates=True),
    "relu6": _clamp(0, 6),
    "sigmoid": Activation(lambda x: x.type(1) / _odds(x), lambda x, grad: grad * _logistic(x)[1]),
    "silu": Activation(lambda x: x / _odds(x), _silu_backward),
    "gelu": Activation(lambda x: x * _normal(x)[0], _gelu_backward, most_bits=32),
    "gelu_tanh": Activation(lambda x: x / _odds(_steep(_near(x))), _gelu_tanh_backward),
    "tanh": Activation(_tanh, lambda x, grad: grad * (_logistic(x * 2)[1] * 4)),
    "mish": Activation(lambda x: x * _softened(x)[0], _mish_backward),
    "hardsigmoid": Activation(_ramp, lambda x, grad: select(abs(x) < 3, grad / 6, 0)),
    "hardswish": Activation(lambda x: x * _ramp(x), _hardswish_backward),
}
_WITH_NUMBERS: dict[str, Callable[..., Activation]] = {
    "clamp": _clamp,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
}


@functools.lru_cache(maxsize=256)
def activation(name: str, bits: int = 32) -> Activation:
    """The function of this name, for floats of so many bits. "" is the identity."""
    word, *numbers = name.split(" ")
    if word not in (_WITH_NUMBERS if numbers else _PLAIN):
        raise ValueError(f"activation must be one of {(*_PLAIN, *_WITH_NUMBERS)[1:]}, not {name!r}")
    found = _WITH_NUMBERS[word](*map(float, numbers)) if numbers else _PLAIN[word]
    if bits > found.most_bits:
        raise ValueError(f"the kernels' {name} is not accurate enough for float{bits}")
    return found
