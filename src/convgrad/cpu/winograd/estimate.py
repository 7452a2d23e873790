"""What a scheme for a Winograd convolution should cost."""

from __future__ import annotations

from math import prod

from convgrad.cpu import costs, tiles, traffic
from convgrad.cpu.costs import Bill
from convgrad.cpu.estimate import Estimate, Timing
from convgrad.cpu.problem import Work
from convgrad.cpu.winograd.scheme import Scheme


def _transform_cycles(before: list[int], after: list[int]) -> float:
    """For one vector of a tile. Each step is bound by its loads, arithmetic and stores alike."""
    total = 25.0
    for a, (old, new) in enumerate(zip(before, after, strict=True)):
        if old * new > 1:
            total += prod(before[:a]) * prod(after[a + 1 :]) * (0.55 * old + new + old * new / 12)
    return total


def timing(work: Work, scheme: Scheme) -> Timing:
    problem, axes, box, columns = work.problem, scheme.axes, scheme.box, scheme.columns
    item, vector = work.dtype.itemsize, tiles.lanes_of(work.dtype)
    products, results, taps = (
        [getattr(t, name) for t in axes] for name in ("products", "results", "taps")
    )
    points, halves = prod(products), work.apply + work.correlate
    pieces, phases = prod(len(t.pieces) for t in axes), prod(t.axis.spacing for t in axes)
    target_blocks = -(-problem.targets // scheme.targets)
    blocks = problem.blocks((1, scheme.targets, scheme.sources))
    boxes = prod(-(-t.positions // size) for t, size in zip(axes, box, strict=True))
    count = -(-prod(t.tile_count(t.positions) for t in axes) // boxes)
    fullness = count / prod(t.tile_count(n) for t, n in zip(axes, box, strict=True))

    targets = -(-problem.targets // target_blocks)
    panels = phases * -(-problem.targets // (columns * vector)) / target_blocks
    depth, target_vectors = pieces * scheme.sources, phases * -(-targets // vector)
    source_vectors = pieces * -(-scheme.sources // vector)
    weight_vectors = depth * panels * columns
    weights = points * weight_vectors * vector * item
    transformed = count * points * (source_vectors + panels * columns) * vector * item
    overflow = costs.spill(transformed + halves * weights, 2 * costs.CORE_CACHE)

    source_form, target_form = [t.source for t in axes], [t.target for t in axes]
    a_box = costs.total(
        (fullness, traffic.bill(work, True, "channels", source_form, box, (1, scheme.sources))),
        (fullness * halves, traffic.bill(work, False, "channels", target_form, box, (1, targets))),
        (1, {"step": 6, "far tile": transformed * overflow}),
    )
    a_box["transform"] = count * source_vectors * _transform_cycles(products, products)
    a_part: Bill = {"step": 4 * panels * halves, "weight transform": 0}
    if work.apply:
        a_box["transform"] += count * target_vectors * _transform_cycles(products, results)
        a_box["points"] = points * panels * tiles.cycles(count, columns, depth)
        a_box["far weight"] = weights * overflow
        a_part["weight transform"] += weight_vectors * _transform_cycles(taps, products)
        a_part["weight"] = weight_vectors * vector * prod(taps)
    if work.correlate:
        a_box["transform"] += count * target_vectors * _transform_cycles(results, products)
        a_box["points summed"] = points * panels * tiles.cycles(depth, columns, count)
        a_box["sum"], a_box["far sum"] = points * weight_vectors, weights * overflow
        a_part["weight transform"] += weight_vectors * _transform_cycles(products, taps)
        a_part["weight sum"] = weight_vectors * vector * prod(taps)
    bills = costs.total((blocks * boxes, a_box)), costs.total((blocks, a_part))
    estimate = Estimate(blocks, boxes, *bills, {})
    return estimate.timing(estimate.parts(work))
