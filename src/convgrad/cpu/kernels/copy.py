"""Copying and zeroing a strided block of rows, columns and channels.

The strides are run-time values, so one kernel serves every layout. It picks the quickest of:
whole vectors, one element repeated, a transposition in registers, a shuffle of two or three
channels, every second element, or one element at a time. Ragged ends overlap the vector before
them. A line shorter than a vector takes a mask where that is quick, and narrower vectors elsewhere.
"""

from collections.abc import Iterator
from typing import NamedTuple

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.runtime.memory import LINE
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, when
from convgrad.jit.machine import has_masks, prefetch, vector
from convgrad.jit.values import (
    F64,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    minimum,
    select,
    shuffle,
    zipped,
)

_AT_ONCE, _LONG = 4, 8  # vectors in one turn of the loop, and in a line that is worth that


class Line(NamedTuple):
    """One axis of the block: its length, and its strides in bytes."""

    length: Value
    to: Value
    source: Value


def either(condition: Value, yes: Line, no: Line) -> Line:
    return Line(*(select(condition, a, b) for a, b in zip(yes, no, strict=True)))


def _join(outer: Line, inner: Line) -> tuple[Line, Line]:
    """Make one long axis of two that follow each other in memory on both sides."""
    follows = outer.to.equals(inner.length * inner.to)
    follows &= outer.source.equals(inner.length * inner.source)
    return (
        outer._replace(length=select(follows, 1, outer.length)),
        inner._replace(length=select(follows, inner.length * outer.length, inner.length)),
    )


def _lines(shape: Pointer, to_size: int) -> tuple[Line, Line, Line]:
    """(rows, columns, channels), with as much as possible gathered into the last two."""
    rows, columns, channels = (Line(*(shape[3 * a + i] for i in range(3))) for a in range(3))
    columns, channels = _join(columns, channels)
    lone = columns.length.equals(1) & channels.to.equals(to_size)
    rows, columns = either(lone, columns, rows), either(lone, rows, columns)
    return (*_join(rows, columns), channels)


def _walk(to: Pointer, source: Pointer, *lines: Line) -> Iterator[tuple[Pointer, Pointer]]:
    if not lines:
        yield to, source
        return
    line = lines[0]
    for i in loop(line.length):
        yield from _walk(to + i * line.to, source + i * line.source, *lines[1:])


def _starts(count: Value, width: int) -> Iterator[Value]:
    """Where runs of `width` begin so as to cover `count`, which is at least `width`."""
    last = count - width
    for start in loop(count, step=width):
        yield minimum(start, last)


