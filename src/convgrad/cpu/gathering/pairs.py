"""The kernel of a point convolution, for all its passes.

A box of *targets* stays in scratch while the pairs of each tap bring their *sources* to it:

    apply       sums[target, :]     += source[:] @ weight[tap]
    correlate   gradient[tap]       += outer(source[:], held[target, :])

The pairs become a table of offsets, which is the rows of the first product and the depth of the
second. So `tile` can read each source where it lies, and no absent neighbour is multiplied.

The table of pairs is an operand like any other. Each number is brought into range when it is read,
so a damaged one cannot send the kernel out of bounds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from convgrad.cpu.gathering.keys import PLACE
from convgrad.cpu.kernels.tile import TILE
from convgrad.cpu.runtime.driver import (
    FRAME,
    INDICES,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    resolve,
)
from convgrad.cpu.runtime.memory import LINE
from convgrad.geometry.points import BOX
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I32, I64, Pointer, Type, Value, minimum, select, stack

ROWS = BOX + 1
"""Of a panel in scratch. The last takes the sums of the rows that only fill up a tile."""

MATRIX = Record(f"ref:{REF_WORDS} row_bytes column_bytes")
SWEEP = Record(
    f"order:{REF_WORDS} starts:{REF_WORDS} others:{REF_WORDS} places:{REF_WORDS} "
    f"offsets:{REF_WORDS} "
    f"sums:{REF_WORDS} held:{REF_WORDS} source:{MATRIX.words} target:{MATRIX.words} "
    f"factor:{MATRIX.words} bias:{MATRIX.words} targets sources pair_count taps channels block "
    f"packed:{REF_WORDS} packed_bytes source_bytes apply:2 correlate:2"
)
"""`apply` and `correlate` are steps of `tile`, or zeros, in whose grid the block of sources is the
tap. A `block` has so many of the targets' `channels`. `factor` is where `held` comes from.
Unless `packed_bytes` is 0, the tiles read copies of the sources that lie so far apart."""


class Form(NamedTuple):
    scalar: Type
    width: int  # of a panel
    heights: tuple[int, ...]


def _within(number: Value, end: Value | int) -> Value:
    """An entry of the table, or 0 if that is not below `end`."""
    wide = number.to(I64, signed=False)
    return select(wide.below(end), wide, 0)


def _move(form: Form, row: Pointer, step: Value, panels: Pointer, count: Value, out: bool) -> None:
    """Copy `count` channels that lie `step` bytes apart into a row of the panels, or out of it."""
    full, size = vector(form.scalar), form.scalar.size
    panel_bytes = ROWS * form.width * size
    whole = select(step.equals(size), count // form.width, 0)

    def move(there: Pointer, here: Pointer, kind: Type) -> None:
        source, target = (here, there) if out else (there, here)
        target.store(source.load(kind))

    for panel in loop(whole):
        for lane in range(0, form.width, full.lanes):
            here = panels + (panel * panel_bytes + lane * size)
            move(row + (panel * form.width + lane) * size, here, full)
    for first in loop(count, whole * form.width, form.width):
        here = panels + first // form.width * panel_bytes
        for lane in () if out else range(0, form.width, full.lanes):
            (here + lane * size).store(full(0))
        for channel in loop(minimum(count - first, form.width)):
            move(row + (first + channel) * step, here + channel * size, form.scalar)


def _pack(args: Fields, base: Pointer, packed: Pointer, offsets: Pointer, count: Value) -> None:
    """Copy the listed sources, and make the list lead to the copies."""
    size, pitch = args.source_bytes, args.packed_bytes
    for i in loop(count):
        row, coming = (base + offsets[2 * at] for at in (i, minimum(i + 4, count - 1)))
        for at in loop(size, step=LINE):
            at = minimum(at, size - LINE)
            prefetch(coming + at)
            (packed + i * pitch + at).store((row + at).load(I64.times(LINE // 8)))
        offsets[2 * i] = i * pitch


def _own(step: Pointer) -> Pointer:
    """A copy of a tile's arguments, to be changed for each tap."""
    own = stack(I64, TILE.words)
    with when(step[0].differs(0)):
        for word in loop(TILE.words):
            own[word] = Pointer.at(step[1])[word]
    return own


