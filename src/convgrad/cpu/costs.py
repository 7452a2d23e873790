"""The machine as the cost model sees it. Nothing here is timed, so a plan never varies."""

from __future__ import annotations

import os
from collections import defaultdict

# The machine's cores rather than the threads in use, which must not change any result.
CORES = min(os.cpu_count() or 1, 64)
CHUNKS = 4 * CORES
"""Enough chunks to keep the cores evenly busy."""

CYCLE = 1 / 3e9
"""Seconds."""
THREADED_SECONDS = 12e-6
"""A shorter stage stays on the caller's thread."""
CHUNK_CYCLES = 25_000
"""Work is not cut finer than this for the sake of threads."""

CALL = 60
"""Cycles for one call of a kernel."""
MEMORY = 0.08
"""Cycles for one byte to or from main memory."""

NEAR_CACHE, CORE_CACHE, SHARED_CACHE = 32 << 10, 512 << 10, 16 << 20

Bill = dict[str, float]
"""How many times each thing in `PRICES` is done."""

# In cycles, from tools/fit_costs.py. Its layers have few large gradients, so "far sum" and
# "weight sum" are set higher than it finds.
PRICES: dict[str, float] = {
    "launch": 9600,
    "step": 38,  # of a script
    # A cycle of the tile at its best, by what its lanes hold; "summed" is in a weight gradient.
    "channels": 1.08,
    "channels summed": 1.27,
    "groups": 0.93,
    "groups summed": 1.18,
    "width": 1.21,
    "width summed": 1.38,
    "points": 0.99,
    "points summed": 1.05,
    "reload": 0.27,  # added to such a cycle if its cells have left the nearest cache
    "sum": 1.3,  # a vector added to running sums
    # Bytes of weights, running sums and transformed tiles that have left the core's cache.
    "far weight": 0.03,
    "far sum": 0.13,
    "far tile": 0.17,
    # A cycle of Winograd's transforms at their best.
    "transform": 0.84,
    "weight transform": 2,
    # A weight packed, a gradient's element unpacked, and one whose lanes are added up first.
    "weight": 0.56,
    "weight sum": 0.5,
    "lane sum": 8.5,
    # Moves between an array and scratch: a call of `copy`, its inner loop, and what that moves.
    "block": 75,
    "row": 3.9,
    "copied byte": 0.077,
    "transposed byte": 0.13,
    "halved byte": 0.14,
    "element": 1.4,
    # An array's bytes passed over, those from main memory, and each unbroken run of the latter.
    "byte": 0.024,
    "memory byte": 0.18,
    "memory run": 17,
    "memory run in place": 21,
}


def cycles(bill: Bill) -> float:
    return sum(PRICES[thing] * count for thing, count in bill.items())


def total(*bills: tuple[float, Bill]) -> Bill:
    """The sum of bills, each so many times."""
    result: Bill = defaultdict(float)
    for times, bill in bills:
        for thing, count in bill.items():
            result[thing] += times * count
    return result


def spill(size: float, cache: int) -> float:
    """The share of `size` bytes, used over and over, that does not stay in a cache."""
    return size * size / (size * size + cache * cache)


def share(chunks: int) -> float:
    """How much of work that is cut into equal chunks falls to the busiest core."""
    return -(-chunks // CORES) / chunks if chunks < CHUNKS else 1 / CORES


def elapsed(cycles: float, chunks: int) -> float:
    """Seconds for work that is cut into equal chunks, on all cores."""
    return cycles * share(chunks) * CYCLE
