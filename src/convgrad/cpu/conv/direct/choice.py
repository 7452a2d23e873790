"""The schemes worth weighing for a direct convolution. They depend on the layer alone."""

from collections.abc import Iterator
from math import prod

from convgrad.cpu.conv.direct.scheme import UNALIGNED, Lanes, Scheme
from convgrad.cpu.parts import phases, tiles
from convgrad.cpu.parts.boxes import Order, Spread, spread
from convgrad.cpu.parts.phases import Pattern
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import even, pieces, round_up

_SUMS_BYTES = 1 << 20
_USUAL_BOX_BYTES, _LARGEST_WINDOW_BYTES = 160 << 10, 400 << 10
_FEW_TAPS, _FEW_CHANNELS, _SMALL_WINDOW = 5, 4, 9
_BROADCAST = 1.15  # beside a plain load, since on some cores it takes a multiplier's turn
_WIDE_CELL, _MOST_LISTED = 129, 1 << 15


def schemes(work: Work, lanes: Lanes) -> Iterator[Scheme]:
    for merges in _mergings(work, lanes):
        plain = _plain(work, lanes, merges)
        for blocks in _blockings(work, plain):
            scheme = _laid_out(work, plain._replace(blocks=blocks, shortcut=work.shortcut))
            yield (scheme := scheme.boxed(work, scheme.budget(work)))
            if _slides_little(work, scheme) or (work.packed and not scheme.keeps_order):
                yield scheme._replace(may_slide=False)
            if _may_clip(work, scheme):
                yield scheme._replace(may_slide=False, clips=True)


def _may_clip(work: Work, scheme: Scheme) -> bool:
    """Whether it can leave the padding out, and might gain by that."""
    problem, axes = work.problem, work.problem.axes
    if any(axis.mode != "zeros" for axis in axes) or work.shortcut or scheme.merged > 1:
        return False
    if scheme.depth > _MOST_LISTED:
        return False
    if scheme.lanes == "groups":
        is_wide = scheme.blocks[0] >= min(problem.groups, _WIDE_CELL)
        return is_wide and problem.sources == problem.targets == 1
    is_dense = problem.groups == 1 or (scheme.blocks[0] == 1 and problem.targets > _FEW_CHANNELS)
    # A few channels are cheap to copy, unless each window has to be copied by itself.
    is_dear = problem.sources > _FEW_CHANNELS or any(a.stride > a.reach + 1 for a in axes)
    return scheme.lanes == "channels" and problem.taps > 1 and is_dense and is_dear


def _slides_little(work: Work, scheme: Scheme) -> bool:
    """With a stride, a short kernel's windows share few cells, and a small image has short lines.
    Then `tile`, whose rows may come from any line, can be the faster."""
    axis = work.problem.all_axes[scheme.sliding_axis]
    return scheme.lanes == "groups" and 1 < axis.stride * axis.spacing < axis.taps <= _FEW_TAPS


def _mergings(work: Work, lanes: Lanes) -> list[bool]:
    """Whether to take the phases one by one, or as further target channels, or to weigh both."""
    axes = work.problem.axes
    count = prod(axis.spacing for axis in axes)
    mergeable = all(map(phases.merges_whole, axes))
    if count == 1 or not mergeable or lanes == "groups" or work.correlate:
        return [] if count > phases.MANY and work.apply and work.correlate else [False]
    if count > phases.MANY:
        return [True]
    return [False, True] if work.problem.targets < 4 * work.vector else [False]


