"""Sizes that are only known when a program is set up.

A program is built once for a layer, by ordinary Python in which each size of a call is a `Symbol`.
Arithmetic on symbols is recorded on a `Tape`, and native code replays that for every later size.
Python's `if` also works on them, and leaves a *guard*: sizes that would have gone the other way get
a program of their own. So `smaller`, `larger` and `where` are for choices that should not.

Everything here takes plain numbers too, and then gives plain numbers.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeAlias

Size: TypeAlias = Any
"""An `int`, a `float` or a `Symbol`."""

LARGEST = 2**62

Code = IntEnum(
    "Code",
    "ADD SUB MUL DIV MIN MAX LESS EQUAL AND OR "
    "REAL_ADD REAL_SUB REAL_MUL REAL_DIV REAL_MIN REAL_MAX REAL_LESS "
    "ROOT TO_REAL TO_WHOLE WHERE LOAD GUARD RESERVE FILL LOOP NEXT OUTER",
    start=0,
)
_CODES: dict[str, int] = {code.name: code.value for code in Code}


def wrapped(number: int) -> int:
    """As in a register. A huge step leads only to padding, and real cells come out right."""
    return number if -LARGEST < number < LARGEST else (number + 2**63) % 2**64 - 2**63


def _arithmetic(
    name: str, on_ints: Callable[[Any, Any], Any], on_reals: Callable[[Any, Any], Any] | None = None
) -> Callable[[Size, Size], Size]:
    whole_code, real_code = _CODES[name], _CODES.get(f"REAL_{name}", -1)
    unit = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}.get(name)
    commutes, vanishes, compares = name in ("ADD", "MUL"), name == "MUL", name == "LESS"
    on_floats = on_reals or on_ints

    # Writing a program is mostly this function, so it makes as few calls as it can.
    def apply(a: Size, b: Size) -> Size:
        if type(a) is not Symbol:
            a, b = (b, a) if commutes else (b.tape.symbol(a), b)
        tape = a.tape
        if type(b) is not Symbol:
            if b == unit and (a.real or not isinstance(b, float)):
                return a
            if vanishes and b == 0:
                return b
            if type(b) is not int or (known := tape.constants.get(b)) is None:
                known = tape.symbol(b)
            b = known
        if is_real := a.real or b.real:
            if real_code < 0:
                raise TypeError(f"{name} takes whole numbers")
            a, b = a if a.real else real(a), b if b.real else real(b)
        key = real_code if is_real else whole_code, a.register, b.register, a.register
        if (found := tape.results.get(key)) is not None and found.register is not None:
            return found
        if a.value is None or b.value is None:
            value = None
        elif is_real:
            value = on_floats(a.value, b.value)
        elif not -LARGEST < (value := on_ints(a.value, b.value)) < LARGEST:
            value = wrapped(value)
        return tape.record(key, value, is_real and not compares)

    return apply


_add, _sub = _arithmetic("ADD", operator.add), _arithmetic("SUB", operator.sub)
_mul = _arithmetic("MUL", operator.mul)
_div = _arithmetic("DIV", lambda a, b: a // max(b, 1), operator.truediv)
_min, _max = _arithmetic("MIN", min), _arithmetic("MAX", max)
_less = _arithmetic("LESS", lambda a, b: int(a < b))
_equal = _arithmetic("EQUAL", lambda a, b: int(a == b))
_and, _or = _arithmetic("AND", operator.and_), _arithmetic("OR", operator.or_)


class Symbol:
    """A 64-bit integer or float in a register. A comparison gives 0 or 1.

    `value` is what it holds for the sizes that the program is being built from. It is None where
    that is not one number: for an address, and within a loop. `//` and `%` need a positive divisor.
    """

    __slots__ = ("real", "register", "tape", "value")
    __array_ufunc__ = None  # NumPy's integers leave the arithmetic to us
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tape: Tape, register: Any, value: Any, real: bool) -> None:
        self.tape, self.register, self.value, self.real = tape, register, value, real

    __add__ = __radd__ = _add
    __mul__ = __rmul__ = _mul
    __and__ = __rand__ = _and
    __or__ = __ror__ = _or
    __sub__, __floordiv__, __lt__ = _sub, _div, _less
    __eq__ = _equal

    def __rsub__(self, other: Size) -> Size:
        return _sub(other, self)

    def __neg__(self) -> Size:
        return _sub(0, self)

    def __abs__(self) -> Size:
        return _max(self, -self)

    def __rfloordiv__(self, other: Size) -> Size:
        return _div(other, self)

    def __mod__(self, other: Size) -> Size:
        return 0 if type(other) is int and other == 1 else self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __truediv__(self, other: Size) -> Size:
        return _div(real(self), other)

    def __rtruediv__(self, other: Size) -> Size:
        return _div(other, real(self))

    def __gt__(self, other: Size) -> Size:
        return _less(other, self)

    def __le__(self, other: Size) -> Size:
        return 1 - _less(other, self)

    def __ge__(self, other: Size) -> Size:
        return 1 - _less(self, other)

    def __ne__(self, other: Size) -> Size:
        return 1 - _equal(self, other)

    def __bool__(self) -> bool:
        return not fixed(self == 0)

    def __repr__(self) -> str:
        return "?" if self.value is None else repr(self.value)


class Tape:
    """Instructions of five numbers: a `Code`, the result's register, and three more registers."""

    def __init__(self) -> None:
        self.registers: list[int] = []  # as they start, with the bits of floats
        self.code: list[int] = []
        self.lists: list[int] = []  # of registers, for instructions that take more than three
        self.constants: dict[object, Symbol] = {}
        self.results: dict[tuple[Any, ...], Symbol] = {}
        self._scope: list[Symbol] = []

    def new(self, value: Any = None, real: bool = False) -> Symbol:
        """A register of its own. Those made first are where a call's sizes are put."""
        self.registers.append(0)
        self._scope.append(symbol := Symbol(self, len(self.registers) - 1, value, real))
        return symbol

    def address(self) -> Symbol:
        """A register that is filled before the tape is replayed, and so outlives any loop."""
        self.registers.append(0)
        return Symbol(self, len(self.registers) - 1, None, False)

    def symbol(self, size: Size) -> Symbol:
        if type(size) is Symbol:
            return size
        is_real = isinstance(size, float)
        key = (size,) if is_real else size
        if (found := self.constants.get(key)) is None:
            value: Any = float(size) if is_real else wrapped(operator.index(size))
            found = self.constants[key] = Symbol(self, len(self.registers), value, is_real)
            bits = struct.unpack("q", struct.pack("d", value))[0] if is_real else value
            self.registers.append(bits)
        return found

    def compute(self, code: int, value: Any, real: bool, a: Symbol, b: Symbol, c: Symbol) -> Symbol:
        """The result of an instruction that has no other effect, so that once is enough."""
        key = code, a.register, b.register, c.register
        found = self.results.get(key)
        return self.record(key, value, real) if found is None or found.register is None else found

    def record(self, key: tuple[Any, ...], value: Any, real: bool) -> Symbol:
        """Add such an instruction. `key` is its code and its operands' registers."""
        found = self.results[key] = Symbol(self, register := len(self.registers), value, real)
        self.registers.append(0)
        self._scope.append(found)
        self.code += key[0], register, key[1], key[2], key[3]
        return found

    def do(self, name: str, *operands: Size) -> Symbol:
        """Record an instruction that has an effect, and return its result."""
        result = self.new()
        registers = [self.symbol(operand).register for operand in operands]
        self.code += _CODES[name], result.register, *(*registers, 0, 0)[:3]
        return result

    def close(self) -> None:
        """Let go of the symbols. They point back here, so only a collection would free them."""
        self.constants, self.results, self._scope = {}, {}, []

    def listed(self, sizes: Sequence[Size]) -> int:
        """Where the sizes' registers start among the lists."""
        start = len(self.lists)
        self.lists += [self.symbol(size).register for size in sizes]
        return start

    @contextmanager
    def loop(self, count: Size) -> Iterator[Symbol]:
        """Repeat what the block records. Its symbols die with it, as it may never have run."""
        end = self.new()
        outer, self._scope = self._scope, []
        index = self.do("LOOP", count, end)
        start = len(self.code)
        yield index
        self.do("NEXT", index, count, start)
        self.registers[end.register] = len(self.code)
        for symbol in self._scope:
            symbol.register = None
        self._scope = outer


