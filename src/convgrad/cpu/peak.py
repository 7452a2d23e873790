"""Measuring the machine's multiply-add peak, which benchmarks compare against."""

from __future__ import annotations

import time

import numpy as np
from numpy.typing import DTypeLike

from convgrad.cpu import tiles
from convgrad.cpu.passes import NOTHING
from convgrad.cpu.program import Cut, Program, Stage
from convgrad.jit import get_num_threads, kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.pool import ARRAYS
from convgrad.jit.values import Pointer, Type, Variable, select

_CHAINS, _STEPS = 12, 100_000


@kernel
def _multiply_add(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    full = vector(scalar)
    zero = full(arguments[0].to(scalar))  # unknown to the compiler, so nothing is folded
    sums = [Variable(full(i)) for i in range(_CHAINS)]
    for _ in loop(_STEPS):
        for total in sums:
            total.set(total * zero + zero)
    arguments[1] = select(sum(sums[1:], sums[0].get()).sum().equals(0), 0, 1)


def peak_gflops(dtype: DTypeLike) -> float:
    """The best rate of register-only multiply-adds seen, on the current number of threads."""
    dtype = np.dtype(dtype)
    program, chunks = Program(dtype, dry=False), 32 * get_num_threads()
    op = program.op(program.link(_multiply_add, scalar=tiles.scalar_of(dtype)), [0, 0])
    program.add(Stage([Cut(chunks)], [], 0.01, lambda blocks, box: [op]))
    program.finish()
    times = []
    for _ in range(12):
        start = time.perf_counter()
        program(*[NOTHING] * ARRAYS)
        times.append(time.perf_counter() - start)
    return 2 * _CHAINS * _STEPS * chunks * tiles.lanes_of(dtype) / min(times) / 1e9
