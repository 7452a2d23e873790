"""What it takes to bring a box from its array, or back, for the cost model.

Arrays are taken to be contiguous in their layout, since strides must not change a plan.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convgrad.cpu.model.machine import Bill, total
from convgrad.cpu.parts.boxes import Order, Spread
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import Size, larger, real, where

_SHORTEST_VECTOR = 16


class _Block(NamedTuple):
    columns: Size
    channels: int
    gap: int  # elements between the nearest two in the array
    is_unbroken: bool  # it has all the channels of neighbouring cells


def _run(work: Work, lengths: list[Size], sizes: list[Size], steps: list[int]) -> Size:
    """How many of a box's elements follow each other in its array. The channels come last."""
    *space, channels = zip(lengths, sizes, steps, strict=True)
    axes = [*space, channels] if work.channels_last else [space[0], channels, *space[1:]]
    run: Size = 1
    for number, (length, size, step) in enumerate(axes):
        run = length * where(length * step < size, 1, run)
        near = number == len(axes) - 1 or (work.channels_last and number == len(axes) - 2)
        if step > 1 and not (near and step * prod(n for _, n, _ in axes[number + 1 :]) <= 64):
            run = 1  # shorter gaps do not stop the prefetcher
    return run


def _copying(last: bool, order: Order, block: _Block, item: int, inward: bool) -> Bill:
    """For one element, by the route that the `copy` kernel would take through long rows."""
    width, depth, gap, is_unbroken = block
    crosses = depth > 1 and last == (order == "planes")
    # Whether it is the channels that are adjacent, in the array and in scratch.
    there, here = last and depth > 1, order != "planes" and depth > 1
    row = 1 / (depth if here else width)
    is_deep = depth * item >= _SHORTEST_VECTOR or (crosses and there and is_unbroken)
    if gap == 1 and (is_deep or not (there or here)):
        if crosses:
            return {"transposed byte": item, "row": 0.25 / width}
        return {"copied byte": item, "row": row}
    if inward and (gap == 1 and there and depth == 2 if crosses else gap == 2):
        return {"halved byte": item, "row": row}
    return {"element": 1, "row": 1 / larger(width, depth)}


def bill(
    work: Work,
    is_source: bool,
    order: Order,
    spreads: Sequence[Spread],
    box: Sequence[Size],
    block: tuple[int, int],
    joined: bool = True,
    in_place: Size = 0,
) -> Bill:
    """For a `block` of (groups, channels). If `joined`, scratch has no gap between groups.

    `in_place` is the share of such boxes that stay in their array.
    """
    problem, item, last = work.problem, work.dtype.itemsize, work.channels_last
    groups, channels = block
    each = problem.sources if is_source else problem.targets
    sizes = [problem.batch, *(a.source if is_source else a.target for a in problem.axes)]
    extents = [s.extent(n) for s, n in zip(spreads, box, strict=True)]
    steps = [s.step for s in spreads]
    pieces = prod(len(s.origins) for s in spreads)
    elements = real(prod(extents)) * (pieces * groups * channels)
    run = _run(work, [*extents, groups * channels], [*sizes, problem.groups * each], [*steps, 1])
    far = work.memory_share
    touching = {
        "byte": elements * (item * (1 if last else min(steps[-1], 16))),
        "memory byte": far * elements * item,
        "memory run in place": far * elements / run * in_place,
        "memory run": far * elements / run * (1 - in_place),
    }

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
    is_unbroken = depth == problem.groups * each and steps[-1] == 1
    copying = _copying(last, order, _Block(width, depth, gap, is_unbroken), item, is_source)
    padded = is_source and any(axis.taps > 1 for axis in problem.axes)
    calls = calls * prod(extents[:-2]) * (pieces * (3 if padded else 1))
    moved = 1 - in_place
    if padded and order == "planes":  # the ends of each row are cleared a cell at a time
        copying["row"] += 2 / extents[-1]
    return total((1, touching), (elements * moved, copying), (calls * moved, {"block": 1}))
