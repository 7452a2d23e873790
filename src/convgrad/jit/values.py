"""Numbers, vectors and pointers of the kernel language. Using one emits an instruction."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from convgrad.jit.function import FLOAT_FLAGS, current


class Type(NamedTuple):
    is_float: bool
    bits: int
    lanes: int = 1

    @functools.cache  # noqa: B019  # There are few types, and kernels are written on every start.
    def __str__(self) -> str:
        scalar = {32: "float", 64: "double"}[self.bits] if self.is_float else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    @property
    def size(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def suffix(self) -> str:
        """As it is spelled in the name of an intrinsic."""
        return f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.is_float else 'i'}{self.bits}"

    def times(self, lanes: int) -> Type:
        return Type(self.is_float, self.bits, lanes)

    def __call__(self, number: Number) -> Value:
        """A constant of this type, or a scalar value repeated in every lane."""
        if isinstance(number, Value):
            return number if number.type.lanes == self.lanes else number.splat(self.lanes)
        if self.is_float:
            code = "f" if self.bits == 32 else "d"
            rounded = struct.unpack(code, struct.pack(code, number))[0]
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(number))
        if self.lanes > 1:
            text = "<" + ", ".join([f"{self.times(1)} {text}"] * self.lanes) + ">"
        return Value(self, text)


BOOL, I16, I32, I64 = (Type(False, bits) for bits in (1, 16, 32, 64))
F32, F64 = Type(True, 32), Type(True, 64)


def _arithmetic(on_ints: str, on_floats: str = "") -> Callable[[Value, Number], Value]:
    def operator(self: Value, other: Number) -> Value:
        name = on_floats if self.type.is_float else on_ints
        if not name:
            raise TypeError(f"{on_ints or on_floats} does not apply to {self.type}")
        if self.type.is_float:
            name += f" {FLOAT_FLAGS}"
        return emit(self.type, f"{name} {self}, {self.type(other).name}")

    return operator


def _comparison(on_ints: str, on_floats: str) -> Callable[[Value, Number], Value]:
    def operator(self: Value, other: Number) -> Value:
        name = f"fcmp {on_floats}" if self.type.is_float else f"icmp {on_ints}"
        return emit(BOOL.times(self.type.lanes), f"{name} {self}, {self.type(other).name}")

    return operator


class Value:
    """A run-time number or vector. `//` and `%` round towards zero, and `>>` is unsigned."""

    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is only known at run time: use `with when(...)`")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("sdiv")
    __mod__ = _arithmetic("srem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")
    below = _comparison("ult", "olt")  # for an integer: also not negative

    def __rsub__(self, other: float) -> Value:
        return self.type(other) - self

    def __invert__(self) -> Value:
        return emit(self.type, f"xor {self}, {self.type(-1).name}")

    def __getitem__(self, lane: int) -> Value:
        if self.type.lanes == 1:
            return self
        return emit(self.type.times(1), f"extractelement {self}, i32 {lane}")

    def splat(self, lanes: int) -> Value:
        kind = self.type.times(lanes)
        first = emit(kind, f"insertelement {kind} poison, {self}, i32 0")
        return shuffle(first, first, [0] * lanes)

    def to(self, scalar: Type, signed: bool = True) -> Value:
        """Each lane as the nearest value of another type. A float to an integer rounds to zero."""
        old, new = self.type, scalar.times(self.type.lanes)
        if old == new:
            return self
        if old.is_float:
            cast = "fptosi" if not new.is_float else "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            cast = "sitofp" if signed else "uitofp"
        else:
            cast = "trunc" if new.bits < old.bits else "sext" if signed else "zext"
        return emit(new, f"{cast} {self} to {new}")

    def view(self, scalar: Type) -> Value:
        """The same bits read as another type of the same width."""
        new = scalar.times(self.type.lanes)
        return emit(new, f"bitcast {self} to {new}")

    def _intrinsic(self, name: str) -> Value:
        kind = self.type
        name = f"@llvm.{name}.{kind.suffix}"
        current().declarations.add(f"declare {kind} {name}({kind})")
        return emit(kind, f"call {kind} {name}({self})")

    def byteswap(self) -> Value:
        return self._intrinsic("bswap")

    def root(self) -> Value:
        return self._intrinsic("sqrt")

    def __abs__(self) -> Value:
        return self._intrinsic("fabs")

    def folded(self, join: Callable[[Value, Value], Value]) -> Value:
        """The lanes joined into one, by halves."""
        half = self.type.lanes // 2
        if half <= 1:
            return join(self[0], self[1]) if half else self
        return join(*(shuffle(self, self, range(at, at + half)) for at in (0, half))).folded(join)

    def sum(self) -> Value:
        return self.folded(Value.__add__)

    def bits(self) -> Value:
        """A number with a bit for each lane of a condition."""
        packed = Type(False, self.type.lanes)
        return emit(packed, f"bitcast {self} to {packed}").to(I64, signed=False)

    def as_lanes(self, lanes: int) -> Value:
        """The reverse of `bits`."""
        # Without mask registers, LLVM would take a cast apart bit by bit.
        word = I32 if lanes <= 32 else I64
        bits = concatenate([word(1) << lane for lane in range(lanes)])
        return (bits & bits.type(self.to(word))).differs(0)

    def count_bits(self) -> Value:
        return self._intrinsic("ctpop")

    def lowest_bit(self) -> Value:
        """The position of the lowest bit that is set."""
        return (~self & (self - 1)).count_bits()


Number = Value | float


class Variable(Value):
    """A value that can change in a loop or branch. Each use reads its current content."""

    def __init__(self, first: Value | int) -> None:
        first = first if isinstance(first, Value) else I64(first)
        super().__init__(first.type, current().slot(str(first.type)))
        self.set(first)

    @property
    def name(self) -> str:
        return current().let(f"load {self.type}, ptr {self._name}")

    def get(self) -> Value:
        return Value(self.type, self.name)

    def set(self, value: Number) -> None:
        current().do(f"store {self.type(value)}, ptr {self._name}")

    def add(self, value: Number) -> None:
        self.set(self + value)


class Pointer:
    """An address. `p + n` moves by bytes, as strides do; `p[i]` is the i-th element."""

    def __init__(self, name: str, element: Type = I64) -> None:
        self.name = name
        self.element = element

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @classmethod
    def at(cls, address: Value, element: Type = I64) -> Pointer:
        return cls(current().let(f"inttoptr {address} to ptr"), element)

    @property
    def address(self) -> Value:
        return emit(I64, f"ptrtoint {self} to i64")

    def __add__(self, offset: Value | int) -> Pointer:
        step = f"i64 {offset}" if type(offset) is int else I64(offset)
        return Pointer(current().let(f"getelementptr i8, ptr {self.name}, {step}"), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index * self.element.size).load(self.element)

    def __setitem__(self, index: Value | int, value: Number) -> None:
        (self + index * self.element.size).store(self.element(value))

    def load(self, type: Type, mask: Value | None = None) -> Value:
        """Lanes that a `mask` leaves out are zeros, and their memory is not touched."""
        if mask is None:
            return emit(type, f"load {type}, {self}, align 1")  # NumPy promises no alignment
        name = f"{type} @llvm.masked.load.{type.suffix}.p0"
        current().declarations.add(f"declare {name}(ptr, i32, {mask.type}, {type})")
        return emit(type, f"call {name}({self}, i32 1, {mask}, {type(0)})")

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            current().do(f"store {value}, {self}, align 1")
            return
        name = f"void @llvm.masked.store.{value.type.suffix}.p0"
        current().declarations.add(f"declare {name}({value.type}, ptr, i32, {mask.type})")
        current().do(f"call {name}({value}, {self}, i32 1, {mask})")


def emit(type: Type, expression: str) -> Value:
    return Value(type, current().let(expression))


def stack(element: Type, count: int) -> Pointer:
    """An uninitialised array that lasts as long as the kernel's call."""
    return Pointer(current().slot(f"[{count} x {element}]"), element)


