"""The cuts, boxes and transformed tiles that both halves of a Winograd convolution share.

    source tiles  [slab][point][tile][piece, channel]
    results       [point][tile][panel, phase][column], for one strip
    paired tiles  [point][panel, phase][tile][column], for one strip

Shared source tiles have these for each box of a round and each group.
"""

from collections.abc import Iterator
from itertools import product
from math import prod

import numpy as np

from convgrad.cpu.conv.winograd.scheme import Scheme
from convgrad.cpu.conv.winograd.steps import Route
from convgrad.cpu.conv.winograd.weights import Weights
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts import phases, tiles
from convgrad.cpu.parts.boxes import Packed, Side, skewed
from convgrad.cpu.parts.problem import Operand, scalar_of
from convgrad.cpu.parts.weights import outer_sum
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SEAT, SOURCE_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, larger, pieces, round_up
from convgrad.geometry import Array


def slices(total: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, total)) for first in range(0, total, size))


class Grid:
    """With shared tiles, `span` is the boxes in a round."""

    def __init__(self, program: Program, scheme: Scheme, source: Operand, span: Size) -> None:
        self.program, self.scheme = program, scheme
        self.work, self.tilings = work, tilings = scheme.work, scheme.tilings
        problem, columns = work.problem, scheme.width // work.vector
        self.blocks = list(
            map(Cut, (problem.groups, problem.targets, problem.sources), scheme.blocks)
        )
        self.boxes = list(map(Cut, scheme.positions, scheme.box))
        self.row_bytes, self.most_tiles = scheme.width * work.item, tilings.tile_count(scheme.box)
        heights = tiles.heights(work.machine, columns)
        self.shape = Shape(scalar_of(work.dtype), heights, columns, x_vector=False, y_vector=True)

        self.slab_room = round_up(scheme.slab, work.vector)
        self.source = self.place_source(
            source, scheme.slab if scheme.shares_tiles else scheme.sources
        )
        self.point_bytes = skewed(self.most_tiles * scheme.source_pitch)
        self.slab_bytes = scheme.points * self.point_bytes
        if scheme.shares_tiles:
            a_group = pieces(problem.sources, scheme.slab) * self.slab_bytes
            ref = program.shared("source tiles", span * problem.groups * a_group)
            ref = ref.stepping(SEAT, problem.groups * a_group).stepping(GROUP_BLOCK, a_group)
            self.tiles = ref.stepping(SOURCE_BLOCK, self.slab_bytes)
        else:
            slabs = pieces(scheme.sources, scheme.slab)
            self.tiles = program.private("source tiles", slabs * self.slab_bytes)

    def weights(self, weight: Operand, points: int) -> Weights:
        vector, last = self.shape.scalar.times(self.work.vector), self.work.channels_last
        width, additions = self.scheme.width, self.scheme.additions
        return Weights(weight, self.tilings, width, vector, last, points, additions)

    def place_source(self, operand: Operand, block: int, name: str = "box") -> Packed:
        work, tilings = self.work, self.tilings
        advances = [tiling.axis.stride for tiling in tilings]
        origins = list(map(phases.shift_of, work.problem.all_axes))
        side = Side.source(work, operand, (1, 1, block), self.scheme.box, advances, origins)
        spreads, room = [tiling.source for tiling in tilings], (1, self.slab_room)
        return Packed(self.program, name, work.dtype, side, spreads, "channels", room)

    def place_target(self, operand: Operand, name: str = "box") -> Packed:
        scheme, work = self.scheme, self.work
        periods = [tiling.axis.spacing for tiling in self.tilings]
        origins = [axis.before % axis.spacing for axis in work.problem.all_axes]
        side = Side.target(work, operand, scheme.blocks, scheme.box, periods, origins)
        spreads, room = [t.target for t in self.tilings], (1, round_up(scheme.strip, work.vector))
        return Packed(self.program, name, work.dtype, side, spreads, "channels", room)

    def whole_tiles(self, box: Spans) -> list[Size]:
        return [round_up(span.size, t.unit) for span, t in zip(box, self.tilings, strict=True)]

    def tile_count(self, box: Spans) -> Size:
        return self.tilings.tile_count([span.size for span in box])

    def tile_table(self, place: Packed, box: Spans, pitch: int, lacks: bool = False) -> Table:
        """Where each tile starts in the box, and at a point where tiles are `pitch` apart. With
        `lacks`, also how many of its results lie past the box along each changed axis."""
        counts = [t.tile_count(span.size) for t, span in zip(self.tilings, box, strict=True)]
        changed = [a for a, tiling in enumerate(self.tilings) if lacks and tiling.products > 1]

        def along(a: int) -> Table:
            tiling, step = self.tilings[a], pitch * prod(counts[a + 1 :])

            def entry(i: Size) -> list[Size]:
                start = tiling.tile_start(i)
                past = [
                    larger(tiling.results - pieces(box[a].size - start, tiling.gap), 0)
                    if a == b
                    else 0
                    for b in changed
                ]
                return [start * place.pitches[a], i * step, *past]

            return self.program.tabulate(counts[a], entry, 2 + len(changed))

        return self.program.outer(*map(along, range(len(counts))))

    def route(
        self, place: Packed, ref: Ref, point_bytes: Size, tiles: Table, vectors: Table
    ) -> Route:
        pairs = zip(self.tilings, place.pitches, strict=True)
        in_box = [t.gap * pitch for t, pitch in pairs if t.products > 1]
        strides = in_box, self.tilings.strides("products", point_bytes)
        return Route(self.program, self.shape.scalar, (place.ref, ref), strides, tiles, vectors)

    def depth(self, channels: Array) -> Array:
        """The offsets of each piece of these channels within a tile's slab."""
        pieces = np.arange(self.tilings.pieces) * self.slab_room
        return outer_sum(channels, pieces) * self.work.item

    def _vectors(
        self, place: Packed, cells: Array, apart: Size, channels: int, panel_bytes: Size
    ) -> Table:
        """The vectors of a tile that start at each of some `cells`, given as rows of coordinates.

        At the points those are `apart` bytes from each other, and panels are `panel_bytes` apart.
        """
        none = [0] * len(self.tilings)
        columns = [*cells.T, np.arange(len(cells))]
        starts = self.program.combine(columns, [*place.strides, 0], [*none, apart], [*none, 0])
        panel, rest = np.divmod(
            np.arange(0, channels, self.work.vector) * self.work.item, self.row_bytes
        )
        plain = self.row_bytes, 1
        return self.program.outer(
            starts, self.program.combine([panel, rest], plain, (panel_bytes, 1), plain)
        )

    def target_vectors(self, place: Packed, targets: int, phase_bytes: Size) -> Table:
        """Those of a strip, where one phase of one panel takes `phase_bytes` at a point."""
        residues = np.array(list(product(*(range(t.axis.spacing) for t in self.tilings))))
        return self._vectors(
            place, residues, phase_bytes, targets, self.tilings.phases * phase_bytes
        )

    def transform_source(self, sources: int, box: Spans) -> list[Step]:
        """Gather and transform a block's slabs."""
        source, tilings, script = self.source, self.tilings, []
        starts = self.tile_table(source, box, self.scheme.source_pitch, lacks=self.work.apply)
        windows = tuple(t.taps for t in tilings.changed) if self.work.apply else None
        firsts = np.array(list(product(*(np.array(t.pieces) * t.axis.dilation for t in tilings))))
        piece_bytes = self.slab_room * self.work.item
        for number, slab in enumerate(slices(sources, self.scheme.slab)):
            vectors = self._vectors(source, firsts, piece_bytes, len(slab), self.row_bytes)
            ref = self.tiles.plus(number * self.slab_bytes)
            route = self.route(source, ref, self.point_bytes, starts, vectors)
            script += source.gather(self.whole_tiles(box), 1, len(slab), slab.start)
            script.append(route.there([t.matrices.inputs for t in tilings.changed], windows))
        return script
