"""What a scheme for a direct convolution should cost."""

from math import prod

from convgrad.cpu.conv.direct.scheme import DEPTH, UNALIGNED, Scheme, strays
from convgrad.cpu.conv.direct.sliding import SUMMED_POSITIONS, Results
from convgrad.cpu.kernels import lanewise
from convgrad.cpu.model.machine import Bill, spill, total
from convgrad.cpu.parts import tiles, traffic
from convgrad.cpu.parts.boxes import Spread
from convgrad.cpu.parts.phases import shift_of
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import Size, larger, pieces, real, smaller, whole


def _reloads(work: Work, scheme: Scheme, weights: float) -> float:
    """How often a tile's cells have left the nearest cache when the next tile wants them."""
    if scheme.lanes == "channels":
        return 0
    height, near = tiles.heights(work.machine, scheme.columns)[0], work.machine.caches.near
    *others, last = scheme.source_spreads
    size = scheme.blocks[2] * prod(s.reach + 1 for s in others) * work.item
    if scheme.lanes == "width":
        return float(spill(size * last.extent(height * work.vector), near))
    size *= last.extent(height) * scheme.units_in(scheme.blocks[0]) * work.vector
    return float(spill(size + weights, near))


def _slid(work: Work, scheme: Scheme, rows: Size, load: float) -> tuple[Size, Size]:
    """The cycles of one panel to apply the weight and to correlate, or None without sliding."""
    a, sources, box = scheme.sliding_axis, scheme.blocks[2], scheme.box
    if not a:
        return None, None
    counts = [max(len(phase.taps) for phase in pattern.phases) or 1 for pattern in scheme.patterns]
    lines, others = sources * prod(counts) // counts[a], rows // box[a]
    phases = scheme.depth / (sources * prod(counts))  # in units of the longest
    results = Results.of(work, counts[a], scheme.patterns[a].advance)
    taps = scheme.sliding_taps(work, sources, counts)
    return (
        None
        if scheme.adds(work.problem)
        else phases * others * results.cycles(box[a], lines, load),
        taps and phases * taps.cycles(lines, others, box[a], load),
    )


def _applying(work: Work, scheme: Scheme, rows: Size, depth: Size, load: float = 1) -> Size:
    """The cycles of one panel."""
    if scheme.twins(work):
        return tiles.cycles(work.machine, rows, 2, depth / 2)
    return tiles.cycles(work.machine, rows, scheme.columns, depth, load)


def _correlating(work: Work, scheme: Scheme, rows: Size, depth: Size, load: float = 1) -> Size:
    if scheme.twins(work):
        return tiles.cycles(work.machine, pieces(rows, 2), 2, depth)
    return tiles.cycles(work.machine, rows, scheme.columns, depth, load)


def _summing(work: Work, scheme: Scheme, runs: Size) -> Bill:
    """What a box's weight gradient takes besides its products, if they come in so many runs."""
    panels = scheme.panels
    vectors, past_core = panels * scheme.depth * scheme.columns, work.machine.past_core
    sums = vectors * work.vector * work.item
    bill = {"sum": runs * vectors, "far sum": runs * (sums * past_core(sums))}
    if scheme.lanes == "channels":  # each panel reads all the source's box
        cells = prod(map(Spread.cells, scheme.source_spreads, scheme.box))
        size = cells * scheme.blocks[2] * work.item
        bill["far tile"] = size * panels * past_core(2 * size) * past_core(sums)
    return bill


def _arithmetic(work: Work, scheme: Scheme) -> Bill:
    """The tile's work on one box."""
    if scheme.clips:
        return _clipped_arithmetic(work, scheme)
    machine, lanes, columns, box = work.machine, scheme.lanes, scheme.columns, scheme.box
    panels = scheme.panels
    phases = prod(len(pattern.phases) for pattern in scheme.patterns)
    rows = prod(box[:-1]) * pieces(box[-1], work.vector if lanes == "width" else 1)
    depth, load = scheme.depth / phases, UNALIGNED if lanes == "width" else 1
    sums = panels * scheme.depth * columns * work.vector * work.item
    bill: Bill = {"step": 3 + phases * (work.apply + work.correlate)}
    slid, slid_summed = _slid(work, scheme, rows, load)
    if work.apply:
        weights = sums / work.vector if lanes == "width" else sums
        if slid is None:
            bill[lanes] = phases * panels * _applying(work, scheme, rows, depth, load)
            held = weights / phases / max(pieces(depth, DEPTH), 1)
            bill["reload"] = bill[lanes] * _reloads(work, scheme, held)
        else:
            bill[f"{lanes} slid"] = panels * slid
        bill["far weight"] = weights * machine.past_core(weights)
        bill["memory weight"] = weights * work.weight_share(work.problem.weights * work.item)
    if work.correlate:
        runs = pieces(rows, scheme.run if slid_summed is None else SUMMED_POSITIONS)
        if slid_summed is None:
            loop = _correlating(work, scheme, round(depth) or 1, rows, load)
            bill[f"{lanes} summed"] = phases * panels * loop
        else:
            bill[f"{lanes} slid summed"] = panels * slid_summed
        bill |= _summing(work, scheme, runs)
    return bill


