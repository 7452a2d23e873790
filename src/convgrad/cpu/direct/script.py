"""The program of a direct convolution: either half or both, over one gathered box of the source."""

from __future__ import annotations

from convgrad.cpu.direct.apply import Apply
from convgrad.cpu.direct.correlate import Correlate
from convgrad.cpu.direct.grid import Grid
from convgrad.cpu.direct.scheme import Scheme
from convgrad.cpu.estimate import Timing
from convgrad.cpu.problem import Operands, Work
from convgrad.cpu.program import Op, Program, Spans, Stage


def build(work: Work, scheme: Scheme, timing: Timing, operands: Operands, dry: bool) -> Program:
    program = Program(work.dtype, dry)
    grid = Grid(program, work, scheme, operands.source)
    apply = Apply(grid, operands) if work.apply else None
    correlate = Correlate(grid, operands, timing.parts) if work.correlate else None

    def body(blocks: Spans, box: Spans) -> list[Op]:
        ops = grid.source.gather([len(span) for span in box], len(blocks[0]), len(blocks[2]))
        for half in (apply, correlate):
            ops += half.body(blocks, box) if half else []
        return ops

    stage = Stage(grid.blocks, grid.boxes, timing.alone, body)
    if correlate:
        stage = stage._replace(before=correlate.before, after=correlate.after, parts=timing.parts)
    program.add(stage)
    if correlate:
        correlate.gradient.add_up()
    return program.finish()
