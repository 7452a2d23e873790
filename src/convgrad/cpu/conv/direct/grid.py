"""The cuts, phases and boxes that both halves of a direct convolution share."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import gcd, prod
from operator import and_, eq
from typing import Any, NamedTuple

import numpy as np

from convgrad.cache import Remembered
from convgrad.cpu.conv.direct.scheme import Scheme, strays
from convgrad.cpu.conv.direct.sliding import Line
from convgrad.cpu.kernels.clip import room_for
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts import phases, tiles
from convgrad.cpu.parts.boxes import Box, InPlace, Packed, Side
from convgrad.cpu.parts.problem import Fold, Operand, Operands, Work, scalar_of
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Cut, Program, Spans, Table
from convgrad.cpu.runtime.sizes import Size, larger, pieces, round_up, smaller
from convgrad.geometry import Array


class Walk(NamedTuple):
    """One phase within one box."""

    phase: tuple[int, ...]  # its number along each axis
    counts: list[Size]  # of positions, which may be none


def _lie_alike(target: Operand, residual: Operand | None) -> Size:
    if residual is None:
        return True
    if residual.format != target.format or not residual.ref.slot:
        return False
    return reduce(and_, map(eq, residual.strides, target.strides))


class Grid:
    """What both halves share: the cuts, the phases and the source's box."""

    def __init__(self, program: Program, work: Work, scheme: Scheme, operands: Operands) -> None:
        self.program, self.work, self.scheme = program, work, scheme
        problem, patterns = work.problem, scheme.patterns
        totals = (problem.groups, problem.targets, problem.sources)
        self.blocks = list(map(Cut, totals, scheme.blocks))
        several = [len(pattern.phases) > 1 for pattern in patterns]
        self.boxes = list(map(Cut, scheme.positions, scheme.box, several))
        self.phases = list(product(*(range(len(pattern.phases)) for pattern in patterns)))
        self._positions = [
            [phases.positions_of(axis, pattern, n) for n in range(len(pattern.phases))]
            for axis, pattern in zip(problem.all_axes, patterns, strict=True)
        ]
        self.overrun = -scheme.box[-1] % work.vector if scheme.lanes == "width" else 0
        # Along the width, a row in an array ends with a vector that overlaps the one before it.
        # That would add twice to what is there, so such a sum is taken in scratch.
        adds = operands.ending.residual or scheme.adds(problem)
        self._adds_twice = scheme.lanes == "width" and bool(adds)
        self.sifted = operands.sifted
        self.source = self._place_source(operands)
        listed = {"cells": prod(scheme.box), "taps": scheme.depth} if scheme.clips else {}
        self.rooms = [program.private(f"{name} listed", room_for(n)) for name, n in listed.items()]

    @Remembered
    def overlaps(self) -> Size:
        """Whether every row is as long as a vector."""
        shortest = self._positions[-1][-1] - self.boxes[-1].last.start
        return smaller(shortest, self.scheme.box[-1]) >= self.work.vector

    # Whether a box stays in its array is asked once, as each `if` on a size may cost a program.

    def _has_vectors(self, box: InPlace, step: int = 0) -> Size:
        """Whether every vector that the tile would touch is whole and inside the array.

        On the target's side, it takes channels in multiples of `step`.
        """
        problem, scheme, item = self.work.problem, self.scheme, self.work.item
        if box.side.operand.dtype != self.work.dtype:
            return False
        if step and (problem.targets % step or scheme.merged > 1):
            return False
        inside = sum(box.side.leads) == 0
        if scheme.lanes == "width":
            return inside & (box.pitches[-1] == item) & self.overlaps
        if scheme.lanes == "groups":
            fits = scheme.clips or problem.groups % self.work.vector == 0
            return fits and inside & (box.group_stride == item)
        planar = not step and scheme.source_order == "planes"
        return planar or inside & (box.channel_stride == item)

    def _reads_inside(self, side: Side) -> Size:
        inside: Size = True
        for a, pattern in enumerate(self.scheme.patterns):
            reading = [(n, p.offsets) for n, p in enumerate(pattern.phases) if len(p.taps)]
            first = min((int(offsets.min()) for _, offsets in reading), default=0)
            lasts = (
                (self._positions[a][n] - 1) * pattern.advance + int(o.max()) for n, o in reading
            )
            inside &= side.origins[a] + first >= 0
            inside &= side.origins[a] + reduce(larger, lasts, 0) < side.sizes[a]
        return inside

    def _keeps_close(self, box: InPlace) -> Size:
        return 1 - strays(self.work, self.scheme, box.pitches[-1])

    def _place_source(self, operands: Operands) -> Box:
        work, scheme = self.work, self.scheme
        advances = [pattern.advance for pattern in scheme.patterns]
        origins = list(map(phases.shift_of, work.problem.all_axes))
        side = Side.source(work, operands.source, scheme.blocks, scheme.box, advances, origins)
        box = InPlace(side)
        stays = (scheme.clips or self._reads_inside(side)) & self._has_vectors(box)
        moved = self._adds_twice or self.sifted or operands.source.filter
        if not (moved or scheme.shortcut == "sparse") and stays & (
            self._keeps_close(box) if operands.gradient else 1
        ):
            return box
        room = round_up(scheme.blocks[0], scheme.unit), scheme.blocks[2]
        layout = scheme.source_spreads, scheme.source_order, room, self.overrun
        return Packed(self.program, "source box", work.dtype, side, *layout)

    def _side(self, operand: Operand, fold: Fold | None = None) -> Side:
        scheme, periods = self.scheme, [pattern.period for pattern in self.scheme.patterns]
        return Side.target(self.work, operand, scheme.blocks, scheme.box, periods, fold=fold)

    def _packed(self, name: str, side: Side) -> Packed:
        scheme = self.scheme
        channels = scheme.panels_in(scheme.blocks[1]) * scheme.width
        room = round_up(scheme.blocks[0], scheme.unit), channels
        layout = scheme.target_spreads, scheme.target_order, room, self.overrun
        return Packed(self.program, name, self.work.dtype, side, *layout, scheme.merged > 1)

    def place_target(self, operands: Operands) -> Box:
        assert operands.target
        side = self._side(operands.target, operands.fold)
        moved, box = operands.fold or self._adds_twice, InPlace(side)
        alike = _lie_alike(operands.target, operands.ending.residual)
        if not moved and alike & self._has_vectors(box, self.scheme.target_step):
            return box
        return self._packed("target box", side)

    def place_paired(self, operand: Operand) -> Box:
        box = InPlace(side := self._side(operand))
        moved = self.sifted or operand.filter
        if not moved and self._has_vectors(box, self.scheme.width) & self._keeps_close(box):
            return box
        return self._packed("paired box", side)

    def walks(self, box: Spans) -> Iterator[Walk]:
        counts = [
            [smaller(span.size, n - span.start) for n in each] if len(each) > 1 else [span.size]
            for span, each in zip(box, self._positions, strict=True)
        ]
        for phase in self.phases:
            yield Walk(phase, [along[n] for along, n in zip(counts, phase, strict=True)])

    def cells(self, walk: Walk, target: Box) -> tuple[list[Line], Size]:
        """A walk's positions along each axis, with their pitches in the source and the target; and
        how far its phase lies into the target."""
        start = 0
        for a, (pattern, n) in enumerate(zip(self.scheme.patterns, walk.phase, strict=True)):
            if self.scheme.merged == 1:
                columns, factors = target.offsets(a, np.array([pattern.phases[n].residue]))
                start += sum(int(c[0]) * f for c, f in zip(columns, factors, strict=True))
        return list(zip(walk.counts, self.source.pitches, target.pitches, strict=True)), start

    def tap_counts(self, phase: tuple[int, ...]) -> list[int]:
        return [len(p.phases[n].taps) for p, n in zip(self.scheme.patterns, phase, strict=True)]

    def taps(self, axis: int, phase: int, places: Array | None = None) -> Table:
        """Where a phase's taps are in the source. With `places`, as many of them, each with one."""
        offsets = self.scheme.patterns[axis].phases[phase].offsets
        if places is None:
            return self.program.combine(*self.source.offsets(axis, offsets))
        columns, factors = self.source.offsets(axis, offsets[: len(places)])
        return self.program.combine([*columns, places], [*factors, 0], [0] * len(factors) + [1])

    def shape(self, correlate: bool, sources: int | None = None) -> Shape:
        lanes, columns = self.scheme.lanes, self.scheme.columns
        twins = self.scheme.twins(self.work, sources)
        return Shape(
            scalar_of(self.work.dtype),
            tiles.heights(self.work.machine, 2 if twins else columns),
            columns,
            x_vector=lanes != "channels",
            y_vector=correlate or lanes != "width",
            y_packed=not correlate,
            masked=correlate and lanes == "width",
            twins=twins,
        )

    def levels(self, units: Any, panels: Any, correlate: bool = False) -> dict[str, Any]:
        """The tile's two repeats. Groups in lanes move within a cache line, so they go inside."""
        groups, *steps = units
        units = (count := self.scheme.units_in(groups)), *steps
        if self.scheme.lanes == "groups" and self.scheme.clips:
            return {"inner": units, "lanes": (0, groups - (count - 1) * self.scheme.unit)}
        if self.scheme.lanes == "groups" and self.scheme.sliding_axis and panels[0] == 1:
            # A line's worth of groups goes through the whole box, which then stays near.
            few = gcd(count, pieces(LINE, self.work.vector * self.work.item))
            return {
                "outer": (count // few, *(few * step for step in steps)),
                "inner": (few, *steps),
            }
        # A weight gradient's panel of y is strided, so it is fetched once for all the rows.
        panel_stays = correlate and self.scheme.lanes == "channels"
        if self.scheme.lanes == "groups" or panel_stays:
            return {"outer": panels, "inner": units}
        return {"outer": units, "inner": panels}