def _plain(work: Work, lanes: Lanes, merges: bool) -> Scheme:
    """A scheme with its phases and its panels, and as yet no blocks or boxes."""
    axes = work.problem.all_axes
    patterns = tuple(phases.pattern_of(axis, merges) for axis in axes)
    positions = list(map(phases.positions_of, axes, patterns))
    targets = work.problem.targets * prod(p.period for p in patterns if p.merges)
    across = work.vector if lanes == "channels" else 1
    load = {"width": UNALIGNED, "channels": _BROADCAST}.get(lanes, 1)
    narrows = lanes == "channels" and not work.correlate
    columns = tiles.best_columns(work.machine, pieces(targets, across), load, narrows)
    unit = work.vector if lanes == "groups" else 1
    order: Order = "planes" if lanes == "width" else lanes
    tile = columns, columns * across
    return Scheme(lanes, unit, patterns, *tile, (1, 1, 1), order, order, [], [], positions, [])


def _blockings(work: Work, scheme: Scheme) -> list[tuple[int, int, int]]:
    """Blocks of groups, targets and sources. A group is split only if it has to be."""
    problem, width, dense = work.problem, scheme.width, scheme.lanes == "channels"
    targets, sources = problem.targets, problem.sources
    # A weight gradient's running sums have a vector for each weight, unless channels fill one.
    pair_bytes = problem.taps * work.item * (1 if dense else work.vector)
    if scheme.merged == 1:
        most = (256 if dense else 24) if work.correlate and not work.apply else 1024
        if work.correlate:
            most = min(most, _SUMS_BYTES // (pair_bytes * width) * width)
        targets = even(targets, most, width)
    # Each panel of dense sums reads all the source's box, so the two share the core's cache.
    room = work.machine.room * (2 + work.apply) // 4 if dense else _SUMS_BYTES
    if work.correlate:
        sources = even(sources, room // (pair_bytes * round_up(targets, width)))
    if sources < problem.sources and work.apply:
        return []
    if (targets, sources) != (problem.targets, problem.sources):
        return [(min(scheme.unit, problem.groups), targets, sources)]

    # Narrow groups go together, up to a few sizes of cell.
    channels = max(sources, targets * scheme.merged)
    is_lanewise = scheme.lanes == "groups" and channels == 1 and work.channels_last
    is_wide = is_lanewise and problem.groups > 256 and problem.taps <= _SMALL_WINDOW
    cells = (16, 64, 256, 1024) if is_wide else (1, 16, 64, 256)
    counts = {round_up(max(n // channels, 1), scheme.unit) for n in cells}
    if work.correlate:
        most = max(room // (pair_bytes * sources * round_up(targets, width)), 1) * scheme.unit
        counts = {count for count in counts if count <= most}
    groups = {even(problem.groups, count, scheme.unit) for count in counts}
    return [(count, targets, sources) for count in sorted(groups)]


def _laid_out(work: Work, scheme: Scheme) -> Scheme:
    """The scheme with the layouts in scratch that suit a box of the usual size."""
    groups, targets, sources = scheme.blocks
    unit = round_up(groups, scheme.unit) * work.item
    length = max(_USUAL_BOX_BYTES / (unit * (targets + sources)), 64) ** (
        1 / len(work.problem.axes)
    )
    window = prod(spread(p.offsets, p.advance, length).cells(1) for p in scheme.patterns)
    if window * sources * unit > _LARGEST_WINDOW_BYTES:  # it would leave no room for a box
        length = 2
    adjacent = [False] * len(work.problem.axes) + [scheme.lanes == "width"]

    def on_target(pattern: Pattern, adjacent: bool) -> Spread:
        if pattern.complete and not pattern.merges:
            return spread(pattern.residues, pattern.period, length, adjacent)
        return Spread(tuple(pattern.residues.tolist()), pattern.period, 1, 0)  # each phase apart

    # Broadcasting works from any layout, and planes are a plain copy of channels first.
    planar = not work.channels_last and (sources <= 8 or not work.apply)
    return scheme._replace(
        source_order="planes" if planar and scheme.lanes == "channels" else scheme.source_order,
        source_spreads=[
            spread(pattern.offsets, pattern.advance, length, each)
            for pattern, each in zip(scheme.patterns, adjacent, strict=True)
        ],
        target_spreads=list(map(on_target, scheme.patterns, adjacent)),
    )