def _fetch(start: Pointer, size: int) -> None:
    for at in range(0, size, LINE):
        prefetch(start + at)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask for so many lanes, which are no more than all."""
    return ((I64(1) << count) - 1).as_lanes(lanes)


def transposed(lines: list[Value]) -> list[Value]:
    """From lines of 16 bytes, a vector across them for each of their elements.

    No shuffle crosses the 16-byte halves of a register.
    """
    side = lines[0].type.lanes
    vectors = [concatenate(lines[first::side]) for first in range(side)]
    half = side // 2
    for _ in range(half.bit_length()):
        vectors = [each for i in range(half) for each in zipped(vectors[i], vectors[i + half])]
    return vectors


@kernel
def copy(
    to: Pointer, source: Pointer, shape: Pointer, *, read: Format, write: Format, scalar: Type
) -> None:
    """`shape` is a `Line` for the rows, the columns and the channels."""
    rows, columns, channels = _lines(shape, write.size)
    lanes, side = vector(scalar).lanes, 16 // scalar.size

    def dense(line: Line) -> Value:
        return line.to.equals(write.size) & line.source.equals(read.size)

    masks = has_masks() and min(read.size, write.size) >= 4
    is_deep = channels.length >= (2 if masks else side)
    is_wide = dense(columns) & (columns.length >= side)
    by_channel = select(dense(channels), is_deep, ~is_wide & (channels.length > columns.length))
    inner = either(by_channel, channels, columns)
    outer = either(by_channel, rows, channels), either(by_channel, columns, rows)
    # The processor's own prefetcher starts anew on each row, and rows are short.
    ahead = select(outer[0].length > 1, outer[0].source, outer[1].source)
    with when(dense(inner) & (inner.length >= _LONG * lanes)):
        for line_to, line in _walk(to, source, *outer):
            for i in _starts(inner.length, _AT_ONCE * lanes):
                cells, cells_to = line + i * read.size, line_to + i * write.size
                _fetch(cells + ahead, _AT_ONCE * lanes * read.size)
                for k in range(0, _AT_ONCE * lanes, lanes):
                    value = read.read(cells + k * read.size, vector(scalar))
                    write.write(cells_to + k * write.size, value)
        finish()
    for width in sorted({lanes, lanes if masks else side}, reverse=True):
        with when(dense(inner) & (inner.length >= width)):
            for line_to, line in _walk(to, source, *outer):
                for i in _starts(inner.length, width):
                    if width == lanes:
                        prefetch(line + (i * read.size + ahead))
                    value = read.read(line + i * read.size, scalar.times(width))
                    write.write(line_to + i * write.size, value)
            finish()
    if masks:
        with when(dense(inner) & (inner.length > 1)):
            mask = first_lanes(inner.length, lanes)
            for line_to, line in _walk(to, source, *outer):
                write.write(line_to, read.read(line, vector(scalar), mask), mask)
            finish()

    def repeats(line: Line) -> Value:
        return line.to.equals(write.size) & line.source.equals(0) & (line.length >= lanes)

    along = either(repeats(channels), channels, columns)
    with when(repeats(along)):
        for line_to, cell in _walk(to, source, rows, either(repeats(channels), columns, channels)):
            value = vector(scalar)(read.read(cell, scalar))
            for i in _starts(along.length, lanes):
                write.write(line_to + i * write.size, value)
        finish()

    into_channels = channels.to.equals(write.size) & columns.source.equals(read.size)
    into_columns = columns.to.equals(write.size) & channels.source.equals(read.size)
    stored = either(into_channels, channels, columns)
    loaded = either(into_channels, columns, channels)
    for width in sorted({lanes, min(lanes, 8), side}, reverse=True):
        with when(
            (into_channels | into_columns) & (stored.length >= width) & (loaded.length >= side)
        ):
            # Channels go outermost, to walk a channels-first array a few planes at a time.
            deep, wide = select(into_channels, width, side), select(into_channels, side, width)
            for c in loop(channels.length, step=deep):
                c = minimum(c, channels.length - deep)
                for row_to, row in _walk(to + c * channels.to, source + c * channels.source, rows):
                    for i in loop(columns.length, step=wide):
                        i = minimum(i, columns.length - wide)
                        block, block_to = row + i * columns.source, row_to + i * columns.to
                        lines = [
                            read.read(block + j * stored.source, scalar.times(side))
                            for j in range(width)
                        ]
                        for j, value in enumerate(transposed(lines)):
                            write.write(block_to + j * loaded.to, value)
            finish()

    for count in range(2, side):  # too few channels for that, as in colour images or stereo sound
        is_few = channels.length.equals(count) & (columns.length >= lanes)
        with when(is_few & into_columns & columns.source.equals(count * read.size)):
            for row_to, row in _walk(to, source, rows):
                for i in _starts(columns.length, lanes):
                    cells = row + i * (count * read.size)
                    _fetch(cells + rows.source, count * lanes * read.size)
                    mixed = read.read(cells, scalar.times(count * lanes))
                    for k in range(count):
                        plane = shuffle(mixed, mixed, range(k, count * lanes, count))
                        write.write(row_to + (i * write.size + k * channels.to), plane)
            finish()
        with when(is_few & into_channels & columns.to.equals(count * write.size)):
            picks = [c * lanes + j for j in range(lanes) for c in range(count)]
            for row_to, row in _walk(to, source, rows):
                for i in _starts(columns.length, lanes):
                    cells, cells_to = row + i * read.size, row_to + i * (count * write.size)
                    _fetch(cells_to + rows.to, count * lanes * write.size)
                    planes = [
                        read.read(cells + c * channels.source, vector(scalar)) for c in range(count)
                    ]
                    halves = concatenate(planes[:2]), concatenate(planes[-1:] * 2)
                    write.write(cells_to, shuffle(*halves, picks))
            finish()

    halving = columns.to.equals(write.size) & columns.source.equals(2 * read.size)
    for width in sorted({lanes, min(lanes, 8), side}, reverse=True):
        with when(halving & (columns.length >= width)):
            # The second load starts one element early, so that nothing past the last is touched.
            picks = [2 * i + (2 * i >= width) for i in range(width)]
            for line_to, line in _walk(to, source, channels, rows):
                for i in _starts(columns.length, width):
                    low, high = (
                        read.read(line + (2 * i + at) * read.size, scalar.times(width))
                        for at in (0, width - 1)
                    )
                    write.write(line_to + i * write.size, shuffle(low, high, picks))
            finish()

    if masks:
        doubling = columns.to.equals(2 * write.size) & columns.source.equals(read.size)
        with when(doubling & (columns.length >= lanes // 2)):
            evens = I64(0x5555).as_lanes(lanes)
            for line_to, line in _walk(to, source, channels, rows):
                for i in _starts(columns.length, lanes // 2):
                    half = read.read(line + i * read.size, scalar.times(lanes // 2))
                    spaced = shuffle(half, half, [j // 2 for j in range(lanes)])
                    write.write(line_to + i * (2 * write.size), spaced, evens)
            finish()

    # One element at a time, with the longest axis innermost.
    tall = (inner.length < 4) & (outer[1].length > inner.length)
    order = outer[0], either(tall, inner, outer[1]), either(tall, outer[1], inner)
    for cell_to, cell in _walk(to, source, *order):
        write.write(cell_to, read.read(cell, scalar))


@kernel
def add(to: Pointer, source: Pointer, shape: Pointer, *, write: Format, scalar: Type) -> None:
    """As `copy`, adding to what is there. Terms that meet in one cell are summed in float64."""
    rows, columns, channels = (Line(*(shape[3 * a + i] for i in range(3))) for a in range(3))
    lines = channels, rows, columns
    apart = [line._replace(length=select(line.to.equals(0), 1, line.length)) for line in lines]
    meeting = [line._replace(length=select(line.to.equals(0), line.length, 1)) for line in lines]
    for cell_to, first in _walk(to, source, *apart):
        total = Variable(write.read(cell_to, F64))
        for _, cell in _walk(cell_to, first, *meeting):
            total.add(cell.load(scalar).to(F64))
        write.write(cell_to, total.get())


@kernel
def clear(to: Pointer, source: Pointer, shape: Pointer, *, scalar: Type) -> None:
    """As `copy`, from a source of zeros whose strides are the destination's."""
    rows, columns, channels = _lines(shape, scalar.size)
    by_channel = channels.to.equals(scalar.size)
    inner = either(by_channel, channels, columns)
    outer = either(by_channel, rows, channels), either(by_channel, columns, rows)
    for kind in (scalar.times(_AT_ONCE * vector(scalar).lanes), vector(scalar), scalar.times(2)):
        with when(inner.to.equals(scalar.size) & (inner.length >= kind.lanes)):
            for line, _ in _walk(to, source, *outer):
                for i in _starts(inner.length, kind.lanes):
                    (line + i * scalar.size).store(kind(0))
            finish()
    for cell, _ in _walk(to, source, inner, *outer):
        cell.store(scalar(0))
