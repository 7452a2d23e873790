"""This machine's limits, and the least time they allow a direct step."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from convgrad.bench.layer import Layer
from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.jit import host, kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.values import Pointer, Type, Variable, select

COPY_BYTES = 256 * 2**20  # Well beyond the last-level cache of most processors.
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


@cache
def peak_gflops(dtype: str, threads: int) -> float:
    """The best rate of register-only multiply-adds seen. `threads` is the current count."""
    seconds = min(timeit.repeat(Plan(_write, np.dtype(dtype), (), 0).run, number=1, repeat=12))
    vectors = _CHAINS * _STEPS * _CHUNKS_A_THREAD * threads
    return 2 * vectors * (host().vector_bytes // np.dtype(dtype).itemsize) / seconds / 1e9


@cache
def copy_bandwidth(threads: int) -> float:
    """Bytes read plus bytes written in a second."""
    sources = np.array_split(np.ones(COPY_BYTES, np.uint8), threads)
    targets = [np.ones_like(source) for source in sources]
    with ThreadPoolExecutor(threads) as pool:
        times = timeit.repeat(lambda: [*pool.map(np.copyto, targets, sources)], number=1, repeat=5)
    return 2 * COPY_BYTES / min(times)


def least_time(flops: float, traffic: float, dtype: str, threads: int) -> tuple[float, str]:
    """Seconds for so many operations and bytes, and the limit that sets them."""
    return max(
        (flops / (1e9 * peak_gflops(dtype, threads)), "arithmetic"),
        (traffic / copy_bandwidth(threads), "memory"),
    )


def floor(layer: Layer, threads: int) -> tuple[float, str]:
    """That of a direct step. Winograd, FFT and cached data can go below it."""
    return least_time(layer.step_flops, layer.step_bytes, layer.dtype, threads)