def lasting_word() -> Pointer:
    """The kernel's one word that lasts from call to call. It starts as 0."""
    current().declarations.add("@word = internal global i64 0")
    return Pointer("@word")


def select(condition: Value, yes: Number, no: Number) -> Value:
    kind = next((side.type for side in (yes, no) if isinstance(side, Value)), I64)
    return emit(kind, f"select {condition}, {kind(yes)}, {kind(no)}")


def minimum(a: Value, b: Number) -> Value:
    return select(a < b, a, b)


def maximum(a: Value, b: Number) -> Value:
    return select(a > b, a, b)


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """Chosen lanes of `a` followed by `b`."""
    mask = [f"i32 {pick}" for pick in picks]
    kind = a.type.times(len(mask))
    return emit(kind, f"shufflevector {a}, {b}, <{len(mask)} x i32> <{', '.join(mask)}>")


def zipped(a: Value, b: Value) -> list[Value]:
    """Their lanes in turns, as two vectors. None leaves its 16 bytes, which keeps it quick."""
    lanes, side = a.type.lanes, 128 // a.type.bits
    picks = [i - i % side + i % side // 2 + i % 2 * lanes for i in range(lanes)]
    return [shuffle(a, b, [pick + half for pick in picks]) for half in (0, side // 2)]


def unzipped(a: Value, b: Value) -> list[Value]:
    lanes, side = a.type.lanes, 128 // a.type.bits
    picks = [i - i % side + 2 * i % side + i % side * 2 // side * lanes for i in range(lanes)]
    return [shuffle(a, b, [pick + odd for pick in picks]) for odd in (0, 1)]


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square: exchange each bit of the row's number with that bit of the lane's."""
    lanes = len(rows)
    for bit in (1 << level for level in range(lanes.bit_length() - 1)):
        low = [j - bit + lanes if j & bit else j for j in range(lanes)]
        high = [j + bit for j in low]
        rows = [
            shuffle(rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(lanes)
        ]
    return rows


def concatenate(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of scalars or equal vectors."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        kind = parts[0].type.times(len(parts))
        result = Value(kind, "poison")
        for lane, part in enumerate(parts):
            result = emit(kind, f"insertelement {result}, {part}, i32 {lane}")
        return result
    half = len(parts) // 2
    low, high = concatenate(parts[:half]), concatenate(parts[half:])
    return shuffle(low, high, range(2 * low.type.lanes))
