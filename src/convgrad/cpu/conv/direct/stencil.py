"""A direct pass that leaves out the taps that are zero in every group.

Zero times NaN or infinity is NaN, so a box that holds either takes all its taps. The others come in
the same order either way, and so give the same bits.
"""

from functools import partial
from itertools import starmap
from math import prod

import numpy as np

from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.conv.direct.panels import Panels
from convgrad.cpu.conv.direct.sliding import Results
from convgrad.cpu.guard.noise import higher, highest, is_finite
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.slide import SLIDE
from convgrad.cpu.parts.boxes import Spread
from convgrad.cpu.parts.problem import Operand, Operands, scalar_of
from convgrad.cpu.parts.weights import outer_sum
from convgrad.cpu.runtime.driver import GROUP_BLOCK, REF_WORDS, report_doubt, resolve
from convgrad.cpu.runtime.entry import SPARSE
from convgrad.cpu.runtime.program import Program, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import F64, I64, Pointer, Type, Value, Variable, maximum, minimum, stack

TAPS = Record(f"weight:{REF_WORDS} groups step offsets* count most entries* chosen:{REF_WORDS}")
"""With `entries`, which has two words for each tap, those of the taps that count go to `chosen`,
after their number. Without, the run stops unless more than the `most` count."""
STENCIL = Record(f"slide:2 chosen:{REF_WORDS} box:{REF_WORDS} rows* row_count row_bytes")
"""`slide` is the step for all the taps, and `rows` are those of the box that it reads."""


@kernel
def choose_taps(arguments: Pointer, frame: Pointer, *, read: Format) -> None:
    args, count = TAPS.read(arguments), Variable(0)
    weight, chosen = resolve(args.weight, frame), resolve(args.chosen, frame)
    lists = args.entries.address.differs(0)
    group = Variable(0)

    def is_zero(first: Pointer) -> Value:
        value = read.read(first + minimum(group, args.groups - 1) * args.step, F64)
        goes_on: Value = value.equals(0) & (group < args.groups)
        return goes_on

    for tap in loop(args.count):
        group.set(0)
        for _ in repeat(partial(is_zero, weight + args.offsets[tap])):
            group.add(1)
        with when(group < args.groups):
            with when(lists):
                for k in (0, 1):
                    chosen[1 + 2 * count + k] = args.entries[2 * tap + k]
            count.add(1)
            with when(count > args.most):
                finish()
    with when(~lists):
        report_doubt(frame, SPARSE)
        finish()
    chosen[0] = count


@kernel
def stencil(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    args, full = STENCIL.read(arguments), vector(scalar)
    box, chosen, size = resolve(args.box, frame), resolve(args.chosen, frame), args.row_bytes
    top, last = Variable(full(0)), maximum(size - full.size, 0)
    for row in loop(args.row_count):
        start = box + args.rows[row]
        for at in loop(size, step=2 * full.size):
            one, two = (abs((start + minimum(at + k, last)).load(full)) for k in (0, full.size))
            top.set(higher(top, higher(one, two)))
    own, given = stack(I64, SLIDE.words), Pointer.at(args.slide[1])
    for word in loop(SLIDE.words):
        own[word] = given[word]
    with when(is_finite(highest(top.get()))):
        windows = SLIDE.read(own).windows
        windows[0], windows[1] = (chosen + 8).address, chosen[0]
    call(args.slide[0], own, frame)


def _choose(program: Program, weight: Operand, title: str, most: Size, **fields: Size) -> None:
    taps = map(np.multiply, map(np.arange, weight.shape[3:]), weight.strides[3:])
    offsets = program.constant(outer_sum(*taps))
    words = TAPS.pack(
        weight=weight.ref.words,
        groups=weight.shape[0],
        step=weight.strides[0],
        offsets=offsets.address,
        count=offsets.length,
        most=most,
        **fields,
    )
    step = program.step(choose_taps, words, read=weight.format)
    cycles = program.machine.cycles({"element": offsets.length})
    program.add(Stage(title, [], [], cycles, lambda *_: [step]))


def watch(program: Program, weight: Operand, most: Size) -> None:
    """Add a stage that stops the run if no more than so many taps count."""
    _choose(program, weight, "look for taps that are zero", most)


class Stencil:
    def __init__(self, grid: Grid, operands: Operands) -> None:
        assert operands.weight
        program, scheme = grid.program, grid.scheme
        # A bias, if only of zeros, gives a sum of zero the same sign with or without those taps.
        bias = operands.ending.bias or Operand.constant(0, [grid.work.problem.groups])
        self.ending = operands.ending._replace(bias=bias)
        self.grid, self.target = grid, grid.place_target(operands)
        panels = Panels.of(grid.work, scheme, operands.weight, self.ending)
        self.panel_bytes, self.row_bytes = panels.panel_bytes, panels.row_bytes
        first = program.weights(panels).plus(epilogue.ROWS * self.row_bytes)
        self.weights = first.stepping(GROUP_BLOCK, scheme.blocks[0] * self.panel_bytes)
        counts = grid.tap_counts(grid.phases[0])
        places = (np.arange(n) * prod(counts[a + 1 :]) for a, n in enumerate(counts))
        self.taps = program.outer(
            *(grid.taps(a, 0, each * self.row_bytes) for a, each in enumerate(places) if a)
        )
        self.chosen = program.shared("taps", 8 + 16 * self.taps.length)
        listing = {"entries": self.taps.address, "chosen": self.chosen.words}
        _choose(program, operands.weight, "list the taps", self.taps.length, **listing)

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        grid, program, source, target = self.grid, self.grid.program, self.grid.source, self.target
        work, groups, sizes = grid.work, blocks[0].size, [span.size for span in box]
        *outer, last = zip(sizes, source.pitches, target.pitches, strict=True)
        shape = grid.shape(False)._replace(epilogue=self.ending.epilogue._replace(bias=False))
        step = (
            Results.of(work, 1, 1, shape)
            ._replace(unit=work.vector)
            .step(
                program,
                (source.ref, self.weights, target.ref),
                [*starmap(program.progression, outer), last],
                self.taps,
                0,
                biased=1,
                channels=-epilogue.ROWS * self.row_bytes,
                outer=(groups, source.group_stride, self.panel_bytes, target.group_stride),
                inner=(1, 0, 0, 0),
            )
        )
        *counts, length = map(Spread.extent, grid.scheme.source_spreads, sizes)
        along = zip((groups, *counts), (source.group_stride, *source.pitches), strict=False)
        rows = program.outer(*starmap(program.progression, along))
        words = STENCIL.pack(
            slide=step[1:],
            chosen=self.chosen.words,
            box=source.ref.words,
            rows=rows.address,
            row_count=rows.length,
            row_bytes=length * work.item,
        )
        scan = program.step(stencil, words, scalar=scalar_of(work.dtype))
        return [scan, *target.scatter(sizes, groups, 1)]
