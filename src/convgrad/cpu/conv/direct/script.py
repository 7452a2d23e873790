"""The program of a direct convolution: either half or both, over one gathered box of the source.

Here the scheme is cut further for the threads at hand, in ways that change no sum: smaller blocks,
and smaller boxes where there is no weight gradient.
"""

from math import prod

from convgrad.cpu.conv.direct import estimate
from convgrad.cpu.conv.direct.apply import Apply
from convgrad.cpu.conv.direct.correlate import Correlate
from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.conv.direct.moments import Moments
from convgrad.cpu.conv.direct.scheme import Scheme
from convgrad.cpu.conv.direct.separable import Separable
from convgrad.cpu.conv.direct.stencil import Stencil
from convgrad.cpu.parts import sums
from convgrad.cpu.parts.ahead import Coming, foresee_steps, foresee_weight
from convgrad.cpu.parts.boxes import InPlace
from convgrad.cpu.parts.problem import Dealing, Operands, Work
from convgrad.cpu.runtime.program import Program, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import (
    Size,
    cheapest,
    clipped,
    even,
    fixed,
    larger,
    pieces,
    real,
    round_up,
    smaller,
    where,
    whole,
)

_FEWEST_POSITIONS, _FEW_POSITIONS, _MANY_TAPS, _HEAVY = 24, 400, 36, 1 << 16
_CHUNK_POSITIONS, _LATENESS = 3, 0.08  # what a chunk costs besides its own, and a share of one
_CHUNK_PANELS = 0.05, 0.4  # the same in panels, if it reads its source in place or gathers it
_SHALLOWEST = 96  # with fewer rows of sums, a block does too little with what it gathers
_APPLYING: dict[str, type[Apply | Separable | Stencil]] = {
    "": Apply,
    "separable": Separable,
    "sparse": Stencil,
}


