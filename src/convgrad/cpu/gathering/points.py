"""The programs of a point convolution. Each is one sweep over a side of the table.

The forward pass sweeps the outputs, and gathers inputs. Both gradients sweep the inputs, and so
share the rows of the output's gradient that they gather. Each box has its targets to itself.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.gathering.pairs import MATRIX, ROWS, SWEEP, Form, sweep
from convgrad.cpu.gathering.panels import COPIES_BYTES, Panels, offsets
from convgrad.cpu.kernels.tile import MOST_FETCHING, Shape
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType, Operand, scalar_of
from convgrad.cpu.parts.sums import starves
from convgrad.cpu.runtime.driver import SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step, Table, argument
from convgrad.cpu.runtime.sizes import Size, even, pieces, real, where
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.points import BOX, PointConvolution

_MOST_PARTS = 64
_BOXES_A_PART = 4
_PACKED_BYTES = range(2 * LINE, 4097)


class _Weight(NamedTuple):
    """The weight or its gradient: an argument's position, and the strides of its axes."""

    place: int
    strides: tuple[int, ...]


class _Layer(NamedTuple):
    """The others are arguments' positions, or None where the pass does without."""

    dtype: DType
    shape: tuple[int, ...]  # the weight's
    target_axis: int  # of the weight
    mirrored: bool  # the table lists the taps backwards
    weight: _Weight | None
    gradient: _Weight | None
    table: int
    source: int
    target: int | None
    factor: int | None
    bias: int | None


def plan(op: Op, arrays: Sequence[Array | None], dtype: DType) -> Plan:
    conv: PointConvolution = op.geometry
    roles, forward = op.kind.roles, op.kind is Kind.POINTS
    operands, results = (
        {role: at for at, role in enumerate(names, first) if arrays[at] is not None}
        for names, first in ((roles, 0), (op.kind.results, len(roles)))
    )
    swept = conv if forward else conv.turned()
    target = results.get("output" if forward else "input")
    source, bias = operands["input" if forward else "output"], operands.get("bias")
    factor = operands["input"] if "weight" in results else None

    def strides(place: int | None) -> tuple[int, ...]:
        array = None if place is None else arrays[place]
        return (0, 0) if array is None else array.strides

    weight, gradient = (
        None if place is None else _Weight(place, strides(place))
        for place in (None if target is None else operands["weight"], results.get("weight"))
    )
    mirrored = swept.transposed and conv.links.submanifold
    places = operands["table"], source, target, factor, bias
    layer = _Layer(
        dtype, conv.weight_shape, int(swept.transposed), mirrored, weight, gradient, *places
    )
    counts = swept.output_shape[0], swept.input_shape[0], conv.links.pairs
    steps = strides(source), strides(target), strides(factor), (0, strides(bias)[0])
    return Plan(_write, layer, (counts, conv.links.sides[swept.transposed], *steps), len(arrays))


def _panels(program: Program, layer: _Layer, weight: _Weight) -> Panels:
    """Its rows are taps and then the sources' channels."""
    shape, strides, own = layer.shape, weight.strides, layer.target_axis
    taps = offsets(shape[2:], strides[2:])[:: -1 if layer.mirrored else 1]
    rows = np.add.outer(taps, np.arange(shape[1 - own]) * strides[1 - own]).ravel()
    operand = Operand(argument(weight.place), layer.dtype, shape, strides)
    return Panels(program, layer.dtype, operand, rows, np.arange(shape[own]) * strides[own])


def _parts(boxes: Size, copy_bytes: int) -> Size:
    """How many partial sums the weight's gradient has: a power of two."""
    parts: Size = 1
    for count in (2**n for n in range(1, _MOST_PARTS.bit_length())):
        if count * copy_bytes <= COPIES_BYTES:
            parts = where(boxes < count * _BOXES_A_PART, parts, count)
    return parts


