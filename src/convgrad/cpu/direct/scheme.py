"""How a direct convolution is cut into panels, blocks and boxes, and what that should cost."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Literal, NamedTuple

from convgrad.cpu import costs, phases, tiles
from convgrad.cpu.boxes import Order, Spread, even, fit, move_cycles, spread
from convgrad.cpu.memory import round_up
from convgrad.cpu.phases import Phases
from convgrad.cpu.problem import Axis, Work
from convgrad.cpu.weights import choose_parts

Lanes = Literal["channels", "groups", "width"]

DEPTH = 576
"""The most products that one register sums before it is added to memory."""
POSITIONS = {"channels": 160, "groups": 96, "width": 512}
"""The same for a weight gradient, small enough that the cells read stay in the nearest caches."""

_BOX_BYTES = {"channels": 160 << 10, "groups": 192 << 10, "width": 96 << 10}
_LARGEST_BOX_BYTES = 1 << 20
_SUMS_BYTES = 1 << 20
_SUMMED_TARGETS = 128
_UNALIGNED = 1.45


class Scheme(NamedTuple):
    lanes: Lanes
    axes: list[Phases]  # the batch, then space
    merged: int  # how many target residues count as channels; 1 if none do
    columns: int  # vectors or numbers across the tile
    width: int  # target channels in a panel
    blocks: tuple[int, int, int]  # groups, target channels and source channels in a block
    source_order: Order
    target_order: Order
    box: list[int]
    source_spreads: list[Spread]
    target_spreads: list[Spread]
    parts: int
    cycles: float
    seconds: float


def choose(work: Work, lanes: Lanes) -> Scheme | None:
    problem = work.problem
    axes = [Axis(problem.batch, problem.batch), *problem.axes]
    count = prod(axis.spacing for axis in axes)
    mergeable = all(phases.can_merge(a) and a.taps % a.spacing == 0 for a in axes)
    mergeable &= count > 1 and lanes != "groups" and not work.correlate
    if count > phases.MANY and work.apply and work.correlate:
        return None
    forms = [] if mergeable and count > phases.MANY else [[phases.split(axis) for axis in axes]]
    if mergeable and (not forms or problem.targets < 4 * tiles.lanes_of(work.dtype)):
        forms.append([phases.merge(axis) for axis in axes])
    schemes = [scheme for form in forms for scheme in _schemes(work, lanes, form)]
    return min(schemes, key=lambda scheme: scheme.seconds, default=None)


def _schemes(work: Work, lanes: Lanes, axes: list[Phases]) -> Iterator[Scheme]:
    problem, item, vector = work.problem, work.dtype.itemsize, tiles.lanes_of(work.dtype)
    merged = prod(len(a.merged) for a in axes if a.merged is not None)
    targets, sources, groups = problem.targets * merged, problem.sources, problem.groups
    if lanes == "channels":
        columns = tiles.best_columns(-(-targets // vector))
        width = columns * vector
    else:
        width = columns = tiles.best_columns(targets, _UNALIGNED if lanes == "width" else 1)

    target_block, source_block = problem.targets, sources
    # Bytes of a weight gradient's running sums for each source and target channel.
    sums = problem.taps * (item if lanes == "channels" else item * vector)
    if merged == 1:
        few_cells = problem.target_cells < 64 * costs.CHUNKS and problem.weights > 1 << 16
        most = min(256, targets // -(-costs.CHUNKS // groups)) if few_cells else 1024
        if work.correlate and not work.apply:
            most = _SUMMED_TARGETS if lanes == "channels" else 24
        target_block = even(targets, most, width)
    if work.correlate:
        source_block = even(sources, _SUMS_BYTES // (sums * round_up(target_block, width)))
        if work.apply and source_block < sources:
            return

    unit = vector if lanes == "groups" else 1
    if target_block < problem.targets or source_block < sources:
        sizes = {unit}
    else:
        channels = max(sources, targets)
        sizes = {unit, *(round_up(max(n // channels, 1), unit) for n in (16, 64, 256))}
        if work.correlate:
            most = _SUMS_BYTES * unit // (sums * sources * targets)
            sizes = {size for size in sizes if size <= max(most, unit)}
    for size in sorted({even(groups, size, unit) for size in sizes}):
        blocks = (size, target_block, source_block)
        yield _complete(work, lanes, axes, merged, columns, width, blocks)


def _complete(
    work: Work,
    lanes: Lanes,
    axes: list[Phases],
    merged: int,
    columns: int,
    width: int,
    blocks: tuple[int, int, int],
) -> Scheme:
    """Choose the box for given blocks, and estimate the time."""
    problem, item, vector = work.problem, work.dtype.itemsize, tiles.lanes_of(work.dtype)
    groups, targets, sources = blocks
    target_order: Order = "planes" if lanes == "width" else lanes
    source_order = target_order
    if lanes == "channels" and not work.channels_last and (sources <= 8 or not work.apply):
        source_order = "planes"  # broadcasting works from any layout, and this one is a plain copy

    units = -(-groups // vector) if lanes == "groups" else groups
    panels = units * -(-targets * merged // width)
    totals = [axis.positions for axis in axes]
    block_count = prod(
        -(-total // size)
        for total, size in zip(
            (problem.groups, problem.targets, problem.sources), blocks, strict=True
        )
    )
    phase_count = prod(len(axis.phases) for axis in axes)
    depth = sources * prod(sum(len(p.taps) for p in axis.phases) for axis in axes)
    load = _UNALIGNED if lanes == "width" else 1

    def arithmetic(box: list[int]) -> float:
        rows = prod(box[:-1]) * (-(-box[-1] // vector) if lanes == "width" else box[-1])
        share, total = depth / phase_count, 0.0
        if work.apply:
            calls = -(-share // DEPTH) or 1
            total += calls * (
                panels * tiles.cycles(rows, columns, share / calls, load) + costs.CALL
            )
        if work.correlate:
            calls = -(-rows // POSITIONS[lanes])
            each = tiles.cycles(round(share) or 1, columns, rows / calls, load) * 1.05
            total += calls * (panels * each + costs.CALL)
        return total * phase_count

    def spreads(box: list[int]) -> tuple[list[Spread], list[Spread]]:
        last = [lanes == "width" and axis is axes[-1] for axis in axes]
        along = list(zip(axes, box, last, strict=True))
        return [spread(a.offsets, a.advance, n, adjacent) for a, n, adjacent in along], [
            spread(a.residues, a.period, n, adjacent)
            if a.merged is None and a.complete  # else only the cells of each phase may be written
            else Spread(tuple(a.residues.tolist()), a.period, 1, 0)
            for a, n, adjacent in along
        ]

    lane_groups = units * vector if lanes == "groups" else groups
    source_cell = lane_groups * sources * item
    target_cell = lane_groups * round_up(targets * merged, width) * item / merged
    target_cell *= work.apply + work.correlate
    # A box should outlast the weights that stream past it.
    budget = min(max(_BOX_BYTES[lanes], groups * targets * depth * item), _LARGEST_BOX_BYTES)
    whole = arithmetic(totals) * block_count + prod(totals) * target_cell * block_count / 8
    chunks = min(costs.CHUNKS, whole // costs.CHUNK_CYCLES)
    most_positions = max(prod(totals) * block_count // max(chunks, 1), 24)
    largest = [1, *totals[1:]] if work.per_example else totals
    box, layout = largest, None
    for _ in range(3):  # the best layout depends on the box, and the box on the layout
        if layout == (layout := spreads(box)):
            break

        def fits(box: list[int], layout: tuple[list[Spread], ...] = layout) -> bool:
            source, target = (prod(map(Spread.cells, side, box)) for side in layout)
            size = source * source_cell + target * target_cell
            if prod(box) > most_positions:
                return False
            # A large kernel's halo is mostly wasted on a small box.
            return size <= budget or (
                size <= _LARGEST_BOX_BYTES
                and source
                > 3 * prod(len(s.origins) * s.pace * n for s, n in zip(layout[0], box, strict=True))
            )

        halos = [s.reach / s.pace + 0.01 * a for a, s in enumerate(layout[0])]
        halos[-1] += 1 + (0 if work.channels_last and lanes != "width" else 16)
        steps = [1] * (len(axes) - 1) + [vector if lanes == "width" else 1]
        box = fit(largest, halos, fits, steps)
    assert layout is not None

    def moving(order: Order, side: list[Spread], channels: int, whole: int) -> float:
        pieces, run = prod(len(s.origins) for s in side), side[-1].extent(box[-1])
        each = move_cycles(order, work.channels_last, run, groups * channels, item)
        if side[-1].step > 1 and (order == "planes" or not work.channels_last):
            each = max(each, 0.6 if side is layout[0] and side[-1].step == 2 else costs.SCALAR)
        if lanes == "groups" and whole > 1:
            each = costs.SCALAR if work.channels_last else each
        images = prod(s.extent(n) for s, n in zip(side[:-2], box, strict=False))
        cells = prod(map(Spread.cells, side, box))
        return cells * groups * channels * each + pieces * images * 4 * costs.CALL

    box_count = prod(-(-total // size) for total, size in zip(totals, box, strict=True))
    full_boxes = (box_count + prod(totals) / prod(box)) / 2
    each = arithmetic(box) + moving(source_order, layout[0], sources, problem.sources)
    each += moving(target_order, layout[1], targets, problem.targets) * (
        work.apply + work.correlate
    )
    cycles = block_count * (full_boxes * each + box_count * 6 * costs.CALL)
    cycles += costs.streaming(work)
    parts, chunk_count = 0, block_count * box_count
    if work.correlate:
        a_part = problem.weights * (6 if lanes == "width" else 1.5) + block_count * 4 * costs.CALL
        parts = choose_parts(work, block_count, box_count, cycles, a_part)
        cycles, chunk_count = cycles + parts * a_part, block_count * parts
    seconds = costs.elapsed(cycles, chunk_count)
    if work.apply:
        seconds += costs.elapsed(block_count * panels * depth * width * 0.7, costs.CHUNKS)
    return Scheme(
        lanes,
        axes,
        merged,
        columns,
        width,
        blocks,
        source_order,
        target_order,
        box,
        *layout,
        parts,
        cycles,
        seconds,
    )
