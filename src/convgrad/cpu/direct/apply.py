"""A direct pass that applies the weight: gather a box, run the tile over it, scatter the result."""

from __future__ import annotations

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.boxes import InPlace
from convgrad.cpu.direct.grid import Grid
from convgrad.cpu.direct.scheme import DEPTH
from convgrad.cpu.kernels.tile import ADD, ADD_BIAS, STORE
from convgrad.cpu.problem import BIAS, TARGET, WEIGHT, Array, Operand, Operands
from convgrad.cpu.program import GROUP_BLOCK, TARGET_BLOCK, Cut, Op, Ref, Spans, Stage
from convgrad.cpu.tiles import Rows, runs
from convgrad.cpu.weights import pack_op

_PANELS_BYTES = 160 << 10  # of weights that one call sweeps, so that they stay in the second cache
_PACK_ELEMENTS = 8192


class Apply:
    """A panel of weights is the bias, then each phase's (channel, tap) rows."""

    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.target and operands.weight
        self.grid, self.operands = grid, operands
        program, scheme, sources = grid.program, grid.scheme, grid.work.problem.sources
        self.target = grid.place_target(TARGET, operands.target, operands.accumulate)
        depths = [grid.taps(phase, sources) for phase in grid.phases]
        self.depths = [(program.table(depth), len(depth)) for depth in depths]
        self.first_rows = np.cumsum([1, *map(len, depths)]).tolist()
        self.row_bytes = scheme.width * grid.unit * grid.item
        self.panel_bytes = self.first_rows[-1] * self.row_bytes
        count = grid.units_in(grid.work.problem.groups) * grid.panels
        start = program.shared(count * self.panel_bytes)
        self._pack(operands.weight, start, count)
        units = grid.units_in(scheme.blocks[0])
        self.panels = start.stepping(GROUP_BLOCK, units * grid.panels * self.panel_bytes)
        self.panels = self.panels.stepping(TARGET_BLOCK, grid.block_panels * self.panel_bytes)

    def _pack(self, weight: Operand, start: Ref, count: int) -> None:
        grid, program, bias = self.grid, self.grid.program, self.operands.bias
        groups, targets, sources, *taps = weight.strides
        channels = np.arange(weight.shape[2]) * sources
        rows = np.concatenate(
            [
                grid.pairs(channels, (p.taps * s for p, s in zip(phase[1:], taps, strict=True)))
                for phase in grid.phases
            ]
        )
        jobs = [(Ref(WEIGHT, weight.offset), 1, rows, (groups, targets, tuple(taps)))]
        if bias:
            step = bias.strides[0]
            strides = (step * weight.shape[1], step, (0,) * len(taps))
            jobs.append((Ref(BIAS, bias.offset), 0, np.zeros(1, np.int64), strides))
        elements = self.panel_bytes // grid.item
        # Neighbouring panels may be neighbours in the weight, which is then read in longer runs.
        cut = Cut(count, max(-(-_PACK_ELEMENTS // elements), min(count // costs.CHUNKS, 16)))
        panels = start.stepping(GROUP_BLOCK, cut.size * self.panel_bytes)

        def body(blocks: Spans, box: Spans) -> list[Op]:
            return [
                pack_op(
                    program,
                    1 if grid.scheme.lanes == "width" else grid.vector,
                    ref,
                    panels.plus(first * self.row_bytes),
                    rows=program.table(rows),
                    row_count=len(rows),
                    row_bytes=self.row_bytes,
                    columns=program.table(grid.columns(*strides, packing=True)),
                    column_steps=(cut.size * self.row_bytes // grid.item, 0),
                    count=len(blocks[0]),
                    panel_bytes=self.panel_bytes,
                )
                for ref, first, rows, strides in jobs
            ]

        program.add(Stage([cut], [], (count * elements * 0.7 + costs.CALL) * costs.CYCLE, body))

    def _columns(self, count: int) -> Array:
        """The positions along the last axis at which a row of the tile starts."""
        grid = self.grid
        if grid.scheme.lanes != "width":
            return np.arange(count)
        starts = np.arange(0, count, grid.vector)
        if isinstance(grid.source, InPlace) or isinstance(self.target, InPlace):
            return np.minimum(starts, count - grid.vector)
        return starts

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, source, target = self.grid, self.grid.source, self.target
        groups, targets = len(blocks[0]), len(blocks[1])
        panel_step = grid.scheme.width * target.channel_stride
        units = (
            grid.units_in(groups),
            grid.unit * source.group_stride,
            grid.panels * self.panel_bytes,
            grid.unit * target.group_stride,
        )
        ops = []
        for walk in grid.walks(box):
            cells = grid.cells(walk, self._columns(walk.counts[-1]), target)
            rows = Rows(grid.program, grid.shape(False), *cells)
            table, depth = self.depths[walk.number]
            most = _PANELS_BYTES // (max(min(depth, DEPTH), 1) * self.row_bytes)
            for panel, panels in runs(grid.panels_in(targets), max(most, 1)):
                for first, count in runs(depth, DEPTH):
                    row = (self.first_rows[walk.number] + first) * self.row_bytes
                    op = rows.multiply(
                        source.ref,
                        self.panels.plus(panel * self.panel_bytes + row),
                        target.ref.plus(panel * panel_step),
                        depth=table + 8 * first,
                        depth_count=count,
                        out_column=target.channel_stride,
                        ending=ADD if first else ADD_BIAS if self.operands.bias else STORE,
                        bias=-row,
                        **grid.levels(units, (panels, 0, self.panel_bytes, panel_step)),
                    )
                    ops.append(op)
        sizes = [len(span) for span in box]
        return ops + target.scatter(sizes, groups, targets, self.operands.accumulate)
