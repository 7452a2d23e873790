"""Kernels over entries: a counting sort into buckets, and writing them into dense memory.

Axes are (batch, channel, *space), and a *row* is an index along the first spatial axis. A bucket
holds `2**shift` rows of one example. A sorted entry is a word with its channel and position in
bit fields, followed by its value. The caller's coordinates are checked each time they are read,
so not even another thread that changes them can send a kernel out of bounds.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, REF_WORDS, report_doubt, resolve
from convgrad.cpu.runtime.program import argument
from convgrad.cpu.sparse.vectors import clear
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, when
from convgrad.jit.machine import prefetch
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    F64,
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

AXES = 6
LARGEST_SPREAD = 2**31 - 1  # `spread` has 32-bit offsets, and may have 32-bit sizes
_BLOCK = 8
_PREFETCH_BYTES = 1024

# Programs take the entries as their first argument: one of these two records, made for each call.
RAW = Record(f"coords:{AXES} sizes:{AXES} values*")
SORTED = Record(f"records* starts* buckets shift fields:{AXES}")

SORT = Record(f"cursors:{REF_WORDS} ends:{REF_WORDS} parts count total")
"""Each part has a cursor and an end in each of the `total` buckets. The result is a `SORTED`."""
SPREAD = Record(f"parts first examples example_bytes ahead strides:{AXES}")
"""The further arguments are the tile, and where each of its examples' entries start."""
GATHER = Record(f"parts first examples low high strides:{AXES}")


def given(frame: Pointer, place: int) -> Pointer:
    """One of the program's arguments."""
    return Pointer.at(FRAME.read(frame).buffers[argument(place).slot])


def within(value: Value, low: Value | int, high: Value | int) -> Value:
    return (value >= low) & (value < high)


def share(total: Value, parts: Value, part: Value) -> tuple[Value, Value]:
    """The end and the start of one of `parts` nearly equal runs, in the order `loop` takes."""
    each, extra = total // parts, total % parts
    start = part * each + minimum(part, extra)
    return start + each + select(part < extra, 1, 0), start


def _run(total: Value, job: Fields, frame: Pointer) -> tuple[Value, Value]:
    return share(total, job.parts, FRAME.read(frame).index[GROUP_BLOCK])


def _offset(place: Sequence[Value], strides: Sequence[Value]) -> Value:
    return sum((at * stride for at, stride in zip(place, strides, strict=True)), I64(0))


def _checked(
    frame: Pointer, run: tuple[Value, Value], axes: Sequence[int], index: Type
) -> Iterator[tuple[Value, list[Value]]]:
    """Each entry's number and coordinates. One that is out of range ends the run."""
    raw = RAW.read(given(frame, 0))
    columns = [(Pointer.at(raw.coords[axis], index), raw.sizes[axis] - 1) for axis in axes]
    for entry in loop(*run):
        place = [column[entry].to(I64) for column, _ in columns]
        # The sign bit is set if any coordinate is below 0 or above its last.
        signs = [at | (last - at) for at, (_, last) in zip(place, columns, strict=True)]
        _give_up_if(functools.reduce(operator.or_, signs) < 0, frame)
        yield entry, place


def _give_up_if(condition: Value, frame: Pointer) -> None:
    with when(condition):
        report_doubt(frame)
        finish()


@kernel
def count(arguments: Pointer, frame: Pointer, *, index: Type) -> None:
    job, table = SORT.read(arguments), SORTED.read(given(frame, 1))
    counts, buckets, shift = resolve(job.cursors, frame), table.buckets, table.shift
    clear(counts, 8 * job.total, F64)
    for _entry, (example, row) in _checked(frame, _run(job.count, job, frame), (0, 2), index):
        bucket = example * buckets + (row >> shift)
        counts[bucket] = counts[bucket] + 1


@kernel
def allot(arguments: Pointer, frame: Pointer) -> None:
    """Turn the counts into places."""
    job, starts = SORT.read(arguments), SORTED.read(given(frame, 1)).starts
    cursors, ends, taken = resolve(job.cursors, frame), resolve(job.ends, frame), Variable(0)
    for bucket in loop(job.total):
        starts[bucket] = taken
        for at in loop(job.parts * job.total, bucket, job.total):
            ends[at] = taken + cursors[at]
            cursors[at] = taken
            taken.set(ends[at])
    starts[job.total] = taken


@kernel
def place(arguments: Pointer, frame: Pointer, *, index: Type, real: Type, axes: int) -> None:
    job, table = SORT.read(arguments), SORTED.read(given(frame, 1))
    cursors, ends = resolve(job.cursors, frame), resolve(job.ends, frame)
    buckets, shift, records = table.buckets, table.shift, table.records
    values = Pointer(RAW.read(given(frame, 0)).values.name, real)
    units = [I64(1) << table.fields[axis] for axis in range(axes - 1)]
    for entry, at in _checked(frame, _run(job.count, job, frame), range(axes), index):
        bucket = at[0] * buckets + (at[2] >> shift)
        cursor = cursors[bucket]
        _give_up_if(cursor >= ends[bucket], frame)
        cursors[bucket] = cursor + 1
        record = records + cursor * (8 + real.size)
        record.store(_offset(at[1:], units))
        (record + 8).store(values[entry])


