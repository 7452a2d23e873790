"""The kernel for windows that overlap much, whose time grows with the logarithm of their size.

The cells under a box are laid flat in scratch, padding included. Each pass then joins a few shifted
copies of the scratch, which makes every cell stand for a window about four times as long. Nothing
is ever subtracted, so a cell reaches only the windows that hold it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.kernels import Order, Task
from convgrad.cpu.pooling.lanes import Lanes, Port
from convgrad.cpu.pooling.walk import AXES, AXIS, CELL, DX, OUT, WINNERS, Axis, X, box_indices
from convgrad.cpu.runtime.driver import REF_WORDS, resolve
from convgrad.jit import kernel
from convgrad.jit.control import loop, repeat, switch, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import (
    BOOL,
    F64,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
)

REACH = Record(f"axis:{AXIS.words} taps origin sources")
"""The first target's window starts at `origin`, and has `taps` that may meet one of the `sources`.

The axis's boxes are of targets, and its pitches are the arrays' strides. Targets are outputs and
sources are cells, except in the gradient of an average, where it is the other way round."""

FOLD = Record(f"arrays:{CELL * REF_WORDS} scratch:{REF_WORDS} half axes:{AXES * REACH.words}")
"""The scratch has two halves, each with room for `SLACK` cells more than a box needs."""

SLACK = 64
ROW_UNIT = 16  # long rows start on whole vectors
_RADIX = 4


class _Range(NamedTuple):
    """Sources or targets along an axis. Number i has place `i * step + shift` in the scratch."""

    low: Value
    high: Value
    step: Value
    shift: Value


class _Spot(NamedTuple):
    """Neighbours along the innermost axis: their offset in each stream, and in the scratch."""

    offsets: list[Value]
    place: Value
    divisor: Value
    width: int = 1


def _steps(scalar: Type, width: int) -> Value:
    return concatenate([scalar(lane) for lane in range(width)])


class _Box:
    def __init__(self, arguments: Pointer, frame: Pointer, task: Task, order: Sequence[int]):
        fields = FOLD.read(arguments)
        self.task, self.order = task, order
        self.first = resolve(fields.scratch, frame)
        self.second = self.first + fields.half
        self.arrays = {
            stream: (resolve(fields.arrays + 8 * REF_WORDS * stream, frame), form)
            for stream, form in enumerate(task.forms)
            if form is not None
        }
        self.axes, self.taps, self.sources, self.targets = [], [], [], []
        self.has_gaps, lengths = BOOL(0), []
        for a, index in enumerate(box_indices(frame, len(order))):
            reach = REACH.read(fields.axes + 8 * REACH.words * a)
            axis, back = Axis(reach.axis, index), task.operation is kernels.average_grad
            spacing, step = (axis.stride, I64(1)) if back else (I64(1), axis.stride)
            start = axis.low * step + reach.origin
            length = (axis.high - axis.low - 1) * step + (reach.taps - 1) * axis.dilation + 1
            low, high = (
                minimum((maximum(end, 0) + spacing - 1) // spacing, reach.sources)
                for end in (start, start + length)
            )
            self.has_gaps |= high - low < length
            self.sources.append(_Range(low, high, spacing, 0 - start))
            self.targets.append(_Range(axis.low, axis.high, step, reach.origin - start))
            self.axes.append(axis)
            self.taps.append(reach.taps)
            lengths.append(length)
        self.pitches, self.cells = {}, I64(1)
        for a in reversed(order):
            self.pitches[a], self.cells = self.cells, self.cells * lengths[a]
            if a == order[-1]:
                rounded = (self.cells + (ROW_UNIT - 1)) & -ROW_UNIT
                self.cells = select(self.cells > 4 * ROW_UNIT, rounded, self.cells)
        self.lengths = lengths

    def port(self, stream: int, spot: _Spot) -> Port:
        return Port(*self.arrays[stream], Lanes((), False, spot.width), True, [I64(0)] * 2)

    def read(self, stream: int, spot: _Spot, scalar: Type) -> Value:
        return self.port(stream, spot).read(spot.offsets[stream], scalar)

    def write(self, stream: int, spot: _Spot, value: Value) -> None:
        self.port(stream, spot).write(spot.offsets[stream], value)

    def fill_gaps(self, half: Pointer, value: Value) -> None:
        size = value.type.bits // 8
        with when(self.has_gaps):
            for at in loop(self.cells * size, step=value.type.size):
                (half + at).store(value)

    def spots(
        self, ranges: list[_Range], streams: Sequence[int], lanes: int, counted: bool = False
    ) -> Iterator[_Spot]:
        """Cover the ranges, in vectors if the streams allow. A ragged end is visited twice."""
        inner = ranges[self.order[-1]]
        dense, strides = inner.step.equals(1), self.axes[self.order[-1]].pitches
        for stream in streams:
            dense &= strides[stream].equals(self.arrays[stream][1].size)
        widths = sorted({1, min(lanes, 4), min(-(-lanes // 2), 16), lanes})
        choice = sum((dense & (inner.high - inner.low >= n)).to(I64, False) for n in widths[1:])

        def descend(spot: _Spot, a: int, *rest: int) -> Iterator[_Spot]:
            low, high, step, shift = ranges[a]
            for case in [0] if rest else switch(I64(choice), len(widths)):
                width = widths[case]
                for start in loop(high, start=low, step=width):
                    i = minimum(start, high - width) if width > 1 else start
                    pairs = zip(spot.offsets, self.axes[a].pitches, strict=True)
                    divisor = spot.divisor.type.times(width)(spot.divisor)
                    moved = _Spot(
                        [offset + i * stride for offset, stride in pairs],
                        spot.place + (i * step + shift) * self.pitches[a],
                        divisor * self._count(a, i, width) if counted and a > 1 else divisor,
                        width,
                    )
                    yield from descend(moved, *rest) if rest else [moved]

        return descend(_Spot([I64(0)] * (CELL + 1), I64(0), self.task.sums(1)), *self.order)

    def _count(self, a: int, output: Value, width: int) -> Value:
        """The taps that count, or 1. Floats hold any size, and have vectors on every processor."""
        axis = self.axes[a]
        ahead = _steps(F64, width) * axis.stride.to(F64)

        def below(end: Value | int) -> Value:
            room = ahead.type((axis.before - output * axis.stride + end).to(F64)) - ahead
            taps = Variable(maximum(room, 0))
            with when(axis.dilation > 1):
                gap = axis.dilation.to(F64)
                taps.set(((taps + (gap - 1)) / gap).to(I64).to(F64))
            return minimum(taps.get(), axis.taps.to(F64))

        padded = self.task.count_padding
        count = below(axis.padded_end) if padded else below(axis.real_end) - below(0)
        return maximum(count, 1).to(self.task.sums)

    def wide_axes(self) -> Iterator[tuple[Value, Value]]:
        """The taps of each axis that has several, and the step between them in the scratch.

        The last axis comes first, so that ties are settled in row-major order."""
        for turn in loop(len(self.axes) - 2):
            taps = step = I64(0)
            for a in range(2, len(self.axes)):
                now = turn.equals(len(self.axes) - 1 - a)
                taps = select(now, self.taps[a], taps)
                step = select(now, self.pitches[a] * self.axes[a].dilation, step)
            with when(taps > 1):
                yield taps, step


def _pass(terms: Value, most: int, cells: Value, lanes: int) -> Iterator[tuple[int, Value]]:
    """Each vector's place, in a loop that is unrolled for the number of terms."""
    for case in switch(terms - 2, most - 1):
        for place in loop(cells, step=lanes):
            yield case + 2, place


