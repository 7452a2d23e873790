"""The layouts and transforms that both halves of a Winograd convolution share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu import tiles
from convgrad.cpu.boxes import Packed, Side, cell_offsets
from convgrad.cpu.kernels.panels import ABSENT
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.kernels.transform import TRANSFORM, Matrix, transform
from convgrad.cpu.memory import LINE, round_up, skewed
from convgrad.cpu.problem import SOURCE, Array, Operand, Work
from convgrad.cpu.program import SOURCE_BLOCK, TARGET_BLOCK, Cut, Op, Program, Ref, Spans
from convgrad.cpu.tiles import outer_sum
from convgrad.cpu.weights import padded
from convgrad.cpu.winograd.matrices import transposed
from convgrad.cpu.winograd.scheme import Scheme


def records(*columns: Array | int) -> Array:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def _row_pitch(size: int) -> int:
    return skewed(size) if size % (4 * LINE) == 0 else size


class Grid:
    """What both halves share: the cuts, the layouts in scratch and the transformed source.

    source tiles   [point][tile][piece, source channel]
    weights, sums  [point][phase, panel][piece, source channel][column]
    staged taps    [piece, source channel][tap][column], or with channels last [tap] first
    """

    def __init__(self, program: Program, work: Work, scheme: Scheme, source: Operand) -> None:
        self.program, self.work, self.scheme = program, work, scheme
        problem, axes = work.problem, scheme.axes
        self.item, self.vector = work.dtype.itemsize, tiles.lanes_of(work.dtype)
        self.blocks = [
            Cut(problem.groups),
            Cut(problem.targets, scheme.targets),
            Cut(problem.sources, scheme.sources),
        ]
        self.boxes = [Cut(t.positions, size) for t, size in zip(axes, scheme.box, strict=True)]
        self.changed = [a for a, t in enumerate(axes) if t.products > 1]
        self.matrices = [axes[a].matrices for a in self.changed]
        self.points, self.taps = prod(t.products for t in axes), prod(t.taps for t in axes)
        self.most_tiles = prod(t.tile_count(n) for t, n in zip(axes, scheme.box, strict=True))
        self.phases = list(product(*(range(t.axis.spacing) for t in axes)))
        self.width = scheme.columns * self.vector
        self.row_bytes = self.width * self.item
        self.shape = Shape(
            tiles.scalar_of(work.dtype), tiles.heights(scheme.columns), scheme.columns, False, True
        )

        modes = [t.axis.mode for t in axes]
        advances = [t.axis.stride for t in axes]
        side = Side(
            SOURCE,
            source,
            problem.sources,
            1,
            scheme.sources,
            SOURCE_BLOCK,
            scheme.box,
            advances,
            modes,
        )
        self.source_room = round_up(scheme.sources, self.vector)
        self.source = Packed(
            program, side, [t.source for t in axes], "channels", (1, self.source_room)
        )
        self.pieces = outer_sum(
            *(
                np.array(t.pieces) * t.axis.dilation * s
                for t, s in zip(axes, self.source.strides, strict=True)
            )
        )
        self.tile_pitch = _row_pitch(len(self.pieces) * self.source_room * self.item)
        self.point_pitch = skewed(self.most_tiles * self.tile_pitch)
        self.tiles = program.private(self.points * self.point_pitch)

        panels = len(self.phases) * self.panels_in(scheme.targets)
        self.panel_bytes = len(self.pieces) * scheme.sources * self.row_bytes
        self.weights_pitch = skewed(panels * self.panel_bytes)
        self.staged = program.private(self.panel_bytes * self.taps)
        # The transformed target: results to change back, or the paired tiles to multiply by.
        self.result_pitch = _row_pitch(panels * self.row_bytes)
        self.results_pitch = skewed(self.most_tiles * self.result_pitch)
        self.results = program.private(self.points * self.results_pitch)

    def panels_in(self, targets: int) -> int:
        return -(-targets // self.width)

    def vectors_in(self, channels: int) -> Array:
        return np.arange(0, channels, self.vector) * self.item

    def place_target(self, slot: int, operand: Operand) -> Packed:
        scheme, axes = self.scheme, self.scheme.axes
        periods, modes = [t.axis.spacing for t in axes], ["zeros"] * len(axes)
        channels = self.work.problem.targets
        side = Side(
            slot, operand, channels, 1, scheme.targets, TARGET_BLOCK, scheme.box, periods, modes
        )
        room = (1, round_up(scheme.targets, self.vector))
        return Packed(self.program, side, [t.target for t in axes], "channels", room)

    def phase_offsets(self, target: Packed) -> Array:
        return np.asarray(np.dot(self.phases, target.strides))

    def whole_tiles(self, box: Spans) -> list[int]:
        return [round_up(len(span), t.unit) for span, t in zip(box, self.scheme.axes, strict=True)]

    def tile_offsets(self, place: Packed, box: Spans) -> Array:
        starts = [t.tile_starts(len(span)) for span, t in zip(box, self.scheme.axes, strict=True)]
        return cell_offsets(place, starts)

    def cell_strides(self, place: Packed) -> list[int]:
        return [self.scheme.axes[a].gap * place.pitches[a] for a in self.changed]

    def strides_of(self, field: str, pitch: int) -> list[int]:
        """Row-major strides over a tile's `products` or `taps`."""
        sizes = [getattr(self.scheme.axes[a], field) for a in self.changed]
        return [prod(sizes[a + 1 :]) * pitch for a in range(len(sizes))]

    def depth(self, sources: int) -> Array:
        """The offsets of (piece, channel) within a transformed tile."""
        pieces = np.arange(len(self.pieces)) * self.source_room
        return outer_sum(pieces, np.arange(sources)) * self.item

    def transform(
        self,
        matrices: Sequence[Matrix],
        source: tuple[Ref, list[int]],
        out: tuple[Ref, list[int]],
        tile_table: Array,
        vectors: Array,
        final: bool = False,
        **fields: Any,
    ) -> Op:
        program, unused = self.program, [0] * (4 - len(matrices))
        arguments = TRANSFORM.pack(
            source=source[0].words,
            out=out[0].words,
            source_strides=source[1] + unused,
            out_strides=out[1] + unused,
            tiles=program.table(tile_table),
            tile_count=len(tile_table),
            vectors=program.table(vectors),
            vector_count=len(vectors),
            **fields,
        )
        address = program.link(
            transform, scalar=self.shape.scalar, matrices=tuple(matrices), final=final
        )
        return program.op(address, arguments)

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        sources = len(blocks[2])
        starts, vectors = self.tile_offsets(self.source, box), self.vectors_in(sources)
        pieces = np.arange(len(self.pieces)) * self.source_room * self.item
        change = self.transform(
            [m.inputs for m in self.matrices],
            (self.source.ref, self.cell_strides(self.source)),
            (self.tiles, self.strides_of("products", self.point_pitch)),
            records(starts, np.arange(len(starts)) * self.tile_pitch),
            records(outer_sum(self.pieces, vectors), outer_sum(pieces, vectors), 0),
        )
        return [*self.source.gather(self.whole_tiles(box), 1, sources), change]

    def staging(
        self, weight: Operand, blocks: Spans, packing: bool
    ) -> list[tuple[int, dict[str, Any]]]:
        """For each (phase, panel): its offset in the weights, and how to stage its taps."""
        program, axes = self.program, self.scheme.axes[1:]
        groups, targets, sources, *strides = weight.strides
        table = np.add.outer(
            np.arange(weight.shape[0]) * groups, np.arange(weight.shape[1]) * targets
        )
        table = padded(table, 1, self.width, packing)
        columns, panels = program.table(table), self.panels_in(len(blocks[1]))
        steps = []
        for number, phase in enumerate(self.phases):
            offsets, real = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
            for t, residue, stride in zip(axes, phase[1:], strides, strict=True):
                taps = t.weight_taps(residue)
                shape = (len(offsets) * len(taps), -1)
                offsets = (offsets[:, None, :, None] + taps[:, None] * stride).reshape(shape)
                real = (real[:, None, :, None] & (taps[:, None] < t.axis.taps)).reshape(shape)
            channels = np.arange(len(blocks[2]))[:, None] * sources
            rows = np.where(real[:, None], offsets[:, None] + channels, ABSENT)
            fields = {
                "rows": program.table(rows.transpose(2, 0, 1) if self.work.channels_last else rows),
                "row_count": rows.size,
                "row_bytes": self.row_bytes,
                "column_steps": (table.shape[1], self.scheme.targets),
                "count": 1,
            }
            steps += [
                (
                    (number * panels + p) * self.panel_bytes,
                    fields | {"columns": columns + 8 * p * self.width},
                )
                for p in range(panels)
            ]
        return steps

    def transform_weights(self, weights: Ref, sources: int, forward: bool) -> Op:
        """From staged taps to one panel of weights at every point, or back from its sums."""
        rows = np.arange(len(self.pieces) * sources) * self.row_bytes
        vectors = self.vectors_in(self.width)
        tap_rows, row_rows = (len(rows), 1) if self.work.channels_last else (1, self.taps)
        ends = [
            ((self.staged, self.strides_of("taps", tap_rows * self.row_bytes)), rows * row_rows),
            ((weights, self.strides_of("products", self.weights_pitch)), rows),
        ]
        (source, source_rows), (out, out_rows) = ends if forward else ends[::-1]
        matrices = [m.weights if forward else transposed(m.weights) for m in self.matrices]
        tables = records(source_rows, out_rows), records(vectors, vectors, 0)
        return self.transform(matrices, source, out, *tables)