def fixed(size: Size) -> Any:
    """The size as a plain number. Calls in which it is another get a program of their own."""
    if type(size) is not Symbol:
        return size
    if size.value is None:
        raise TypeError("this size is not one number, so the program cannot depend on it")
    size.tape.compute(_CODES["GUARD"], None, False, size, size.tape.symbol(size.value), size)
    return size.value


def identity(sizes: Any) -> Any:
    """A key for sizes in nested tuples. On one tape, equal keys mean equal sizes in every call."""
    if isinstance(sizes, tuple):
        return tuple(map(identity, sizes))
    return (Symbol, sizes.register) if type(sizes) is Symbol else sizes


def shown(size: Size) -> Any:
    """The size in the call that the program is being built from: for people, never for a choice."""
    return size.value if type(size) is Symbol else size


def _unary(name: str, size: Symbol, function: Callable[[Any], Any], is_real: bool) -> Symbol:
    value = None if size.value is None else function(size.value)
    return size.tape.compute(_CODES[name], value, is_real, size, size, size)


def real(size: Size) -> Size:
    """The size as a float, as a product that could overflow must be."""
    if type(size) is not Symbol:
        return float(size)
    return size if size.real else _unary("TO_REAL", size, float, True)


def whole(size: Size) -> Size:
    """The whole part of a float that is not negative."""
    size = smaller(real(size), float(LARGEST))
    return _unary("TO_WHOLE", size, int, False) if type(size) is Symbol else int(size)