def _average(box: _Box) -> None:
    scalar, back = box.task.sums, box.task.operation is kernels.average_grad
    full, size = vector(scalar), scalar.size
    source, target = (OUT, DX) if back else (X, OUT)
    box.fill_gaps(box.first, full(0))
    for spot in box.spots(box.sources, [source], full.lanes, counted=back):
        value = box.read(source, spot, scalar)
        (box.first + spot.place * size).store(value / spot.divisor if back else value)

    current, spare = Variable(box.first.address), Variable(box.second.address)
    cells = Variable(box.cells)
    for taps, step in box.wide_axes():
        # Each digit of the taps in base four adds four of the sums so far, and that many cells.
        single, sums = Pointer.at(current.get()), Pointer.at(spare.get())
        done, shift = Variable(1), Variable(0)
        for _ in repeat(lambda: taps >> shift >= 2 * _RADIX):  # noqa: B023
            shift.add(2)
        for _ in repeat(lambda: shift >= 0):  # noqa: B023
            wanted = taps >> shift
            terms = [Pointer.at(current + j * done * step * size) for j in range(_RADIX)]
            terms += [single + (_RADIX * done + j) * step * size for j in range(_RADIX - 1)]
            count = wanted - _RADIX * done + _RADIX
            for used, place in _pass(count, len(terms), cells - (wanted - 1) * step, full.lanes):
                first, *rest = ((term + place * size).load(full) for term in terms[:used])
                (sums + place * size).store(sum(rest, first))
            current.set(sums.address)
            done.set(wanted)
            shift.add(-2)
        spare.set(single.address)
        cells.add((1 - taps) * step)

    if back:  # a window can hang over cells that were cropped, and they get nothing
        kept = [
            each._replace(high=minimum(each.high, axis.real_end))
            for each, axis in zip(box.targets, box.axes, strict=True)
        ]
        cropped = sum(each.high - part.high for each, part in zip(box.targets, kept, strict=True))
        with when(I64(cropped) > 0):
            for spot in box.spots(box.targets, [], 1):
                box.write(DX, spot, scalar(0))
    for spot in box.spots(kept if back else box.targets, [target], full.lanes, counted=not back):
        total = Pointer.at(current + spot.place * size).load(scalar.times(spot.width))
        box.write(target, spot, total if back else total / spot.divisor)


