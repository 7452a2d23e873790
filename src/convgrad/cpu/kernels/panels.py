"""Weights into panels and their gradients out of them.

A panel is a run of rows of a few columns each, in the order in which the tile reads them:

    panel[row, column] = weight[rows[row] + columns[column]]
"""

from collections.abc import Iterator
from typing import NamedTuple

from convgrad.cpu.kernels.copy import transposed
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.runtime.driver import (
    FRAME,
    GROUP_BLOCK,
    REF_WORDS,
    TARGET_BLOCK,
    report_non_finite,
    resolve,
)
from convgrad.cpu.runtime.memory import LINE
from convgrad.jit import kernel
from convgrad.jit.control import loop, repeat, when
from convgrad.jit.machine import prefetch
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    BOOL,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    minimum,
    select,
    shuffle,
)

ABSENT = -(2**62)
"""In a table: no such weight. It is packed as zero and never unpacked."""
_ROWS, _AHEAD = 64, 24

PANELS = Record(
    f"weight:{REF_WORDS} panels:{REF_WORDS} rows* row_count row_bytes columns* column_steps:2 "
    "count panel_bytes check places*"
)
"""`columns` has an entry for each column of `count` panels, and moves by `column_steps` entries
with the blocks of groups and of targets. For packing, `rows` may be in any order, and `places`
has each one's number in the panel."""


def columns_of(args: Fields, frame: Pointer, panel: Value, width: int) -> Pointer:
    index = FRAME.read(frame).index
    first = index[GROUP_BLOCK] * args.column_steps[0] + index[TARGET_BLOCK] * args.column_steps[1]
    return Pointer.at(args.columns.address + 8 * (first + panel * width))


def _adjacent(offsets: list[Value], size: int) -> Value:
    together = BOOL(len(offsets) > 1)
    for j, offset in enumerate(offsets[1:], 1):
        together &= offset.equals(offsets[0] + j * size)
    return together


class _Patch(NamedTuple):
    """Some rows of a strip that is one unit wide."""

    columns: list[Value]
    strip: Pointer
    row: Variable  # the next one to do
    end: Value


def _patches(args: Fields, frame: Pointer, unit: Type, width: int, size: int) -> Iterator[_Patch]:
    """Whole strips, or a few rows of every strip at a time if strips share cache lines."""
    panels, across = resolve(args.panels, frame), args.row_bytes // unit.size
    leading = columns_of(args, frame, I64(0), width)
    shared = _adjacent([leading[j] for j in range(min(width, 2))], size)
    rows = select(shared, _ROWS, args.row_count)
    for first in loop(args.row_count, step=rows):
        for panel in loop(args.count):
            for strip in loop(across):
                table = columns_of(args, frame, panel * across + strip, width)
                yield _Patch(
                    [table[j] for j in range(width)],
                    panels + panel * args.panel_bytes + strip * unit.size,
                    Variable(first),
                    minimum(first + rows, args.row_count),
                )


def _squares(args: Fields, patch: _Patch, size: int, side: int) -> Iterator[Value]:
    """The patch's leading rows, `side` at a time, while they follow each other in the weight."""
    going = Variable(BOOL(1))
    for column in patch.columns:
        going.set(going & column.differs(ABSENT))
    for _ in repeat(lambda: going & (patch.row + side <= patch.end)):
        going.set(_adjacent([args.rows[patch.row + j] for j in range(side)], size))
        with when(going):
            yield patch.row.get()
            patch.row.add(side)


@kernel
def pack(arguments: Pointer, frame: Pointer, *, unit: Type, read: Format, rounded: Format) -> None:
    """Fill the panels in strips that are one `unit` wide, with numbers that `rounded` can hold."""
    args, scalar, side = PANELS.read(arguments), unit.times(1), 128 // unit.bits
    weight, row_bytes = resolve(args.weight, frame), args.row_bytes
    rows, places = args.rows, args.places

    def load(offset: Value, kind: Type) -> Value:
        value = read.read(weight + offset, kind)
        return rounded.decode(rounded.encode(value), kind) if rounded.size < scalar.size else value

    for patch in _patches(args, frame, unit, unit.lanes, read.size):
        columns, adjacent = patch.columns, _adjacent(patch.columns, read.size)
        if unit.lanes >= side:
            for row in _squares(args, patch, read.size, side):
                with when((row & (LINE // read.size - 1)).equals(0)):
                    coming = weight + rows[minimum(row + 2 * _AHEAD, args.row_count - 1)]
                    for column in columns:
                        prefetch(coming + column)
                lines = [load(rows[row] + c, scalar.times(side)) for c in columns]
                for j, line in enumerate(transposed(lines)):
                    (patch.strip + places[row + j] * row_bytes).store(line)
        for row in loop(patch.end, start=patch.row):
            at, value = rows[row], Variable(unit(0))
            with when(at.differs(ABSENT)):
                with when(adjacent):
                    # Rows lie far apart, where the processor's own prefetcher does not look.
                    prefetch(weight + rows[minimum(row + _AHEAD, args.row_count - 1)] + columns[0])
                    value.set(load(at + columns[0], unit))
                with when(~adjacent):
                    value.set(concatenate([load(at + c, scalar) for c in columns]))
            (patch.strip + places[row] * row_bytes).store(value)


@kernel
def unpack(arguments: Pointer, frame: Pointer, *, unit: Type, sum_lanes: bool) -> None:
    """The reverse of `pack`. With `sum_lanes`, a unit holds partial sums of one column."""
    args, scalar, side = PANELS.read(arguments), unit.times(1), 128 // unit.bits
    weight, rows, row_bytes = resolve(args.weight, frame), args.rows, args.row_bytes
    add, seen = FRAME.read(frame).again.equals(1), Variable(unit(0))

    def put(cell: Pointer, value: Value) -> None:
        total = Variable(value)
        with when(add):
            total.add(cell.load(value.type))
        cell.store(total)

    for patch in _patches(args, frame, unit, 1 if sum_lanes else unit.lanes, scalar.size):
        columns, adjacent = patch.columns, _adjacent(patch.columns, scalar.size)
        strip_seen = Variable(unit(0))
        if not sum_lanes:
            for row in _squares(args, patch, scalar.size, side):
                values = [(patch.strip + (row + j) * row_bytes).load(unit) for j in range(side)]
                strip_seen.add(sum(values[1:], values[0]))
                for first in range(0, unit.lanes, side):
                    lines = [shuffle(v, v, range(first, first + side)) for v in values]
                    for column, line in zip(columns[first:], transposed(lines), strict=False):
                        put(weight + rows[row] + column, line)
        for row in loop(patch.end, start=patch.row):
            with when(rows[row].differs(ABSENT)):
                to, value = weight + rows[row], (patch.strip + row * row_bytes).load(unit)
                strip_seen.add(value)
                with when(adjacent):
                    put(to + columns[0], value)
                with when(~adjacent):
                    for j, column in enumerate(columns):
                        with when(column.differs(ABSENT)):
                            put(to + column, value.sum() if sum_lanes else value[j])
        # Columns that do not exist hold whatever was in scratch, and must not raise the flag.
        for j, column in enumerate(columns):
            with when(column.differs(ABSENT)):
                seen.add(strip_seen if sum_lanes else strip_seen[j])
    with when(args.check.equals(1)):
        report_non_finite(seen, frame)
