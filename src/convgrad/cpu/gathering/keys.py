"""Kernels over *keys*: coordinates packed into words that compare as the coordinates do.

An *entry* is a key's `width` words and then a point's number. Each kernel takes one piece of the
entries. Those that do not know beforehand how much they write run twice: first to count, and then,
with the counts added up into starts, to write.
"""

from collections.abc import Iterator, Sequence

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, INDICES
from convgrad.cpu.sparse.sorting import given
from convgrad.geometry.points import BOX
from convgrad.jit import kernel
from convgrad.jit.control import loop, repeat, when
from convgrad.jit.record import Record
from convgrad.jit.values import (
    BOOL,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    minimum,
    select,
    stack,
)

PIECE = 32 * BOX
DIGIT_BITS = 11
PLACE = Type(False, 8)

FIELD = Record("word shift mask origin step")
"""A coordinate `c` is held as `c * step - origin`, in some bits of one word."""

_CODING = Record("count columns")
_DIGIT = Record("count word shift")
_SPREADING = Record(f"count field:{FIELD.words} taps dilation low high")
_JOINING = Record("count sources taps pairs")


def _piece(frame: Pointer, count: Value) -> tuple[Value, Value, Value]:
    """The piece's number, its end and its start."""
    number = FRAME.read(frame).index[INDICES - 1]
    return number, minimum((number + 1) * PIECE, count), number * PIECE


def _entry(entries: Pointer, at: Value, width: int) -> Pointer:
    return entries + at * (8 * (width + 1))


def _key(entry: Pointer, width: int) -> list[Value]:
    return [entry[word] for word in range(width)]


def _copy(entry: Pointer, to: Pointer, width: int) -> None:
    for word in range(width + 1):
        to[word] = entry[word]


def _compare(a: Sequence[Value], b: Sequence[Value]) -> tuple[Value, Value]:
    """Whether the first key is less than the second, and whether it is equal."""
    less, equal = BOOL(0), BOOL(1)
    for left, right in zip(a, b, strict=True):
        less, equal = less | (equal & (left < right)), equal & left.equals(right)
    return less, equal


@kernel
def encode(arguments: Pointer, frame: Pointer, *, width: int) -> None:
    """From coordinates and their fields to entries."""
    args = _CODING.read(arguments)
    coordinates, fields, entries = (given(frame, place) for place in range(3))
    for i in loop(*_piece(frame, args.count)[1:]):
        entry = _entry(entries, i, width)
        for word in range(width):
            entry[word] = 0
        entry[width] = i
        for column in loop(args.columns):
            field = FIELD.read(fields + column * (8 * FIELD.words))
            entry[field.word] |= (
                coordinates[i * args.columns + column] - field.origin
            ) << field.shift


@kernel
def decode(arguments: Pointer, frame: Pointer, *, width: int) -> None:
    """The reverse, for fields whose `step` may be a stride."""
    args = _CODING.read(arguments)
    entries, fields, coordinates = (given(frame, place) for place in range(3))
    for i in loop(*_piece(frame, args.count)[1:]):
        for column in loop(args.columns):
            field = FIELD.read(fields + column * (8 * FIELD.words))
            held = (_entry(entries, i, width)[field.word] >> field.shift) & field.mask
            coordinates[i * args.columns + column] = (held + field.origin) // field.step


@kernel
def deal(arguments: Pointer, frame: Pointer, *, width: int, writes: bool) -> None:
    """One stable pass of a radix sort. The counts are in order of digit, and then of piece."""
    args, digits = _DIGIT.read(arguments), 1 << DIGIT_BITS
    entries, counts, out = (given(frame, place) for place in range(3))
    (number, *run), pieces = _piece(frame, args.count), (args.count + (PIECE - 1)) // PIECE
    cursors, word, shift = stack(I64, digits), args.word, args.shift
    for digit in loop(digits):
        cursors[digit] = counts[digit * pieces + number] if writes else 0
    for i in loop(*run):
        entry = _entry(entries, i, width)
        digit = (entry[word] >> shift) & (digits - 1)
        if writes:
            _copy(entry, _entry(out, cursors[digit], width), width)
        cursors[digit] += 1
    for digit in () if writes else loop(digits):
        counts[digit * pieces + number] = cursors[digit]


