"""The scripts of a Winograd convolution.

For each box: gather it, transform its tiles, multiply at every point of the transform, and
transform back. A chunk first transforms its own block of the weights. When both gradients are
wanted, the source is the output gradient, and one transform of it serves them both.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu import costs, tiles
from convgrad.cpu.boxes import Packed, Side, cell_offsets
from convgrad.cpu.kernels.panels import ABSENT
from convgrad.cpu.kernels.tile import ADD, STORE, Shape
from convgrad.cpu.kernels.transform import TRANSFORM, Matrix, transform
from convgrad.cpu.memory import LINE, round_up, skewed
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
from convgrad.cpu.winograd.matrices import transposed
from convgrad.cpu.winograd.scheme import DEPTH, Scheme


def build(work: Work, scheme: Scheme, operands: Operands, dry: bool) -> Program:
    program = Program(work.dtype, dry)
    grid = _Grid(program, work, scheme, operands.source)
    apply = _Apply(grid, operands) if work.apply else None
    correlate = _Correlate(grid, operands) if work.correlate else None
    halves = [half for half in (apply, correlate) if half]

    def before(blocks: Spans) -> list[Op]:
        return [op for half in halves for op in half.before(blocks)]

    def body(blocks: Spans, box: Spans) -> list[Op]:
        return grid.body(blocks, box) + [op for half in halves for op in half.body(blocks, box)]

    seconds = scheme.cycles * costs.CYCLE
    stage = Stage(grid.blocks, grid.boxes, seconds, body, before, parts=scheme.parts)
    program.add(stage._replace(after=correlate.after) if correlate else stage)
    if correlate:
        correlate.gradient.add_up()
    return program.finish()


def _records(*columns: Array | int) -> Array:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def _row_pitch(size: int) -> int:
    return skewed(size) if size % (4 * LINE) == 0 else size


class _Grid:
    """What both halves share: the cuts, the layouts in scratch and the transformed source.

    source tiles   [point][tile][piece, source channel]
    weights, sums  [point][phase, panel][piece, source channel][column]
    staged taps    [phase, panel][piece, source channel][tap][column]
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
            _records(starts, np.arange(len(starts)) * self.tile_pitch),
            _records(outer_sum(self.pieces, vectors), outer_sum(pieces, vectors), 0),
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
                "rows": program.table(rows),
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
        ends = [
            ((self.staged, self.strides_of("taps", self.row_bytes)), rows * self.taps),
            ((weights, self.strides_of("products", self.weights_pitch)), rows),
        ]
        (source, source_rows), (out, out_rows) = ends if forward else ends[::-1]
        matrices = [m.weights if forward else transposed(m.weights) for m in self.matrices]
        tables = _records(source_rows, out_rows), _records(vectors, vectors, 0)
        return self.transform(matrices, source, out, *tables)


class _Apply:
    def __init__(self, grid: _Grid, operands: Operands) -> None:
        assert operands.target and operands.weight
        self.grid, self.operands, self.weight = grid, operands, operands.weight
        self.target = grid.place_target(TARGET, operands.target)
        self.weights = grid.program.private(grid.points * grid.weights_pitch)
        self.bias = grid.program.private(grid.panels_in(grid.scheme.targets) * grid.row_bytes)

    def before(self, blocks: Spans) -> list[Op]:
        grid, program, ops = self.grid, self.grid.program, []
        weight = Ref(WEIGHT, self.weight.offset)
        for offset, fields in grid.staging(self.weight, blocks, packing=True):
            ops.append(pack_op(program, grid.vector, weight, grid.staged, **fields))
            ops.append(grid.transform_weights(self.weights.plus(offset), len(blocks[2]), True))
        if bias := self.operands.bias:
            channels = np.arange(bias.shape[0]).reshape(self.weight.shape[:2])
            table = padded(channels * bias.strides[0], 1, grid.width, True)
            fields = {
                "rows": program.table([0]),
                "row_count": 1,
                "row_bytes": grid.panels_in(len(blocks[1])) * grid.row_bytes,
                "columns": program.table(table),
                "column_steps": (table.shape[1], grid.scheme.targets),
                "count": 1,
            }
            ops.append(pack_op(program, grid.vector, Ref(BIAS, bias.offset), self.bias, **fields))
        return ops

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, target, targets = self.grid, self.target, len(blocks[1])
        starts = grid.tile_offsets(target, box)
        numbers, panels = np.arange(len(starts)), grid.panels_in(targets)
        rows = Rows(
            grid.program, grid.shape, numbers * grid.tile_pitch, numbers * grid.result_pitch
        )
        depth = grid.depth(len(blocks[2]))
        table = grid.program.table(depth)
        ops = [
            rows.multiply(
                grid.tiles,
                self.weights.plus(first * grid.row_bytes),
                grid.results,
                depth=table + 8 * first,
                depth_count=count,
                outer=(grid.points, grid.point_pitch, grid.weights_pitch, grid.results_pitch),
                inner=(len(grid.phases) * panels, 0, grid.panel_bytes, grid.row_bytes),
                ending=ADD if first else STORE,
            )
            for first, count in runs(len(depth), DEPTH)
        ]
        vectors, phases = grid.vectors_in(targets), np.arange(len(grid.phases))
        change = grid.transform(
            [m.outputs for m in grid.matrices],
            (grid.results, grid.strides_of("products", grid.results_pitch)),
            (target.ref, grid.cell_strides(target)),
            _records(numbers * grid.result_pitch, starts),
            _records(
                outer_sum(phases * panels * grid.row_bytes, vectors),
                outer_sum(grid.phase_offsets(target), vectors),
                outer_sum(phases * 0, vectors),
            ),
            final=True,
            bias=self.bias.words,
            has_bias=int(self.operands.bias is not None),
        )
        sizes = [len(span) for span in box]
        return [*ops, change, *target.scatter(sizes, 1, targets, self.operands.accumulate)]


