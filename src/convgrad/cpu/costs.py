"""The machine as the cost model sees it. Nothing here is timed, so a plan never varies."""

from __future__ import annotations

import os

from convgrad.cpu.problem import Work

# The machine's cores rather than the threads in use, which must not change any result.
CORES = min(os.cpu_count() or 1, 64)
CHUNKS = 4 * CORES
"""Enough chunks to keep the cores evenly busy."""

CYCLE = 1 / 3e9
THREADED_SECONDS = 12e-6
"""A shorter stage stays on the caller's thread."""
CHUNK_CYCLES = 25_000
"""Work is not cut finer than this for the sake of threads."""

# Cycles to move one float32 between an array and scratch.
COPY, TRANSPOSE, SCALAR = 0.2, 0.45, 1.4
CALL = 60
MEMORY = 0.08
"""Cycles for one byte to or from main memory."""


def elapsed(cycles: float, chunks: int) -> float:
    """Seconds for work that is cut into equal chunks."""
    return (
        cycles * CYCLE * -(-chunks // CORES) / chunks if chunks < CHUNKS else cycles * CYCLE / CORES
    )


def streaming(work: Work) -> float:
    """Cycles to bring a pass's arrays through memory once, whatever the algorithm."""
    problem = work.problem
    elements = problem.source_cells * problem.sources
    elements += problem.target_cells * problem.targets * (work.apply + work.correlate)
    return elements * problem.groups * work.dtype.itemsize * MEMORY
