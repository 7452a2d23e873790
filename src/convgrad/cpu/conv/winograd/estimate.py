"""What a scheme for a Winograd convolution should cost."""

from math import prod, sqrt

from convgrad.cpu.conv.winograd.scheme import Scheme
from convgrad.cpu.guard.noise import roundoff
from convgrad.cpu.model.machine import Bill, spill, total
from convgrad.cpu.parts import tiles, traffic
from convgrad.cpu.parts.problem import scalar_of
from convgrad.cpu.runtime.sizes import Size, larger, pieces, real, smaller

_USUAL_FLOOR = 0.018  # over the peak, in a trained network, where few tiles have half of it
_HOPELESS = 0.2  # the share of the results that are suspects
_MEETING_STEPS = 3000  # for threads to meet over the tiles, which shows in a small image's time
_UNHIDDEN = 1.7  # the cost of a byte from memory that is waited for, beside a usual one


def _transform_cycles(scheme: Scheme, old_field: str, new_field: str) -> float:
    """For one vector of a tile. Each step is bound by its loads, arithmetic and stores alike."""
    before, after = ([getattr(t, name) for t in scheme.tilings] for name in (old_field, new_field))
    cycles = 25.0
    for a, (old, new) in enumerate(zip(before, after, strict=True)):
        if old * new > 1:
            cycles += prod(before[:a]) * prod(after[a + 1 :]) * (0.55 * old + new + old * new / 12)
    return cycles


def _weights(scheme: Scheme, forward: bool) -> Bill:
    """To transform all the weights once, or to take their gradient back from all its sums."""
    work, problem = scheme.work, scheme.work.problem
    size = problem.groups * scheme.weight_bytes(problem.targets, problem.sources)
    vectors = size / scheme.points / (work.vector * work.item)
    fields = ("taps", "products") if forward else ("products", "taps")
    return {
        "weight transform": vectors * _transform_cycles(scheme, *fields),
        "weight" if forward else "weight sum": vectors
        * work.vector
        * prod(t.taps for t in scheme.tilings),
        "step": 2 * vectors / scheme.tilings.pieces / scheme.slab / (scheme.width / work.vector),
    }


def a_part(scheme: Scheme) -> Bill:
    """To begin and finish one partial sum of the whole gradient."""
    work, problem = scheme.work, scheme.work.problem
    sums = problem.groups * scheme.weight_bytes(problem.targets, problem.sources)
    return _weights(scheme, False) | {"sum": sums / (work.vector * work.item)}


def _tile_count(scheme: Scheme) -> Size:
    return prod(
        real(t.tile_count(n)) for t, n in zip(scheme.tilings, scheme.positions, strict=True)
    )


def transforms(scheme: Scheme, is_source: bool) -> Bill:
    """To move one side between its array and the points, once."""
    work, tilings, problem = scheme.work, scheme.tilings, scheme.work.problem
    channels, each = (
        (problem.sources, scheme.slab) if is_source else (problem.targets, scheme.strip)
    )
    vectors = problem.groups * pieces(channels, work.vector)
    if is_source:
        cycles = vectors * tilings.pieces * _transform_cycles(scheme, "cells", "products")
    else:
        cycles = vectors * tilings.phases * _transform_cycles(scheme, "products", "results")
    spreads = [t.source if is_source else t.target for t in tilings]
    moving = traffic.bill(work, is_source, "channels", spreads, scheme.box, (1, each))
    count = _tile_count(scheme)
    return total(
        (count / tilings.tile_count(scheme.box) * (problem.groups * channels / each), moving),
        (count, {"transform": cycles}),
        (real(scheme.boxes), {"step": 3 * problem.groups * pieces(channels, each)}),
    )


