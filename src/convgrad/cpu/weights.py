"""Script steps for weights: packing them into panels, and collecting their gradient."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.kernels.panels import ABSENT, PANELS, SUM, pack, sum_parts, unpack
from convgrad.cpu.memory import LINE, round_up
from convgrad.cpu.problem import GRADIENT, Array, Operand, Work
from convgrad.cpu.program import GROUP_BLOCK, PART, Cut, Op, Program, Ref, Spans, Stage
from convgrad.cpu.tiles import lanes_of, scalar_of

_SUM_ELEMENTS = 4096


def padded(table: Array, axis: int, unit: int, for_packing: bool) -> Array:
    """A column table rounded up to whole panels.

    Packing repeats the last real column, so that the spare results are harmless numbers.
    """
    size = table.shape[axis]
    result = table.take(np.arange(round_up(size, unit)), axis, mode="clip")
    if not for_packing:
        np.moveaxis(result, axis, 0)[size:] = ABSENT
    return result


def pack_op(program: Program, lanes: int, weight: Ref, panels: Ref, **fields: Any) -> Op:
    address = program.link(pack, unit=scalar_of(program.dtype).times(lanes))
    return program.op(address, PANELS.pack(weight=weight.words, panels=panels.words, **fields))


def sum_op(program: Program, source: Ref, out: Ref, **fields: int) -> Op:
    address = program.link(sum_parts, scalar=scalar_of(program.dtype))
    return program.op(address, SUM.pack(source=source.words, out=out.words, **fields))


def clear_op(program: Program, ref: Ref, size: int) -> Op:
    return sum_op(program, ref, ref, count=size // program.dtype.itemsize)


class Gradient:
    """Where chunks leave their sums: in the result itself, or in one copy of it for each part."""

    def __init__(self, program: Program, work: Work, operand: Operand, parts: int) -> None:
        self.program, self.operand = program, operand
        self._copies = 0 if work.per_example or parts == 1 else parts
        self._size, self._start = prod(operand.shape) * program.dtype.itemsize, Ref(GRADIENT)
        if self._copies:
            self._size = round_up(self._size, 2 * LINE)
            self._start = program.shared(parts * self._size)
        self.ref = self._start.plus(operand.offset).stepping(PART, self._size)

    def unpack_op(self, weight: Ref, panels: Ref, sum_lanes: bool = False, **fields: Any) -> Op:
        program = self.program
        unit = scalar_of(program.dtype).times(lanes_of(program.dtype))
        address = program.link(unpack, unit=unit, sum_lanes=sum_lanes)
        return program.op(address, PANELS.pack(weight=weight.words, panels=panels.words, **fields))

    def add_up(self) -> None:
        if not self._copies:
            return
        count, step = prod(self.operand.shape), _SUM_ELEMENTS * self.program.dtype.itemsize
        source, out = (ref.stepping(GROUP_BLOCK, step) for ref in (self._start, Ref(GRADIENT)))

        def body(blocks: Spans, box: Spans) -> list[Op]:
            fields = {"count": len(blocks[0]), "parts": self._copies, "part_bytes": self._size}
            return [sum_op(self.program, source, out, **fields)]

        seconds = count * self._copies * 0.4 * costs.CYCLE
        self.program.add(Stage([Cut(count, _SUM_ELEMENTS)], [], seconds, body))
