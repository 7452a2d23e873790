"""Settling the suspects that a final transform has marked: by witnesses, or else by direct sums."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from convgrad.cpu.conv.winograd.search import Search, Strided
from convgrad.cpu.conv.winograd.transform import Marks
from convgrad.cpu.guard.witness import NO_TAP, Reading, Witnesses
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.runtime.driver import (
    BOX_AXES,
    FRAME,
    INDICES,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    resolve,
)
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, repeat, set_bits, when
from convgrad.jit.machine import add_product_now, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    BOOL,
    I16,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
    stack,
)

MOST_RESULTS = 64
"""In a tile, so that a word has a bit for each."""

_ROWS, _DEPTH = 9, 192

BOX = Record(
    " ".join(f"{name}:{REF_WORDS}" for name in ("marks", "cells", "source", "target", "channels"))
    + "".join(
        f" {name}:{BOX_AXES}" for name in ("box", "origins", "periods", "sizes", "cell_strides")
    )
    + " witnesses* row_bytes block slab phases* phase_count results* places* tiles* tile_count"
    + " gathers:4 redo"
)
"""A tile is its place in the source's box and in the target's, and then its first position along
each axis. From there, `places` has each result's two places, and `results` their positions, an axis
at a time. `gathers` are the steps that fetch a slab, and the last one."""
STRIP = Record("box* first count vectors* residual:2")
CELL = Record("source target lanes")


class _Vector(NamedTuple):
    number: Value  # within a tile
    channel: Value  # its first, within the strip
    lanes: Value  # that are real


def _vectors(strip: Fields, phase: Value, lanes: int) -> Iterator[_Vector]:
    each = (strip.count + (lanes - 1)) // lanes
    for v in loop(each):
        yield _Vector(phase * each + v, v * lanes, minimum(strip.count - v * lanes, lanes))


def _first_mark(strip: Fields, tile: Value, lanes: int) -> Value:
    number: Value = tile * BOX.read(strip.box).phase_count * ((strip.count + (lanes - 1)) // lanes)
    return number


@kernel
def settle(
    arguments: Pointer, frame: Pointer, *, scalar: Type, reading: Reading, results: int
) -> None:
    """Unmark the results that lie outside the target or have witnesses, and have the rest redone.

    A tile's vector may search a small share of its terms. Once two of its results lack witnesses
    it is not by chance, and the search ends.
    """
    strip, index, axes = STRIP.read(arguments), FRAME.read(frame).index, range(1 + reading.rank)
    box, full, wide = BOX.read(strip.box), vector(scalar), 1 << (results - 1).bit_length()
    all_marks = resolve(box.marks, frame)
    with when(all_marks[0].equals(0)):
        finish()
    search, left = Search(Witnesses(box.witnesses, frame, reading), reading, full), Variable(0)
    corner = [index[INDICES - len(axes) + a] * box.box[a] for a in axes]
    first_channel = index[TARGET_BLOCK] * box.block + strip.first
    positions = [
        concatenate([box.results[a * results + min(r, results - 1)] for r in range(wide)])
        * box.periods[a]
        for a in axes
    ]

    def settle_tile(t: Value, phase: Value, own: _Vector, marks: Marks) -> None:
        starts = [corner[a] + box.tiles[t * (2 + len(axes)) + 2 + a] for a in axes]
        inside = I64(2**results - 1).as_lanes(wide)
        for a in axes:
            cell = starts[a] * box.periods[a] + box.origins[a] + box.phases[phase * len(axes) + a]
            inside &= (positions[a] + cell).below(box.sizes[a])
        real = ((I64(1) << own.lanes) - 1).to(I16)
        marks.lanes.store(suspects := select(inside, marks.lanes.load(I16.times(wide)) & real, 0))
        failures, budget = Variable(0), Variable(maximum(search.runs * results // 8, 2 * results))
        for r in set_bits(suspects.differs(0).bits()):
            with when((failures < 2) & (budget > 0)):
                place = [starts[a] + box.results[a * results + r] for a in axes]
                bits = marks.lanes[r].to(I64, signed=False)
                bits = search.lacking(place, marks.need.load(full), bits, budget)
                marks.lanes[r] = bits.to(I16)
                failures.add(bits.count_bits())
        left.set(left | marks.lanes.load(I16.times(wide)).differs(0).bits())

    for phase in loop(box.phase_count):
        for own in _vectors(strip, phase, full.lanes):
            search.begin(phase, first_channel + own.channel, own.lanes)
            for t in loop(box.tile_count):
                marks = Marks.at(all_marks, _first_mark(strip, t, full.lanes) + own.number, results)
                with when(marks.lanes.load(I16.times(wide)).differs(0).bits().differs(0)):
                    settle_tile(t, phase, own, marks)
    with when(left.differs(0)):
        call(box.redo, arguments, frame)


def _list_cells(
    strip: Fields, frame: Pointer, own: _Vector, lanes: int, results: int, width: int
) -> Value:
    """List the results that have a mark in one vector, and return how many they are."""
    box, count = BOX.read(strip.box), Variable(0)
    all_marks, cells = resolve(box.marks, frame), resolve(box.cells, frame)
    wide = 1 << (results - 1).bit_length()
    for t in loop(box.tile_count):
        marks = Marks.at(all_marks, _first_mark(strip, t, lanes) + own.number, results)
        for r in set_bits(marks.lanes.load(I16.times(wide)).differs(0).bits()):
            CELL.write(
                cells + count * (8 * CELL.words),
                source=box.tiles[t * width] + box.places[2 * r],
                target=box.tiles[t * width + 1]
                + box.places[2 * r + 1]
                + strip.vectors[3 * own.number],
                lanes=marks.lanes[r].to(I64),
            )
            count.add(1)
    return count.get()


@kernel
def redo(
    arguments: Pointer,
    frame: Pointer,
    *,
    scalar: Type,
    reading: Reading,
    results: int,
    final: Epilogue,
) -> None:
    """Replace the marked lanes of the target's box with direct sums, a slab at a time."""
    strip, full = STRIP.read(arguments), vector(scalar)
    box, own_frame = BOX.read(strip.box), copied(frame)
    operands = Witnesses(box.witnesses, frame, reading)
    source, target, cells = (resolve(ref, frame) for ref in (box.source, box.target, box.cells))
    first_channel = FRAME.read(frame).index[TARGET_BLOCK] * box.block + strip.first
    weights, depth, steps = stack(full, _DEPTH), stack(I64, _DEPTH), operands.args.weight_steps
    totals = stack(full, _ROWS)

    def marked() -> Iterator[tuple[Value, _Vector, Value]]:
        for phase in loop(box.phase_count):
            for own in _vectors(strip, phase, full.lanes):
                count = _list_cells(strip, frame, own, full.lanes, results, 3 + reading.rank)
                with when(count > 0):
                    yield phase, own, count

    def replace(cell: Fields, value: Value, old: Value) -> None:
        (target + cell.target).store(select(cell.lanes.as_lanes(full.lanes), value, old))

    def multiply(count: Value, length: Value, adds: Value) -> None:
        for first in loop(count, step=_ROWS):
            rows = [minimum(first + i, count - 1) * (8 * CELL.words) for i in range(_ROWS)]
            starts = [source + CELL.read(cells + at).source for at in rows]
            sums = [Variable(full(0)) for _ in rows]
            for d in loop(length):
                at, factor = depth[d], weights[d]
                for start, total in zip(starts, sums, strict=True):
                    add_product_now(total, full((start + at).load(scalar)), factor)
            for i, total in enumerate(sums):
                totals[i] = total
            for row in loop(minimum(count - first, _ROWS)):
                cell = CELL.read(cells + (first + row) * (8 * CELL.words))
                old = (target + cell.target).load(full)
                replace(cell, totals[row] + select(adds, old, 0), old)

    channels = operands.args.channels
    for first in loop(channels, step=box.slab):
        FRAME.read(own_frame).index[SOURCE_BLOCK] = first // box.slab
        gather = box.gathers + select(first + box.slab < channels, 0, 16)
        call(gather[0], gather[1], own_frame)
        size = minimum(box.slab, channels - first)
        for phase, own, count in marked():
            weight = operands.weight + (first_channel + own.channel) * steps[0] + first * steps[1]
            targets = Strided(steps[0], own.lanes, reading.formats[1], full)
            number, channel, adds = Variable(0), Variable(0), Variable(first > 0)
            for _ in repeat(lambda: number < operands.args.count):  # noqa: B023
                length = Variable(0)
                for _ in repeat(lambda: (number < operands.args.count) & (length < _DEPTH)):  # noqa: B023
                    tap = operands.taps(phase) + number * (8 + 8 * reading.rank)
                    offsets = [tap[1 + a] for a in range(reading.rank)]
                    at = sum(o * box.cell_strides[1 + a] for a, o in enumerate(offsets))
                    exists = reduce(Value.__and__, (o.differs(NO_TAP) for o in offsets))
                    run = minimum(size - channel, _DEPTH - length)
                    with when(exists):
                        for c in loop(channel + run, start=channel.get()):
                            row = weight + (tap[0] + c * steps[1])
                            depth[length] = c * scalar.size + at
                            weights[length] = targets.read(row)
                            length.add(1)
                    is_last = ~exists | (channel + run).equals(size)
                    number.add(select(is_last, 1, 0))
                    channel.set(select(is_last, 0, channel + run))
                multiply(count, length.get(), adds.get())
                adds.set(BOOL(1))

    if final.residual:
        call(strip.residual[0], strip.residual[1], frame)
    for _, own, count in marked():
        rows = resolve(box.channels, frame) + (strip.first + own.channel) * scalar.size
        for i in loop(count):
            cell = CELL.read(cells + i * (8 * CELL.words))
            old = (target + cell.target).load(full)
            epilogue.finish(
                final,
                [total := Variable(old)],
                lambda row: [(rows + row * box.row_bytes).load(full)],  # noqa: B023
                lambda: [(source + cell.target).load(full)],  # noqa: B023
                adds=BOOL(final.residual),
            )
            replace(cell, total, old)