def _emitting(frame: Pointer, count: Value, writes: bool) -> Iterator[tuple[Value, Variable]]:
    """Each entry of the piece, and a cursor in the results."""
    (number, *run), counts = _piece(frame, count), given(frame, 1)
    cursor = Variable(counts[number] if writes else 0)
    for i in loop(*run):
        yield i, cursor
    if not writes:
        counts[number] = cursor


@kernel
def distinct(arguments: Pointer, frame: Pointer, *, width: int, writes: bool) -> None:
    """Keep the first of equal sorted keys, and number those that are kept."""
    entries, out = given(frame, 0), given(frame, 2)
    for i, cursor in _emitting(frame, arguments[0], writes):
        entry, before = (_entry(entries, at, width) for at in (i, i - select(i > 0, 1, 0)))
        with when(i.equals(0) | ~_compare(_key(entry, width), _key(before, width))[1]):
            if writes:
                _copy(entry, _entry(out, cursor.get(), width), width)
                _entry(out, cursor.get(), width)[width] = cursor
            cursor.add(1)


@kernel
def spread(arguments: Pointer, frame: Pointer, *, width: int, writes: bool) -> None:
    """Along one axis, move each key to the first tap of every window that holds it.

    Windows begin at those multiples of the field's `step` that lie from `low` to `high`.
    """
    args = _SPREADING.read(arguments)
    entries, out, field = given(frame, 0), given(frame, 2), FIELD.read(args.field)
    step, dilation = field.step, args.dilation
    back = dilation % step
    for i, cursor in _emitting(frame, args.count, writes):
        entry = _entry(entries, i, width)
        held = (entry[field.word] >> field.shift) & field.mask
        phase = Variable(held % step)
        for tap in loop(args.taps):
            first = held - tap * dilation
            with when(phase.equals(0) & (first >= args.low) & (first <= args.high)):
                if writes:
                    _copy(entry, to := _entry(out, cursor.get(), width), width)
                    to[field.word] -= (tap * dilation) << field.shift
                cursor.add(1)
            phase.set(phase - back + select(phase < back, step, 0))


@kernel
def join(arguments: Pointer, frame: Pointer, *, width: int, writes: bool) -> None:
    """For each box, merge the targets' keys, moved by the grid's tap, with the sources'."""
    args = _JOINING.read(arguments)
    targets, counts, table, sources, moves = (given(frame, place) for place in range(5))
    _, end, start = _piece(frame, args.count)
    spare, limit, places = stack(I64, 1), args.sources, table + 4 * args.pairs
    tap = FRAME.read(frame).index[GROUP_BLOCK]
    move = [moves[tap * width + word] for word in range(width)]

    def compare(source: Value, target: Value) -> tuple[Value, Value]:
        wanted = _key(_entry(targets, target, width), width)
        moved = [word + by for word, by in zip(wanted, move, strict=True)]
        return _compare(_key(_entry(sources, source, width), width), moved)

    j, high = Variable(0), Variable(limit)
    for _ in repeat(lambda: j < high):
        middle = (j + high) >> 1
        less = compare(middle, start)[0]
        j.set(select(less, middle + 1, j))
        high.set(select(less, high, middle))
    for first in loop(end, start, BOX):
        slot, last = first // BOX * args.taps + tap, minimum(first + BOX, end)
        i, cursor = Variable(first), Variable(counts[slot] if writes else 0)
        # No branch depends on the keys, since a surface would make a third of them miss.
        for _ in repeat(lambda: (i < last) & (j < limit)):  # noqa: B023
            less, equal = compare(j.get(), i.get())
            if writes:
                other = _entry(sources, j.get(), width)[width].to(I32)
                for array, value in ((table, other), (places, (i - first).to(PLACE))):
                    to = array.address + cursor * value.type.size
                    Pointer.at(select(equal, to, spare.address)).store(value)
            cursor.add(equal.to(I64, signed=False))
            j.add((less | equal).to(I64, signed=False))
            i.add((~less).to(I64, signed=False))
        if not writes:
            counts[slot] = cursor
