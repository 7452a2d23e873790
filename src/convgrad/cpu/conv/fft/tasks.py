"""How the FFT algorithm cuts a problem into tasks, what they cost, and how they are run."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from math import log2, prod
from typing import NamedTuple, TypeVar

import numpy as np

from convgrad.cpu.parts.problem import Axis, Problem

T = TypeVar("T")

TASK_BYTES = 768 << 10  # One buffer of one task: small enough to stay in cache.
SPECTRA_BYTES = 8 << 20  # The weight's spectra held at one time.
BLOCK_CELLS = 1 << 20  # One block over the sources of a group, so that its spectra fit the above.
LONGEST_SUM = 4096  # A plain float32 sum of more terms would lose too much accuracy.

# Odd lengths and larger primes transform more slowly than the next length here.
_FAST_LENGTHS = sorted(
    {1} | {2**a * 3**b * 5**c for a in range(1, 22) for b in range(5) for c in range(4)}
)
# Block lengths to try, as multiples of the kernel's extent.
_RATIOS = (1.25, 2, 3, 5, 8, 16, 64)


class Cut(NamedTuple):
    """One axis as `blocks` blocks, each of `step` target cells and transformed at `length`."""

    length: int
    step: int
    blocks: int


class Plan(NamedTuple):
    """A task takes `blocks` blocks of `batch` examples, `groups` groups and `targets` targets."""

    cuts: tuple[Cut, ...]
    blocks: int
    batch: int
    groups: int
    targets: int
    held_groups: int  # Groups whose weight spectra are held at one time.
    seconds: float
    shared_bytes: int
    thread_bytes: int


def pieces(size: int, step: int) -> int:
    return -(-size // step)


def even_step(size: int, most: int) -> int:
    """The step that cuts `size` into nearly equal pieces of at most `most`, and at least one."""
    return pieces(size, pieces(size, max(most, 1)))


def _fast(length: int) -> int:
    return _FAST_LENGTHS[bisect_left(_FAST_LENGTHS, length)] if length <= BLOCK_CELLS else length


def _cut(axis: Axis, ratio: float) -> Cut:
    extent = axis.reach + 1
    step = even_step(axis.target, (int(extent * ratio) - extent) // axis.stride + 1)
    span = (step - 1) * axis.stride + extent
    if step == axis.target and axis.mode == "zeros":
        # A lone block may wrap around, so that the zeros before it also serve as those after.
        end = min(span, axis.before + (axis.source - 1) * axis.spacing + 1)
        span = max(end, span - max(axis.before, 0), extent, span - axis.reach)
    return Cut(_fast(span), step, pieces(axis.target, step))


def smallest_block(problem: Problem) -> int:
    """The cells that the smallest block worth transforming has over all sources of a group."""
    return problem.sources * prod(_cut(axis, _RATIOS[0]).length for axis in problem.axes)


@lru_cache(maxsize=256)
def plan(problem: Problem, itemsize: int, correlate: bool) -> Plan:
    """The cheapest plan. The thread count plays no part, so it cannot change the bits."""
    plans: list[Plan] = []
    for ratio in _RATIOS:
        cuts = tuple([_cut(axis, ratio) for axis in problem.axes])
        cells = prod([cut.length for cut in cuts])
        if plans and cells * problem.sources > BLOCK_CELLS:
            break
        blocks = prod([cut.blocks for cut in cuts])
        plans.append(_plan(problem, cuts, cells, blocks, itemsize, correlate))
        if blocks == 1:
            break
    return min(plans, key=lambda candidate: candidate.seconds)


def _plan(
    problem: Problem, cuts: tuple[Cut, ...], cells: int, blocks: int, itemsize: int, correlate: bool
) -> Plan:
    sources, last = problem.sources, cuts[-1].length
    bins = cells // last * (last // 2 + 1)
    size = 2 * bins * itemsize
    targets = even_step(problem.targets, SPECTRA_BYTES // (sources * size))
    group_bytes = targets * sources * size
    row_bytes = max(sources, targets) * size
    rows = TASK_BYTES // row_bytes
    if correlate and min(sources, targets) > 2:
        # Each task hands over a whole partial spectrum, which only enough rows pay for.
        rows = max(rows, min(8, 4 * TASK_BYTES // row_bytes))
    batch = even_step(problem.batch, min(rows, LONGEST_SUM))
    groups = even_step(problem.groups, min(rows // batch, SPECTRA_BYTES // group_bytes))
    run = even_step(blocks, min(rows // groups, LONGEST_SUM) // batch)
    held = min(problem.groups, max(SPECTRA_BYTES // (group_bytes * groups), 1) * groups)

    # Nanoseconds, fitted on one AVX2 core.
    target_parts = pieces(problem.targets, targets)
    columns = target_parts * pieces(problem.groups, groups) * pieces(problem.batch, batch)
    tasks = columns * pieces(blocks, run)
    rows = run * batch * groups
    tiles = blocks * problem.batch * problem.groups
    kernels = problem.groups * problem.targets * sources
    transform = cells * (1.3 + 0.12 * log2(cells)) * (1.3 if itemsize == 8 else 1.0)
    if size > TASK_BYTES // 4:
        transform *= 1.25
    transform += 25 * cells / last
    # In one dimension SciPy fills its vectors with rows, and the rows left over are slow.
    lanes = 16 // itemsize if cells == last else 1
    transforms = (
        tiles * sources * target_parts * _slowdown(rows * sources, lanes)
        + tiles * problem.targets * _slowdown(rows * targets, lanes)
        + kernels * 0.9 * _slowdown(held * targets * sources, lanes)
    )
    products: float = tiles * problem.targets * sources
    if correlate:
        products += kernels * tasks / (target_parts * pieces(problem.groups, groups)) * 0.7
    nanoseconds = (
        transforms * transform
        + products * bins * itemsize * 0.2
        + tasks * (20e3 + 20e3 * len(cuts) + 5e3 * min(sources, targets))
        + columns * blocks * (6e3 + 4e3 * len(cuts))
        + 50e3
    )
    # A long float32 sum is kept in double precision, at twice the bytes.
    shared = held * group_bytes * (2 if correlate and itemsize == 4 else 1)
    private = 4 * max(rows * row_bytes, min(TASK_BYTES, held * group_bytes)) + 8 * last * itemsize
    if correlate:
        private += groups * group_bytes
    return Plan(cuts, run, batch, groups, targets, held, nanoseconds * 1e-9, shared, private)


def _slowdown(rows: int, lanes: int) -> float:
    return 1 + (rows % lanes) * 0.35 * (lanes - 1) / rows


def run_tasks(
    count: int,
    threads: int,
    work: Callable[[int], T],
    collect: Callable[[int, T], None] | None = None,
) -> bool:
    """Run `work` on each index, handing the results to `collect` one at a time, in index order.

    Stops early, and returns False, once some `work` has returned False. The threads last for one
    call, so they inherit the caller's floating-point mode and a `fork` cannot strand them.
    """
    turn = threading.Condition()
    claimed = collected = 0
    stopped = False
    errors: list[BaseException] = []

    def stop() -> None:
        nonlocal stopped
        with turn:
            stopped = True
            turn.notify_all()

    def step() -> bool:
        nonlocal claimed, collected
        with turn:
            index = claimed
            claimed += 1
        if stopped or index >= count:
            return False
        result = work(index)
        if result is False:
            stop()
        elif collect is not None:
            with turn:
                turn.wait_for(lambda: stopped or collected == index)
            if not stopped:
                collect(index, result)
            with turn:
                collected += 1
                turn.notify_all()
        return True

    def drain() -> None:
        try:
            with np.errstate(all="ignore"):
                while step():
                    pass
        except BaseException as error:
            errors.append(error)
            stop()

    helpers = [threading.Thread(target=drain) for _ in range(min(threads, count) - 1)]
    try:
        with suppress(RuntimeError):  # Where no more threads can start, fewer do the same work.
            for helper in helpers:
                helper.start()
        drain()
        _join(helpers)
    except BaseException:
        stop()
        _join(helpers)
        raise
    if errors:
        raise errors[0]
    return not stopped


def _join(helpers: list[threading.Thread]) -> None:
    for helper in helpers:
        if helper.is_alive():
            helper.join()
