"""Symbols, and the native code that replays their tape, against Python's own arithmetic."""

import ctypes
import operator
import random
from itertools import product

import numpy as np
import pytest
from cpu.fences import fenced_back_end

from convgrad.cpu.runtime import entry, sizes
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.setup import set_up
from convgrad.cpu.runtime.sizes import Symbol, fixed, larger, real, smaller, where, whole


def _positive(size):
    return larger(abs(size), 1)


def _bounded(size):
    return sizes.clipped(size, -1e9, 1e9)


# Each takes three whole numbers and two floats. Results are kept far from overflow.
WHOLE = [
    lambda a, b, c, x, y: a + b - c,
    lambda a, b, c, x, y: a % 9973 * (b % 1009) * -1,
    lambda a, b, c, x, y: a // _positive(b),
    lambda a, b, c, x, y: a % _positive(b),
    lambda a, b, c, x, y: (a & b) | c,
    lambda a, b, c, x, y: where(a < b, c, -a),
    lambda a, b, c, x, y: sizes.clipped(a, b, c),
    lambda a, b, c, x, y: sizes.round_up(abs(a), _positive(b)),
    lambda a, b, c, x, y: sizes.even(_positive(a), b, _positive(c)),
    lambda a, b, c, x, y: whole(abs(x)),
    lambda a, b, c, x, y: sizes.cheapest([x, y, real(a), x]),
    *(
        lambda a, b, c, x, y, f=f: 1 * f(a, b)
        for f in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    ),
    lambda a, b, c, x, y: (x < y) + 2 * (x >= a) + 4 * (b > y),
]
REAL = [
    lambda a, b, c, x, y: _bounded(x * y + a),
    lambda a, b, c, x, y: _bounded(b - x / (abs(y) + 0.5)),
    lambda a, b, c, x, y: a / _positive(b),
    lambda a, b, c, x, y: _bounded(a * 1.0 + 0.0 + x * 1 + y * 0),
    lambda a, b, c, x, y: sizes.root(abs(x)),
    lambda a, b, c, x, y: real(where(c, x, a)),
    lambda a, b, c, x, y: real(smaller(x, larger(a, y))),
]


