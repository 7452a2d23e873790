"""What it takes to bring a box from its array, or back, for the cost model.

Arrays are taken to be contiguous in their layout, since strides must not change a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convgrad.cpu import costs
from convgrad.cpu.boxes import Order, Spread
from convgrad.cpu.costs import Bill
from convgrad.cpu.problem import Work

_SHORTEST_VECTOR = 16


class _Block(NamedTuple):
    columns: int
    channels: int
    gap: int  # elements between the nearest two in the array


def _run(work: Work, lengths: list[int], sizes: list[int], steps: list[int]) -> int:
    """How many of a box's elements follow each other in its array. The channels come last."""
    *space, channels = zip(lengths, sizes, steps, strict=True)
    axes = [*space, channels] if work.channels_last else [space[0], channels, *space[1:]]
    run, unit = 1, work.dtype.itemsize
    for length, size, step in reversed(axes):
        if step > 1 and unit * step > 256:  # shorter gaps do not stop the prefetcher
            break
        run, unit = run * length, unit * size
        if length * step < size:
            break
    return run


def _copying(last: bool, order: Order, block: _Block, item: int, inward: bool) -> Bill:
    """For one element, by the route that the `copy` kernel would take."""
    width, depth, gap = block
    crosses = depth > 1 and last == (order == "planes")
    # The lengths of what is adjacent in the array and in scratch.
    there = depth if last and depth > 1 else width
    here = width if order == "planes" or depth == 1 else depth
    if gap == 1 and min(there, here) * item >= _SHORTEST_VECTOR:
        if crosses:
            return {"transposed byte": item, "row": 1 / (4 * width)}
        return {"copied byte": item, "row": 1 / here}
    if inward and (gap == 1 and there == 2 if crosses else gap == 2):
        return {"halved byte": item, "row": 1 / here}
    return {"element": 1, "row": 1 / max(width, depth)}


def bill(
    work: Work,
    is_source: bool,
    order: Order,
    spreads: Sequence[Spread],
    box: Sequence[int],
    block: tuple[int, int],
    joined: bool = True,
    in_place: bool = False,
) -> Bill:
    """For a `block` of (groups, channels). If `joined`, scratch has no gap between groups."""
    problem, item, last = work.problem, work.dtype.itemsize, work.channels_last
    groups, channels = block
    each = problem.sources if is_source else problem.targets
    sizes = [problem.batch, *(a.source if is_source else a.target for a in problem.axes)]
    extents = [s.extent(n) for s, n in zip(spreads, box, strict=True)]
    steps = [s.step for s in spreads]
    pieces = prod(len(s.origins) for s in spreads)
    elements = pieces * prod(extents) * groups * channels
    run = _run(work, [*extents, groups * channels], [*sizes, problem.groups * each], [*steps, 1])
    far = work.memory_share
    touching = {
        "byte": elements * item * (1 if last else min(steps[-1], 16)),
        "memory byte": far * elements * item,
        "memory run in place" if in_place else "memory run": far * elements / run,
    }
    if in_place:
        return touching

    # The blocks that `Packed` has `transfer` hand to `copy`.
    if each == 1 or (joined and order != "groups"):
        calls, width, depth = 1, extents[-1], groups * channels
    elif last and order != "planes" and groups > 1:  # row by row, with groups for columns
        calls, width, depth = extents[-2], groups, channels
        order = "planes" if order == "groups" else order
    else:
        calls, depth = (channels, groups) if order == "groups" else (groups, channels)
        width = extents[-1]
    gap = steps[-1] if not last else 1 if depth > 1 else steps[-1] * problem.groups * each
    copying = _copying(last, order, _Block(width, depth, gap), item, is_source)
    padded = is_source and any(axis.before > 0 for axis in problem.axes)
    calls *= pieces * prod(extents[:-2]) * (3 if padded else 1)
    return costs.total((1, touching), (elements, copying), (calls, {"block": 1}))
