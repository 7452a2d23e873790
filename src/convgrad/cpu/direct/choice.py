"""The schemes worth weighing for a direct convolution."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from convgrad.cpu import costs, phases, tiles
from convgrad.cpu.boxes import Order, Spread, even, fit, spread
from convgrad.cpu.direct.estimate import arithmetic
from convgrad.cpu.direct.scheme import UNALIGNED, Lanes, Scheme
from convgrad.cpu.memory import round_up
from convgrad.cpu.phases import Phases
from convgrad.cpu.problem import Axis, Work

_BOX_BYTES = {"channels": 160 << 10, "groups": 192 << 10, "width": 96 << 10}
_LARGEST_BOX_BYTES = 1 << 20
_SUMS_BYTES, _NEAR_SUMS_BYTES = 1 << 20, costs.CORE_CACHE * 3 // 4
_SUMMED_TARGETS = 128


def schemes(work: Work, lanes: Lanes) -> list[Scheme]:
    problem = work.problem
    axes = [Axis(problem.batch, problem.batch), *problem.axes]
    count = prod(axis.spacing for axis in axes)
    mergeable = all(phases.can_merge(a) and a.taps % a.spacing == 0 for a in axes)
    mergeable &= count > 1 and lanes != "groups" and not work.correlate
    if count > phases.MANY and work.apply and work.correlate:
        return []
    forms = [] if mergeable and count > phases.MANY else [[phases.split(axis) for axis in axes]]
    if mergeable and (not forms or problem.targets < 4 * tiles.lanes_of(work.dtype)):
        forms.append([phases.merge(axis) for axis in axes])
    return [scheme for form in forms for scheme in _schemes(work, lanes, form)]


def _schemes(work: Work, lanes: Lanes, axes: list[Phases]) -> Iterator[Scheme]:
    problem, item, vector = work.problem, work.dtype.itemsize, tiles.lanes_of(work.dtype)
    merged = prod(len(a.merged) for a in axes if a.merged is not None)
    targets, sources, groups = problem.targets * merged, problem.sources, problem.groups
    if lanes == "channels":
        columns = tiles.best_columns(-(-targets // vector))
        width = columns * vector
    else:
        width = columns = tiles.best_columns(targets, UNALIGNED if lanes == "width" else 1)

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
        room = _SUMS_BYTES if work.apply or lanes != "channels" else _NEAR_SUMS_BYTES
        source_block = even(sources, room // (sums * round_up(target_block, width)))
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
    order: Order = "planes" if lanes == "width" else lanes
    # Broadcasting works from any layout, and planes are a plain copy of channels first.
    planar = (
        lanes == "channels" and not work.channels_last and (source_block <= 8 or not work.apply)
    )
    orders = "planes" if planar else order, order
    box = [axis.positions for axis in axes]
    for size in sorted({even(groups, size, unit) for size in sizes}):
        blocks = (size, target_block, source_block)
        yield _boxed(
            work, Scheme(lanes, axes, merged, columns, width, blocks, *orders, box, [], [])
        )


def _spreads(scheme: Scheme) -> Scheme:
    """The scheme with the layouts in scratch that suit its box."""
    last = [scheme.lanes == "width" and axis is scheme.axes[-1] for axis in scheme.axes]
    along = list(zip(scheme.axes, scheme.box, last, strict=True))
    return scheme._replace(
        source_spreads=[spread(a.offsets, a.advance, n, adjacent) for a, n, adjacent in along],
        target_spreads=[
            spread(a.residues, a.period, n, adjacent)
            if a.merged is None and a.complete  # else only the cells of each phase may be written
            else Spread(tuple(a.residues.tolist()), a.period, 1, 0)
            for a, n, adjacent in along
        ],
    )


def _boxed(work: Work, whole: Scheme) -> Scheme:
    """From a scheme with one box for everything, one with boxes for the cache and the cores."""
    problem, item, vector = work.problem, work.dtype.itemsize, tiles.lanes_of(work.dtype)
    lanes, (groups, targets, sources) = whole.lanes, whole.blocks
    lane_groups = round_up(groups, vector) if lanes == "groups" else groups
    source_cell = lane_groups * sources * item
    target_cell = lane_groups * whole.panels * whole.width * item / whole.merged
    target_cell *= work.apply + work.correlate
    # A box should outlast the weights that stream past it.
    budget = min(max(_BOX_BYTES[lanes], groups * targets * whole.depth * item), _LARGEST_BOX_BYTES)
    scheme = _spreads(whole)
    blocks, positions = problem.blocks(whole.blocks), prod(whole.box)
    cycles = blocks * (costs.cycles(arithmetic(work, scheme)) + positions * target_cell / 8)
    chunks = min(costs.CHUNKS, cycles // costs.CHUNK_CYCLES)
    most_positions = max(positions * blocks // max(chunks, 1), 24)

    def fits(box: list[int]) -> bool:
        if prod(box) > most_positions:
            return False
        sides = scheme.source_spreads, scheme.target_spreads
        source, target = (prod(map(Spread.cells, side, box)) for side in sides)
        size = source * source_cell + target * target_cell
        if size <= budget or size > _LARGEST_BOX_BYTES:
            return size <= budget
        # A large kernel's halo is mostly wasted on a small box.
        return source > 3 * prod(box) * prod(len(s.origins) * s.pace for s in sides[0])

    largest = [1, *whole.box[1:]] if work.per_example else whole.box
    steps = [1] * (len(largest) - 1) + [vector if lanes == "width" else 1]
    for attempts_left in reversed(range(3)):  # the layout depends on the box, and the box on it
        halos = [s.reach / s.pace + 0.01 * a for a, s in enumerate(scheme.source_spreads)]
        halos[-1] += 1 if work.channels_last and lanes != "width" else 17
        scheme = scheme._replace(box=fit(largest, halos, fits, steps))
        better = _spreads(scheme)
        settled = better.source_spreads == scheme.source_spreads
        if not attempts_left or (settled and better.target_spreads == scheme.target_spreads):
            break
        scheme = better
    return scheme
