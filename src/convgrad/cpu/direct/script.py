"""The scripts of a direct convolution: gather a box, run the tile over it, scatter the result."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu import costs, tiles
from convgrad.cpu.boxes import Box, InPlace, Packed, Side, cell_offsets
from convgrad.cpu.direct.scheme import DEPTH, POSITIONS, Scheme
from convgrad.cpu.kernels.tile import ADD, ADD_BIAS, STORE, Shape
from convgrad.cpu.memory import round_up
from convgrad.cpu.phases import Phase
from convgrad.cpu.problem import (
    BIAS,
    PAIRED,
    SOURCE,
    TARGET,
    WEIGHT,
    Array,
    Operand,
    Operands,
    Work,
)
from convgrad.cpu.program import (
    GROUP_BLOCK,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    Cut,
    Op,
    Program,
    Ref,
    Spans,
    Stage,
)
from convgrad.cpu.tiles import Rows, outer_sum, runs
from convgrad.cpu.weights import Gradient, clear_op, pack_op, padded

_PANELS_BYTES = 160 << 10  # of weights that one call sweeps, so that they stay in the second cache
_PACK_ELEMENTS = 8192


def build(work: Work, scheme: Scheme, operands: Operands, dry: bool) -> Program:
    program = Program(work.dtype, dry)
    grid = _Grid(program, work, scheme, operands.source)
    apply = _Apply(grid, operands) if work.apply else None
    correlate = _Correlate(grid, operands) if work.correlate else None

    def body(blocks: Spans, box: Spans) -> list[Op]:
        ops = grid.source.gather([len(span) for span in box], len(blocks[0]), len(blocks[2]))
        for half in (apply, correlate):
            ops += half.body(blocks, box) if half else []
        return ops

    stage = Stage(grid.blocks, grid.boxes, scheme.cycles * costs.CYCLE, body)
    if correlate:
        stage = stage._replace(before=correlate.before, after=correlate.after, parts=scheme.parts)
    program.add(stage)
    if correlate:
        correlate.gradient.add_up()
    return program.finish()


class _Walk(NamedTuple):
    """One phase within one box."""

    number: int
    phase: tuple[Phase, ...]
    counts: list[int]


class _Grid:
    """What both halves share: the cuts, the phases and the source's box."""

    def __init__(self, program: Program, work: Work, scheme: Scheme, source: Operand) -> None:
        self.program, self.work, self.scheme = program, work, scheme
        problem = work.problem
        self.item, self.vector = work.dtype.itemsize, tiles.lanes_of(work.dtype)
        totals = (problem.groups, problem.targets, problem.sources)
        self.blocks = [Cut(total, size) for total, size in zip(totals, scheme.blocks, strict=True)]
        self.boxes = [
            Cut(axis.positions, size, any(p.positions < axis.positions for p in axis.phases))
            for axis, size in zip(scheme.axes, scheme.box, strict=True)
        ]
        self.phases = list(product(*(axis.phases for axis in scheme.axes)))
        # A *unit* is a group, or a vector of groups where the lanes run along them.
        self.unit = self.vector if scheme.lanes == "groups" else 1
        self.group_room = round_up(scheme.blocks[0], self.unit)
        self.panels = -(-problem.targets * scheme.merged // scheme.width)
        self.block_panels = self.panels_in(scheme.blocks[1])
        # Along the width, a row's last vector overlaps the one before it if the row is long enough.
        shortest = min(p.positions for p in scheme.axes[-1].phases) - self.boxes[-1].spans()[-1][0]
        self.overlaps = scheme.lanes == "width" and min(shortest, scheme.box[-1]) >= self.vector
        self.overrun = -scheme.box[-1] % self.vector if scheme.lanes == "width" else 0
        self.source = self._place_source(source)

    def units_in(self, groups: int) -> int:
        return -(-groups // self.unit)

    def panels_in(self, targets: int) -> int:
        return -(-targets * self.scheme.merged // self.scheme.width)

    def _has_vectors(self, box: InPlace, is_source: bool) -> bool:
        """Whether every vector that the tile would touch is whole and inside the array."""
        problem, scheme = self.work.problem, self.scheme
        if box.side.operand.dtype != self.work.dtype:
            return False
        if not is_source and (problem.targets % scheme.width or scheme.merged > 1):
            return False
        if scheme.lanes == "width":
            return self.overlaps and box.pitches[-1] == self.item
        if scheme.lanes == "groups":
            return box.group_stride == self.item and problem.groups % self.vector == 0
        return box.channel_stride == self.item or (is_source and scheme.source_order == "planes")

    def _crowds_cache(self, box: InPlace) -> bool:
        """Whether a walk over many cells would land in a few cache sets."""
        return self.scheme.lanes != "width" and box.pitches[-1] % 512 == 0

    def _place_source(self, operand: Operand) -> Box:
        problem, scheme = self.work.problem, self.scheme
        advances = [axis.advance for axis in scheme.axes]
        modes = ["zeros", *(axis.mode for axis in problem.axes)]
        groups, _, sources = scheme.blocks
        side = Side(
            SOURCE,
            operand,
            problem.sources,
            groups,
            sources,
            SOURCE_BLOCK,
            scheme.box,
            advances,
            modes,
        )
        box = InPlace(side)
        inside = all(
            p.offsets.min() >= 0 and (p.positions - 1) * axis.advance + p.offsets.max() < size
            for axis, size in zip(scheme.axes, side.sizes, strict=True)
            for p in axis.phases
            if len(p.taps)
        )
        usable = inside and self._has_vectors(box, True) and not self._splits_depth()
        if usable and not (self.work.correlate and self._crowds_cache(box)):
            return box
        room = (self.group_room, sources)
        return Packed(
            self.program, side, scheme.source_spreads, scheme.source_order, room, self.overrun
        )

    def _splits_depth(self) -> bool:
        """Overlapping vectors cannot be added to twice, so a long sum along the width is packed."""
        problem = self.work.problem
        return self.scheme.lanes == "width" and problem.sources * problem.taps > DEPTH

    def place_target(self, slot: int, operand: Operand, adds: bool = False) -> Box:
        problem, scheme = self.work.problem, self.scheme
        periods = [axis.period for axis in scheme.axes]
        groups, targets, _ = scheme.blocks
        modes = ["zeros"] * len(periods)
        side = Side(
            slot,
            operand,
            problem.targets,
            groups,
            targets,
            TARGET_BLOCK,
            scheme.box,
            periods,
            modes,
        )
        box = InPlace(side)
        unfit = self._crowds_cache(box) if slot == PAIRED else adds or self._splits_depth()
        if self._has_vectors(box, False) and not unfit:
            return box
        room = (self.group_room, self.block_panels * scheme.width)
        spreads, order = scheme.target_spreads, scheme.target_order
        return Packed(self.program, side, spreads, order, room, self.overrun, scheme.merged > 1)

    def walks(self, box: Spans) -> Iterator[_Walk]:
        for number, phase in enumerate(self.phases):
            counts = [min(s.stop, p.positions) - s.start for s, p in zip(box, phase, strict=True)]
            if min(counts) > 0:
                yield _Walk(number, phase, counts)

    def cells(self, walk: _Walk, columns: Array, target: Box) -> tuple[Array, Array]:
        """The offsets of a walk's positions in the source and in the target."""
        positions = [*map(np.arange, walk.counts[:-1]), columns]
        start = 0
        if self.scheme.merged == 1:
            residues = [np.array([p.residue]) for p in walk.phase]
            start = sum(int(target.offsets(a, r)[0]) for a, r in enumerate(residues))
        return cell_offsets(self.source, positions), cell_offsets(target, positions) + start

    def taps(self, phase: tuple[Phase, ...], sources: int) -> Array:
        """The offsets in the source of a phase's (channel, tap) pairs."""
        offsets = [self.source.offsets(a, p.offsets) for a, p in enumerate(phase)]
        return outer_sum(np.arange(sources) * self.source.channel_stride, *offsets)

    def columns(self, groups: int, targets: int, taps: tuple[int, ...], packing: bool) -> Array:
        """The offsets of all panels' columns in a weight with these strides."""
        problem, scheme = self.work.problem, self.scheme
        shifts = [
            a.merged * s for a, s in zip(scheme.axes[1:], taps, strict=True) if a.merged is not None
        ]
        channels = outer_sum(*shifts, np.arange(problem.targets) * targets)
        table = np.add.outer(np.arange(problem.groups) * groups, channels)
        table = padded(padded(table, 1, scheme.width, packing), 0, self.unit, packing)
        return table.reshape(-1, self.unit, table.shape[1]).transpose(0, 2, 1)

    def shape(self, correlate: bool) -> Shape:
        lanes, columns = self.scheme.lanes, self.scheme.columns
        return Shape(
            tiles.scalar_of(self.work.dtype),
            tiles.heights(columns),
            columns,
            x_vector=lanes != "channels",
            y_vector=correlate or lanes != "width",
            y_packed=not correlate,
            masked=correlate and lanes == "width",
        )

    def levels(
        self, units: tuple[int, ...], panels: tuple[int, ...], correlate: bool = False
    ) -> dict[str, tuple[int, ...]]:
        """The tile's two repeats. Groups in lanes move within a cache line, so they go inside."""
        # A weight gradient's panel of y is strided, so it is fetched once for all the rows.
        panel_stays = correlate and self.scheme.lanes == "channels"
        outer, inner = (
            (panels, units) if self.scheme.lanes == "groups" or panel_stays else (units, panels)
        )
        return {"outer": outer, "inner": inner}


class _Apply:
    """A panel of weights is the bias, then each phase's (channel, tap) rows."""

    def __init__(self, grid: _Grid, operands: Operands) -> None:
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
                outer_sum(channels, *(p.taps * s for p, s in zip(phase[1:], taps, strict=True)))
                for phase in grid.phases
            ]
        )
        jobs = [(Ref(WEIGHT, weight.offset), 1, rows, (groups, targets, tuple(taps)))]
        if bias:
            step = bias.strides[0]
            strides = (step * weight.shape[1], step, (0,) * len(taps))
            jobs.append((Ref(BIAS, bias.offset), 0, np.zeros(1, np.int64), strides))
        elements = self.panel_bytes // grid.item
        cut = Cut(count, -(-_PACK_ELEMENTS // elements))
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


class _Correlate:
    """A chunk keeps running sums for its block, as panels with a row for each (channel, tap)."""

    def __init__(self, grid: _Grid, operands: Operands) -> None:
        assert operands.paired and operands.gradient
        self.grid, self.checked = grid, operands.checked
        program, scheme = grid.program, grid.scheme
        self.paired = grid.place_target(PAIRED, operands.paired)
        self.gradient = Gradient(program, grid.work, operands.gradient, scheme.parts)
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
        ops = paired.gather([len(span) for span in box], groups, targets)
        for walk in grid.walks(box):
            taps = [p.taps * prod(kernel[a + 1 :]) for a, p in enumerate(walk.phase[1:])]
            slots = outer_sum(np.arange(sources) * prod(kernel), *taps) * self.row_bytes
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
        rows = outer_sum(*(np.arange(n) * s for n, s in zip(sizes, strides, strict=True)))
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
