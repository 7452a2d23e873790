"""Small kernels, run and compared with Python and NumPy."""

import ctypes
import operator

import numpy as np
import pytest

from convgrad.jit import host, kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.machine import atomic_add, atomic_load, atomic_swap, vector
from convgrad.jit.record import Record
from convgrad.jit.values import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    concatenate,
    minimum,
    select,
    shuffle,
    stack,
)


def run(generator, *arguments, **options):
    words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))
    return signature(generator.address(**options))(*words)


@kernel
def binary(a: Value, b: Value, *, function):
    finish(function(a, b).to(I64, signed=False))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "and_", "or_", "lshift", "lt", "le", "gt", "ge"]
)
def test_integer_operators_agree_with_python(name):
    function = getattr(operator, name)
    for a, b in [(7, 3), (-7, 3), (3, 3), (1 << 40, 9)]:
        assert run(binary, a, b, function=function) == function(a, b)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(operator.floordiv, -2), (operator.mod, -1), (operator.rshift, 2**61 - 1), (minimum, -7)],
)
def test_division_truncates_and_shifts_are_unsigned(function, expected):
    assert run(binary, -7, 3, function=function) == expected


@pytest.mark.parametrize(("scalar", "dtype"), [(F32, "float32"), (F64, "float64")])
def test_vector_arithmetic_on_unaligned_memory(scalar, dtype):
    @kernel
    def scale(out: Pointer, x: Pointer, size: Value):
        full = vector(scalar)
        for at in loop(size, step=full.size):
            (out + at).store(1 - (x + at).load(full) * 0.5)

    x = np.zeros(32 * scalar.size + 1, "uint8")[1:].view(dtype)
    x[:] = np.arange(32)
    x[[3, 9]] = np.nan, np.inf
    out = np.zeros(33, dtype)
    run(scale, out, x, x.nbytes)
    np.testing.assert_array_equal(out, [*(1 - x / 2), 0])


def test_float_sums_keep_their_order_and_nan():
    @kernel
    def cancel(cells: Pointer):
        x = Pointer(cells.name, F32)
        x[0] = (x[0] + x[1]) - x[1]
        x[2] = x[2] - x[2]

    cells = np.array([1, 1e30, np.inf], "float32")
    run(cancel, cells)
    assert cells[0] == 0 and np.isnan(cells[2])


def test_lanes_can_be_joined_picked_and_summed():
    @kernel
    def lanes(out: Pointer, a: Value):
        joined = concatenate([a, a + 1, a + 2, a + 3])
        out.store(shuffle(joined, I64.times(4)(a * 2), [3, 0, 4, 1]))
        out[4] = select(joined > a + 1, joined, 0).sum()
        out[5] = I16(0x0180).byteswap().to(I64)
        out[6] = F32(1.0).view(I32).to(I64)

    out = np.zeros(7, "int64")
    run(lanes, out, 10)
    assert out.tolist() == [13, 10, 20, 11, 25, -0x7FFF, 0x3F800000]


def test_loops_branches_and_early_return():
    @kernel
    def collatz(start: Value):
        with when(start < 1):
            finish(-1)
        n, steps = Variable(start), Variable(0)
        for _ in repeat(lambda: n.differs(1)):
            n.set(select((n % 2).equals(0), n // 2, 3 * n + 1))
            steps.add(1)
        finish(steps)

    assert [run(collatz, n) for n in (0, 1, 6, 27)] == [-1, 0, 8, 111]


def test_a_large_stack_array_and_a_call():
    @kernel
    def squares(count: Value, multiply: Value):
        cells, total = stack(I64, 4096), Variable(0)
        for i in loop(count):
            cells[i] = call(multiply, i, i)
        for i in loop(count, start=1, step=2):
            total.add(cells[i])
        finish(total)

    multiply = binary.address(function=operator.mul)
    for count in (0, 1, 4096):
        assert run(squares, count, multiply) == sum(i * i for i in range(1, count, 2))


def test_atomics_return_the_earlier_value():
    @kernel
    def update(words: Pointer):
        words[1] = atomic_add(words, 5)
        words[2] = atomic_swap(words, -1)
        words[3] = atomic_load(words)

    words = np.array([2, 0, 0, 0], "int64")
    run(update, words)
    assert words.tolist() == [-1, 2, 7, -1]


def test_a_record_carries_numbers_lists_and_tables():
    record = Record("count steps:3 unset table*")

    @kernel
    def read(words: Pointer):
        fields = record.read(words)
        finish(fields.count + fields.steps[2] + fields.unset + fields.table[1])

    table = np.array([0, 300], "int64")
    words = record.pack(count=1, steps=(0, 0, 20), table=table.ctypes.data)
    assert run(read, np.array(words, "int64")) == 321
    with pytest.raises(ValueError, match="wrong length"):
        record.pack(steps=(1, 2))


def test_a_python_branch_on_a_run_time_value_is_refused():
    @kernel
    def mistaken(a: Value):
        finish(1 if a > 0 else 0)

    with pytest.raises(TypeError, match="with when"):
        mistaken.source(host())