def _write(program: Program, layer: _Layer) -> None:
    (targets, sources, pairs), side, *strides = program.sizes
    machine, dtype, taps = program.machine, layer.dtype, prod(layer.shape[2:])
    channels, depth = layer.shape[layer.target_axis], layer.shape[1 - layer.target_axis]
    weight, gradient = (w and _panels(program, layer, w) for w in (layer.weight, layer.gradient))
    panels = weight or gradient
    assert panels
    heights = tiles.heights(machine, panels.vectors)
    shape = Shape(scalar_of(dtype), heights, panels.vectors, False, True)
    boxes, halves = pieces(targets, BOX), bool(weight) + bool(gradient)
    parts = _parts(boxes, panels.nbytes) if gradient else boxes
    products = tiles.cycles(machine, BOX, panels.vectors, depth) * (halves * panels.count / BOX)
    cycles = real(pairs) * (products + 10) + real(targets) * channels

    # No sum crosses the blocks of channels, so the threads may decide how many there are.
    scratch_bytes = ROWS * panels.row_bytes
    block = even(panels.count, max(machine.room // 2 // halves // scratch_bytes, 1))
    for _ in range(4):
        is_large = starves(program, parts * pieces(panels.count, block), cycles)
        block = where(is_large, pieces(block, 2), block)
    sums, held = (program.private(name, block * scratch_bytes) for name in ("sums", "held"))
    listed = program.private("offsets", 16 * (BOX + 2 * heights[0]))
    source, step = argument(layer.source), strides[0][1]
    # A gradient's tile goes down all the rows at once, and scattered ones take a page each.
    size, pitch = depth * dtype.itemsize, 0
    if gradient and size in _PACKED_BYTES and step == dtype.itemsize:
        pitch = (pieces(size, LINE) | 1) * LINE  # an odd one uses all the cache's sets
        source = program.private("sources", BOX * pitch)

    def by_tap(matrix: Ref) -> Ref:
        matrix = matrix.stepping(TARGET_BLOCK, block * panels.panel_bytes)
        return matrix.stepping(SOURCE_BLOCK, depth * panels.row_bytes)

    if weight:
        packed, down = by_tap(weight.packed()), program.progression(depth, step)
        by_pair = tiles.Rows(program, shape, [program.constant([0, 0], 2)])
    if gradient:
        summed = by_tap(gradient.cleared(parts))
        by_channel = tiles.Rows(
            program,
            shape._replace(y_packed=False),
            [program.progression(depth, step, panels.row_bytes)],
        )

    def matrix(place: int | None, steps: Sequence[Size]) -> list[Size]:
        ref = Ref(0, program.constant([0]).address) if place is None else argument(place)
        return MATRIX.pack(ref=ref.words, row_bytes=steps[0], column_bytes=steps[1])

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count, once, steps = blocks[1].size, (1, 0, 0, 0), {}
        if weight:
            across = count, 0, panels.panel_bytes, scratch_bytes
            steps["apply"] = by_pair.multiply(
                source, packed, sums, down, MOST_FETCHING, True, outer=once, inner=across
            )
        if gradient:
            across = count, 0, scratch_bytes, panels.panel_bytes
            steps["correlate"] = by_channel.multiply(
                source, held, summed, Table(0, BOX), BOX, True, outer=across, inner=once
            )
        order, starts, others, places = (argument(layer.table).plus(4 * n).words for n in side[:4])
        words = SWEEP.pack(
            order=order,
            starts=starts,
            others=others,
            places=places,
            offsets=listed.words,
            packed=source.words,
            packed_bytes=pitch,
            source_bytes=size,
            sums=sums.words,
            held=held.words,
            source=matrix(layer.source, strides[0]),
            target=matrix(layer.target, strides[1]),
            factor=matrix(layer.factor, strides[2]),
            bias=matrix(layer.bias, strides[3]),
            targets=targets,
            sources=sources,
            pair_count=pairs,
            taps=taps,
            channels=channels,
            block=block * panels.width,
            **{name: step[1:] for name, step in steps.items()},
        )
        return [program.step(sweep, words, form=Form(shape.scalar, panels.width, heights))]

    cuts = [Cut(), Cut(panels.count, block)], [Cut(boxes)]
    program.add(Stage("sweep the pairs", *cuts, cycles, body, parts=parts))
    if gradient:
        gradient.add_up(parts)
