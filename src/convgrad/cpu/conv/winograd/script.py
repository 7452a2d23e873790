"""The program of a Winograd convolution.

For each box: gather it, transform its tiles, multiply at every point of the transform, and change
back. When both gradients are wanted, the source is the output gradient, and one transform of it
serves them both. Shared tiles are made by stages of their own, a round of boxes at a time.

Here the scheme is also cut further for the threads at hand, in ways that change no sum.
"""

from convgrad.cpu.conv.winograd import estimate
from convgrad.cpu.conv.winograd.apply import Apply
from convgrad.cpu.conv.winograd.correlate import Correlate
from convgrad.cpu.conv.winograd.grid import Grid
from convgrad.cpu.conv.winograd.scheme import Scheme
from convgrad.cpu.parts import sums
from convgrad.cpu.parts.ahead import Coming, foresee_steps
from convgrad.cpu.parts.problem import Dealing, Operands
from convgrad.cpu.runtime.program import Cut, Program, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, clipped, even, larger, pieces, smaller, whole

_FEWEST_TILES = 9
_THREAD_ROUND_BYTES = 256 << 10


def write(scheme: Scheme, program: Program, operands: Operands) -> None:
    work, machine = scheme.work, program.machine
    cycles = machine.cycles(estimate.bill(scheme))
    if operands.gradient is None:
        _write_apply(program, scheme, operands, cycles)
        return
    blocks, a_part = work.problem.blocks(scheme.blocks), machine.cycles(estimate.a_part(scheme))
    wanted = smaller(sums.chunks_for(cycles) / 2, sums.boxes_for(work, blocks, cycles, a_part))
    scheme = _in_chunks(scheme, wanted, 2 * _FEWEST_TILES)
    parts = sums.count_parts(work, blocks, scheme.boxes, cycles, a_part)
    each = parts * (work.problem.batch if work.per_example else 1)

    def starves(scheme: Scheme) -> Size:
        return sums.starves(program, work.problem.blocks(scheme.blocks) * each, cycles)

    if operands.target and starves(scheme):
        _write_apply(program, scheme, operands._replace(gradient=None), cycles / 2)
        operands, cycles = operands._replace(target=None), cycles / 2
    while operands.target is None and (halved := _halved(scheme, True)) and starves(scheme):
        scheme = halved
    team, blocks = sums.teams_of(work, blocks, parts), work.problem.blocks(scheme.blocks)
    _add(
        program, scheme, operands, cycles, sums.dealing(program, blocks, scheme.boxes, parts, team)
    )


def _write_apply(program: Program, scheme: Scheme, operands: Operands, cycles: Size) -> None:
    problem, threads = scheme.work.problem, program.threads_for(cycles)
    if scheme.work.correlate:  # half of a joint scheme, which keeps only its slabs
        scheme = scheme._replace(work=scheme.work._replace(correlate=False))
    if scheme.shares_tiles:  # each box of each block transforms the weights again, so few will do
        chunks = threads
    else:
        chunks = clipped(cycles / sums.CHUNK_CYCLES, 1, 3 * threads - 2 * (threads == 1))
    smallest = scheme.boxed(_FEWEST_TILES).boxes
    while (halved := _halved(scheme, False)) and problem.blocks(scheme.blocks) * smallest < threads:
        scheme = halved
    scheme = _in_chunks(scheme, chunks, _FEWEST_TILES)
    if scheme.shares_tiles:
        program.section()
    _add(program, scheme, operands, cycles)
    if scheme.shares_tiles:
        program.section()


def _in_chunks(scheme: Scheme, chunks: Size, fewest: int) -> Scheme:
    """The scheme with boxes small enough for its blocks to make so many chunks."""
    boxes = pieces(whole(chunks), scheme.work.problem.blocks(scheme.blocks))
    return scheme.boxed(larger(pieces(scheme.tilings.tile_count(scheme.positions), boxes), fewest))


def _halved(scheme: Scheme, summed: bool) -> Scheme | None:
    """The scheme with half as many targets in a block, or `summed` sources."""
    targets, sources, vector = scheme.targets, scheme.sources, scheme.work.vector
    if summed and sources > vector and (sources >= targets or targets <= scheme.width):
        return scheme.blocked(targets, even(sources, pieces(sources, 2), vector))
    if targets > scheme.width:
        return scheme.blocked(even(targets, pieces(targets, 2), scheme.width), sources)
    if scheme.width > vector:  # a narrower tile is slower, so this comes last
        return scheme._replace(width=vector).blocked(min(targets, vector), sources)
    return None


def _span(scheme: Scheme, threads: Size) -> Size:
    """The boxes in a round of shared tiles."""
    a_box = scheme.tilings.tile_count(scheme.box) * scheme.round_tile_bytes
    return even(scheme.boxes, (scheme.round_bytes + threads * _THREAD_ROUND_BYTES) // a_box)


def _add(
    program: Program,
    scheme: Scheme,
    operands: Operands,
    cycles: Size,
    dealing: Dealing | None = None,
) -> None:
    span = _span(scheme, program.threads) if scheme.shares_tiles else None
    grid = Grid(program, scheme, operands.source, span)
    halves: list[Apply | Correlate] = []
    coming, correlate = [Coming(grid.source, grid.source.spreads)], None
    if operands.target:
        halves.append(applying := Apply(grid, operands))
        coming.insert(0, Coming(applying.target, applying.target.spreads, is_next=False))
    if operands.gradient and operands.paired and dealing:
        halves.append(correlate := Correlate(grid, operands.paired, operands.gradient(dealing)))
        coming.append(Coming(correlate.paired, correlate.paired.spreads))
    ahead = foresee_steps(program, scheme.work, coming[:1] if scheme.shares_tiles else coming)

    def for_source(blocks: Spans, box: Spans) -> list[Step]:
        return grid.transform_source(blocks[2].size, box)

    def before(blocks: Spans) -> list[Step]:
        return [step for half in halves for step in half.before(blocks)]

    def body(blocks: Spans, box: Spans) -> list[Step]:
        script = [] if scheme.shares_tiles else for_source(blocks, box)
        return script + ahead + [step for half in halves for step in half.body(blocks, box)]

    if scheme.shares_tiles:
        blocks = [grid.blocks[0], Cut(), Cut(scheme.work.problem.sources, scheme.slab)]
        own = program.machine.cycles(estimate.transforms(scheme, True))
        program.add(Stage("transform source tiles", blocks, grid.boxes, own, for_source, span=span))
        cycles = larger(cycles - own, own)
    stage = Stage(sums.title(operands), grid.blocks, grid.boxes, cycles, body, before, span=span)
    if correlate:
        stage = sums.dealt(stage._replace(after=correlate.after), correlate.partials)
    program.add(stage)
