"""Weights on their way to the points of the transform, and their gradient on its way back.

Both pass through a thread's *staged taps*: one panel of one phase, for some source channels.

    staged taps    [channel, piece][tap][column], or with channels last [tap] first
    at the points  [point][panel, phase][channel, piece][column]
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd.matrices import transposed
from convgrad.cpu.conv.winograd.steps import End, records, transform_step
from convgrad.cpu.conv.winograd.tiling import Tilings
from convgrad.cpu.kernels.panels import ABSENT
from convgrad.cpu.parts.boxes import skewed
from convgrad.cpu.parts.problem import Operand, Partials
from convgrad.cpu.parts.weights import pack_step, padded, unpack_step
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import even, pieces
from convgrad.geometry import Array
from convgrad.jit.values import Type


class AtPoints(NamedTuple):
    """Where transformed weights, or their gradient's sums, lie."""

    ref: Ref
    point_bytes: int
    panel_bytes: int  # of one phase
    channel_bytes: int

    def moved(self, panels: int, channels: int) -> AtPoints:
        return self._replace(
            ref=self.ref.plus(panels * self.panel_bytes + channels * self.channel_bytes)
        )


class Weights(NamedTuple):
    """A weight's transform. As a packing, it is that of the whole weight."""

    weight: Operand
    tilings: Tilings
    width: int
    vector: Type
    taps_first: bool

    @property
    def row_bytes(self) -> int:
        return self.width * self.vector.bits // 8

    def layout(self, ref: Ref, targets: int, sources: int) -> AtPoints:
        channel_bytes = self.tilings.pieces * self.row_bytes
        panels = pieces(targets, self.width) * self.tilings.phases
        point_bytes = skewed(panels * sources * channel_bytes)
        return AtPoints(ref, point_bytes, sources * channel_bytes, channel_bytes)

    def private(self, program: Program, name: str, targets: int, sources: int) -> AtPoints:
        place = self.layout(Ref(0), targets, sources)
        return place._replace(ref=program.private(name, self.tilings.points * place.point_bytes))

    def whole(self, ref: Ref, targets: int, sources: int) -> AtPoints:
        """The packing at `ref`, moving with a grid whose blocks have so many channels."""
        place = self.layout(ref, *self.weight.shape[1:3])
        panels = pieces(targets, self.width) * self.tilings.phases
        ref = ref.stepping(GROUP_BLOCK, self.tilings.points * place.point_bytes)
        ref = ref.stepping(TARGET_BLOCK, panels * place.panel_bytes)
        return place._replace(ref=ref.stepping(SOURCE_BLOCK, sources * place.channel_bytes))

    @property
    def nbytes(self) -> int:
        groups, targets, sources = self.weight.shape[:3]
        return int(groups * self.tilings.points * self.layout(Ref(0), targets, sources).point_bytes)

    def fill(self, program: Program, ref: Ref) -> None:
        groups, targets, sources = self.weight.shape[:3]
        slab = even(sources, max(16 // self.tilings.pieces, 1))
        place = self.whole(ref, self.width, slab)

        def body(blocks: Spans, box: Spans) -> list[Step]:
            return self.forward(program, place, (self.width, slab), range(1), range(blocks[2].size))

        cuts = [Cut(groups), Cut(targets, self.width), Cut(sources, slab)]
        vectors = self.nbytes / self.vector.size
        cycles = program.machine.cycles({"weight transform": 3 * vectors, "weight": vectors * 4})
        program.add(Stage("transform the weight", cuts, [], cycles, body))

    def _tap_offsets(self, phase: tuple[int, ...]) -> Array:
        """For each (piece, tap of the transform), its place in the kernel, or `ABSENT`."""
        offsets, beyond = [], []
        for tiling, residue, stride in zip(
            self.tilings[1:], phase, self.weight.strides[3:], strict=True
        ):
            taps = tiling.weight_taps(residue)
            offsets.append(taps * stride)
            beyond.append(taps >= tiling.axis.taps)
        return np.where(reduce(_pair_sum, beyond), ABSENT, reduce(_pair_sum, offsets))

    def _stagings(
        self, program: Program, block: tuple[int, int], panels: range, sources: range, packing: bool
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each of a block's `panels` and each phase: how many panels it lies past the first,
        and the arguments that move its taps between the weight and the stage."""
        (groups, targets), strides = self.weight.shape[:2], self.weight.strides
        table = np.add.outer(np.arange(groups) * strides[0], np.arange(targets) * strides[1])
        table = padded(table, 1, self.width, packing)
        columns = program.constant(table).address
        phases = product(*(range(tiling.axis.spacing) for tiling in self.tilings[1:]))
        for number, phase in enumerate(phases):
            taps = self._tap_offsets(phase)
            rows = np.where(
                taps == ABSENT, ABSENT, np.add.outer(np.array(sources) * strides[2], taps)
            )
            table_of_rows = program.constant(rows.transpose(2, 0, 1) if self.taps_first else rows)
            for panel in panels:
                yield (
                    (panel - panels.start) * self.tilings.phases + number,
                    {
                        "rows": table_of_rows.address,
                        "row_count": rows.size,
                        "row_bytes": self.row_bytes,
                        "columns": columns + 8 * panel * self.width,
                        "column_steps": (table.shape[1], block[0]),
                        "count": 1,
                    },
                )

    def _transformer(self, program: Program, place: AtPoints, sources: int, forward: bool) -> Any:
        """The staged taps, and a function that gives the transform's step for a panel."""
        tilings, count = self.tilings, sources * self.tilings.pieces
        taps = prod(tiling.taps for tiling in tilings)
        staged = program.private("staged taps", count * taps * self.row_bytes)
        rows = np.arange(count) * self.row_bytes
        tap_rows, row_rows = (count, 1) if self.taps_first else (1, taps)
        order = 1 if forward else -1
        tiles = program.constant(records(*(rows * row_rows, rows)[::order]), 2)
        across = np.arange(0, self.row_bytes, self.vector.size)
        vectors = program.constant(records(across, across, 0), 3)
        matrices = [t.matrices.weights for t in tilings.changed]
        matrices = matrices if forward else list(map(transposed, matrices))

        def step(panel: int) -> Step:
            ends = [
                End(staged, tilings.strides("taps", tap_rows * self.row_bytes)),
                End(place.moved(panel, 0).ref, tilings.strides("products", place.point_bytes)),
            ]
            return transform_step(
                program, self.vector.times(1), matrices, ends[::order], tiles, vectors
            )

        return staged, step

    def _in_block(self, block: tuple[int, int]) -> Operand:
        step = block[1] * self.weight.strides[2]
        return self.weight._replace(ref=self.weight.ref.stepping(SOURCE_BLOCK, step))

    def forward(
        self,
        program: Program,
        place: AtPoints,
        block: tuple[int, int],
        panels: range,
        sources: range,
    ) -> list[Step]:
        """Transform some panels and sources of a `block` of (targets, sources), to `place`."""
        staged, transform = self._transformer(program, place, len(sources), True)
        weight, script = self._in_block(block), []
        for panel, fields in self._stagings(program, block, panels, sources, True):
            script += [pack_step(program, self.vector, weight, staged, **fields), transform(panel)]
        return script

    def back(
        self,
        program: Program,
        place: AtPoints,
        block: tuple[int, int],
        panels: range,
        sources: range,
        partials: Partials,
    ) -> list[Step]:
        """The reverse, from sums at `place` to the partial sums, whose weight this is."""
        staged, transform = self._transformer(program, place, len(sources), False)
        partials, script = partials._replace(weight=self._in_block(block), checked=True), []
        for panel, fields in self._stagings(program, block, panels, sources, False):
            script += [transform(panel), unpack_step(program, partials, staged, **fields)]
        return script


def _pair_sum(first: Array, second: Array) -> Array:
    """From two tables of (piece, tap), the table of all their pieces' and taps' combinations."""
    both = first[:, None, :, None] + second[None, :, None, :]
    return np.asarray(both.reshape(len(first) * len(second), -1))
