"""Two kernels that sweep a formula over contiguous rows: one stores it and one sums it.

A formula takes a vector from each operand, then its coefficients. Those come from a table with
one column for each channel. A row lies within one channel, unless it runs `across` them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import argument
from convgrad.jit import kernel
from convgrad.jit.control import loop, repeat
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import F64, Pointer, Type, Value, Variable, minimum

SWEEP = Record("rows width channels rows_a_chunk")
"""The program's arguments are the result, the table and then the operands."""
SUMS = 2
CELLS_A_CHUNK = 1 << 15

_STEPS_A_BLOCK = 16  # a lane adds this many terms before the total moves to float64


class Formula(NamedTuple):
    """`compute` returns one value to store, or `SUMS` values to add up."""

    compute: Callable[..., tuple[Value, ...]]
    operands: int
    coefficients: int = 0


class _Chunk:
    """Some short rows, or a piece of a long one."""

    def __init__(
        self, arguments: Pointer, frame: Pointer, formula: Formula, scalar: Type, across: bool
    ) -> None:
        sweep, fields = SWEEP.read(arguments), FRAME.read(frame)
        self._formula, self._scalar, self._across = formula, scalar, across
        self._rows, self._most = sweep.rows, sweep.rows_a_chunk
        self.width, self._channels = sweep.width, sweep.channels
        self.number, self.piece = fields.index[GROUP_BLOCK], fields.index[TARGET_BLOCK]
        self.out, self._table, *self._operands = (
            Pointer.at(fields.buffers[argument(place).slot], scalar)
            for place in range(2 + formula.operands)
        )
        # Two registers at a time hide the latency of additions; the narrower kinds finish a row.
        self.kinds = [scalar.times(lanes) for lanes in (2 * vector(scalar).lanes, 4, 1)]

    def rows(self) -> Iterator[Value]:
        """Visit each row, leaving `cell` at its start and `end` at its end."""
        first, low = self.number * self._most, self.piece * CELLS_A_CHUNK
        high = minimum(low + CELLS_A_CHUNK, self.width)
        for row in loop(minimum(first + self._most, self._rows), start=first):
            self.start = row * self.width
            self.cell, self.end = Variable(self.start + low), self.start + high
            if not self._across:
                self._constants = self._coefficients(row % self._channels, self._scalar)
            yield row

    def steps(self, kind: Type, end: Value) -> Iterator[tuple[Value, ...]]:
        """The formula's values, for as long as whole vectors fit before `end`."""
        for _ in repeat(lambda: self.cell + kind.lanes <= end):
            operands = [(p + self.cell * self._scalar.size).load(kind) for p in self._operands]
            if self._across:
                coefficients = self._coefficients(self.cell - self.start, kind)
            else:
                coefficients = [kind(constant) for constant in self._constants]
            yield self._formula.compute(*operands, *coefficients)
            self.cell.add(kind.lanes)

    def _coefficients(self, channel: Value, kind: Type) -> list[Value]:
        return [
            (self._table + (line * self._channels + channel) * self._scalar.size).load(kind)
            for line in range(self._formula.coefficients)
        ]


@kernel
def store(
    arguments: Pointer, frame: Pointer, *, formula: Formula, scalar: Type, across: bool
) -> None:
    """Write the formula's value for every cell."""
    chunk = _Chunk(arguments, frame, formula, scalar, across)
    for _ in chunk.rows():
        for kind in chunk.kinds:
            for (value,) in chunk.steps(kind, chunk.end):
                (chunk.out + chunk.cell * scalar.size).store(value)


@kernel
def total(
    arguments: Pointer, frame: Pointer, *, formula: Formula, scalar: Type, across: bool
) -> None:
    """Write float64 sums as (pieces, rows, SUMS), or if `across` add to (chunks, SUMS, width)."""
    chunk = _Chunk(arguments, frame, formula, scalar, across)
    first = chunk.piece * SWEEP.read(arguments).rows
    for row in chunk.rows():
        if across:
            _add_to_columns(chunk)
        else:
            for which, value in enumerate(_sum_row(chunk)):
                (chunk.out + ((first + row) * SUMS + which) * F64.size).store(value)


def _add_to_columns(chunk: _Chunk) -> None:
    for kind in chunk.kinds:
        for terms in chunk.steps(kind, chunk.end):
            for which, term in enumerate(terms):
                line = chunk.number * SUMS + which
                at = chunk.out + (line * chunk.width + chunk.cell - chunk.start) * F64.size
                at.store(at.load(F64.times(kind.lanes)) + term.to(F64))


def _sum_row(chunk: _Chunk) -> list[Variable]:
    totals = [Variable(F64(0)) for _ in range(SUMS)]
    for kind in chunk.kinds:
        for _ in repeat(lambda: chunk.cell + kind.lanes <= chunk.end):  # noqa: B023
            blocks = [Variable(kind(0)) for _ in totals]
            end = minimum(chunk.cell + _STEPS_A_BLOCK * kind.lanes, chunk.end)
            for terms in chunk.steps(kind, end):
                for block, term in zip(blocks, terms, strict=True):
                    block.add(term)
            for running, block in zip(totals, blocks, strict=True):
                running.add(block.get().sum().to(F64))
    return totals
