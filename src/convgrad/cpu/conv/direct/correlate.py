"""A direct weight gradient: running sums over the boxes of a part."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import numpy as np

from convgrad.cpu.conv.direct.clipping import Clipped
from convgrad.cpu.conv.direct.grid import Grid, Walk
from convgrad.cpu.conv.direct.panels import Panels
from convgrad.cpu.conv.direct.sliding import Taps
from convgrad.cpu.parts.boxes import Packed
from convgrad.cpu.parts.problem import Ending, Operand, Partials
from convgrad.cpu.parts.sums import clear_step, sift_step
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.parts.weights import outer_sum, row_fields, unpack_step
from convgrad.cpu.runtime.driver import SOURCE_BLOCK
from convgrad.cpu.runtime.program import Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, where


class Correlate:
    """A chunk keeps running sums for its block, as panels with a row for each (channel, tap)."""

    def __init__(self, grid: Grid, paired: Operand, partials: Partials) -> None:
        work, scheme, (groups, targets, sources) = grid.work, grid.scheme, grid.scheme.blocks
        self.grid, self.paired, self.partials = grid, grid.place_paired(paired), partials
        self.panels = Panels.of(work, scheme, partials.weight, Ending())
        self.row_bytes = scheme.columns * work.vector * work.item
        self.panel_bytes = sources * work.problem.taps * self.row_bytes
        self.unit_bytes = scheme.panels_in(targets) * self.panel_bytes
        self.size = scheme.units_in(groups) * self.unit_bytes
        self.sums = grid.program.private("running sums", self.size)
        # Whole boxes are sifted, so what a gather leaves unwritten has to be cleared.
        boxes = (grid.source, self.paired) * grid.sifted
        self._sifted = [(box.ref, box.nbytes) for box in boxes if isinstance(box, Packed)]

    def before(self, blocks: Spans) -> list[Step]:
        buffers = [(self.sums, self.size), *self._sifted]
        return [clear_step(self.grid.program, *buffer) for buffer in buffers]

    def _last_axis(self, count: Size) -> Iterator[tuple[Table, tuple[Size, Size]]]:
        """The (source, paired) offsets of positions along it, with the lanes that count there."""
        grid, program, lanes = self.grid, self.grid.program, self.grid.work.vector
        pitches = grid.source.pitches[-1], self.paired.pitches[-1]
        if grid.scheme.lanes != "width":
            yield program.progression(count, *pitches), (0, lanes)
            return
        yield program.progression(count // lanes, *(lanes * p for p in pitches)), (0, lanes)
        # The same lanes take the rest whether or not the box is packed, and so give the same bits.
        rest = count % lanes
        start = count - where(grid.overlaps, lanes, rest)
        end = program.tabulate(rest > 0, lambda _: [start * pitch for pitch in pitches], 2)
        yield end, (count - rest - start, count - start)

    def _rows(self, sources: int, phase: tuple[int, ...], slid: int) -> tuple[list[Table], int]:
        """A phase's channels and its taps, in the source and in the sums. Along an axis that is
        `slid`, only its first tap is listed, and the bytes to the next one's sums come too."""
        grid, kernel = self.grid, [axis.taps for axis in self.grid.work.problem.axes]
        step, steps = self.panels.row_steps(sources, kernel, self.row_bytes)
        tables, apart = [], 0
        for a, tap_bytes in enumerate(steps, 1):
            places = grid.scheme.patterns[a].phases[phase[a]].taps * tap_bytes
            if a == slid:
                places, apart = places[:1], int(np.diff(places).max(initial=0))
            tables.append(grid.taps(a, phase[a], places))
        pace = 1 + grid.scheme.twins(grid.work, sources)
        pitches = pace * grid.source.channel_stride, pace * step
        channels = grid.program.progression(sources // pace, *pitches)
        return [channels, *tables], apart

    def _multiply(self, sources: int, walk: Walk, **levels: Any) -> list[Step]:
        """The steps for one phase, if it has any taps."""
        grid, scheme, program = self.grid, self.grid.scheme, self.grid.program
        if not all(counts := grid.tap_counts(walk.phase)):
            return []
        sliding = scheme.sliding_taps(grid.work, sources, counts)
        a = scheme.sliding_axis if sliding else 0
        tables, apart = self._rows(sources, walk.phase, a)
        lines, start = grid.cells(walk, self.paired)
        refs = grid.source.ref, self.paired.ref.plus(start), self.sums
        columns: dict[str, Any] = {
            "y_column": self.paired.channel_stride,
            "out_column": self.row_bytes // scheme.columns,
        }
        if scheme.clips:
            cells, first = list(starmap(program.progression, lines)), self.panels.taps_first
            clipped = Clipped(grid, grid.shape(True, sources), walk.phase, cells, tables, first)
            return [clipped.multiply(*refs, scheme.run, True, **(columns | levels))]
        outer, script = list(starmap(program.progression, lines[:-1])), []
        tables = self.panels.ordered(tables[0], tables[1:])
        rows = sliding or Rows(program, grid.shape(True, sources), tables)
        for last, lanes in self._last_axis(walk.counts[-1]):
            cells, fields = [*outer, last], {"lanes": lanes, **levels}
            if isinstance(rows, Taps):
                del cells[a]
                script.append(rows.step(program, refs, tables, apart, cells, lines[a], **fields))
            else:
                depth, fields = program.outer(*cells), fields | columns
                script.append(rows.multiply(*refs, depth, scheme.run, True, **fields))
        return script

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, scheme, source, paired = self.grid, self.grid.scheme, self.grid.source, self.paired
        groups, targets, sources = (span.size for span in blocks)
        steps = (
            scheme.unit * source.group_stride,
            scheme.unit * paired.group_stride,
            self.unit_bytes,
        )
        units = (groups, *steps)
        panels = (
            scheme.panels_in(targets),
            0,
            scheme.width * paired.channel_stride,
            self.panel_bytes,
        )
        script = paired.gather([span.size for span in box], groups, targets)
        if self._sifted:
            script.append(sift_step(grid.program, grid.work.dtype, self._sifted))
        levels = grid.levels(units, panels, correlate=True)
        for walk in grid.walks(box):
            script += self._multiply(sources, walk, **levels)
        return script

    def after(self, blocks: Spans) -> list[Step]:
        program, scheme, weight = self.grid.program, self.grid.scheme, self.partials.weight
        groups, targets, *strides = weight.strides
        sizes = (blocks[2].size, *weight.shape[3:])
        channels, *taps = (np.arange(n) * s for n, s in zip(sizes, strides, strict=True))
        panel = scheme.width * scheme.unit
        moved = weight._replace(
            ref=weight.ref.stepping(SOURCE_BLOCK, scheme.blocks[2] * strides[0])
        )
        step = unpack_step(
            program,
            self.partials._replace(weight=moved),
            self.sums,
            sum_lanes=scheme.lanes == "width",
            **row_fields(program, outer_sum(*self.panels.ordered(channels, taps)), False),
            row_bytes=self.row_bytes,
            columns=program.constant(
                self.panels.columns(groups, targets, strides[1:], False)
            ).address,
            column_steps=(
                scheme.units_in(scheme.blocks[0]) * self.panels.in_unit * panel,
                scheme.panels_in(scheme.blocks[1]) * panel,
            ),
            count=scheme.units_in(blocks[0].size) * scheme.panels_in(blocks[1].size),
            panel_bytes=self.panel_bytes,
        )
        return [step]
