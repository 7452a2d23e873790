"""The program of a pass that spreads, and the kernel that adds products to their cells."""

from copy import copy
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.conv.direct.scheme import DEPTH
from convgrad.cpu.conv.spreading.scheme import CELL, Scheme
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts.boxes import Packed, Side
from convgrad.cpu.parts.problem import Operand, Operands, scalar_of
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.parts.tiles import Rows
from convgrad.cpu.parts.weights import outer_sum, pack_step, padded, row_fields
from convgrad.cpu.runtime.driver import (
    FRAME,
    GROUP_BLOCK,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    resolve,
)
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, larger, pieces, round_up
from convgrad.jit import kernel
from convgrad.jit.control import call, loop
from convgrad.jit.record import Record
from convgrad.jit.values import Pointer, Type, minimum

SPREAD = Record(
    f"products:{REF_WORDS} box:{REF_WORDS} tile:2 places* cells rows pitch runs* run_count vectors"
)
"""`tile` is the step that multiplies so many `rows` of the source's cells, and moves on to the next
ones with the index of source blocks. A cell's products are *runs*, each adjacent in the box."""


@kernel
def spread(arguments: Pointer, frame: Pointer, *, full: Type, rest: int, is_long: bool) -> None:
    """A run has `rest` numbers, after some whole vectors if it `is_long`."""
    args, own, item = SPREAD.read(arguments), copied(frame), full.bits // 8
    products, box = resolve(args.products, frame), resolve(args.box, frame)
    runs, count, size = args.runs, args.run_count, args.vectors * full.size if is_long else 0

    def add(to: Pointer, source: Pointer, kind: Type) -> None:
        to.store(to.load(kind) + source.load(kind))

    for first in loop(args.cells, step=args.rows):
        FRAME.read(own).index[SOURCE_BLOCK] = first // args.rows
        call(args.tile[0], args.tile[1], own)
        for row in loop(minimum(args.cells - first, args.rows)):
            place, start = box + args.places[first + row], products + row * args.pitch
            for run in loop(count):
                to, source = place + runs[run], start + run * (size + rest * item)
                for at in loop(size, step=full.size) if is_long else ():
                    add(to + at, source + at, full)
                for lanes in (n for n in (1, 2, 4, 8) if rest & n):
                    done = size + (rest & -2 * lanes) * item
                    add(to + done, source + done, full.times(lanes))