def write(work: Work, scheme: Scheme, program: Program, operands: Operands) -> None:
    cycles = work.machine.cycles(estimate.bill(work, scheme))
    if operands.gradient is None:
        work = work._replace(correlate=False)
        if operands.moments:
            scheme, cut = _in_chunks(work, scheme, sums.chunks_for(cycles / 4)), None
        else:
            cut = _as_it_goes(program, work, scheme, cycles)
        cut = cut or _for_threads(program, work, scheme, cycles)
        if operands.fold or operands.moments:  # the boxes decide the order of those additions
            cut = cut._replace(box=scheme.box)
        _add(program, work, cut, operands, cycles)
        return
    blocks = work.problem.blocks(scheme.blocks)
    a_part = work.machine.cycles(estimate.a_part(work, scheme))
    scheme = _in_chunks(work, scheme, sums.boxes_for(work, blocks, cycles, a_part))
    parts = sums.count_parts(work, blocks, scheme.boxes, cycles, a_part)
    each = parts * (work.problem.batch if work.per_example else 1)
    if operands.target and sums.starves(program, blocks * each, cycles):
        write(work, scheme, program, operands._replace(gradient=None))
        operands, cycles = operands._replace(target=None), cycles / 2
    while operands.target is None and (halved := _halved(scheme, summed=True)):
        if not sums.starves(program, work.problem.blocks(scheme.blocks) * each, cycles):
            break
        scheme = halved
    team = sums.teams_of(work, blocks, parts)
    if operands.target is None:
        scheme = _shared_evenly(program, work, scheme, each // team, cycles)
    dealing = sums.dealing(program, work.problem.blocks(scheme.blocks), scheme.boxes, parts, team)
    _add(program, work, scheme, operands, cycles, dealing)


def _halved(scheme: Scheme, summed: bool) -> Scheme | None:
    """The scheme with half as many groups in a block, or else targets, or `summed` sources."""
    groups, targets, sources = scheme.blocks
    if groups > scheme.unit:
        groups = even(groups, pieces(groups, 2), scheme.unit)
    elif (
        summed
        and scheme.depth >= 18
        and sources > 1
        and (sources > targets or targets <= scheme.width)
    ):
        sources = pieces(sources, 2)
    elif targets > scheme.width and scheme.merged == 1:
        targets = even(targets, pieces(targets, 2), scheme.width)
    blocks = groups, targets, sources
    return None if blocks == scheme.blocks else scheme._replace(blocks=blocks)


def _shared_evenly(
    program: Program, work: Work, scheme: Scheme, parts: Size, cycles: Size
) -> Scheme:
    """With one more block of sources if that helps, as where two threads would share nine."""
    problem, (groups, targets, sources) = work.problem, scheme.blocks
    fewer = pieces(problem.sources, pieces(problem.sources, sources) + 1)
    if fewer * problem.taps < _SHALLOWEST:
        return scheme
    other = scheme._replace(blocks=(groups, targets, fewer))
    now, then = (
        sums.starves(program, problem.blocks(each.blocks) * parts, cycles, spare=24)
        for each in (scheme, other)
    )
    return other if now & (1 - then) else scheme


def _in_chunks(work: Work, scheme: Scheme, chunks: Size) -> Scheme:
    """The scheme with boxes small enough for its blocks to make about so many chunks."""
    positions, budget = real(prod(scheme.positions)), scheme.budget(work)
    share = larger(positions * work.problem.blocks(scheme.blocks) / chunks, _FEWEST_POSITIONS)
    share /= prod(scheme.box)
    # Cutting does not shrink the halo: one window stays, and a little more is allowed besides.
    window = scheme.bytes_in(work, [1] * len(scheme.box))
    rest = (scheme.bytes_in(work, scheme.box) - window) * share * 1.15
    limit = clipped(window + rest, 0.0, budget)
    return scheme.boxed(work, budget, limit)


def _for_threads(program: Program, work: Work, scheme: Scheme, cycles: Size) -> Scheme:
    """A few chunks for each thread. A large weight is split before the data, to be read once."""
    problem, threads = work.problem, program.threads_for(cycles)
    heavy = problem.weights > _HEAVY and problem.target_cells < problem.targets * problem.taps / 4
    each = where(heavy, 2, 4) if problem.taps > 1 else 4  # every block gathers the source anew
    chunks = clipped(cycles / sums.CHUNK_CYCLES, 1, where(threads == 1, 1, each * threads))
    most = where(heavy, scheme.boxes, real(prod(scheme.positions)) / _FEWEST_POSITIONS)
    widest = scheme.blocks[1]
    while (halved := _halved(scheme, False)) and problem.blocks(scheme.blocks) * most < chunks:
        scheme = halved
    if problem.groups == 1 and scheme.blocks[1] < widest:
        scheme = _evenly_wide(work, scheme, widest, threads)
    return _balanced(work, _in_chunks(work, scheme, chunks), scheme.box, threads)


def _evenly_wide(work: Work, scheme: Scheme, widest: int, threads: Size) -> Scheme:
    """With blocks of targets near these that keep the threads busy for equally long."""
    groups, targets, sources = scheme.blocks
    total, width = round_up(work.problem.targets, scheme.target_step), scheme.width
    spare = _CHUNK_PANELS[work.problem.taps > 1] * width

    def time(size: int) -> Size:
        full, rest = divmod(total, size)
        last = where(full % threads > 0, size + spare, rest + spare * bool(rest))
        return (full // threads + _LATENESS) * (size + spare) + last

    near = range(round_up(pieces(targets, 2), width), min(2 * targets + 1, widest), width)
    best = near[fixed(cheapest(list(map(time, near))))]
    return scheme._replace(blocks=(groups, best, sources))


def _balanced(work: Work, scheme: Scheme, largest: list[Size], threads: Size) -> Scheme:
    """With boxes near these, whose chunks the threads can share evenly, as two cannot seven."""
    box = list(scheme.box)
    for a in range(min(2, len(box) - (scheme.lanes == "width"))):
        total, count = scheme.positions[a], pieces(scheme.positions[a], box[a])
        others = real(work.problem.blocks(scheme.blocks) * scheme._replace(box=box).boxes // count)
        spare = _CHUNK_POSITIONS / real(prod(box) // box[a]) + scheme.source_spreads[a].reach / 8
        best, least = box[a], None
        for n in (count, count + 1, count - 1, count - 2, count - 3, 2 * count, threads):
            size = smaller(pieces(total, larger(n, 1)), largest[a])
            # One thread is always a little late, and a large chunk cannot make up for that.
            turns = pieces(whole(others * pieces(total, size)), threads) + _LATENESS
            time = turns * (size + spare)
            least = time * 0.98 if least is None else least
            best, least = where(time < least, size, best), smaller(time, least)
        box[a] = where(threads > 1, best, box[a])
    return scheme._replace(box=box)


def _as_it_goes(program: Program, work: Work, scheme: Scheme, cycles: Size) -> Scheme | None:
    """If the source is small, a chunk takes all of it through a few panels that it packs itself.
    They never leave the core's cache, and the next ones' weights are fetched meanwhile."""
    problem, (groups, targets, sources), room = work.problem, scheme.blocks, work.machine.room
    panel = scheme.depth * scheme.width * work.item
    if program.packed or scheme.lanes != "channels" or groups * scheme.merged > 1:
        return None
    if problem.weights <= _HEAVY or not 0 < panel <= room:
        return None
    # Every block reads the source again, and mostly has to gather it again too.
    stays = work.channels_last and problem.taps == 1
    is_small = problem.source_cells * (sources * work.item) <= room * (8 if stays else 2)
    if not is_small & (real(prod(scheme.positions)) <= _FEW_POSITIONS):
        return None
    targets = even(problem.targets, room * 3 // 8 // panel * scheme.width, scheme.width)
    cut: Scheme | None = scheme._replace(blocks=(1, targets, sources), packs_as_it_goes=True)
    while cut and sums.starves(program, problem.blocks(cut.blocks), cycles, spare=8):
        cut = _halved(cut, False)
    if cut is None or stays:
        return cut
    spared = work.machine.cycles({"memory weight": 3 * problem.weights * work.item})
    return cut if work.machine.cycles(estimate.bill(work, cut)) < cycles + spared else None


def _add(
    program: Program,
    work: Work,
    scheme: Scheme,
    operands: Operands,
    cycles: Size,
    dealing: Dealing | None = None,
) -> None:
    grid = Grid(program, work, scheme, operands)
    halves: list[Apply | Separable | Stencil | Correlate | Moments] = []
    coming, correlate, moments = [Coming(grid.source, scheme.source_spreads)], None, None
    if operands.target:
        halves.append(applying := _APPLYING[scheme.shortcut](grid, operands))
        target = applying.target
        coming.insert(0, Coming(target, scheme.target_spreads, isinstance(target, InPlace)))
        if operands.moments:
            halves.append(moments := Moments(grid, target.side, operands.moments))
    if operands.gradient and operands.paired and dealing:
        correlate = Correlate(grid, operands.paired, operands.gradient(dealing))
        halves.append(correlate)
        coming.append(Coming(correlate.paired, scheme.target_spreads))
    if not grid.shape(False).fetches and not (scheme.sliding_axis and scheme.depth >= _MANY_TAPS):
        # There is too little arithmetic to hide all the traffic, so copies bring their own.
        coming = [each for each in coming if scheme.sliding_axis and isinstance(each.box, InPlace)]
    if scheme.packs_as_it_goes and operands.weight:
        ahead = [foresee_weight(program, operands.weight, scheme.blocks[1])]
    else:
        ahead = foresee_steps(program, work, coming)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        script = grid.source.gather([span.size for span in box], blocks[0].size, blocks[2].size)
        return script + ahead + [step for half in halves for step in half.body(blocks, box)]

    stage = Stage(sums.title(operands), grid.blocks, grid.boxes, cycles, body)
    if correlate:
        stage = stage._replace(before=correlate.before, after=correlate.after)
        stage = sums.dealt(stage, correlate.partials)
    elif scheme.packs_as_it_goes and isinstance(applying, Apply):
        stage = stage._replace(before=applying.pack, parts=1)
    elif operands.fold:  # the boxes of one example add to the same cells
        stage = stage._replace(parts=grid.boxes[0].pieces)
    elif moments:
        stage = stage._replace(before=moments.before, parts=moments.parts)
    program.add(stage)
    if moments:
        moments.sums.finish()
