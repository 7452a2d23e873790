"""Replaying a tape for a call's sizes: its arithmetic, its guards and the tables that it fills."""

from collections.abc import Callable

from convgrad.cpu.runtime.entry import DONE, NO_MEMORY
from convgrad.cpu.runtime.sizes import Code
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, repeat, switch, when
from convgrad.jit.values import F64, I32, I64, Pointer, Value, Variable, maximum, minimum, select


def _floor_divide(a: Value, b: Value) -> Value:
    b = maximum(b, 1)
    return a // b - select(a % b < 0, 1, 0)


_ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": lambda a, b: a + b,
    "SUB": lambda a, b: a - b,
    "MUL": lambda a, b: a * b,
    "DIV": lambda a, b: a / b if a.type.is_float else _floor_divide(a, b),
    "MIN": minimum,
    "MAX": maximum,
    "LESS": lambda a, b: select(a < b, 1, 0),
    "EQUAL": lambda a, b: select(a.equals(b), 1, 0),
    "AND": lambda a, b: a & b,
    "OR": lambda a, b: a | b,
    "ROOT": lambda a, _: a.view(F64).root(),
    "TO_REAL": lambda a, _: a.to(F64),
    "TO_WHOLE": lambda a, _: a.view(F64).to(I64),
    "LOAD": lambda a, _: Pointer.at(a)[0],
}


def _outer(out: Pointer, operands: list[Value]) -> None:
    """Each entry of one table plus each of another, cut off or filled up with the last."""
    first, first_length, second, second_length, width, length = operands
    rows, columns, done = Pointer.at(first), Pointer.at(second), Variable(0)
    for row in loop(first_length):
        count = minimum(second_length, length - done)
        for word in loop(width):
            start, to = rows[row * width + word], done * width + word
            for i in loop(count * width, step=width):
                out[to + i] = start + columns[i + word]
        done.add(count)
    for i in loop(length * width, start=done * width):
        out[i] = 0
        with when(done > 0):
            out[i] = out[i - width]


@kernel
def set_up(
    tape: Pointer, length: Value, registers: Pointer, allocate: Value, memory: Value
) -> None:
    """Run `length` numbers of instructions, which the tape's lists follow.

    If the guard at some position fails, the result is `~position`, which is negative.
    """
    numbers, at = Pointer(tape.name, I32), Variable(0)

    def read(position: Value) -> Value:
        return registers[numbers[position].to(I64)]

    for _ in repeat(lambda: at < length):
        here = at.get()
        at.add(5)
        result = registers + 8 * numbers[here + 1].to(I64)
        a, b, c = (read(here + k) for k in (2, 3, 4))
        for code in switch(numbers[here], len(Code)):
            match Code(code).name.partition("REAL_"):
                case ("", _, name):
                    result.store(_ARITHMETIC[name](a.view(F64), b.view(F64)))
                case ("WHERE", *_):
                    result.store(select(a.differs(0), b, c))
                case ("GUARD", *_):
                    with when(a.differs(b)):
                        finish(~here)
                case ("RESERVE", *_):
                    result.store(call(allocate, memory, 8 * a, I64(0), I64(1)))
                    with when(result[0].equals(0)):
                        finish(NO_MEMORY)
                case ("FILL", *_):
                    for i in loop(c):
                        Pointer.at(a)[i] = read(length + b + i)
                case ("LOOP", *_):
                    result.store(I64(0))
                    at.set(select(a > 0, at, b))
                case ("NEXT", *_):
                    registers[numbers[here + 2].to(I64)] = a + 1
                    at.set(select(a + 1 < b, c, at))
                case ("OUTER", *_):
                    _outer(Pointer.at(a), [read(length + b + i) for i in range(6)])
                case (name, *_):
                    result.store(_ARITHMETIC[name](a, b))
    finish(DONE)