def _clipping(work: Work, scheme: Scheme) -> tuple[Size, Size]:
    """About the share of the products that meet the source, and the regions in a box."""
    live: Size = 1.0
    regions: Size = 1.0
    for axis, pattern, positions, box in list(
        zip(work.problem.all_axes, scheme.patterns, scheme.positions, scheme.box, strict=True)
    )[1:]:
        offsets = max((phase.offsets for phase in pattern.phases), key=len).tolist() or [0]
        taps, a, shift = len(offsets), pattern.advance, shift_of(axis)
        b = offsets[1] - offsets[0] if taps > 1 else 1
        lost, cuts = 0.0, 0
        for over in (
            -shift - offsets[0],
            shift + (positions - 1) * a + offsets[-1] + 1 - axis.source,
        ):
            over = larger(over, 0)
            n = real(smaller(pieces(over, b), taps))  # the taps that reach past this end
            lost += n * (over + (a - 1) / 2 - (n - 1) * (b / 2)) / a
            cuts += smaller(n, pieces(over, a))
        live *= larger(1 - lost / positions / taps, 1 / taps)
        regions *= smaller(1 + cuts / pieces(positions, box), box)
    return live, regions


def _clipped_arithmetic(work: Work, scheme: Scheme) -> Bill:
    machine, columns, rows = work.machine, scheme.columns, prod(scheme.box)
    panels = scheme.panels
    phases = prod(len(pattern.phases) for pattern in scheme.patterns)
    live, regions = _clipping(work, scheme)
    depth, vectors = scheme.depth / phases, panels * scheme.depth * columns
    sums, halves = vectors * work.vector * work.item, work.apply + work.correlate
    bill: Bill = {"step": 3, "region": halves * phases * regions}
    bill["element"] = halves * phases * (regions * live * depth + rows)
    if scheme.lanes == "groups":
        narrow = panels - scheme.blocks[0] // (lanewise.WIDTH * work.vector) * lanewise.WIDTH
        taps, alone = scheme.depth * live, smaller(regions, rows)  # cells with a tile each
        bill["lanewise"] = taps * (panels + narrow) * (halves * rows + work.apply * alone)
        bill["lanewise result"] = work.apply * phases * (panels + narrow) * rows
        bill["lanewise sum"] = work.correlate * panels * taps * regions
        cells = prod(p.advance for p in scheme.patterns) + halves * phases
        bill["lanewise memory"] = work.memory_share * rows * (cells * panels)
        return bill
    bill["clipped cell"] = halves * phases * rows
    ragged = whole(2 * (regions - 1))  # rows that only fill up a region's last tile
    if work.apply:
        loop = _applying(work, scheme, rows + ragged, depth * live)
        bill["clipped"] = phases * panels * loop
        bill["far weight"] = regions * live * (sums * machine.past_core(sums))
        bill["memory weight"] = sums * work.weight_share(work.problem.weights * work.item)
    if work.correlate:
        loop = _correlating(work, scheme, (round(depth) or 1) + ragged, rows * live)
        bill["channels summed"] = phases * panels * loop
        runs = larger(pieces(rows, scheme.run) * live, 1.0)
        bill |= _summing(work, scheme, runs)
    return bill


