"""This machine's limits, and the least time they allow a direct step."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from convgrad.bench import peak
from convgrad.bench.layer import Layer

COPY_BYTES = 256 * 2**20  # Well beyond the last-level cache of most processors.


@cache
def peak_gflops(dtype: str, threads: int) -> float:
    """`threads` is the current count; as an argument it keeps the cache honest."""
    return peak.peak_gflops(dtype)


@cache
def copy_bandwidth(threads: int) -> float:
    """Bytes read plus bytes written in a second."""
    sources = np.array_split(np.ones(COPY_BYTES, np.uint8), threads)
    targets = [np.ones_like(source) for source in sources]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - start)
    return 2 * COPY_BYTES / min(times)


def floor(layer: Layer, threads: int) -> tuple[float, str]:
    """Seconds, and the limit that sets them. Winograd, FFT and cached data can go below it."""
    return max(
        (layer.step_flops / (1e9 * peak_gflops(layer.dtype, threads)), "arithmetic"),
        (layer.step_bytes / copy_bandwidth(threads), "memory"),
    )