def _extreme(box: _Box) -> None:
    """The first half of the scratch has the best values, and the second their `CELL`, or -1."""
    task, order = box.task, Order.of(box.arrays[X][1], box.task.largest)
    tracked = DX in box.arrays or WINNERS in box.arrays
    halves = [(box.first, order.scalar), (box.second, task.position)][: 1 + tracked]
    lanes = min(vector(scalar).lanes for _, scalar in halves)

    def load(place: Value, width: int) -> list[Value]:
        return [(half + place * kind.size).load(kind.times(width)) for half, kind in halves]

    def store(place: Value, values: list[Value]) -> None:
        for (half, kind), value in zip(halves, values, strict=False):
            (half + place * kind.size).store(value)

    for (half, kind), nothing in zip(halves, (order.worst, -1), strict=False):
        box.fill_gaps(half, kind.times(lanes)(nothing))
    along = box.axes[box.order[-1]].pitches[CELL].to(task.position)
    for spot in box.spots(box.sources, [X], lanes):
        cell = _steps(task.position, spot.width) * along + spot.offsets[CELL].to(task.position)
        store(spot.place, [order.flip(box.read(X, spot, order.scalar)), cell])

    cells = Variable(box.cells)
    for taps, step in box.wide_axes():
        done = Variable(1)
        for _ in repeat(lambda: done < taps):  # noqa: B023
            more = minimum(_RADIX * done, taps) - done
            cells.add(0 - more * step)
            shifts = [minimum(j * done, more) * step for j in range(1, _RADIX)]
            for used, place in _pass((more - 1) // done + 2, _RADIX, cells.get(), lanes):
                best = load(place, lanes)
                for shift in shifts[: used - 1]:
                    other = load(place + shift, lanes)
                    wins = order.beats(other[0], best[0])
                    wins = wins | (best[1] < 0) if tracked else wins
                    best = [select(wins, *pair) for pair in zip(other, best, strict=True)]
                store(place, best)
            done.add(more)

    (_credit if DX in box.arrays else _report)(box, load, order, lanes)


_Load = Callable[[Value, int], list[Value]]


def _report(box: _Box, load: _Load, order: Order, lanes: int) -> None:
    for spot in box.spots(box.targets, [s for s in (OUT, WINNERS) if s in box.arrays], lanes):
        best, *cell = load(spot.place, spot.width)
        if box.task.operation is kernels.any_or_all and not box.task.largest:
            best = minimum(best, order.flip(best.type(1)))
        box.write(OUT, spot, order.flip(best))
        if cell:
            box.write(WINNERS, spot, cell[0].to(I64))


def _credit(box: _Box, load: _Load, order: Order, lanes: int) -> None:
    """Here `CELL` is the offset within a channel of the gradient, and `DX` that of the channel."""
    for spot in box.spots(box.targets, [], 1):
        _, cell = load(spot.place, 1)
        with when(cell >= 0):
            grad = box.read(OUT, spot, box.task.sums)
            box.port(DX, spot).add(spot.offsets[DX] + cell.to(I64), grad)


@kernel
def fold(arguments: Pointer, frame: Pointer, *, task: Task, order: tuple[int, ...]) -> None:
    """Do the task for the chunk's box. `order` has the scratch's axes, outermost first."""
    box = _Box(arguments, frame, task, order)
    (_average if task.operation in kernels.AVERAGES else _extreme)(box)
