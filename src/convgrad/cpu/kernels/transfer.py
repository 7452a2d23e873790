"""Moving one box between an array and scratch. Padding happens here and nowhere else.

Along an axis, scratch cell i is array cell `origin + i * step`. That splits into runs that are
each inside the array, or zeros, or a mirrored or repeated stretch of it, and every combination of
runs is a strided block for `copy`. A box may come in several *pieces* with different origins.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from convgrad.cpu.kernels.copy import Line, either
from convgrad.cpu.runtime.driver import BOX_AXES, FIRST_BOX_AXIS, FRAME, REF_WORDS, resolve
from convgrad.cpu.runtime.sizes import Size, where
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, repeat, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import BOOL, I64, Pointer, Value, Variable, minimum, select, stack

ZEROS, REPLICATE = 0, -1  # any other `period` is that of a circular or mirrored extension

AXIS = Record("origin window box_step extent step size period mirror array_stride scratch_stride")
TRANSFER = Record(
    f"array:{REF_WORDS} scratch:{REF_WORDS} axes:{BOX_AXES * AXIS.words} pieces* piece_count "
    "piece_bytes sets:3 channels:3 by_cell copy clear"
)
"""`sets` and `channels` are (count, array stride, scratch stride). A piece is five origins and its
number in scratch. Without `clear` the box goes out to the array, and cells outside it are dropped.
A block for `copy` is one set of all rows, or with `by_cell` all sets of one row.

A transfer that `folds` goes out through the padding too, but only from `window` cells at `origin`.
"""


def extension(mode: str, size: Size) -> tuple[Size, Size]:
    """(period, mirror): past the array's end, cell m of a period reads cell `mirror - m`."""
    if mode == "zeros":
        return ZEROS, 0
    if mode == "replicate":
        return REPLICATE, 0
    period = size if mode == "circular" else 2 * size - 2 * (mode == "reflect")
    return where(size == 1, REPLICATE, period), period - (mode == "symmetric")


class _Run(NamedTuple):
    length: Value
    array_offset: Value
    array_stride: Value
    scratch_offset: Value
    scratch_stride: Value
    real: Value


def _runs(axis: Fields, start: Value, folds: bool) -> Iterator[_Run]:
    done = Variable(0)
    for _ in repeat(lambda: done < axis.extent):
        size, step, period = axis.size, axis.step, axis.period
        place, left = start + done * step, axis.extent - done
        at = axis.origin + place
        inside = (at >= 0) & (at < size)
        cell = Variable(select(at < 0, 0, minimum(at, size - 1)))
        direction = Variable(select(inside, 1, 0))
        room = Variable(select(at < 0, 0 - at, select(inside, size - at, left * step)))
        with when(~inside & (period > 0)):
            m = (at % period + period) % period
            cell.set(select(m < size, m, axis.mirror - m))
            direction.set(select(m < size, 1, -1))
            room.set(select(m < size, size, period) - m)
        real = inside | period.differs(ZEROS)
        if folds:
            real &= (place >= 0) & (place < axis.window)
            edge = select(place < 0, 0, axis.window) - place
            room.set(select(edge > 0, minimum(room, edge), left * step))
        with when(step > 1):
            room.set((room + step - 1) // step)
        count, stride = minimum(room, left), axis.array_stride
        yield _Run(
            count,
            cell * stride,
            direction * step * stride,
            done * axis.scratch_stride,
            axis.scratch_stride,
            real,
        )
        done.add(count)


@kernel
def transfer(arguments: Pointer, frame: Pointer, *, folds: bool) -> None:
    args = TRANSFER.read(arguments)
    axes = [AXIS.read(args.axes + 8 * AXIS.words * a) for a in range(BOX_AXES)]
    box = FRAME.read(frame).index + 8 * FIRST_BOX_AXIS
    shape = stack(I64, 9)

    def move(array: Pointer, scratch: Pointer, real: Value, rows: _Run, columns: _Run) -> None:
        outward = args.clear.equals(0)
        rows_line, columns_line, sets, channels = (
            Line(count, select(outward, there, here), select(outward | ~real, here, there))
            for count, there, here in (
                *((run.length, run.array_stride, run.scratch_stride) for run in (rows, columns)),
                *((line[0], line[1], line[2]) for line in (args.sets, args.channels)),
            )
        )
        by_cell = args.by_cell.equals(1)
        outer = either(by_cell, rows_line, sets)
        block = either(by_cell, columns_line, rows_line), either(by_cell, sets, columns_line)
        for position, word in enumerate(chain(*block, channels)):
            shape[position] = word
        with when(real | ~outward):
            to = select(outward, array.address, scratch.address)
            source = select(outward, scratch.address, array.address)
            mover = select(real, args.copy, args.clear)
            for i in loop(outer.length):
                call(mover, to + i * outer.to, source + i * outer.source, shape)

    def descend(a: int, piece: Pointer, array: Pointer, scratch: Pointer, real: Value) -> None:
        for run in _runs(axes[a], piece[a] + box[a] * axes[a].box_step, folds):
            there, here = array + run.array_offset, scratch + run.scratch_offset
            if a < BOX_AXES - 2:
                for i in loop(run.length):
                    inner = there + i * run.array_stride, here + i * run.scratch_stride
                    descend(a + 1, piece, *inner, real & run.real)
            else:
                for last in _runs(axes[-1], piece[a + 1] + box[a + 1] * axes[-1].box_step, folds):
                    block = there + last.array_offset, here + last.scratch_offset
                    move(*block, real & run.real & last.real, run, last)

    array, scratch = resolve(args.array, frame), resolve(args.scratch, frame)
    for p in loop(args.piece_count):
        piece = args.pieces + p * (8 * (BOX_AXES + 1))
        descend(0, piece, array, scratch + piece[BOX_AXES] * args.piece_bytes, BOOL(1))
