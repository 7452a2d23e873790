"""A direct pass that applies the weight: gather a box, run the tile over it, scatter the result."""

from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.conv.direct.panels import Panels
from convgrad.cpu.conv.direct.scheme import DEPTH
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.parts.boxes import InPlace, Packed
from convgrad.cpu.parts.problem import Operands
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.runtime.driver import GROUP_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, even, pieces, smaller


class Apply:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.weight
        program, scheme, self.ending = grid.program, grid.scheme, operands.ending
        self.grid, self.target = grid, grid.place_target(operands)
        panels = Panels.of(grid.work, scheme, operands.weight, self.ending)
        self.row_bytes, self.panel_bytes = panels.row_bytes, panels.panel_bytes
        self.unit_bytes = panels.in_unit * self.panel_bytes
        self.panels = (
            program.weights(panels)
            .stepping(GROUP_BLOCK, scheme.units_in(scheme.blocks[0]) * self.unit_bytes)
            .stepping(TARGET_BLOCK, scheme.panels_in(scheme.blocks[1]) * self.panel_bytes)
        )
        channels = program.progression(grid.work.problem.sources, grid.source.channel_stride)
        taps = grid.taps()
        self.depths = [
            program.outer(*panels.ordered(channels, map(list.__getitem__, taps, phase[1:])))
            for phase in grid.phases
        ]

    def _last_axis(self, count: Size) -> Table:
        """The (source, target) offsets at which the rows of the tile start along the last axis."""
        grid, vector = self.grid, self.grid.work.vector
        pitches = grid.source.pitches[-1], self.target.pitches[-1]
        if grid.scheme.lanes != "width":
            return grid.program.progression(count, *pitches)
        overlaps = InPlace in (type(grid.source), type(self.target))

        def entry(i: Size) -> list[Size]:
            start = smaller(i * vector, count - vector) if overlaps else i * vector
            return [start * pitch for pitch in pitches]

        return grid.program.tabulate(pieces(count, vector), entry, 2)

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, source, target = self.grid, self.grid.scheme, self.grid.source, self.target
        groups, targets, sizes = blocks[0].size, blocks[1].size, [span.size for span in box]
        panel_step, count = scheme.width * target.channel_stride, scheme.panels_in(targets)
        steps = (
            scheme.unit * source.group_stride,
            self.unit_bytes,
            scheme.unit * target.group_stride,
        )
        units = (scheme.units_in(groups), *steps)
        shape = grid.shape(False)._replace(
            epilogue=self.ending.epilogue._replace(bias=False, residual=False)
        )
        script, row = [], epilogue.ROWS
        if self.ending.residual:
            assert isinstance(target, Packed)
            script += target.gather(sizes, groups, targets, operand=self.ending.residual)
        for walk, depth in zip(grid.walks(box), self.depths, strict=True):
            tables, start = grid.cells(walk, target)
            rows = Rows(grid.program, shape, [*tables, self._last_axis(walk.counts[-1])])
            # One step sweeps only as many panels as stay in the core's cache.
            swept = max(min(depth.length, DEPTH), 1) * self.row_bytes
            most = even(count, grid.work.machine.room * 5 // 16 // swept)
            for first in range(0, count, most):
                panels = (min(most, count - first), 0, self.panel_bytes, panel_step)
                step = rows.multiply(
                    source.ref,
                    self.panels.plus(first * self.panel_bytes + row * self.row_bytes),
                    target.ref.plus(start + first * panel_step),
                    depth,
                    DEPTH,
                    adds=self.ending.residual is not None,
                    biased=int(self.ending.bias is not None),
                    channels=-row * self.row_bytes,
                    out_column=target.channel_stride,
                    **grid.levels(units, panels),
                )
                script.append(step)
            row += depth.length
        return script + target.scatter(sizes, groups, targets)
