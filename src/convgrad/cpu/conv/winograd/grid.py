"""The cuts, boxes and transformed tiles that both halves of a Winograd convolution share.

    source tiles  [slab][point][tile][piece, channel]
    results       [point][tile][panel, phase][column], for one strip
    paired tiles  [point][panel, phase][tile][column], for one strip

Shared tiles have these for each box of a round and each group; paired ones for each strip too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from convgrad.cpu.conv.winograd.scheme import Scheme
from convgrad.cpu.conv.winograd.steps import End, records, transform_step
from convgrad.cpu.conv.winograd.weights import Weights
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts import phases, tiles
from convgrad.cpu.parts.boxes import Packed, Side, skewed
from convgrad.cpu.parts.problem import Operand, scalar_of
from convgrad.cpu.parts.weights import outer_sum
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SEAT, SOURCE_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Step, Table
from convgrad.cpu.runtime.sizes import Size, pieces, round_up
from convgrad.geometry import Array


def slices(total: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, total)) for first in range(0, total, size))


class Grid:
    """With shared tiles, `span` is the boxes in a round."""

    def __init__(self, program: Program, scheme: Scheme, source: Operand, span: Size) -> None:
        self.program, self.scheme, self.span = program, scheme, span
        self.work, self.tilings = work, tilings = scheme.work, scheme.tilings
        problem, columns = work.problem, scheme.width // work.vector
        self.blocks = list(
            map(Cut, (problem.groups, problem.targets, problem.sources), scheme.blocks)
        )
        self.boxes = list(map(Cut, scheme.positions, scheme.box))
        self.row_bytes, self.most_tiles = scheme.width * work.item, tilings.tile_count(scheme.box)
        heights = tiles.heights(work.machine, columns)
        self.shape = Shape(scalar_of(work.dtype), heights, columns, x_vector=False, y_vector=True)

        advances = [tiling.axis.stride for tiling in tilings]
        origins = list(map(phases.shift_of, problem.all_axes))
        blocks = (1, 1, scheme.slab if scheme.shares_tiles else scheme.sources)
        side = Side.source(work, source, blocks, scheme.box, advances, origins)
        self.slab_room = round_up(scheme.slab, work.vector)
        spreads = [tiling.source for tiling in tilings]
        self.source = Packed(
            program, "box", work.dtype, side, spreads, "channels", (1, self.slab_room)
        )
        self.point_bytes = skewed(self.most_tiles * scheme.source_pitch)
        self.slab_bytes = tilings.points * self.point_bytes
        if scheme.shares_tiles:
            slabs = pieces(problem.sources, scheme.slab)
            self.tiles = self.shared("source tiles", SOURCE_BLOCK, slabs, self.slab_bytes)
        else:
            self.tiles = program.private(
                "source tiles", pieces(scheme.sources, scheme.slab) * self.slab_bytes
            )

    def shared(self, name: str, index: int, count: int, size: Size) -> Ref:
        """Room for a round's tiles: `count` blocks along `index`, of `size` bytes each."""
        a_box = self.work.problem.groups * count * size
        ref = self.program.shared(name, self.span * a_box).stepping(SEAT, a_box)
        return ref.stepping(GROUP_BLOCK, count * size).stepping(index, size)

    def weights(self, weight: Operand) -> Weights:
        vector = self.shape.scalar.times(self.work.vector)
        return Weights(weight, self.tilings, self.scheme.width, vector, self.work.channels_last)

    def place_target(self, operand: Operand) -> Packed:
        scheme, work = self.scheme, self.work
        periods = [tiling.axis.spacing for tiling in self.tilings]
        origins = [axis.before % axis.spacing for axis in work.problem.all_axes]
        side = Side.target(work, operand, scheme.blocks, scheme.box, periods, origins)
        spreads, room = [t.target for t in self.tilings], (1, round_up(scheme.strip, work.vector))
        return Packed(self.program, "box", work.dtype, side, spreads, "channels", room)

    def whole_tiles(self, box: Spans) -> list[Size]:
        return [round_up(span.size, t.unit) for span, t in zip(box, self.tilings, strict=True)]

    def tile_count(self, box: Spans) -> Size:
        return self.tilings.tile_count([span.size for span in box])

    def tile_table(self, place: Packed, box: Spans, pitch: int, inward: bool) -> Table:
        """Each tile's offset in a box, and its number times `pitch`; the other way round if it
        goes `inward`, to the box."""
        tables, step = [], pitch
        for tiling, span, cell in reversed(
            list(zip(self.tilings, box, place.pitches, strict=True))
        ):

            def entry(i: Size) -> Sequence[Size]:
                return (tiling.tile_start(i) * cell, i * step)[:: -1 if inward else 1]  # noqa: B023

            count = tiling.tile_count(span.size)
            tables.append(self.program.tabulate(count, entry, 2))
            step *= count
        return self.program.outer(*reversed(tables))

    def in_box(self, place: Packed) -> End:
        pairs = zip(self.tilings, place.pitches, strict=True)
        return End(place.ref, [t.gap * pitch for t, pitch in pairs if t.products > 1])

    def at_points(self, ref: Ref, pitch: Size) -> End:
        return End(ref, self.tilings.strides("products", pitch))

    def vectors_in(self, channels: int) -> Array:
        return np.arange(0, channels, self.work.vector) * self.work.item

    def target_vectors(self, place: Packed, targets: int, panel_bytes: Size, inward: bool) -> Table:
        """A strip's vectors in the box and at the points, where panels are `panel_bytes` apart."""
        residues = product(*(range(tiling.axis.spacing) for tiling in self.tilings))
        offsets = self.vectors_in(targets)
        rows = [
            (
                *residue,
                offset,
                offset // self.row_bytes * self.tilings.phases + number,
                offset % self.row_bytes,
            )
            for number, residue in enumerate(residues)
            for offset in offsets
        ]
        none = [0] * len(self.tilings)
        words = [*place.strides, 1, 0, 0], [*none, 0, panel_bytes, 1]
        return self.program.combine(
            list(np.array(rows).T), *words[:: -1 if inward else 1], [*none, 1, 0, 0]
        )

    def depth(self, sources: int) -> Array:
        """The offsets of each (channel, piece) within a tile's slab."""
        return (
            outer_sum(np.arange(sources), np.arange(self.tilings.pieces) * self.slab_room)
            * self.work.item
        )

    def transform_source(self, sources: int, box: Spans) -> list[Step]:
        """Gather and transform a block's slabs."""
        program, source, tilings, script = self.program, self.source, self.tilings, []
        starts = self.tile_table(source, box, self.scheme.source_pitch, False)
        firsts = np.array(list(product(*(np.array(t.pieces) * t.axis.dilation for t in tilings))))
        columns, room = [*firsts.T, np.arange(len(firsts))], self.slab_room * self.work.item
        none = [0] * len(tilings)
        pieces = program.combine(columns, [*source.strides, 0], [*none, room], [*none, 0])
        matrices = [tiling.matrices.inputs for tiling in tilings.changed]
        for number, slab in enumerate(slices(sources, self.scheme.slab)):
            across = self.vectors_in(len(slab))
            vectors = program.outer(pieces, program.constant(records(across, across, 0), 3))
            ends = (
                self.in_box(source),
                self.at_points(self.tiles.plus(number * self.slab_bytes), self.point_bytes),
            )
            script += source.gather(self.whole_tiles(box), 1, len(slab), slab.start)
            script.append(
                transform_step(program, self.shape.scalar, matrices, ends, starts, vectors)
            )
        return script