@kernel
def spread(arguments: Pointer, frame: Pointer, *, index: Type, real: Type, axes: int) -> None:
    """Write whole examples from unsorted entries, giving up at one from another part's.

    Memory is cleared `ahead` examples at a time, so that it is in cache when it is written.
    """
    job, raw = SPREAD.read(arguments), RAW.read(given(frame, 0))
    target, bounds = given(frame, 1), given(frame, 2)
    end, start = _run(job.examples, job, frame)
    size, cleared = job.example_bytes, Variable(start)

    def clear_up_to(example: Value) -> None:
        clear(target + cleared * size, (example - cleared) * size, real)
        cleared.set(example)

    strides = [job.strides[axis] for axis in range(axes)]
    origin = target + (0 - job.first * strides[0])
    values = Pointer(raw.values.name, real)
    first, ahead = job.first, job.ahead
    stop, narrow = bounds[end], I32.times(_BLOCK)
    columns = [Pointer.at(raw.coords[axis]) for axis in range(axes)]
    lasts = [raw.sizes[axis] - 1 for axis in range(axes)]
    offsets = stack(I32, _BLOCK)

    def add(cell: Pointer, entry: Value) -> None:
        cell.store(cell.load(real) + values[entry])

    for block in loop(stop, bounds[start], _BLOCK):
        done = Variable(block)
        # Most blocks lie in range and in cleared examples, which vectors can tell at once.
        with when(block + _BLOCK <= stop):
            place = [(c + block * index.size).load(index.times(_BLOCK)) for c in columns]
            lows = [first + start, *[I64(0)] * (axes - 1)]
            highs = [first + cleared - 1, *lasts[1:]]
            signs = [
                at | (at - low.to(index)) | (high.to(index).splat(_BLOCK) - at)
                for at, low, high in zip(place, lows, highs, strict=True)
            ]
            strays = (functools.reduce(operator.or_, signs) < 0).to(I32).sum()
            with when(strays.equals(0)):
                place[0] -= first.to(index)
                terms = (at.to(I32) * s.to(I32) for at, s in zip(place, strides, strict=True))
                offsets.store(sum(terms, narrow(0)))
                prefetch(target + offsets[0].to(I64) + _PREFETCH_BYTES)
                for lane in range(_BLOCK):
                    add(target + offsets[lane].to(I64), block + lane)
                done.add(_BLOCK)
        rest = minimum(block + _BLOCK, stop), done.get()
        for entry, at in _checked(frame, rest, range(axes), index):
            example = at[0] - first
            with when(~within(example, start, cleared)):
                _give_up_if(~within(example, start, end), frame)
                clear_up_to(minimum(example + ahead, end))
            add(origin + _offset(at, strides), entry)
    clear_up_to(end)


def span(table: Fields, example: Value, low: Value, high: Value) -> tuple[Value, Value]:
    """The end and the start of the sorted entries whose buckets hold rows `low` to `high`."""
    starts = table.starts + example * table.buckets * 8
    return starts[(high + (I64(1) << table.shift) - 1) >> table.shift], starts[low >> table.shift]


def read(
    table: Fields, run: tuple[Value, Value], real: Type, rank: int
) -> Iterator[tuple[list[Value], Value]]:
    """Each sorted entry's (channel, *position) and value."""
    fields = [table.fields[axis] for axis in range(rank + 2)]
    masks = [(I64(1) << (fields[a + 1] - fields[a])) - 1 for a in range(rank + 1)]
    records = table.records
    for entry in loop(*run):
        record = records + entry * (8 + real.size)
        word = record[0]
        at = [(word >> field) & mask for field, mask in zip(fields, masks, strict=False)]
        yield at, (record + 8).load(real)


def cells(
    table: Fields,
    example: Value,
    rows: tuple[Value, Value],
    target: Pointer,
    strides: Sequence[Value],
    real: Type,
) -> Iterator[tuple[Value, Pointer, Value]]:
    """The channel, address and value of each entry in `rows`, the first of which is at `target`."""
    origin = target + (0 - rows[0] * strides[1])
    for at, value in read(table, span(table, example, *rows), real, len(strides) - 1):
        with when(within(at[1], *rows)):
            yield at[0], origin + _offset(at, strides), value


@kernel
def gather(arguments: Pointer, frame: Pointer, *, real: Type, axes: int) -> None:
    """Add some rows of some examples to dense memory, from sorted entries."""
    job, table = GATHER.read(arguments), SORTED.read(given(frame, 0))
    strides = [job.strides[axis] for axis in range(1, axes)]
    rows = job.low, job.high
    for example in loop(*_run(job.examples, job, frame)):
        target = given(frame, 1) + example * job.strides[0]
        for _channel, cell, value in cells(table, job.first + example, rows, target, strides, real):
            cell.store(cell.load(real) + value)