def products(scheme: Scheme) -> Bill:
    """The multiply-adds, and bringing their factors to the core."""
    work, tilings, problem = scheme.work, scheme.tilings, scheme.work.problem
    machine, columns, boxes = work.machine, scheme.width // work.vector, real(scheme.boxes)
    count = pieces(tilings.tile_count(scheme.positions), scheme.boxes)
    slabs, strips = problem.sources / scheme.slab, pieces(problem.targets, scheme.strip)
    panels = problem.groups * tilings.points * scheme.panels_in(problem.targets) * slabs
    depth = tilings.pieces * scheme.slab
    weights = problem.groups * scheme.weight_bytes(problem.targets, problem.sources)
    # Each strip reads all the source's tiles, and in a gradient each slab reads the strip's too.
    a_tile = problem.groups * tilings.points * strips * slabs * scheme.source_pitch
    held = scheme.thread_bytes(scheme.box)
    read = count * (a_tile * (work.apply + 2 * work.correlate))
    bill: Bill = {"far tile": read * machine.past_core(held)}
    if scheme.shares_tiles:
        bill = {"shared tile": read}
    if work.apply:
        run = min(scheme.run, problem.sources)
        runs = panels * (scheme.points / tilings.points * scheme.slab / run)
        bill["points"] = runs * tiles.cycles(machine, count, columns, tilings.pieces * run)
        if work.packed or not scheme.shares_tiles:
            # Threads can share a lone box only by each reading all the weights.
            read = weights * (1 if scheme.shares_tiles else larger(2 / boxes, 1.0))
            bill["far weight"] = read * machine.past_core(held + weights)
            bill["memory weight"] = read * work.weight_share(weights)
        if work.packed and scheme.shares_tiles:
            bill["step"] = _MEETING_STEPS / boxes
            if work.cold:  # arithmetic hides the wait only as far as there is enough of it
                wait = machine.cycles({"memory weight": _UNHIDDEN * weights})
                bill["memory weight"] = _UNHIDDEN * weights * wait / (wait + 3 * bill["points"])
    if work.correlate:
        bill["points summed"] = panels * tiles.cycles(machine, depth, columns, count)
        bill["sum"] = panels * depth * columns
        bill["far point sum"] = weights * machine.past_core(held)
    return total((boxes, bill), (boxes * strips * slabs * problem.groups, {"step": 1}))


def _guard(scheme: Scheme) -> Bill:
    """A floor that is zero, or far below the estimate of the error, leaves suspects."""
    work, problem, tilings = scheme.work, scheme.work.problem, scheme.tilings
    point, peak = scheme.errors
    unit = roundoff(scalar_of(work.dtype)) / work.promise.tolerance
    by_points = point * 0.55 * prod(t.matrices.growth for t in tilings)
    small = unit * max(by_points, peak * sqrt(problem.sources * tilings.pieces))
    too_low = spill(peak * unit, _USUAL_FLOOR * prod(t.full_pieces for t in tilings)) ** 3
    floorless = 1 - prod(t.full_share for t in tilings) * (1 - too_low)
    suspects = problem.target_cells * (problem.groups * problem.targets * small * floorless)
    vectors = problem.groups * tilings.phases * pieces(problem.targets, work.vector)
    # Where most results are suspects, the search outruns its budget and direct sums are taken.
    redone = floorless**2 * spill(small, _HOPELESS) * problem.weights / tilings.phases
    return {
        "guarded vector": _tile_count(scheme) * vectors,
        "suspect": suspects,
        "channels": problem.target_cells * (2 * redone / work.vector),
    }


def _rounds(scheme: Scheme) -> Size:
    return larger(_tile_count(scheme) * scheme.round_tile_bytes / scheme.round_bytes, 1.0)


def bill(scheme: Scheme) -> Bill:
    work, problem, shares = scheme.work, scheme.work.problem, scheme.shares_tiles
    # Unless tiles are shared, each block transforms its own.
    source_times = 1 if shares else pieces(problem.targets, scheme.targets)
    target_times = work.apply + work.correlate * pieces(problem.sources, scheme.sources)
    bills = [
        (1, products(scheme)),
        (source_times, transforms(scheme, True)),
        (target_times, transforms(scheme, False)),
    ]
    if work.apply:
        bills.append((1, _guard(scheme)))
    if work.apply and not work.packed:
        weights = problem.weights * work.item
        far = {"memory weight": weights * work.machine.from_memory(weights)}
        times = real(scheme.boxes) if shares else 1
        bills += [(times, _weights(scheme, True)), (smaller(times, _rounds(scheme)), far)]
        if not shares:  # they are written out to a cache that all cores see
            size = problem.groups * scheme.weight_bytes(problem.targets, problem.sources)
            bills.append((size * work.machine.past_core(size), {"far sum": 1}))
    if work.correlate:
        bills.append((problem.batch if work.per_example else 1, a_part(scheme)))
    return total(*bills)