@kernel
def sweep(arguments: Pointer, frame: Pointer, *, form: Form) -> None:
    """One box and one block of the targets' channels."""
    args, index = SWEEP.read(arguments), FRAME.read(frame).index
    order, starts, others = (
        Pointer(resolve(ref, frame).name, I32) for ref in (args.order, args.starts, args.others)
    )
    places = Pointer(resolve(args.places, frame).name, PLACE)
    offsets, sums, held = (resolve(ref, frame) for ref in (args.offsets, args.sums, args.held))
    box, channel = index[INDICES - 1], index[TARGET_BLOCK] * args.block
    count = minimum(args.targets - box * BOX, BOX)
    channels = minimum(args.block, args.channels - channel)
    row_bytes, (tall, short) = form.width * form.scalar.size, form.heights
    applies, correlates = args.apply[0].differs(0), args.correlate[0].differs(0)

    def rows(matrix: Fields) -> Iterator[tuple[Value, Pointer]]:
        """Each target's place in the box, and the block's part of its row."""
        start = resolve(matrix.ref, frame) + channel * matrix.column_bytes
        for place in loop(count):
            here, coming = (
                start + _within(order[box * BOX + at], args.targets) * matrix.row_bytes
                for at in (place, minimum(place + 8, count - 1))
            )
            for line in loop(channels * form.scalar.size, step=LINE):
                prefetch(coming + line)
            yield place, here

    with when(applies):
        bias = MATRIX.read(args.bias)
        first = resolve(bias.ref, frame) + channel * bias.column_bytes
        _move(form, first, bias.column_bytes, sums, channels, False)
        for panel in loop((channels + (form.width - 1)) // form.width):
            top, wide = sums + panel * (ROWS * row_bytes), form.scalar.times(form.width)
            values = top.load(wide)
            for place in loop(count):
                (top + place * row_bytes).store(values)
            (top + BOX * row_bytes).store(values)
    with when(correlates):
        factor = MATRIX.read(args.factor)
        for place, row in rows(factor):
            _move(form, row, factor.column_bytes, held + place * row_bytes, channels, False)

    apply, correlate, own = _own(args.apply), _own(args.correlate), copied(frame)
    source = MATRIX.read(args.source)
    base, pitch, sources = resolve(source.ref, frame), source.row_bytes, args.sources
    for tap in loop(args.taps):
        begin, end = (
            _within(starts[box * args.taps + tap + k], args.pair_count + 1) for k in (0, 1)
        )
        with when((begin < end) & (sources > 0)):
            listed = minimum(end - begin, BOX)
            for i in loop(listed):
                offsets[2 * i] = at = _within(others[begin + i], sources) * pitch
                offsets[2 * i + 1] = _within(places[begin + i], count) * row_bytes
                prefetch(base + at)
            with when(args.packed_bytes > 0):
                _pack(args, base, resolve(args.packed, frame), offsets, listed)
            FRAME.read(own).index[SOURCE_BLOCK] = tap
            with when(applies):
                for i in loop(listed + 2 * tall, listed):
                    offsets[2 * i], offsets[2 * i + 1] = offsets[0], BOX * row_bytes
                rest = listed % tall
                TILE.write(apply, rows=offsets.address)
                tiles = TILE.read(apply).tiles
                tiles[0] = listed // tall + select(rest > short, 1, 0)
                tiles[1] = select((rest > 0) & (rest <= short), 1, 0)
                call(args.apply[0], apply, own)
            with when(correlates):
                TILE.write(correlate, depth=offsets.address, depth_count=listed)
                call(args.correlate[0], correlate, own)

    with when(applies):
        for place, row in rows(MATRIX.read(args.target)):
            _move(form, row, I64(form.scalar.size), sums + place * row_bytes, channels, True)
