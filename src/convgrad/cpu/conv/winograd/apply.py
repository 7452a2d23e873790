"""A Winograd pass that applies the weight: multiply at the points, and change back."""

import numpy as np

from convgrad.cpu.conv.winograd.grid import Grid, slices
from convgrad.cpu.conv.winograd.guard import Guard
from convgrad.cpu.conv.winograd.scheme import DEPTH
from convgrad.cpu.conv.winograd.weights import Part
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.parts.boxes import skewed
from convgrad.cpu.parts.problem import Operand, Operands
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.parts.weights import pack_step, padded, row_fields
from convgrad.cpu.runtime.program import Spans, Step
from convgrad.cpu.runtime.sizes import pieces, round_up


class Apply:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.target and operands.weight
        program, scheme = grid.program, grid.scheme
        self.grid, self.ending = grid, operands.ending
        self.target = grid.place_target(operands.target)
        self.weights = grid.weights(operands.weight, scheme.points)
        self.as_it_goes = scheme.shares_tiles and not program.packed
        if self.as_it_goes:
            self.place = self.weights.private(
                program, "weights of a slab", scheme.strip, scheme.slab
            )
        else:
            self.place = self.weights.whole(program.weights(self.weights), scheme.targets, 0)
        self.point_bytes = skewed(grid.most_tiles * scheme.result_pitch)
        self.results = program.private("target tiles", scheme.points * self.point_bytes)
        self.channel_bytes = round_up(scheme.targets, scheme.width) * grid.work.item
        self.channels = program.private("epilogue", epilogue.ROWS * self.channel_bytes)
        self.guard = Guard(grid, operands, self.target, self.channels, self.channel_bytes)

    def before(self, blocks: Spans) -> list[Step]:
        """Pack the block's bias and scale."""
        grid, program = self.grid, self.grid.program
        groups, targets = self.weights.weight.shape[:2]
        numbers = padded(
            np.arange(groups * targets).reshape(groups, -1), 1, grid.scheme.width, True
        )
        rows = {epilogue.BIAS: self.ending.bias or Operand.constant(0, [groups * targets])}
        rows |= {epilogue.SCALE: self.ending.scale} if self.ending.scale else {}
        return [
            pack_step(
                program,
                self.weights.vector,
                operand,
                self.channels.plus(row * self.channel_bytes),
                self.ending.rounded if operand is self.ending.bias else None,
                **row_fields(program, np.zeros(1, np.int64), True),
                row_bytes=round_up(blocks[1].size, grid.scheme.width) * grid.work.item,
                columns=program.constant(numbers * operand.strides[0]).address,
                column_steps=(numbers.shape[1], grid.scheme.targets),
                count=1,
            )
            for row, operand in rows.items()
        ]

    def _multiply(self, rows: Rows, strip: range) -> list[Step]:
        grid, scheme, program, script = self.grid, self.grid.scheme, self.grid.program, []
        panels = range(strip.start // scheme.width, pieces(strip.stop, scheme.width))
        place = self.place
        for run in slices(scheme.sources, scheme.run):
            first = place.at(scheme.panels_in(strip.start), run.start)
            if self.as_it_goes:
                script += self.weights.forward(program, place, Part(scheme.targets, 0, panels, run))
            then = (strip.start, run.stop) if run.stop < scheme.sources else (strip.stop, 0)
            slabs, channels = np.divmod(run, scheme.slab)
            columns = np.repeat(slabs, grid.tilings.pieces), grid.depth(channels)
            step = rows.multiply(
                grid.tiles,
                place.ref if self.as_it_goes else first,
                self.results,
                program.combine(columns, (grid.slab_bytes, 1)),
                DEPTH,
                adds=run.start > 0,
                beyond=place.at(scheme.panels_in(then[0]), then[1]).offset - first.offset,
                outer=(scheme.points, grid.point_bytes, place.point_bytes, self.point_bytes),
                inner=(scheme.panels_in(len(strip)), 0, place.panel_bytes, grid.row_bytes),
            )
            script.append(step)
        return script

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, program, target = self.grid, self.grid.scheme, self.grid.program, self.target
        pitches = scheme.source_pitch, scheme.result_pitch
        shape = grid.shape._replace(streams=program.packed)
        rows = Rows(program, shape, [program.progression(grid.tile_count(box), *pitches)])
        starts = grid.tile_table(target, box, scheme.result_pitch)
        sizes, script = [span.size for span in box], []
        settling = self.guard.steps(box)
        for strip in slices(blocks[1].size, scheme.strip):
            script += self._multiply(rows, strip)
            if residual := self.ending.residual:
                script += target.gather(grid.whole_tiles(box), 1, len(strip), strip.start, residual)
            vectors = grid.target_vectors(target, len(strip), grid.row_bytes)
            change = grid.route(target, self.results, self.point_bytes, starts, vectors).back(
                [tiling.matrices.outputs for tiling in grid.tilings.changed],
                self.guard.final,
                errors=[program.tape.symbol(error) for error in scheme.errors],
                marks=self.guard.marks.words,
                channels=self.channels.plus(strip.start * grid.work.item).words,
                row_bytes=self.channel_bytes,
            )
            script += [
                change,
                settling(strip, vectors),
                *target.scatter(sizes, 1, len(strip), strip.start),
            ]
        return script
