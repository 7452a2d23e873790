"""From an estimate of a fast algorithm's rounding error to the results that may be wrong.

A result is right if its error is within a tolerance of S, the sum of its terms' magnitudes. So an
estimate of the error gives the S that a result *needs*. Its own magnitude is at most S, and mostly
shows that it has enough. The others are *suspects*, for which witnesses are sought.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from convgrad.jit.values import Type, Value, maximum, select


class Promise(NamedTuple):
    """What the guard holds results to."""

    tolerance: float
    exact_below: float = 0  # if the operands are whole numbers, the S up to which results are too

    @classmethod
    def of(cls, item: int, whole: bool = False) -> "Promise":
        """For results that are summed in numbers of so many bytes."""
        tolerance, digits = (1e-3, 24) if item == 4 else (1e-10, 53)
        return cls(tolerance, 2.0**digits * whole)


def roundoff(kind: Type) -> float:
    return 2.0 ** -(24 if kind.bits == 32 else 53)


def peak(values: Iterable[Value]) -> Value:
    """The largest magnitude in each lane. As integers, NaN is larger than all else."""
    bits = [abs(value).view(Type(False, value.type.bits)) for value in values]
    return reduce(maximum, bits).view(Type(True, bits[0].type.bits))


def higher(a: Value, b: Value) -> Value:
    """The same for two values that are magnitudes already."""
    return maximum(*(each.view(Type(False, a.type.bits)) for each in (a, b))).view(a.type)


def highest(magnitudes: Value) -> Value:
    """The same across the lanes."""
    return magnitudes.folded(higher)


def floored(magnitude: Value) -> Value:
    """Raised so that its rounding error covers underflow, even if denormals are flushed to zero."""
    least = float(np.finfo(f"f{magnitude.type.bits // 8}").tiny) / roundoff(magnitude.type)
    return select((magnitude < least) & (magnitude > 0), least, magnitude)


def is_finite(value: Value) -> Value:
    return abs(value) < float("inf")


def nearest_whole(value: Value) -> Value:
    """For magnitudes below a quarter of those at which the type holds only whole numbers."""
    shift = 0.75 / roundoff(value.type)
    return (value + shift) - shift


class Verdict(NamedTuple):
    need: Value  # NaN if nothing can be trusted
    rounds: Value | None

    @classmethod
    def on(cls, size: Value, promise: Promise) -> "Verdict":
        """For results whose error is at most that of rounding a number of this `size`."""
        noise = floored(size) * roundoff(size.type)
        need = floored(size) * (roundoff(size.type) / promise.tolerance) + (size - size)
        if not promise.exact_below:
            return cls(need, None)
        rounds = noise < 0.25
        return cls(select(rounds, 0, higher(abs(need), noise + promise.exact_below)), rounds)

    def result(self, value: Value) -> Value:
        return value if self.rounds is None else select(self.rounds, nearest_whole(value), value)

    def suspects(self, value: Value) -> Value:
        return ~(abs(value) >= self.need)