def expressions(seed, inputs, branches=False):
    """Whole numbers and floats made from the inputs, which may be symbols, by the seed's steps."""
    rng, wholes, reals = random.Random(seed), [*inputs, 0, 1, -3], [0.0, 1.0, 2.5]
    for step in range(60):
        operands = *rng.choices(wholes, k=3), *rng.choices(reals, k=2)
        reals.append(rng.choice(REAL)(*operands))
        wholes.append(rng.choice(WHOLE)(*operands))
        if branches and step % 30 == 5:
            wholes.append(wholes[-1] + 7 if operands[0] < inputs[step % 4] else inputs[0] // 2)
    return wholes + reals


def replay(program, inputs):
    """The status and the registers. Tables are fenced, and last as long as the second result."""
    tape = program.tape
    code, registers = np.array(tape.code + tape.lists, "int32"), np.array(tape.registers, "int64")
    registers[1 : 1 + len(inputs)] = inputs
    registers[list(program.tables)] = [table.ctypes.data for table in program.tables.values()]
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(set_up.address())
    with fenced_back_end(at_end=True) as guest:
        words = code.ctypes.data, len(tape.code), registers.ctypes.data
        status, blocks = guest.set_up(lambda *memory: function(*words, *memory), 0)

    def value(size):
        if type(size) is not Symbol:
            return size
        return registers.view("f8" if size.real else "i8").item(size.register)

    value.holds = blocks
    return status, value


def program_for(inputs):
    program = Program(None, 1, [inputs], 0)
    return program, program.sizes[0]


def draw(rng):
    return [rng.choice([0, 1, -1, rng.randint(-50, 50), rng.randint(0, 10**6)]) for _ in range(4)]


@pytest.mark.parametrize("seed", range(25))
def test_arithmetic_agrees_with_python(seed):
    rng = random.Random(seed)
    program, symbols = program_for(first := draw(rng))
    found = expressions(seed, symbols)
    assert list(map(sizes.shown, found)) == expressions(seed, first)
    for inputs in [first, *(draw(rng) for _ in range(10))]:
        status, value = replay(program, inputs)
        assert status == entry.DONE
        assert list(map(value, found)) == expressions(seed, inputs)


def test_guards_admit_only_sizes_that_went_the_same_way():
    statuses = []
    for seed in range(25):
        rng = random.Random(seed)
        program, symbols = program_for(first := draw(rng))
        found = expressions(seed, symbols, branches=True)
        assert replay(program, first)[0] == entry.DONE
        for inputs in (draw(rng) for _ in range(10)):
            status, value = replay(program, inputs)
            statuses.append(status)
            if status == entry.DONE:
                assert list(map(value, found)) == expressions(seed, inputs, branches=True)
    assert min(statuses.count(entry.DONE), sum(status < 0 for status in statuses)) > 40


def test_a_guard_is_no_narrower_than_its_question():
    program, (a, b) = program_for([3, 10])
    assert a < b and fixed(b // 8) == 1 and a
    for inputs in product(range(-2, 18), repeat=2):
        serves = 0 != inputs[0] < inputs[1] and 8 <= inputs[1] < 16
        status = replay(program, inputs)[0]
        assert status == entry.DONE if serves else status < 0


def test_products_wrap_as_in_a_register():
    program, (a, b) = program_for([2**48, 2**48 + 1])
    cancelled = a * b - a * (b - 1)
    assert cancelled.value == replay(program, [2**48, 2**48 + 1])[1](cancelled) == 2**48


def rows_of(table, value):
    words = value(table.length) * table.width
    rows = (ctypes.c_int64 * words).from_address(value(table.address))
    return np.array(rows, "int64").reshape(-1, table.width).tolist()


def test_tables_agree_with_python():
    program, (n, m, step, length) = program_for([3, 2, 8, 5])
    first = program.tabulate(n, lambda i: [i * i - step, smaller(i, m)], 2)
    second = program.progression(m, step, -1)
    third = program.combine([np.array([1, 2]), np.array([5, -5])], [step, n], [0, 3])
    outer, cut = program.outer(first, second, third), program.outer(first, second, length=length)
    # A loop that may never run must leave nothing for later instructions to reuse.
    program.tabulate(n, lambda i: [step * 5 + m], 1)
    again = step * 5 + m
    nested = program.tabulate(n, lambda i: [program.progression(i + m, step).address], 1)
    for inputs in product((0, 1, 4), (0, 1, 3), (-8, 24), (0, 1, 7, 20)):
        n, m, step, length = inputs
        status, value = replay(program, inputs)
        expected = [
            [[i * i - step, min(i, m)] for i in range(n)],
            [[i * step, -i] for i in range(m)],
            [[step + 5 * n, 15], [2 * step - 5 * n, -15]],
        ]
        assert (status, value(again)) == (entry.DONE, step * 5 + m)
        assert [rows_of(table, value) for table in (first, second, third)] == expected
        assert rows_of(outer, value) == [np.sum(rows, 0).tolist() for rows in product(*expected)]
        pairs = [np.sum(rows, 0).tolist() for rows in product(*expected[:2])] or [[0, 0]]
        assert rows_of(cut, value) == (pairs + pairs[-1:] * length)[:length]
        for i, (address,) in enumerate(rows_of(nested, value)):
            inner = nested._replace(address=address, length=i + m)
            assert rows_of(inner, value) == [[k * step] for k in range(i + m)]


def test_what_is_not_one_number_cannot_be_asked():
    program, (n,) = program_for([3])
    with pytest.raises(TypeError, match="not one number"):
        program.tabulate(n, lambda i: [1 if i else 0], 1)
