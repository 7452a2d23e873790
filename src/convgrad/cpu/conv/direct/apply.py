"""A direct pass that applies the weight: gather a box, run the tile over it, scatter the result."""

from collections.abc import Callable
from functools import partial
from itertools import starmap
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.conv.direct.clipping import Clipped
from convgrad.cpu.conv.direct.grid import Grid, Walk
from convgrad.cpu.conv.direct.panels import Panels
from convgrad.cpu.conv.direct.scheme import DEPTH
from convgrad.cpu.conv.direct.sliding import Results
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.tile import MOST_ROWS, Shape
from convgrad.cpu.parts.boxes import InPlace, Packed
from convgrad.cpu.parts.problem import Operands
from convgrad.cpu.parts.tiles import Rows, heights
from convgrad.cpu.runtime.driver import GROUP_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, even, pieces, smaller

_FEW_CELLS = 1000  # beyond these, the first boxes bring the weight in for the others
_SMALL_WEIGHT_BYTES = 900 << 10  # a larger one is read again after it has left the core's cache


class Apply:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.weight
        program, scheme, self.ending = grid.program, grid.scheme, operands.ending
        self.grid, self.target = grid, grid.place_target(operands)
        panels = Panels.of(grid.work, scheme, operands.weight, self.ending)
        self.row_bytes, self.panel_bytes = panels.row_bytes, panels.panel_bytes
        self.unit_bytes = panels.in_unit * self.panel_bytes
        self.moves = (
            scheme.units_in(scheme.blocks[0]) * panels.in_unit,
            scheme.panels_in(scheme.blocks[1]),
        )
        if scheme.packs_as_it_goes:
            self.panels = program.private("panels", self.moves[1] * self.panel_bytes)
        else:
            ref = program.weights(panels).stepping(GROUP_BLOCK, self.moves[0] * self.panel_bytes)
            self.panels = ref.stepping(TARGET_BLOCK, self.moves[1] * self.panel_bytes)
        ending = self.ending.epilogue._replace(bias=False, residual=False)
        self.layout, self.shape = panels, grid.shape(False)._replace(epilogue=ending)
        # A kept weight has been pushed out of the caches since its last use, by the other layers.
        problem = grid.work.problem
        is_dense = scheme.lanes == "channels" and problem.groups == 1 and not scheme.clips
        if program.packed and is_dense and problem.target_cells <= _FEW_CELLS:
            # If it is soon done with, it need not push the interpreter out of the last cache.
            is_small = problem.weights * grid.work.item <= _SMALL_WEIGHT_BYTES
            passes = program.cold and (is_small or bool(problem.target_cells <= MOST_ROWS))
            self.shape = self.shape._replace(streams=True, passes=passes)
        if scheme.lanes == "channels" and isinstance(self.target, InPlace):
            self.shape = self.shape._replace(awaits=True)
        adds = self.ending.residual or scheme.adds(problem)
        self.axis = 0 if adds else scheme.sliding_axis
        depth = self._taps if scheme.clips else self._lines if self.axis else self._depth
        self.depths: list[Any] = list(map(depth, grid.phases))

    def _depth(self, phase: tuple[int, ...]) -> Table:
        grid = self.grid
        channels = grid.program.progression(grid.work.problem.sources, grid.source.channel_stride)
        taps = (grid.taps(a, n) for a, n in enumerate(phase) if a)
        return grid.program.outer(*self.layout.ordered(channels, taps))

    def _tap_bytes(self, phase: tuple[int, ...], axis: int) -> int:
        """In a panel. The batch's axis stands for the channels."""
        return prod(self.grid.tap_counts(phase)[axis + 1 :]) * self.row_bytes

    def _lines(self, phase: tuple[int, ...]) -> Table:
        """Where each line of taps begins, in the source and in the panel."""
        grid, steps = self.grid, (self.grid.source.channel_stride, self._tap_bytes(phase, 0))
        tables = [grid.program.progression(grid.work.problem.sources, *steps)]
        for a, count in list(enumerate(grid.tap_counts(phase)))[1:]:
            places = np.arange(count) * self._tap_bytes(phase, a)
            tables.append(grid.taps(a, phase[a], places[:1] if a == self.axis else places))
        return grid.program.outer(*tables)

    def _taps(self, phase: tuple[int, ...]) -> list[Table]:
        """Where the channels are, and the taps along each axis, in the source and in the panel."""
        grid, (_, *counts) = self.grid, self.grid.tap_counts(phase)
        sources = grid.work.problem.sources
        step, steps = self.layout.row_steps(sources, counts, self.row_bytes)
        taps = (
            grid.taps(a, phase[a], np.arange(n) * s)
            for a, (n, s) in enumerate(zip(counts, steps, strict=True), 1)
        )
        return [grid.program.progression(sources, grid.source.channel_stride, step), *taps]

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

    def _multiply(self, walk: Walk, depth: Any, row: int, units: Any, targets: int) -> list[Step]:
        """One phase, whose weights begin at this `row` of each panel."""
        count = self.grid.scheme.panels_in(targets)
        grid, program, target, a = self.grid, self.grid.program, self.target, self.axis
        lines, start = grid.cells(walk, target)
        tables = [*starmap(program.progression, lines[:-1]), self._last_axis(walk.counts[-1])]
        x, y, out = grid.source.ref, self.panels.plus(row * self.row_bytes), target.ref.plus(start)
        steps = 0, self.panel_bytes, grid.scheme.width * target.channel_stride
        fields: dict[str, Any] = {"channels": -row * self.row_bytes}
        fields["biased"] = int(self.ending.bias is not None)
        if a:
            taps, pace = grid.tap_counts(walk.phase)[a], grid.scheme.patterns[a].advance
            sliding = Results.of(grid.work, taps, pace, self.shape)
            along, tap_bytes = (
                [*tables[:a], lines[a], *tables[a + 1 :]],
                self._tap_bytes(walk.phase, a),
            )
            fields |= grid.levels(units, (count, *steps))
            return [sliding.step(program, (x, y, out), along, depth, tap_bytes, **fields)]
        if (residual := self.ending.residual) and isinstance(target, InPlace):
            fields["addend"] = (
                residual.ref.slot,
                residual.ref.offset - target.side.operand.ref.offset,
            )
        fields |= {"most": DEPTH, "adds": self.ending.residual is not None}
        most, script = count if self.shape.streams else self._panels_in_cache(walk), []
        for shape, panels in self._tiles(targets):
            multiply = self._multiplier(shape, walk, tables, depth)
            for first in panels[:: (each := even(len(panels), most))]:
                own = (size := min(each, panels.stop - first)), *steps
                levels = grid.levels(units, own) | {"out_column": target.channel_stride}
                if shape.streams:
                    levels = {"outer": own, "inner": (1, 0, 0, 0), "beyond": size * steps[1]}
                panel, cells = y.plus(first * steps[1]), out.plus(first * steps[2])
                script.append(multiply(x, panel, cells, **fields, **levels))
        return script

    def _panels_in_cache(self, walk: Walk) -> int:
        """How many one step may sweep, so that they stay in the core's cache."""
        work = self.grid.work
        length = work.problem.sources * prod(self.grid.tap_counts(walk.phase))
        return work.machine.room * 5 // 16 // (max(min(length, DEPTH), 1) * self.row_bytes)

    def _multiplier(self, shape: Shape, walk: Walk, tables: Any, depth: Any) -> Callable[..., Step]:
        grid = self.grid
        if grid.scheme.clips:
            return Clipped(grid, shape, walk.phase, tables, depth, self.layout.taps_first).multiply
        return partial(Rows(grid.program, shape, tables).multiply, depth=depth)

    def _tiles(self, targets: int) -> list[tuple[Shape, range]]:
        """The tile for each range of panels. The last panel may not need all its columns."""
        scheme, count = self.grid.scheme, self.grid.scheme.panels_in(targets)
        spare = (count * scheme.width - targets * scheme.merged) // scheme.target_step
        columns = scheme.columns - spare
        narrow = self.shape._replace(
            columns=columns, spare=spare, heights=heights(self.grid.work.machine, columns)
        )
        whole = count - bool(spare)
        return [
            each for each in ((self.shape, range(whole)), (narrow, range(whole, count))) if each[1]
        ]

    def pack(self, blocks: Spans) -> list[Step]:
        count = self.grid.scheme.panels_in(blocks[1].size)
        return self.layout.pack(self.grid.program, self.panels, count, self.moves)

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, source, target = self.grid, self.grid.scheme, self.grid.source, self.target
        groups, targets, sizes = blocks[0].size, blocks[1].size, [span.size for span in box]
        steps = (
            scheme.unit * source.group_stride,
            self.unit_bytes,
            scheme.unit * target.group_stride,
        )
        units, script, row = (groups, *steps), [], epilogue.ROWS
        if self.ending.residual and isinstance(target, Packed):
            script += target.gather(sizes, groups, targets, operand=self.ending.residual)
        for walk, depth in zip(grid.walks(box), self.depths, strict=True):
            script += self._multiply(walk, depth, row, units, targets)
            row += grid.work.problem.sources * prod(grid.tap_counts(walk.phase))
        return script + target.scatter(sizes, groups, targets)
