"""A direct weight gradient: running sums over the boxes of a part."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from convgrad.cpu.direct.grid import Grid
from convgrad.cpu.direct.scheme import POSITIONS
from convgrad.cpu.kernels.tile import ADD
from convgrad.cpu.problem import PAIRED, Array, Operands
from convgrad.cpu.program import SOURCE_BLOCK, Op, Spans
from convgrad.cpu.tiles import Rows, runs
from convgrad.cpu.weights import Gradient, clear_op


class Correlate:
    """A chunk keeps running sums for its block, as panels with a row for each (channel, tap)."""

    def __init__(self, grid: Grid, operands: Operands, parts: int) -> None:
        assert operands.paired and operands.gradient
        self.grid, self.checked = grid, operands.checked
        program, scheme = grid.program, grid.scheme
        self.paired = grid.place_target(PAIRED, operands.paired)
        self.gradient = Gradient(program, grid.work, operands.gradient, parts)
        self.row_bytes = scheme.columns * grid.vector * grid.item
        self.panel_bytes = scheme.blocks[2] * grid.work.problem.taps * self.row_bytes
        self.size = grid.units_in(scheme.blocks[0]) * grid.block_panels * self.panel_bytes
        self.sums = program.private(self.size)

    def before(self, blocks: Spans) -> list[Op]:
        return [clear_op(self.grid.program, self.sums, self.size)]

    def _columns(self, count: int) -> Iterator[tuple[Array, tuple[int, int]]]:
        """Positions along the last axis, with the lanes that count at them."""
        lanes = self.grid.vector
        if self.grid.scheme.lanes != "width":
            yield np.arange(count), (0, lanes)
            return
        whole = count - count % lanes
        if whole:
            yield np.arange(0, whole, lanes), (0, lanes)
        if whole < count:
            start = count - lanes if self.grid.overlaps else whole
            yield np.array([start]), (whole - start, count - start)

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, source, paired = self.grid, self.grid.source, self.paired
        groups, targets, sources = map(len, blocks)
        kernel = [axis.taps for axis in grid.work.problem.axes]
        units = (
            grid.units_in(groups),
            grid.unit * source.group_stride,
            grid.unit * paired.group_stride,
            grid.block_panels * self.panel_bytes,
        )
        panel_step = grid.scheme.width * paired.channel_stride
        panels = (grid.panels_in(targets), 0, panel_step, self.panel_bytes)
        order = grid.pairs(np.arange(sources) * prod(kernel), [np.arange(prod(kernel))])
        slot_of = np.argsort(order) * self.row_bytes
        ops = paired.gather([len(span) for span in box], groups, targets)
        for walk in grid.walks(box):
            taps = [p.taps * prod(kernel[a + 1 :]) for a, p in enumerate(walk.phase[1:])]
            slots = slot_of[grid.pairs(np.arange(sources) * prod(kernel), taps)]
            if not len(slots):
                continue
            rows = Rows(grid.program, grid.shape(True), grid.taps(walk.phase, sources), slots)
            for columns, lanes in self._columns(walk.counts[-1]):
                pairs = np.stack(grid.cells(walk, columns, paired), axis=1)
                table = grid.program.table(pairs)
                ops += [
                    rows.multiply(
                        source.ref,
                        paired.ref,
                        self.sums,
                        depth=table + 16 * first,
                        depth_count=count,
                        y_column=paired.channel_stride,
                        out_column=grid.vector * grid.item,
                        ending=ADD,
                        lanes=lanes,
                        **grid.levels(units, panels, correlate=True),
                    )
                    for first, count in runs(len(pairs), POSITIONS[grid.scheme.lanes])
                ]
        return ops

    def after(self, blocks: Spans, again: bool) -> list[Op]:
        grid, program, operand = self.grid, self.grid.program, self.gradient.operand
        groups, targets, *strides = operand.strides
        sizes = (len(blocks[2]), *operand.shape[3:])
        channels, *taps = (np.arange(n) * s for n, s in zip(sizes, strides, strict=True))
        rows = grid.pairs(channels, taps)
        panel = grid.scheme.width * grid.unit
        op = self.gradient.unpack_op(
            self.gradient.ref.stepping(SOURCE_BLOCK, grid.scheme.blocks[2] * strides[0]),
            self.sums,
            sum_lanes=grid.scheme.lanes == "width",
            rows=program.table(rows),
            row_count=len(rows),
            row_bytes=self.row_bytes,
            columns=program.table(grid.columns(groups, targets, tuple(strides[1:]), False)),
            column_steps=(
                grid.units_in(grid.scheme.blocks[0]) * grid.panels * panel,
                grid.block_panels * panel,
            ),
            count=grid.units_in(len(blocks[0])) * grid.panels_in(len(blocks[1])),
            panel_bytes=self.panel_bytes,
            add=int(again),
            check=int(self.checked),
        )
        return [op]
