"""The cuts, phases and boxes that both halves of a direct convolution share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from convgrad.cpu import tiles
from convgrad.cpu.boxes import Box, InPlace, Packed, Side, cell_offsets
from convgrad.cpu.direct.scheme import DEPTH, Scheme, strays
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.memory import round_up
from convgrad.cpu.phases import Phase
from convgrad.cpu.problem import PAIRED, SOURCE, Array, Operand, Work
from convgrad.cpu.program import SOURCE_BLOCK, TARGET_BLOCK, Cut, Program, Spans
from convgrad.cpu.tiles import outer_sum
from convgrad.cpu.weights import padded


class Walk(NamedTuple):
    """One phase within one box."""

    number: int
    phase: tuple[Phase, ...]
    counts: list[int]


class Grid:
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
        if usable and not (
            self.work.correlate and strays(self.work, scheme.lanes, box.pitches[-1])
        ):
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
        unfit = (
            strays(self.work, scheme.lanes, box.pitches[-1])
            if slot == PAIRED
            else adds or self._splits_depth()
        )
        if self._has_vectors(box, False) and not unfit:
            return box
        room = (self.group_room, self.block_panels * scheme.width)
        spreads, order = scheme.target_spreads, scheme.target_order
        return Packed(self.program, side, spreads, order, room, self.overrun, scheme.merged > 1)

    def walks(self, box: Spans) -> Iterator[Walk]:
        for number, phase in enumerate(self.phases):
            counts = [min(s.stop, p.positions) - s.start for s, p in zip(box, phase, strict=True)]
            if min(counts) > 0:
                yield Walk(number, phase, counts)

    def cells(self, walk: Walk, columns: Array, target: Box) -> tuple[Array, Array]:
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
        return self.pairs(np.arange(sources) * self.source.channel_stride, offsets)

    def pairs(self, channels: Array, taps: Iterable[Array]) -> Array:
        """Offsets for each (channel, tap), in the order in which the layout's weights have them."""
        if self.work.channels_last and self.scheme.lanes == "channels":
            return outer_sum(*taps, channels)
        return outer_sum(channels, *taps)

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
