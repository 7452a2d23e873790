"""The guard's steps in a Winograd script. What it decides for a tile depends on that tile alone."""

from collections.abc import Callable
from itertools import product

import numpy as np

from convgrad.cpu.conv.winograd.grid import Grid
from convgrad.cpu.conv.winograd.search import run_for
from convgrad.cpu.conv.winograd.settle import BOX, CELL, STRIP, redo, settle
from convgrad.cpu.conv.winograd.tiling import Tiling
from convgrad.cpu.conv.winograd.transform import Final, Marks
from convgrad.cpu.guard import witness
from convgrad.cpu.parts.boxes import Packed
from convgrad.cpu.parts.problem import Operands
from convgrad.cpu.runtime.driver import along_axes
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Ref, Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, pieces

_SPARE = "target tiles"  # whose work is over once they have been transformed


def _taps(tiling: Tiling) -> witness.AxisTaps:
    axis = tiling.axis
    each = (np.arange(first, axis.taps, axis.spacing) for first in reversed(range(axis.spacing)))
    return [(taps, taps // axis.spacing * axis.dilation) for taps in each]


class Guard:
    """`channels` has the epilogue's rows, `row_bytes` apart."""

    def __init__(
        self, grid: Grid, operands: Operands, target: Packed, channels: Ref, row_bytes: Size
    ) -> None:
        assert operands.weight
        program, scheme, work, tilings = grid.program, grid.scheme, grid.work, grid.tilings
        problem, ending, weight = work.problem, operands.ending, operands.weight
        self.grid, self.target = grid, target
        self.final = Final(ending.epilogue._replace(bias=True), work.promise)
        vectors = tilings.phases * pieces(scheme.strip, work.vector)
        self.marks = program.private(
            "marks", grid.most_tiles * vectors * Marks.size(tilings.results) + LINE
        )
        self.source = grid.place_source(operands.source, scheme.slab, _SPARE)
        self.residual = ending.residual and grid.place_target(ending.residual, _SPARE)
        taps = witness.tap_table(list(map(_taps, tilings[1:])), weight.strides[3:], problem.taps)
        advances = [axis.stride for axis in problem.axes]
        results = np.array(list(product(*(range(0, t.unit, t.gap) for t in tilings))))
        phases = list(product(*(range(1 - t.axis.spacing, 1) for t in tilings)))
        cells = program.private("cells to redo", 8 * CELL.words * len(results) * grid.most_tiles)
        self._reading = witness.Reading.of(operands.source, weight)._replace(
            run=run_for(problem.sources)
        )
        self._fields = {
            "witnesses": witness.describe(
                program, problem, operands.source, weight, advances, taps
            ),
            "marks": self.marks.words,
            "cells": cells.words,
            "source": self.source.ref.words,
            "target": target.ref.words,
            "channels": channels.words,
            "row_bytes": row_bytes,
            "block": scheme.targets,
            "slab": scheme.slab,
            "box": along_axes(scheme.box),
            "origins": along_axes([axis.before % axis.spacing for axis in problem.all_axes]),
            "periods": along_axes([axis.spacing for axis in problem.all_axes]),
            "sizes": along_axes([axis.target for axis in problem.all_axes]),
            "cell_strides": along_axes(self.source.strides),
            "phases": program.constant(phases).address,
            "phase_count": len(phases),
            "results": program.constant(results.T).address,
            "places": program.combine(list(results.T), self.source.pitches, target.pitches).address,
            "redo": program.link(
                redo,
                scalar=grid.shape.scalar,
                reading=self._reading._replace(run=1, formats=(weight.format,) * 2),
                results=tilings.results,
                final=self.final.epilogue,
            ),
        }

    def _tiles(self, box: Spans) -> Table:
        program, tilings = self.grid.program, self.grid.tilings

        def along(a: int) -> Table:
            def entry(i: Size) -> list[Size]:
                start = tilings[a].tile_start(i)
                places = start * self.source.pitches[a], start * self.target.pitches[a]
                return [*places, *(start if b == a else 0 for b in range(len(tilings)))]

            return program.tabulate(tilings[a].tile_count(box[a].size), entry, 2 + len(tilings))

        return program.outer(*map(along, range(len(tilings))))

    def steps(self, box: Spans) -> Callable[[range, Table], Step]:
        """For a strip and the table of its vectors, the step that follows its transform."""
        grid, program, slab = self.grid, self.grid.program, self.grid.scheme.slab
        positions, tiles = grid.whole_tiles(box), self._tiles(box)
        last = (grid.work.problem.sources - 1) % slab + 1
        gathers = {n: self.source.gather(positions, 1, n)[0][1:] for n in {slab, last}}
        words = BOX.pack(
            **self._fields,
            tiles=tiles.address,
            tile_count=tiles.length,
            gathers=(*gathers[slab], *gathers[last]),
        )
        address = program.record(words)

        def step(strip: range, vectors: Table) -> Step:
            residual = self.residual and self.residual.gather(positions, 1, len(strip), strip.start)
            words = STRIP.pack(
                box=address,
                first=strip.start,
                count=len(strip),
                vectors=vectors.address,
                residual=residual[0][1:] if residual else (0, 0),
            )
            options = {"reading": self._reading, "results": grid.tilings.results}
            return program.step(settle, words, scalar=grid.shape.scalar, **options)

        return step
