"""From an estimate of a fast algorithm's rounding error to the results that may be wrong.

A result is right if its error is within a tolerance of S, the sum of its terms' magnitudes. So an
estimate of the error gives the S that a result *needs*. Its own magnitude is at most S, and mostly
shows that it has enough. The others are *suspects*, for which witnesses are sought.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from convgrad.cpu.runtime.driver import FRAME, JOB
from convgrad.jit.control import when
from convgrad.jit.machine import atomic_load, atomic_raise
from convgrad.jit.values import F64, I64, Pointer, Type, Value, maximum, select

_UNDERFLOWS = 1 << 16  # in one result: each product may, and the last transform magnifies that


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


def floored(magnitude: Value, underflows: int = 1) -> Value:
    """Raised so that its rounding error covers underflow, even if denormals are flushed to zero."""
    tiny = float(np.finfo(f"f{magnitude.type.bits // 8}").tiny)
    least = underflows * tiny / roundoff(magnitude.type)
    return select((magnitude < least) & (magnitude > 0), least, magnitude)


def is_finite(value: Value) -> Value:
    return abs(value) < float("inf")


def report_noise(frame: Pointer, largest: Value, size: Value, promise: Promise) -> None:
    """For a part of a weight gradient, whose error is that of rounding the `largest` number.

    The run is noisy if any part's error is over a tenth of the tolerance of the largest `size`.
    """
    need = largest * (10 * roundoff(size.type) / promise.tolerance)
    for k, value in enumerate((need, size.to(F64))):
        word = JOB.read(FRAME.read(frame).job).noise + 8 * k
        with when(value.view(I64) > atomic_load(word)):
            atomic_raise(word, value.view(I64))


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
        raised = floored(size, _UNDERFLOWS)
        noise = raised * roundoff(size.type)
        need = raised * (roundoff(size.type) / promise.tolerance) + (size - size)
        if not promise.exact_below:
            return cls(need, None)
        rounds = noise < 0.25
        return cls(select(rounds, 0, higher(abs(need), noise + promise.exact_below)), rounds)

    def result(self, value: Value) -> Value:
        return value if self.rounds is None else select(self.rounds, nearest_whole(value), value)

    def suspects(self, value: Value) -> Value:
        return ~(abs(value) >= self.need)
