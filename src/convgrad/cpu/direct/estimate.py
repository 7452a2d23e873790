"""What a scheme for a direct convolution should cost."""

from __future__ import annotations

from math import prod

from convgrad.cpu import costs, tiles, traffic
from convgrad.cpu.costs import Bill
from convgrad.cpu.direct.scheme import DEPTH, POSITIONS, UNALIGNED, Scheme, strays
from convgrad.cpu.estimate import Estimate, Timing
from convgrad.cpu.problem import Work


def _units(work: Work, scheme: Scheme) -> int:
    """A block's groups, or vectors of them."""
    unit = tiles.lanes_of(work.dtype) if scheme.lanes == "groups" else 1
    return -(-scheme.blocks[0] // unit)


def _reloads(work: Work, scheme: Scheme, weights: float) -> float:
    """How often a tile's cells have left the nearest cache when the next tile wants them."""
    if scheme.lanes == "channels":
        return 0
    vector, height = tiles.lanes_of(work.dtype), tiles.heights(scheme.columns)[0]
    *others, last = scheme.source_spreads
    size = scheme.blocks[2] * prod(s.reach + 1 for s in others) * work.dtype.itemsize
    if scheme.lanes == "width":
        return costs.spill(size * last.extent(height * vector), costs.NEAR_CACHE)
    size *= last.extent(height) * _units(work, scheme) * vector
    return costs.spill(size + weights, costs.NEAR_CACHE)


def arithmetic(work: Work, scheme: Scheme) -> Bill:
    """The tile's work on one box."""
    lanes, columns, box = scheme.lanes, scheme.columns, scheme.box
    vector = tiles.lanes_of(work.dtype)
    panels = _units(work, scheme) * scheme.panels
    phases = prod(len(axis.phases) for axis in scheme.axes)
    rows = prod(box[:-1]) * (-(-box[-1] // vector) if lanes == "width" else box[-1])
    depth, load = scheme.depth / phases, UNALIGNED if lanes == "width" else 1
    sums = panels * scheme.depth * columns * vector * work.dtype.itemsize
    bills = []
    if work.apply:
        calls = -(-depth // DEPTH) or 1
        loop = panels * tiles.cycles(rows, columns, depth, load)
        weights = sums / vector if lanes == "width" else sums
        reloads = loop * _reloads(work, scheme, weights / phases / calls)
        far = weights / phases * costs.spill(weights, costs.CORE_CACHE)
        bills.append({lanes: loop, "step": calls, "reload": reloads, "far weight": far})
    if work.correlate:
        calls = -(-rows // POSITIONS[lanes])
        loop = panels * tiles.cycles(round(depth) or 1, columns, rows, load)
        added = calls * panels * depth * columns
        far = calls * sums / phases * costs.spill(sums, costs.CORE_CACHE)
        bills.append({f"{lanes} summed": loop, "step": calls, "sum": added, "far sum": far})
    return costs.total(*((phases, bill) for bill in bills))


def _in_place(work: Work, scheme: Scheme) -> tuple[bool, bool]:
    """Whether the tile is likely to reach the source, and the target, in their own arrays."""
    problem, vector = work.problem, tiles.lanes_of(work.dtype)
    inside = all(a.before <= 0 and a.spacing == 1 for a in problem.axes)
    whole = problem.targets % scheme.width == 0 and scheme.merged == 1
    if scheme.lanes == "width":
        last = problem.axes[-1]
        source, target = (
            (not work.channels_last or problem.groups * channels == 1) and gap == 1
            for channels, gap in ((problem.sources, last.stride), (problem.targets, last.spacing))
        )
        fits = scheme.box[-1] >= vector and problem.sources * problem.taps <= DEPTH
        return inside and source and fits, whole and target and fits
    if scheme.lanes == "groups":
        fits = work.channels_last and problem.groups % vector == 0
        return inside and fits and problem.sources == 1, fits and problem.targets == 1
    return (
        inside and (work.channels_last or scheme.source_order == "planes"),
        whole and work.channels_last,
    )


def _traffic(work: Work, scheme: Scheme) -> Bill:
    problem, (groups, targets, sources), box = work.problem, scheme.blocks, scheme.box
    source_stays, target_stays = _in_place(work, scheme)
    paired_stays = target_stays and work.correlate
    if work.correlate and work.channels_last:
        cell, last = problem.groups * work.dtype.itemsize, problem.axes[-1]
        source_stays &= not strays(work, scheme.lanes, cell * problem.sources * last.stride)
        paired_stays &= not strays(work, scheme.lanes, cell * problem.targets * last.spacing)
    source = scheme.source_order, scheme.source_spreads, box, (groups, sources), True
    joined = targets % scheme.width == 0 and scheme.merged == 1
    target = scheme.target_order, scheme.target_spreads, box, (groups, targets), joined
    halves = [target_stays] * work.apply + [paired_stays] * work.correlate
    return costs.total(
        (1, traffic.bill(work, True, *source, source_stays)),
        *((1, traffic.bill(work, False, *target, stays)) for stays in halves),
    )


def timing(work: Work, scheme: Scheme) -> Timing:
    problem, totals = work.problem, [axis.positions for axis in scheme.axes]
    blocks = problem.blocks(scheme.blocks)
    boxes = prod(-(-total // size) for total, size in zip(totals, scheme.box, strict=True))
    # The boxes and blocks at the ends are smaller, though not cheaper in proportion.
    full = (boxes + prod(totals) / prod(scheme.box)) / 2
    full *= (blocks + problem.weights / problem.taps / prod(scheme.blocks)) / 2
    bill = costs.total(
        (full, arithmetic(work, scheme)),
        (full, _traffic(work, scheme)),
        (blocks * boxes, {"step": 3}),
    )
    a_part: Bill = {"lane sum" if scheme.lanes == "width" else "weight sum": problem.weights}
    a_part["step"] = 4 * blocks
    packed = blocks * _units(work, scheme) * scheme.panels * scheme.depth * scheme.width
    packed *= tiles.lanes_of(work.dtype) if scheme.lanes == "groups" else 1
    estimate = Estimate(blocks, boxes, bill, a_part, {"weight": packed * work.apply})
    return estimate.timing(estimate.parts(work) if work.correlate else 0)
