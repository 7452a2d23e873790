"""A Winograd pass that applies the weight. A chunk first transforms its own block of it."""

from __future__ import annotations

import numpy as np

from convgrad.cpu.kernels.tile import ADD, STORE
from convgrad.cpu.problem import BIAS, TARGET, WEIGHT, Operands
from convgrad.cpu.program import Op, Ref, Spans
from convgrad.cpu.tiles import Rows, outer_sum, runs
from convgrad.cpu.weights import pack_op, padded
from convgrad.cpu.winograd.grid import Grid, records
from convgrad.cpu.winograd.scheme import DEPTH


class Apply:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.target and operands.weight
        self.grid, self.operands, self.weight = grid, operands, operands.weight
        self.target = grid.place_target(TARGET, operands.target)
        self.weights = grid.program.private(grid.points * grid.weights_pitch)
        self.bias = grid.program.private(grid.panels_in(grid.scheme.targets) * grid.row_bytes)

    def before(self, blocks: Spans) -> list[Op]:
        grid, program, ops = self.grid, self.grid.program, []
        weight = Ref(WEIGHT, self.weight.offset)
        for offset, fields in grid.staging(self.weight, blocks, packing=True):
            ops.append(pack_op(program, grid.vector, weight, grid.staged, **fields))
            ops.append(grid.transform_weights(self.weights.plus(offset), len(blocks[2]), True))
        if bias := self.operands.bias:
            channels = np.arange(bias.shape[0]).reshape(self.weight.shape[:2])
            table = padded(channels * bias.strides[0], 1, grid.width, True)
            fields = {
                "rows": program.table([0]),
                "row_count": 1,
                "row_bytes": grid.panels_in(len(blocks[1])) * grid.row_bytes,
                "columns": program.table(table),
                "column_steps": (table.shape[1], grid.scheme.targets),
                "count": 1,
            }
            ops.append(pack_op(program, grid.vector, Ref(BIAS, bias.offset), self.bias, **fields))
        return ops

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, target, targets = self.grid, self.target, len(blocks[1])
        starts = grid.tile_offsets(target, box)
        numbers, panels = np.arange(len(starts)), grid.panels_in(targets)
        rows = Rows(
            grid.program, grid.shape, numbers * grid.tile_pitch, numbers * grid.result_pitch
        )
        depth = grid.depth(len(blocks[2]))
        table = grid.program.table(depth)
        ops = [
            rows.multiply(
                grid.tiles,
                self.weights.plus(first * grid.row_bytes),
                grid.results,
                depth=table + 8 * first,
                depth_count=count,
                outer=(grid.points, grid.point_pitch, grid.weights_pitch, grid.results_pitch),
                inner=(len(grid.phases) * panels, 0, grid.panel_bytes, grid.row_bytes),
                ending=ADD if first else STORE,
            )
            for first, count in runs(len(depth), DEPTH)
        ]
        vectors, phases = grid.vectors_in(targets), np.arange(len(grid.phases))
        change = grid.transform(
            [m.outputs for m in grid.matrices],
            (grid.results, grid.strides_of("products", grid.results_pitch)),
            (target.ref, grid.cell_strides(target)),
            records(numbers * grid.result_pitch, starts),
            records(
                outer_sum(phases * panels * grid.row_bytes, vectors),
                outer_sum(grid.phase_offsets(target), vectors),
                outer_sum(phases * 0, vectors),
            ),
            final=True,
            bias=self.bias.words,
            has_bias=int(self.operands.bias is not None),
        )
        sizes = [len(span) for span in box]
        return [*ops, change, *target.scatter(sizes, 1, targets, self.operands.accumulate)]