class _Correlate:
    def __init__(self, grid: _Grid, operands: Operands) -> None:
        assert operands.paired and operands.gradient
        self.grid = grid
        self.paired = grid.place_target(PAIRED, operands.paired)
        self.gradient = Gradient(grid.program, grid.work, operands.gradient, grid.scheme.parts)
        self.sums = grid.program.private(grid.points * grid.weights_pitch)

    def before(self, blocks: Spans) -> list[Op]:
        return [clear_op(self.grid.program, self.sums, self.grid.points * self.grid.weights_pitch)]

    def body(self, blocks: Spans, box: Spans) -> list[Op]:
        grid, paired, targets = self.grid, self.paired, len(blocks[1])
        starts, vectors = grid.tile_offsets(paired, box), grid.vectors_in(targets)
        numbers, panels = np.arange(len(starts)), grid.panels_in(targets)
        # Here the transformed tiles are packed as panels: [point][phase, panel][tile][column].
        panel_bytes = len(starts) * grid.row_bytes
        packed = vectors // grid.row_bytes * panel_bytes + vectors % grid.row_bytes
        change = grid.transform(
            [transposed(m.outputs) for m in grid.matrices],
            (paired.ref, grid.cell_strides(paired)),
            (grid.results, grid.strides_of("products", grid.results_pitch)),
            _records(starts, numbers * grid.row_bytes),
            _records(
                outer_sum(grid.phase_offsets(paired), vectors),
                outer_sum(np.arange(len(grid.phases)) * panels * panel_bytes, packed),
                0,
            ),
        )
        depth = grid.depth(len(blocks[2]))
        rows = Rows(grid.program, grid.shape, depth, np.arange(len(depth)) * grid.row_bytes)
        table = grid.program.table(numbers * grid.tile_pitch)
        products = [
            rows.multiply(
                grid.tiles,
                grid.results.plus(first * grid.row_bytes),
                self.sums,
                depth=table + 8 * first,
                depth_count=count,
                outer=(grid.points, grid.point_pitch, grid.results_pitch, grid.weights_pitch),
                inner=(len(grid.phases) * panels, 0, panel_bytes, grid.panel_bytes),
                ending=ADD,
            )
            for first, count in runs(len(starts), DEPTH)
        ]
        return [*paired.gather(grid.whole_tiles(box), 1, targets), change, *products]

    def after(self, blocks: Spans, again: bool) -> list[Op]:
        grid, gradient, ops = self.grid, self.gradient, []
        ref = gradient.ref.stepping(SOURCE_BLOCK, grid.scheme.sources * gradient.operand.strides[2])
        for offset, fields in grid.staging(gradient.operand, blocks, packing=False):
            ops.append(grid.transform_weights(self.sums.plus(offset), len(blocks[2]), False))
            ops.append(gradient.unpack_op(ref, grid.staged, add=int(again), check=1, **fields))
        return ops
