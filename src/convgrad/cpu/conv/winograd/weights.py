"""Weights on their way to the points of the transform, and their gradient on its way back.

Both pass through a thread's *staged taps*: one panel of one phase, for some source channels.

    staged taps    [channel, piece][tap][column], or with channels last [tap] first
    at the points  [point][panel, phase][channel, piece][column]
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd import looks
from convgrad.cpu.conv.winograd.steps import Route
from convgrad.cpu.conv.winograd.tiling import Tiling, Tilings
from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.kernels.panels import ABSENT, PANELS
from convgrad.cpu.parts.boxes import skewed
from convgrad.cpu.parts.problem import Operand, Partials
from convgrad.cpu.parts.weights import pack_step, padded, row_fields, unpack_step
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

    def at(self, panels: int, channels: int) -> Ref:
        return self.ref.plus(panels * self.panel_bytes + channels * self.channel_bytes)


class Part(NamedTuple):
    """Some panels and source channels of a block, in a grid whose blocks have so many channels."""

    block_targets: int
    block_sources: int
    panels: range
    sources: range


class Weights(NamedTuple):
    """A weight's transform. As a packing, it is that of the whole weight."""

    weight: Operand
    tilings: Tilings
    width: int
    vector: Type
    taps_first: bool
    points: int  # with the peak and the floor, if it is a weight
    additions: int  # that the guard counts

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
        return place._replace(ref=program.private(name, self.points * place.point_bytes))

    def whole(self, ref: Ref, targets: int, sources: int) -> AtPoints:
        """The packing at `ref`, moving with a grid whose blocks have so many channels."""
        place = self.layout(ref, *self.weight.shape[1:3])
        panels = pieces(targets, self.width) * self.tilings.phases
        ref = ref.stepping(GROUP_BLOCK, self.points * place.point_bytes)
        ref = ref.stepping(TARGET_BLOCK, panels * place.panel_bytes)
        return place._replace(ref=ref.stepping(SOURCE_BLOCK, sources * place.channel_bytes))

    @property
    def nbytes(self) -> int:
        groups, targets, sources = self.weight.shape[:3]
        return int(groups * self.points * self.layout(Ref(0), targets, sources).point_bytes)

    def fill(self, program: Program, ref: Ref) -> None:
        groups, targets, sources = self.weight.shape[:3]
        slab = even(sources, max(16 // self.tilings.pieces, 1))
        place = self.whole(ref, self.width, slab)

        def body(blocks: Spans, box: Spans) -> list[Step]:
            return self.forward(
                program, place, Part(self.width, slab, range(1), range(blocks[2].size))
            )

        cuts = [Cut(groups), Cut(targets, self.width), Cut(sources, slab)]
        vectors = self.nbytes / self.vector.size
        cycles = program.machine.cycles({"weight transform": 3 * vectors, "weight": vectors * 4})
        program.add(Stage("transform the weight", cuts, [], cycles, body))

    def _rows(self, phase: tuple[int, ...], sources: range) -> Array:
        """Where each staged row is in the weight. Taps past the kernel's end are `ABSENT`."""
        space, (_, _, step, *strides) = self.tilings[1:], self.weight.strides
        taps = list(map(Tiling.weight_taps, space, phase))
        offsets = reduce(_pair_sum, map(np.multiply, taps, strides))
        beyond = reduce(_pair_sum, (n >= t.axis.taps for n, t in zip(taps, space, strict=True)))
        rows = np.where(beyond, ABSENT, np.add.outer(np.array(sources) * step, offsets))
        return rows.transpose(2, 0, 1) if self.taps_first else rows

    def _route(self, program: Program, sources: int, place: AtPoints) -> Route:
        """Between the staged taps and the first panel at `place`. Each row is a tile."""
        count, taps = sources * self.tilings.pieces, prod(t.taps for t in self.tilings)
        staged = program.private("staged taps", count * taps * self.row_bytes)
        tap_rows, row_rows = (count, 1) if self.taps_first else (1, taps)
        strides = (
            self.tilings.strides("taps", tap_rows * self.row_bytes),
            self.tilings.strides("products", place.point_bytes),
        )
        rows = program.progression(count, row_rows * self.row_bytes, self.row_bytes)
        vectors = program.progression(self.width // self.vector.lanes, *[self.vector.size] * 3)
        return Route(program, self.vector.times(1), (staged, place.ref), strides, rows, vectors)

    def _stagings(
        self, program: Program, place: AtPoints, part: Part, packing: bool
    ) -> Iterator[tuple[Route, Operand, dict[str, Any]]]:
        """For each panel and phase: its route, the weight, and how its taps are staged."""
        (groups, targets), strides = self.weight.shape[:2], self.weight.strides
        table = np.add.outer(np.arange(groups) * strides[0], np.arange(targets) * strides[1])
        table = padded(table, 1, self.width, packing)
        columns, route = program.constant(table), self._route(program, len(part.sources), place)
        moving = self.weight.ref.stepping(SOURCE_BLOCK, part.block_sources * strides[2])
        phases = product(*(range(tiling.axis.spacing) for tiling in self.tilings[1:]))
        for number, phase in enumerate(phases):
            rows = row_fields(program, self._rows(phase, part.sources), packing)
            for count, panel in enumerate(part.panels):
                refs = route.refs[0], place.at(count * self.tilings.phases + number, 0)
                fields = {
                    **rows,
                    "row_bytes": self.row_bytes,
                    "columns": columns.address + 8 * panel * self.width,
                    "column_steps": (table.shape[1], part.block_targets),
                    "count": 1,
                }
                yield route._replace(refs=refs), self.weight._replace(ref=moving), fields

    def forward(self, program: Program, place: AtPoints, part: Part) -> list[Step]:
        """Transform a part of the weight, to the start of `place`."""
        matrices, script = [t.matrices.weights for t in self.tilings.changed], []
        for route, weight, fields in self._stagings(program, place, part, True):
            script.append(pack_step(program, self.vector, weight, route.refs[0], **fields))
            script.append(route.there(matrices, windows=(), gauged=self.tilings.is_long))
            script.append(self._weigh_repeats(route, place))
        return script

    def _weigh_repeats(self, route: Route, place: AtPoints) -> Step:
        words = looks.REPEATS.pack(
            point=route.refs[1].plus(sum(route.strides[1])).words,
            peaks=route.refs[1].plus(self.tilings.points * place.point_bytes).words,
            count=route.tiles.length,
            row_bytes=self.row_bytes,
            pieces=self.tilings.pieces,
            depth=self.additions,
        )
        return route.program.step(looks.weigh_repeats, words, full=self.vector)

    def back(
        self, program: Program, place: AtPoints, part: Part, partials: Partials, promise: Promise
    ) -> list[Step]:
        """The reverse, from sums at `place` to the partial sums, whose weight this is."""
        matrices, script = [t.matrices.weights.transposed for t in self.tilings.changed], []
        factors = reduce(np.multiply.outer, (abs(matrix.dense).max(axis=0) for matrix in matrices))
        for route, weight, fields in self._stagings(program, place, part, False):
            own = partials._replace(weight=weight, checked=True)
            script += [route.back(matrices), unpack_step(program, own, route.refs[0], **fields)]
            if not promise.exact_below:
                words = looks.SUMS.pack(
                    staging=PANELS.pack(panels=route.refs[0].words, **fields),
                    sums=route.refs[1].words,
                    point_bytes=place.point_bytes,
                    factors=program.constant(factors.view(np.int64)).address,
                    points=factors.size,
                    count=route.tiles.length,
                )
                options = {"full": self.vector, "promise": promise}
                script.append(program.step(looks.weigh_sums, words, **options))
        return script


def _pair_sum(first: Array, second: Array) -> Array:
    """From two tables of (piece, tap), the table of all their pieces' and taps' combinations."""
    both = first[:, None, :, None] + second[None, :, None, :]
    return np.asarray(both.reshape(len(first) * len(second), -1))
