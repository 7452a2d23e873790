"""Weights into panels and their gradients out of them, and the sums that go with that.

A panel is a run of rows of a few columns each, in the order in which the tile reads them:

    panel[row, column] = weight[rows[row] + columns[column]]
"""

from __future__ import annotations

from convgrad.cpu.kernels.driver import FRAME, REF_WORDS, report_non_finite, resolve
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import BOOL, Pointer, Type, Value, Variable, concatenate

ABSENT = -(2**62)
"""In a table: no such weight. It is packed as zero and never unpacked."""

PANELS = Record(
    f"weight:{REF_WORDS} panels:{REF_WORDS} rows* row_count row_bytes columns* column_steps:2 "
    "count panel_bytes add check"
)
"""`columns` has an entry for each column of `count` panels, and moves by `column_steps` entries
with the first two block indices."""


def _columns(args: Fields, frame: Pointer, panel: Value, width: int) -> Pointer:
    index = FRAME.read(frame).index
    first = index[1] * args.column_steps[0] + index[2] * args.column_steps[1]
    return Pointer.at(args.columns.address + 8 * (first + panel * width))


def _adjacent(columns: list[Value], scalar: Type) -> Value:
    together = BOOL(len(columns) > 1)
    for j, column in enumerate(columns[1:], 1):
        together &= column.equals(columns[0] + j * scalar.size)
    return together


@kernel
def pack(arguments: Pointer, frame: Pointer, *, unit: Type) -> None:
    """Fill the panels in strips that are one `unit` wide."""
    args, scalar = PANELS.read(arguments), unit.times(1)
    weight, panels = resolve(args.weight, frame), resolve(args.panels, frame)
    rows, row_bytes = args.rows, args.row_bytes
    across = row_bytes // unit.size
    for strip in loop(args.count * across):
        table = _columns(args, frame, strip, unit.lanes)
        columns = [table[j] for j in range(unit.lanes)]
        to = panels + strip // across * args.panel_bytes + strip % across * unit.size
        adjacent = _adjacent(columns, scalar)
        for row in loop(args.row_count):
            at, value = rows[row], Variable(unit(0))
            with when(at.differs(ABSENT)):
                with when(adjacent):
                    value.set((weight + at + columns[0]).load(unit))
                with when(~adjacent):
                    value.set(concatenate([(weight + at + c).load(scalar) for c in columns]))
            (to + row * row_bytes).store(value)


@kernel
def unpack(arguments: Pointer, frame: Pointer, *, unit: Type, sum_lanes: bool) -> None:
    """The reverse of `pack`. With `sum_lanes`, a unit holds partial sums of one column."""
    args, scalar = PANELS.read(arguments), unit.times(1)
    weight, panels = resolve(args.weight, frame), resolve(args.panels, frame)
    rows, row_bytes, add = args.rows, args.row_bytes, args.add.equals(1)
    across, width = row_bytes // unit.size, 1 if sum_lanes else unit.lanes
    seen = Variable(unit(0))

    def put(cell: Pointer, value: Value) -> None:
        total = Variable(value)
        with when(add):
            total.add(cell.load(value.type))
        cell.store(total)

    for strip in loop(args.count * across):
        table = _columns(args, frame, strip, width)
        columns = [table[j] for j in range(width)]
        source = panels + strip // across * args.panel_bytes + strip % across * unit.size
        adjacent = _adjacent(columns, scalar)
        strip_seen = Variable(unit(0))
        for row in loop(args.row_count):
            with when(rows[row].differs(ABSENT)):
                to, value = weight + rows[row], (source + row * row_bytes).load(unit)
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


SUM = Record(f"source:{REF_WORDS} out:{REF_WORDS} count parts part_bytes")


@kernel
def sum_parts(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    """out[i] = the sum, in order, of source[part, i]. No parts give zeros."""
    args, full = SUM.read(arguments), vector(scalar)
    source, out = resolve(args.source, frame), resolve(args.out, frame)
    count, parts, part_bytes = args.count, args.parts, args.part_bytes
    whole = count - count % full.lanes
    for kind, start, stop in ((full, 0, whole), (scalar, whole, count)):
        for i in loop(stop, start, kind.lanes):
            total = Variable(kind(0))
            for part in loop(parts):
                total.add((source + part * part_bytes + i * scalar.size).load(kind))
            (out + i * scalar.size).store(total)
