"""Clearing a suspect: adding up its terms' magnitudes until there is enough.

Any of its terms will do, so they are read from the caller's own arrays and padding is left out.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.problem import Operand, Problem
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, REF_WORDS, along_axes, resolve
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import Size
from convgrad.geometry import Array
from convgrad.jit.control import repeat, when
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, Pointer, Type, Value, Variable, select

NO_TAP = -(2**62)
"""The offset of a tap that a phase lacks."""

WITNESSES = Record(
    f"source:{REF_WORDS} weight:{REF_WORDS} channels source_step weight_steps:2 taps* count "
    f"sizes:{BOX_AXES} strides:{BOX_AXES} advances:{BOX_AXES} shifts:{BOX_AXES}"
)
"""Each phase has `count` taps. A tap is its offset in the weight and then along each axis of space.
Lists are for the batch and then space, and `weight_steps` for the targets and the sources."""

AxisTaps = Sequence[tuple[Array, Array]]
"""For each phase of an axis, the numbers of its taps and the offsets of their cells."""


class Reading(NamedTuple):
    """What is fixed when a search is compiled."""

    rank: int
    formats: tuple[Format, Format]
    run: int  # channels between two looks at the sum

    @classmethod
    def of(cls, source: Operand, weight: Operand) -> "Reading":
        channels = weight.shape[2]
        run = 8 if channels >= 32 else gcd(channels, 8)
        return cls(len(weight.shape) - 3, (source.format, weight.format), run)


def tap_table(axes: Sequence[AxisTaps], strides: Sequence[int], most: int) -> Array:
    """Up to `most` taps of each phase: the middle one, and then others spread over the kernel."""
    lengths = [max(max(len(taps) for taps, _ in axis), 1) for axis in axes]
    total, step = prod(lengths), round(prod(lengths) * 0.618)
    while gcd(step, total) > 1:
        step += 1
    middle = np.ravel_multi_index([n // 2 for n in lengths], lengths)
    picks = np.unravel_index((middle + np.arange(min(total, most)) * step) % total, lengths)
    table = np.zeros((*map(len, axes), len(picks[0]), 1 + len(axes)), np.int64)
    for a, axis in enumerate(axes):
        known = np.zeros((2, len(axis), lengths[a]), np.int64)
        known[1] = NO_TAP
        for number, (taps, offsets) in enumerate(axis):
            known[:, number, : len(taps)] = taps, offsets
        taps, offsets = np.expand_dims(
            known[..., picks[a]], [1 + b for b in range(len(axes)) if b != a]
        )
        table[..., 0] += taps * strides[a]
        table[..., 1 + a] = offsets
    return table


def describe(
    program: Program,
    problem: Problem,
    source: Operand,
    weight: Operand,
    advances: Sequence[int],
    taps: Array,
) -> Size:
    """The address of a `WITNESSES`, for positions that are `advances` cells apart."""
    words = WITNESSES.pack(
        source=source.ref.stepping(GROUP_BLOCK, problem.sources * source.strides[1]).words,
        weight=weight.ref.stepping(GROUP_BLOCK, weight.strides[0]).words,
        channels=problem.sources,
        source_step=source.strides[1],
        weight_steps=weight.strides[1:3],
        taps=program.constant(taps).address,
        count=taps.shape[-2],
        sizes=along_axes([axis.source for axis in problem.all_axes]),
        strides=along_axes(source.strides[:1] + source.strides[2:]),
        advances=along_axes([1, *advances]),
        shifts=along_axes(list(map(phases.shift_of, problem.all_axes))),
    )
    return program.record(words)


class Witnesses:
    """In a kernel: the operands of the frame's group."""

    def __init__(self, record: Pointer, frame: Pointer, reading: Reading) -> None:
        self.args, self._reading = WITNESSES.read(record), reading
        self._source, self.weight = (
            resolve(self.args.source, frame),
            resolve(self.args.weight, frame),
        )

    def taps(self, phase: Value) -> Pointer:
        first: Pointer = self.args.taps + phase * self.args.count * (8 + 8 * self._reading.rank)
        return first

    def term(
        self, place: Sequence[Value], phase: Value, number: Value
    ) -> tuple[Pointer, Value, Value]:
        """For a tap of the result at an example and position: its cell's first channel, its offset
        in the weight, and whether the cell is inside the source."""
        args, inside = self.args, BOOL(1)
        tap = self.taps(phase) + number * (8 + 8 * self._reading.rank)
        source = self._source + place[0] * args.strides[0]
        for a in range(1, 1 + self._reading.rank):
            cell = place[a] * args.advances[a] + args.shifts[a] + tap[a]
            inside &= cell.below(args.sizes[a])
            source += cell * args.strides[a]
        return source, tap[0], inside

    def suffice(
        self, place: Sequence[Value], channel: Value, phase: Value, need: Value, budget: Variable
    ) -> Value:
        """Whether the result at an example and position has the `need`ed sum. Each product, and
        each tap that meets padding, is taken from the `budget`."""
        args, (_, (of_source, of_weight), run) = self.args, self._reading
        scalar: Type = need.type
        weight, channels = self.weight + channel * args.weight_steps[0], args.channels - (run - 1)
        steps = args.source_step, args.weight_steps[1]
        total, number = Variable(scalar(0)), Variable(0)

        def goes_on() -> Value:
            return ~(total > need) & (budget > 0)

        for _ in repeat(lambda: (number < args.count) & goes_on()):
            source, offset, inside = self.term(place, phase, number)
            first = Variable(0)
            with when(inside):
                for _ in repeat(lambda: (first < channels) & goes_on()):  # noqa: B023
                    x, w = source + first * steps[0], weight + (offset + first * steps[1])
                    terms = [
                        abs(
                            of_source.read(x + k * steps[0], scalar)
                            * of_weight.read(w + k * steps[1], scalar)
                        )
                        for k in range(run)
                    ]
                    total.add(sum(terms[1:], terms[0]))
                    first.add(run)
                    budget.add(-run)
            budget.add(select(inside, 0, -1))
            number.add(1)
        return total > need
