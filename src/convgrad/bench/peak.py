"""Measuring the machine's multiply-add peak, which benchmarks compare against."""

from __future__ import annotations

import time

import numpy as np
from numpy.typing import DTypeLike

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.jit import get_num_threads, host, kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.values import Pointer, Type, Variable, select

_CHAINS, _STEPS, _CHUNKS_A_THREAD = 12, 100_000, 32


@kernel
def _multiply_add(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    full = vector(scalar)
    zero = full(arguments[0].to(scalar))  # unknown to the compiler, so nothing is folded
    sums = [Variable(full(i)) for i in range(_CHAINS)]
    for _ in loop(_STEPS):
        for total in sums:
            total.set(total * zero + zero)
    arguments[1] = select(sum(sums[1:], sums[0].get()).sum().equals(0), 0, 1)


def _write(program: Program, dtype: DType) -> None:
    step = program.step(_multiply_add, [0, 0], scalar=scalar_of(dtype))
    cut = Cut(_CHUNKS_A_THREAD * program.threads)
    program.add(Stage("multiply", [cut], [], cut.total * _STEPS, lambda blocks, box: [step]))


def peak_gflops(dtype: DTypeLike) -> float:
    """The best rate of register-only multiply-adds seen, on the current number of threads."""
    dtype, times = np.dtype(dtype), []
    plan = Plan(_write, dtype, (), 0)
    for _ in range(12):
        start = time.perf_counter()
        plan.run()
        times.append(time.perf_counter() - start)
    vectors = _CHAINS * _STEPS * _CHUNKS_A_THREAD * get_num_threads()
    return 2 * vectors * (host().vector_bytes // dtype.itemsize) / min(times) / 1e9
