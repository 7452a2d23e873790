"""The scripts of a Winograd convolution.

For each box: gather it, transform its tiles, multiply at every point of the transform, and
transform back. A chunk first transforms its own block of the weights. When both gradients are
wanted, the source is the output gradient, and one transform of it serves them both.
"""

from __future__ import annotations

from convgrad.cpu.estimate import Timing
from convgrad.cpu.problem import Operands, Work
from convgrad.cpu.program import Op, Program, Spans, Stage
from convgrad.cpu.winograd.apply import Apply
from convgrad.cpu.winograd.correlate import Correlate
from convgrad.cpu.winograd.grid import Grid
from convgrad.cpu.winograd.scheme import Scheme


def build(work: Work, scheme: Scheme, timing: Timing, operands: Operands, dry: bool) -> Program:
    program = Program(work.dtype, dry)
    grid = Grid(program, work, scheme, operands.source)
    apply = Apply(grid, operands) if work.apply else None
    correlate = Correlate(grid, operands, timing.parts) if work.correlate else None
    halves = [half for half in (apply, correlate) if half]

    def before(blocks: Spans) -> list[Op]:
        return [op for half in halves for op in half.before(blocks)]

    def body(blocks: Spans, box: Spans) -> list[Op]:
        return grid.body(blocks, box) + [op for half in halves for op in half.body(blocks, box)]

    stage = Stage(grid.blocks, grid.boxes, timing.alone, body, before, parts=timing.parts)
    program.add(stage._replace(after=correlate.after) if correlate else stage)
    if correlate:
        correlate.gradient.add_up()
    return program.finish()