def _sweeps(work: Work, scheme: Scheme) -> Bill:
    """The same for a separable weight."""
    across, load = (work.vector, UNALIGNED) if scheme.lanes == "width" else (1, 1)
    bills = []
    for a, spreads in scheme.sweeps:
        *others, last = extents = list(map(Spread.extent, spreads, scheme.box))
        rows, taps = prod(others) * pieces(last, across), work.problem.all_axes[a].taps
        if scheme.slides(a):
            a_line = Results.of(work, taps, 1).cycles(extents[a], 1, load)
            bills.append({f"{scheme.lanes} slid": rows // extents[a] * a_line})
        else:
            bills.append({scheme.lanes: tiles.cycles(work.machine, rows, 1, taps, load)})
    units = scheme.units_in(scheme.blocks[0])
    return total((3 + len(bills), {"step": 1}), *((units, bill) for bill in bills))


def _in_place(work: Work, scheme: Scheme) -> tuple[Size, Size]:
    """Whether the tile is likely to reach the source, and the target, in their own arrays."""
    problem, last = work.problem, work.problem.axes[-1]
    inside = prod(axis.spacing == 1 and axis.before <= 0 for axis in problem.axes)
    inside = 1 if scheme.clips else inside * (scheme.shortcut != "sparse")
    filled = problem.targets % scheme.target_step == 0 and scheme.merged == 1
    if scheme.lanes == "width":
        source, target = (
            (not work.channels_last or problem.groups * channels == 1) and gap == 1
            for channels, gap in ((problem.sources, last.stride), (problem.targets, last.spacing))
        )
        fits = not scheme.adds(problem) and scheme.box[-1] >= work.vector
        return inside * source * fits, filled * target * fits
    if scheme.lanes == "groups":
        fits = work.channels_last and (scheme.clips or problem.groups % work.vector == 0)
        return inside * (fits and problem.sources == 1), fits and problem.targets == 1
    planar = scheme.source_order == "planes"
    return inside * (work.channels_last or planar), filled and work.channels_last


def _traffic(work: Work, scheme: Scheme) -> Bill:
    problem, (groups, targets, sources), box = work.problem, scheme.blocks, scheme.box
    source_stays, target_stays = _in_place(work, scheme)
    paired_stays = target_stays * (problem.targets % scheme.width == 0)
    if work.correlate and work.channels_last:
        cell, last = problem.groups * work.item, problem.axes[-1]
        source_stays *= 1 - strays(work, scheme, cell * problem.sources * last.stride)
        paired_stays *= 1 - strays(work, scheme, cell * problem.targets * last.spacing)
    source = scheme.source_order, scheme.source_spreads, box, (groups, sources), True
    joined = targets % scheme.width == 0 and scheme.merged == 1
    target = scheme.target_order, scheme.target_spreads, box, (groups, targets), joined
    halves = [target_stays] * work.apply + [paired_stays] * work.correlate
    return total(
        (1, traffic.bill(work, True, *source, source_stays)),
        (len(halves), traffic.bill(work, False, *target, sum(halves) / len(halves))),
    )


def a_tap(work: Work, cells: Size) -> Size:
    """The cycles of the tile that each tap of a sparse weight adds for so many results."""
    return cells * (UNALIGNED * 0.55 / work.vector)


def a_part(work: Work, scheme: Scheme) -> Bill:
    """To begin and finish one partial sum of the whole gradient."""
    weights, blocks = work.problem.weights, work.problem.blocks(scheme.blocks)
    return {"lane sum" if scheme.lanes == "width" else "weight sum": weights, "step": 8 * blocks}


def bill(work: Work, scheme: Scheme) -> Bill:
    problem, (groups, targets, _) = work.problem, scheme.blocks
    blocks = problem.blocks(scheme.blocks)
    # The boxes and blocks at the ends are smaller, though not cheaper in proportion.
    full = (real(scheme.boxes) + real(prod(scheme.positions)) / prod(scheme.box)) / 2
    full *= (blocks + problem.weights / problem.taps / prod(scheme.blocks)) / 2
    if scheme.shortcut == "sparse":
        scanned = prod(map(Spread.cells, scheme.source_spreads, scheme.box)) * groups
        a_box = total(
            (scanned / work.vector + 2 * a_tap(work, prod(scheme.box) * groups), {"width": 1}),
            (1, _traffic(work, scheme)),
        )
        return total((full, a_box), (2 * problem.weights, {"element": 1}), (60, {"step": 1}))
    if scheme.shortcut:
        a_box = total((1, _sweeps(work, scheme)), (1, _traffic(work, scheme)))
        return total((full, a_box), (2 * problem.weights, {"factored tap": 1}), (60, {"step": 1}))
    packed = blocks * scheme.units_in(groups) * scheme.unit * scheme.panels_in(targets)
    packed *= scheme.depth * scheme.width * (work.apply and not work.packed)
    # Both gradients together are seldom more than one block, and so need two partial sums.
    results = problem.batch if work.per_example else work.correlate * (1 + work.apply)
    return total(
        (full, total((1, _arithmetic(work, scheme)), (1, _traffic(work, scheme)))),
        (results, a_part(work, scheme)),
        (packed, {"weight": 1}),
    )
