"""A Winograd weight gradient: sums at every point, transformed back at the end of a chunk."""

from __future__ import annotations

import numpy as np

from convgrad.cpu.kernels.tile import ADD
from convgrad.cpu.problem import PAIRED, Operands
from convgrad.cpu.program import SOURCE_BLOCK, Op, Spans
from convgrad.cpu.tiles import Rows, outer_sum, runs
from convgrad.cpu.weights import Gradient, clear_op
from convgrad.cpu.winograd.grid import Grid, records
from convgrad.cpu.winograd.matrices import transposed
from convgrad.cpu.winograd.scheme import DEPTH


class Correlate:
    def __init__(self, grid: Grid, operands: Operands, parts: int) -> None:
        assert operands.paired and operands.gradient
        self.grid = grid
        self.paired = grid.place_target(PAIRED, operands.paired)
        self.gradient = Gradient(grid.program, grid.work, operands.gradient, parts)
        self.sums = grid.program.private(grid.points * grid.weights_pitch)

    def before(self, blocks: Spans) -> list[Op]:
        return [clear_op(self.grid.program, self.sums, self.grid.points * self.grid.weights_pitch)]

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, paired, targets = self.grid, self.paired, len(blocks[1])
        starts, vectors = grid.tile_offsets(paired, box), grid.vectors_in(targets)
        numbers, panels = np.arange(len(starts)), grid.panels_in(targets)
        # Here the transformed tiles are packed as panels: [point][phase, panel][tile][column].
        panel_bytes = len(starts) * grid.row_bytes
        packed = vectors // grid.row_bytes * panel_bytes + vectors % grid.row_bytes
        change = grid.transform(
            [transposed(m.outputs) for m in grid.matrices],
            (paired.ref, grid.cell_strides(paired)),
            (grid.results, grid.strides_of("products", grid.results_pitch)),
            records(starts, numbers * grid.row_bytes),
            records(
                outer_sum(grid.phase_offsets(paired), vectors),
                outer_sum(np.arange(len(grid.phases)) * panels * panel_bytes, packed),
                0,
            ),
        )
        depth = grid.depth(len(blocks[2]))
        rows = Rows(grid.program, grid.shape, depth, np.arange(len(depth)) * grid.row_bytes)
        table = grid.program.table(numbers * grid.tile_pitch)
        products = [
            rows.multiply(
                grid.tiles,
                grid.results.plus(first * grid.row_bytes),
                self.sums,
                depth=table + 8 * first,
                depth_count=count,
                outer=(grid.points, grid.point_pitch, grid.results_pitch, grid.weights_pitch),
                inner=(len(grid.phases) * panels, 0, panel_bytes, grid.panel_bytes),
                ending=ADD,
            )
            for first, count in runs(len(starts), DEPTH)
        ]
        return [*paired.gather(grid.whole_tiles(box), 1, targets), change, *products]

    def after(self, blocks: Spans, again: bool) -> list[Op]:
        grid, gradient, ops = self.grid, self.gradient, []
        ref = gradient.ref.stepping(SOURCE_BLOCK, grid.scheme.sources * gradient.operand.strides[2])
        for offset, fields in grid.staging(gradient.operand, blocks, packing=False):
            ops.append(grid.transform_weights(self.sums.plus(offset), len(blocks[2]), False))
            ops.append(gradient.unpack_op(ref, grid.staged, add=int(again), check=1, **fields))
        return ops