class Panels(NamedTuple):
    """For each group and block of `targets`: panels with a column for each (tap, target)."""

    weight: Operand
    targets: int
    width: int
    full: Type

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of groups, each one's blocks and each block's panels."""
        groups, targets, _, *taps = self.weight.shape
        return groups, pieces(targets, self.targets), pieces(self.targets * prod(taps), self.width)

    @property
    def panel_bytes(self) -> int:
        return int(self.weight.shape[2] * self.width * self.full.bits // 8)

    @property
    def nbytes(self) -> int:
        return prod(self.counts) * self.panel_bytes

    def pack(self, program: Program, ref: Ref, count: Size, block: int) -> Step:
        """For `count` panels of a group. The first moves by a `block` with those of targets."""
        weight, blocks = self.weight, self.counts[1]
        _, targets, sources, *taps = map(np.multiply, map(np.arange, weight.shape), weight.strides)
        targets = padded(targets, 0, self.targets, True).reshape(blocks, 1, -1)
        columns = (targets + outer_sum(*taps)[::-1, None]).reshape(blocks, -1)
        return pack_step(
            program,
            self.full,
            weight._replace(ref=weight.ref.stepping(GROUP_BLOCK, weight.strides[0])),
            ref,
            **row_fields(program, sources, True),
            row_bytes=self.panel_bytes // len(sources),
            columns=program.constant(padded(columns, 1, self.width, True)).address,
            column_steps=(0, block * self.width),
            count=count,
            panel_bytes=self.panel_bytes,
        )

    def fill(self, program: Program, ref: Ref) -> None:
        groups, blocks, panels = self.counts
        cut = Cut(blocks * panels, pieces(32 << 10, self.panel_bytes))
        out = ref.stepping(GROUP_BLOCK, cut.total * self.panel_bytes)
        out = out.stepping(TARGET_BLOCK, cut.size * self.panel_bytes)

        def body(spans: Spans, box: Spans) -> list[Step]:
            return [self.pack(program, out, spans[1].size, cut.size)]

        cycles = program.machine.cycles({"weight": self.nbytes * 8 / self.full.bits})
        program.add(Stage("pack the weight", [Cut(groups), cut], [], cycles, body))


def _boxes(scheme: Scheme, program: Program, operands: Operands) -> tuple[Packed, Packed]:
    assert operands.target
    work, box, sources = scheme.work, scheme.box, scheme.work.problem.sources
    blocks, ones = (1, scheme.targets, sources), [1] * len(box)
    steps, firsts, windows = ([getattr(s, key) for s in box] for key in ("step", "first", "window"))
    side = Side.source(work, operands.source, blocks, steps, ones, firsts)
    spreads = [CELL._replace(reach=s.cells - s.step) for s in box]
    source = Packed(program, "source box", work.dtype, side, spreads, "channels", (1, sources))
    # The last turn multiplies whatever follows the box.
    program.private("source box", round_up(scheme.cells, scheme.rows) * source.strides[-1])
    side = Side.target(work, operands.target, blocks, windows, ones, [0] * len(box))
    spreads, room = [CELL._replace(reach=s.extent - s.window) for s in box], (1, scheme.targets)
    return source, Packed(program, "target box", work.dtype, side, spreads, "channels", room)


def write(scheme: Scheme, program: Program, operands: Operands) -> None:
    assert operands.weight and operands.target
    work, box, problem = scheme.work, scheme.box, scheme.work.problem
    scalar, (source, target) = scalar_of(work.dtype), _boxes(scheme, program, operands)
    panels = Panels(operands.weight, scheme.targets, scheme.width, scalar.times(work.vector))
    block_bytes = scheme.panels * panels.panel_bytes
    boxes, packing = [Cut(pieces(s.axis.target, s.window)) for s in box], []
    is_near = not program.packed and block_bytes <= work.machine.room
    if is_near and prod(cut.total for cut in boxes) == 1:  # so each block is used by one chunk
        weights = program.private("panels", block_bytes)
        packing.append(panels.pack(program, weights, scheme.panels, scheme.panels))
    else:
        weights = program.weights(panels).stepping(GROUP_BLOCK, panels.counts[1] * block_bytes)
        weights = weights.stepping(TARGET_BLOCK, block_bytes)
    products = program.private("products", scheme.rows * scheme.pitch)
    shape = Shape(scalar, scheme.heights, scheme.columns, x_vector=False, y_vector=True)
    rows = program.progression(scheme.rows, source.strides[-1], scheme.pitch)
    tile = Rows(program, shape, [rows]).multiply(
        source.ref.stepping(SOURCE_BLOCK, scheme.rows * source.strides[-1]),
        weights,
        products,
        program.progression(problem.sources, work.item),
        DEPTH,
        adds=False,
        outer=(scheme.panels, 0, panels.panel_bytes, scheme.width * work.item),
        inner=(1, 0, 0, 0),
    )
    along = list(zip(box, target.strides, strict=True))
    places = [program.progression(s.cells, s.axis.spacing * stride) for s, stride in along]
    counts = [*(s.axis.taps for s in box[:-1]), box[-1].axis.taps // scheme.joined]
    taps = map(program.progression, counts, (s.axis.dilation * stride for s, stride in along))
    vectors, rest = divmod(scheme.joined * scheme.targets, work.vector)
    words = SPREAD.pack(
        products=products.words,
        box=target.ref.plus(sum(larger(-s.skip, 0) * stride for s, stride in along)).words,
        tile=tile[1:],
        places=program.outer(*places).address,
        cells=scheme.cells,
        rows=scheme.rows,
        pitch=scheme.pitch,
        runs=program.outer(*taps).address,
        run_count=prod(counts),
        vectors=vectors,
    )
    adding = program.step(spread, words, full=panels.full, rest=rest, is_long=vectors > 0)
    window, sizes = copy(target), [2 * s.window - s.extent for s in box]  # without the margins
    window.ref = target.ref.plus(sum(larger(s.skip, 0) * stride for s, stride in along))

    def body(blocks: Spans, _: Spans) -> list[Step]:
        script = source.gather([s.step for s in box], 1, problem.sources)
        script.append(clear_step(program, target.ref, target.nbytes))
        if bias := operands.ending.bias:
            strides = 0, bias.strides[0], *[0] * len(problem.axes)
            everywhere = bias._replace(shape=target.side.operand.shape, strides=strides)
            script += window.gather(sizes, 1, blocks[1].size, operand=everywhere)
        return [*script, *packing, adding, *window.scatter(sizes, 1, blocks[1].size)]

    blocks = [Cut(problem.groups), Cut(problem.targets, scheme.targets)]
    cycles = work.machine.cycles(scheme.bill())
    program.add(Stage("multiply and spread", blocks, boxes, cycles, body))
