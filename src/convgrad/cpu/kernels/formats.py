"""Reading any NumPy number format as float32 or float64, and writing results back.

Half precision is converted with integer operations: on processors without instructions for it,
LLVM would call a library that generated code is not linked against.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from convgrad.jit.values import F32, F64, I16, I32, Pointer, Type, Value, select

Filter = Literal["", "finite", "marks"]
"""NaN and infinity may be read as zeros. Or NaN may be read as 1, and finite numbers as `MARK`."""
MARK = 2.0**-25


class Format(NamedTuple):
    kind: str  # NumPy's "b", "i", "u" or "f", or "bfloat"
    size: int
    swapped: bool = False
    filter: Filter = ""

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> Format:
        kind = dtype.kind if dtype.type.__name__ != "bfloat16" else "bfloat"
        return cls(kind, dtype.itemsize, not dtype.isnative)

    @property
    def type(self) -> Type:
        """The language's type for float32 or float64."""
        return F32 if self.size == 4 else F64

    def read(self, address: Pointer, wanted: Type, mask: Value | None = None) -> Value:
        bits = address.load(Type(False, 8 * self.size, wanted.lanes), mask)
        value = self.decode(bits.byteswap() if self.swapped else bits, wanted)
        if self.filter == "marks":
            return select(
                abs(value) < float("inf"), wanted(MARK), select(value.differs(value), 1, value)
            )
        return select(abs(value) < float("inf"), value, 0) if self.filter else value

    def decode(self, bits: Value, wanted: Type) -> Value:
        if self.kind == "b":
            return bits.differs(0).to(wanted, signed=False)
        if self.kind in ("i", "u"):
            return bits.to(wanted, signed=self.kind == "i")
        if self.kind == "bfloat":
            return (bits.to(I32, signed=False) << 16).view(F32).to(wanted)
        return (_from_half(bits) if self.size == 2 else bits.view(self.type)).to(wanted)

    def encode(self, value: Value) -> Value:
        """The bits of a result. Integers are only ever copied."""
        if not value.type.is_float:
            return value
        if self.size > 2:
            return value.to(self.type).view(Type(False, 8 * self.size))
        narrow = _to_bfloat if self.kind == "bfloat" else _to_half
        return narrow(value.to(F32).view(I32)).to(I16)

    def write(self, address: Pointer, value: Value, mask: Value | None = None) -> None:
        address.store(value if value.type.bits == 8 * self.size else self.encode(value), mask)


_REBIAS = (127 - 15) << 23
_INFINITY = 0xFF << 23


def _from_half(half: Value) -> Value:
    bits = half.to(I32, signed=False)
    size = bits & 0x7FFF
    tiny = (size.to(F32) * 2.0**-24).view(I32)
    moved = select(size >= 0x7C00, (size << 13) | _INFINITY, (size << 13) + _REBIAS)
    return (select(size < 0x400, tiny, moved) | ((bits & 0x8000) << 16)).view(F32)


def _round_off(bits: Value, count: int) -> Value:
    """Drop the low bits, rounding to the nearest and ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_half(bits: Value) -> Value:
    size = bits & 0x7FFFFFFF
    # Adding 0.5 leaves a subnormal half, rounded by the hardware, in the sum's low bits.
    tiny = (size.view(F32) + 0.5).view(I32) - (126 << 23)
    half = select(size < _REBIAS + (1 << 23), tiny, _round_off(size - _REBIAS, 13))
    half = select(size >= (127 + 16) << 23, 0x7C00, half)
    return select(size > _INFINITY, 0x7E00, half) | ((bits >> 16) & 0x8000)


def _to_bfloat(bits: Value) -> Value:
    return select((bits & 0x7FFFFFFF) > _INFINITY, 0x7FC0, _round_off(bits, 16))
