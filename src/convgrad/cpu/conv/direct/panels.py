"""A direct convolution's weights, in the order in which the tile reads them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from convgrad.cpu.conv.direct.scheme import Scheme
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.parts.phases import Pattern
from convgrad.cpu.parts.problem import Ending, Operand, Work, scalar_of
from convgrad.cpu.parts.weights import outer_sum, pack_step, padded, row_fields
from convgrad.cpu.runtime.driver import GROUP_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, clipped, pieces
from convgrad.geometry import Array
from convgrad.jit.values import Type

Item = TypeVar("Item")

_PACK_ELEMENTS = 8192


class Panels(NamedTuple):
    """A panel is `width` target channels of a *unit*: a group, or a vector of groups.

    It has the epilogue's rows, and then a row for each (channel, tap) of each phase.
    """

    weight: Operand
    ending: Ending
    patterns: tuple[Pattern, ...]  # of space
    width: int
    unit: int
    loaded: Type  # what the tile takes from a row at a time
    taps_first: bool

    @classmethod
    def of(cls, work: Work, scheme: Scheme, weight: Operand, ending: Ending) -> Panels:
        loaded = scalar_of(work.dtype).times(1 if scheme.lanes == "width" else work.vector)
        taps_first = work.channels_last and scheme.lanes == "channels"
        ending = Ending(ending.bias, ending.scale, rounded=ending.rounded)
        return cls(
            weight, ending, scheme.patterns[1:], scheme.width, scheme.unit, loaded, taps_first
        )

    def ordered(self, channels: Item, taps: Iterable[Item]) -> list[Item]:
        """The axes of a panel's rows, in the order in which the layout's weights have them."""
        return [*taps, channels] if self.taps_first else [channels, *taps]

    def row_steps(self, sources: int, taps: Sequence[int], row: int) -> tuple[int, list[int]]:
        """The bytes from one channel's row to the next, and the same for each axis's taps."""
        lengths = self.ordered(sources, taps)
        steps = [prod(lengths[a + 1 :]) * row for a in range(len(lengths))]
        return steps.pop(-1 if self.taps_first else 0), steps

    @property
    def depths(self) -> list[int]:
        """The rows of each phase."""
        taps = (np.array([len(phase.taps) for phase in p.phases]) for p in self.patterns)
        return [int(n) * self.weight.shape[2] for n in np.prod(list(product(*taps)), axis=1)]

    @property
    def row_bytes(self) -> int:
        return self.width * self.unit * self.loaded.bits // 8

    @property
    def panel_bytes(self) -> int:
        return (epilogue.ROWS + sum(self.depths)) * self.row_bytes

    @property
    def in_unit(self) -> int:
        merged = np.prod([pattern.period for pattern in self.patterns if pattern.merges], dtype=int)
        return int(pieces(self.weight.shape[1] * merged, self.width))

    @property
    def nbytes(self) -> int:
        return int(pieces(self.weight.shape[0], self.unit)) * self.in_unit * self.panel_bytes

    def columns(self, groups: int, targets: int, taps: Sequence[int], packing: bool) -> Array:
        """The offsets of all panels' columns in an array with these strides."""
        pairs = zip(self.patterns, taps, strict=True)
        shifts = [np.arange(pattern.period) * stride for pattern, stride in pairs if pattern.merges]
        channels = outer_sum(*shifts, np.arange(self.weight.shape[1]) * targets)
        table = np.add.outer(np.arange(self.weight.shape[0]) * groups, channels)
        table = padded(padded(table, 1, self.width, packing), 0, self.unit, packing)
        return table.reshape(-1, self.unit, table.shape[1]).transpose(0, 2, 1)

    def pack(self, program: Program, ref: Ref, count: Size, moves: tuple[Size, Size]) -> list[Step]:
        """The steps for `count` panels. The first `moves` by so many with the blocks of groups and
        with those of targets."""
        weight, row_bytes = self.weight, self.row_bytes
        groups, targets, sources, *taps = weight.strides
        channels = np.arange(weight.shape[2]) * sources
        rows = [
            outer_sum(
                *self.ordered(channels, (p.taps * s for p, s in zip(phase, taps, strict=True)))
            )
            for phase in product(*(pattern.phases for pattern in self.patterns))
        ]
        jobs = [(weight, epilogue.ROWS, np.concatenate(rows), (groups, targets, taps))]
        for row, operand in (
            (epilogue.BIAS, self.ending.bias),
            (epilogue.SCALE, self.ending.scale),
        ):
            if operand:
                strides = operand.strides[0] * weight.shape[1], operand.strides[0], [0] * len(taps)
                jobs.append((operand, row, np.zeros(1, np.int64), strides))
        return [
            pack_step(
                program,
                self.loaded,
                operand,
                ref.plus(first * row_bytes),
                self.ending.rounded if first == epilogue.BIAS else None,
                **row_fields(program, rows, True),
                row_bytes=row_bytes,
                columns=program.constant(self.columns(*strides, packing=True)).address,
                column_steps=[n * (self.width * self.unit) for n in moves],
                count=count,
                panel_bytes=self.panel_bytes,
            )
            for operand, first, rows, strides in jobs
        ]

    def fill(self, program: Program, ref: Ref) -> None:
        count, item = self.nbytes // self.panel_bytes, self.loaded.bits // 8
        # Neighbouring panels may be neighbours in the weight, which is then read in longer runs.
        least = pieces(_PACK_ELEMENTS * item, self.panel_bytes)
        cut = Cut(count, clipped(count // (4 * program.threads), least, 16))
        panels = ref.stepping(GROUP_BLOCK, cut.size * self.panel_bytes)

        def body(blocks: Spans, box: Spans) -> list[Step]:
            return self.pack(program, panels, blocks[0].size, (cut.size, 0))

        cycles = program.machine.cycles({"weight": self.nbytes / item})
        program.add(Stage("pack the weight", [cut], [], cycles, body))