def root(size: Size) -> Size:
    return _unary("ROOT", real(size), math.sqrt, True) if type(size) is Symbol else math.sqrt(size)


def load(address: Symbol) -> Size:
    """A word of a table."""
    return address.tape.compute(_CODES["LOAD"], None, False, address, address, address)


def smaller(a: Size, b: Size) -> Size:
    return _min(a, b) if type(a) is Symbol or type(b) is Symbol else min(a, b)


def larger(a: Size, b: Size) -> Size:
    return _max(a, b) if type(a) is Symbol or type(b) is Symbol else max(a, b)


def clipped(size: Size, low: Size, high: Size) -> Size:
    """The size within the bounds. If they cross, `low` wins."""
    return larger(smaller(size, high), low)


def where(condition: Size, yes: Size, no: Size) -> Size:
    if type(condition) is not Symbol:
        return yes if condition else no
    tape = condition.tape
    yes, no = tape.symbol(yes), tape.symbol(no)
    if is_real := yes.real or no.real:
        yes, no = real(yes), real(no)
    value = None if condition.value is None else (yes if condition.value else no).value
    return tape.compute(_CODES["WHERE"], value, is_real, condition, yes, no)


def cheapest(costs: Sequence[Size]) -> Size:
    """The position of the first of the lowest costs."""
    best, position = costs[0], 0
    for number, cost in enumerate(costs[1:], 1):
        best, position = smaller(best, cost), where(cost < best, number, position)
    return position


def pieces(total: Size, size: Size) -> Size:
    """How many pieces of `size` cover `total`."""
    return (total + (size - 1)) // size


def round_up(size: Size, unit: Size) -> Size:
    return pieces(size, unit) * unit


def even(total: Size, most: Size, unit: Size = 1) -> Size:
    """The size of equal pieces of about `most` or less, in whole units."""
    count = larger(pieces(total, larger(most, unit)), 1)
    return smaller(round_up(pieces(total, count), unit), total)
