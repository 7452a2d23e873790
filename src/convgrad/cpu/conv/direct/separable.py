"""A direct pass that applies a separable weight an axis at a time, from one box into the next."""

from typing import Any

from convgrad.cpu.conv.direct import factors
from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.conv.direct.panels import Panels
from convgrad.cpu.conv.direct.scheme import DEPTH
from convgrad.cpu.conv.direct.sliding import Results
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.boxes import Box, Packed
from convgrad.cpu.parts.problem import Axis, Operands
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.runtime.driver import GROUP_BLOCK
from convgrad.cpu.runtime.program import Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, larger, pieces, round_up, smaller


class Separable:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.weight
        program, work, scheme = grid.program, grid.work, grid.scheme
        self.grid, self.ending = grid, operands.ending
        lines = factors.lines_of(program, operands.weight, work.dtype)
        pattern = phases.pattern_of(Axis(taps=lines.shape[-1]))
        self.panels = Panels.of(work, scheme, lines, self.ending)._replace(patterns=(pattern,))
        # They are so few that a prepared filter does not keep them.
        self.panels.fill(program, ref := program.shared("weights", self.panels.nbytes))
        units = scheme.units_in(scheme.blocks[0])
        self.lines = ref.stepping(GROUP_BLOCK, units * self.panels.panel_bytes)
        layout = scheme.source_order, (round_up(scheme.blocks[0], scheme.unit), 1), grid.overrun
        between = [
            Packed(program, f"after axis {a}", work.dtype, grid.source.side, spreads, *layout)
            for a, spreads in scheme.sweeps[:-1]
        ]
        self.target = grid.place_target(operands)
        self.boxes: list[Box] = [grid.source, *between, self.target]

    def _rows(self, counts: list[Size], source: Box, target: Box) -> list[Table]:
        program, vector = self.grid.program, self.grid.work.vector
        along = list(zip(counts, source.pitches, target.pitches, strict=True))
        if self.grid.scheme.lanes != "width":
            return [program.progression(*each) for each in along]
        count, *pitches = along.pop()

        def entry(i: Size) -> list[Size]:
            return [smaller(i * vector, larger(count - vector, 0)) * pitch for pitch in pitches]

        last = program.tabulate(pieces(count, vector), entry, 2)
        return [*(program.progression(*each) for each in along), last]

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, row_bytes = self.grid, self.grid.scheme, self.panels.row_bytes
        groups, sizes = blocks[0].size, [span.size for span in box]
        script, row = [], epilogue.ROWS
        for (a, spreads), source, target in zip(scheme.sweeps, self.boxes, self.boxes[1:]):  # noqa: B905
            shape, ends = grid.shape(False), target is self.target
            if ends:
                shape = shape._replace(epilogue=self.ending.epilogue._replace(bias=False))
            counts = [spread.extent(n) for spread, n in zip(spreads, sizes, strict=True)]
            taps = grid.work.problem.all_axes[a].taps
            steps = source.group_stride, target.group_stride
            units = scheme.unit * steps[0], self.panels.panel_bytes, scheme.unit * steps[1]
            refs = source.ref, self.lines.plus(row * row_bytes), target.ref
            rows: list[Any] = self._rows(counts, source, target)
            fields = grid.levels((groups, *units), (1, 0, 0, 0))
            fields |= {
                "biased": int(ends and self.ending.bias is not None),
                "channels": -row * row_bytes,
            }
            if scheme.slides(a):
                rows[a] = counts[a], source.pitches[a], target.pitches[a]
                sliding = Results.of(grid.work, taps, 1, shape)
                step = sliding.step(
                    grid.program, refs, rows, grid.program.constant([0, 0], 2), row_bytes, **fields
                )
            else:
                depth = grid.program.progression(taps, source.pitches[a])
                step = Rows(grid.program, shape, rows).multiply(
                    *refs, depth, DEPTH, False, **fields
                )
            script.append(step)
            row += taps
        return script + self.target.scatter(sizes, groups, 1)
