"""The kernel that sweeps a formula over contiguous rows, to store a value and to add up others.

A formula takes a vector from each operand, then its coefficients. Those come from a table with
one column for each channel. A row lies within one channel, unless it runs `across` them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.entry import MOST_ARGUMENTS
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import argument
from convgrad.jit import kernel
from convgrad.jit.control import loop, repeat
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Record
from convgrad.jit.values import F64, Pointer, Type, Value, Variable, minimum

MOST_OPERANDS = MOST_ARGUMENTS - 3
SWEEP = Record(f"sheets rows width channels rows_a_chunk pitches:{1 + MOST_OPERANDS}")
"""Each sheet of rows has its own part of the table, and its own sums. The program's arguments are
the result, the sums, the table and then the operands. `pitches` are in cells, for the
result and then the operands."""
CELLS_A_CHUNK = 1 << 15

PARTS = Record("slot count length")
SUMS_A_CHUNK = 256

_STEPS_A_BLOCK = 16  # a lane adds this many terms before the total moves to float64
ROWS_A_BLOCK = 8  # the same across channels, where each row is a stream for the prefetcher


class Formula(NamedTuple):
    """`compute` returns the value to store, if it `stores` one, and then `sums` terms."""

    compute: Callable[..., Sequence[Value]]
    operands: int
    coefficients: int = 0
    stores: bool = True
    sums: int = 0
    wide: bool = False  # the terms are float64
    is_long: bool = False  # its steps wait for each other, so two vectors take them side by side
    gaps: tuple[int, ...] = ()  # the places in `pitches` of arrays whose rows lie apart


def arguments_of(frame: Pointer, scalar: Type, count: int) -> list[Pointer]:
    buffers = FRAME.read(frame).buffers
    return [Pointer.at(buffers[argument(place).slot], scalar) for place in range(count)]


def vectors(
    scalar: Type, start: Value | int, end: Value, abreast: int = 1
) -> Iterator[tuple[Type, Value]]:
    """Cover a run of cells by whole vectors, and then by narrower ones."""
    cell, most = Variable(start), vector(scalar).lanes
    for lanes in dict.fromkeys((abreast * most, most, min(most, 4), 1)):
        for _ in repeat(lambda: cell + lanes <= end):  # noqa: B023
            yield scalar.times(lanes), cell.get()
            cell.add(lanes)


def add_wide(at: Pointer, term: Value) -> None:
    at.store(at.load(F64.times(term.type.lanes)) + term.to(F64))


class _Chunk:
    """Some short rows of a sheet, or a piece of a long one."""

    def __init__(self, arguments: Pointer, frame: Pointer, formula: Formula, scalar: Type) -> None:
        sweep, index = SWEEP.read(arguments), FRAME.read(frame).index
        self._formula, self._scalar = formula, scalar
        self._term = F64 if formula.wide else scalar
        self._out, self._sums, table, *self._operands = arguments_of(
            frame, scalar, 3 + formula.operands
        )
        self._sheet, self._piece = index[SOURCE_BLOCK], index[TARGET_BLOCK]
        self._rows, self._width, self._channels = sweep.rows, sweep.width, sweep.channels
        self._gaps = {n: sweep.pitches[n] - sweep.width for n in formula.gaps}
        self._table = table + self._sheet * sweep.channels * scalar.size
        self._line_bytes = sweep.sheets * sweep.channels * scalar.size
        self._part = index[GROUP_BLOCK] * sweep.sheets + self._sheet
        self._first = index[GROUP_BLOCK] * sweep.rows_a_chunk
        self._last = minimum(self._first + sweep.rows_a_chunk, sweep.rows)
        self._low = self._piece * CELLS_A_CHUNK
        self._high = minimum(self._low + CELLS_A_CHUNK, sweep.width)

    def _coefficients(self, channel: Value, kind: Type) -> list[Value]:
        start = self._table + channel * self._scalar.size
        return [
            (start + n * self._line_bytes).load(kind) for n in range(self._formula.coefficients)
        ]

    def _offset(self, row: Value, column: Value | int) -> Value:
        cell: Value = (self._sheet * self._rows + row) * self._width + column
        return cell * self._scalar.size

    def _step(self, row: Value, column: Value, kind: Type, constants: list[Value]) -> list[Value]:
        """Store the formula's value, and return its terms."""
        at = self._offset(row, column)
        starts = [array + at for array in (self._out, *self._operands)]
        for n, gap in self._gaps.items():
            starts[n] += (self._sheet * self._rows + row) * gap * self._scalar.size
        cells = [start.load(kind) for start in starts[1:]]
        values = list(self._formula.compute(*cells, *(kind(each) for each in constants)))
        if self._formula.stores:
            starts[0].store(values.pop(0))
        return values

    def across(self) -> None:
        """The sums are (chunks of rows, sheets, sums, width)."""
        count = self._formula.sums
        columns = self._scalar, self._low, self._high, 1 + self._formula.is_long
        if not count:
            for row in loop(self._last, self._first):
                for kind, column in vectors(*columns):
                    self._step(row, column, kind, self._coefficients(column, kind))
            return
        sums = [self._sums + (self._part * count + n) * self._width * 8 for n in range(count)]
        for kind, column in vectors(*columns):
            for line in sums:
                (line + column * 8).store(F64.times(kind.lanes)(0))
        for top in loop(self._last, self._first, ROWS_A_BLOCK):
            ahead = Variable(self._offset(top + ROWS_A_BLOCK, self._low))
            for kind, column in vectors(*columns):
                constants = self._coefficients(column, kind)
                blocks = [Variable(self._term.times(kind.lanes)(0)) for _ in sums]
                # The processor cannot follow a walk down columns, so the next block is asked for.
                for operand in self._operands + [self._out] * self._formula.stores:
                    for line in range(0, ROWS_A_BLOCK * kind.size, LINE):
                        prefetch(operand + ahead + line)
                ahead.add(ROWS_A_BLOCK * kind.size)
                for row in loop(minimum(top + ROWS_A_BLOCK, self._last), top):
                    terms = self._step(row, column, kind, constants)
                    for block, term in zip(blocks, terms, strict=True):
                        block.add(term)
                for line, block in zip(sums, blocks, strict=True):
                    add_wide(line + column * 8, block.get())

    def along(self) -> None:
        """There is one sheet. The sums are (pieces, rows, sums)."""
        count, scalar = self._formula.sums, self._scalar
        for row in loop(self._last, self._first):
            constants = self._coefficients(row % self._channels, scalar)
            totals, cell = [Variable(F64(0)) for _ in range(count)], Variable(self._low)
            # Two registers at a time hide the latency of additions; narrower kinds finish a row.
            for kind in map(scalar.times, (2 * vector(scalar).lanes, 4, 1)):
                for _ in repeat(lambda: cell + kind.lanes <= self._high):  # noqa: B023
                    blocks = [Variable(self._term.times(kind.lanes)(0)) for _ in totals]
                    end = minimum(cell + _STEPS_A_BLOCK * kind.lanes, self._high)
                    for _ in repeat(lambda: cell + kind.lanes <= end):  # noqa: B023
                        terms = self._step(row, cell.get(), kind, constants)
                        for block, term in zip(blocks, terms, strict=True):
                            block.add(term)
                        cell.add(kind.lanes)
                    for total, block in zip(totals, blocks, strict=True):
                        total.add(block.get().sum().to(F64))
            for n, total in enumerate(totals):
                (self._sums + ((self._piece * self._rows + row) * count + n) * 8).store(total)


@kernel
def sweep(
    arguments: Pointer, frame: Pointer, *, formula: Formula, scalar: Type, across: bool
) -> None:
    chunk = _Chunk(arguments, frame, formula, scalar)
    chunk.across() if across else chunk.along()


@kernel
def add_parts(arguments: Pointer, frame: Pointer) -> None:
    """Add rows of float64 sums to the first, in order."""
    parts, fields = PARTS.read(arguments), FRAME.read(frame)
    start, low = Pointer.at(fields.buffers[parts.slot]), fields.index[GROUP_BLOCK] * SUMS_A_CHUNK
    for part in loop(parts.count, 1):
        row = start + part * parts.length * 8
        for kind, column in vectors(F64, low, minimum(low + SUMS_A_CHUNK, parts.length)):
            add_wide(start + column * 8, (row + column * 8).load(kind))
