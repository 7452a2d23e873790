"""The kernel for windows that overlap much, whose time grows with the logarithm of their size.

The cells under a box are laid flat in scratch, padding included. Each pass then joins a few shifted
copies of the scratch, which makes every cell stand for a window about four times as long. Nothing
is ever subtracted, so a cell reaches only the windows that hold it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    I32,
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
LONG_ROW, ROW_UNIT = 64, 16  # longer rows start on whole vectors
_RADIX = 4
_NEAR_VECTORS = 128  # go through all their passes together, in the nearest cache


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
    dense: bool = True


def _steps(scalar: Type, width: int) -> Value:
    return concatenate([scalar(lane) for lane in range(width)])


def _cases(lanes: int) -> list[tuple[int, bool]]:
    """The ways along a line, worst first: the width, and whether elements must be adjacent."""
    widths = sorted({min(lanes, 4), min(-(-lanes // 2), 16), lanes} - {1})
    return [(1, True), *[(min(lanes, 8), False)] * (lanes > 1), *((n, True) for n in widths)]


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
                self.cells = select(self.cells > LONG_ROW, rounded, self.cells)

    def port(self, stream: int, spot: _Spot) -> Port:
        pitches = [I64(0), self.axes[self.order[-1]].pitches[stream]]
        return Port(*self.arrays[stream], Lanes((), False, spot.width), spot.dense, pitches)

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
        inner, cases = ranges[self.order[-1]], _cases(lanes)
        adjacent, strides, choice = BOOL(1), self.axes[self.order[-1]].pitches, I64(0)
        for stream in streams:
            adjacent &= strides[stream].equals(self.arrays[stream][1].size)
        for case, (width, dense) in enumerate(cases):
            fits = inner.step.equals(1) & (inner.high - inner.low >= width)
            choice = select(fits & adjacent if dense else fits, case, choice) if case else choice

        def descend(spot: _Spot, a: int, *rest: int) -> Iterator[_Spot]:
            low, high, step, shift = ranges[a]
            for case in [0] if rest else switch(choice, len(cases)):
                width, dense = cases[case]
                for start in loop(high, start=low, step=width):
                    i = minimum(start, high - width) if width > 1 else start
                    pairs = zip(spot.offsets, self.axes[a].pitches, strict=True)
                    divisor = spot.divisor.type.times(width)(spot.divisor)
                    moved = _Spot(
                        [offset + i * stride for offset, stride in pairs],
                        spot.place + (i * step + shift) * self.pitches[a],
                        divisor * self._count(a, i, width) if counted and a > 1 else divisor,
                        width,
                        dense,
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

    def wide_axes(self, lanes: int) -> Iterator[_Sweep]:
        """Each axis that has several taps. The last comes first, so ties go by row-major order."""
        last, inner = len(self.axes) - 1, self.order[-1]
        # Once the innermost axis is done, the end of each row is of no more use.
        row, (low, high, step, _) = self.pitches[self.order[-2]], self.targets[inner]
        used = (high - low - 1) * step + 1
        for turn in loop(last - 1):
            taps = gap = slab = I64(0)
            for a in range(2, last + 1):
                now = turn.equals(last - a)
                taps = select(now, self.taps[a], taps)
                gap = select(now, self.pitches[a] * self.axes[a].dilation, gap)
                slab = select(now, self.pitches[self.order[self.order.index(a) - 1]], slab)
            with when(taps > 1):
                # A part is whole vectors, or its last store would spoil the next.
                unit = slab * select((slab % lanes).equals(0), 1, lanes)
                part = maximum(I64(_NEAR_VECTORS * lanes) // unit, 1) * unit
                ragged = (turn > 0) & (row - used > 2 * lanes)
                rows = select(ragged, row, part), select(ragged, used, part)
                yield _Sweep(taps, gap, part, *rows, lanes)


class _Sweep(NamedTuple):
    """The passes along one axis. No window leaves its `part`, and of each `row` some is `used`."""

    taps: Value
    step: Value
    part: Value
    row: Value
    used: Value
    lanes: int

    def parts(self, cells: Value) -> Iterator[tuple[Value, Value]]:
        for start in loop(cells, step=self.part):
            yield start, minimum(start + self.part, cells)

    def places(
        self, part: tuple[Value, Value], taps: Value, terms: Value, most: int
    ) -> Iterator[tuple[int, Value]]:
        """Where so many taps fit, in a loop that is unrolled for the number of terms."""
        end = part[1] - (taps - 1) * self.step
        for case in switch(terms - 2, most - 1):
            for row in loop(end, start=part[0], step=self.row):
                for place in loop(minimum(row + self.used, end), start=row, step=self.lanes):
                    yield case + 2, place


def _add_up(sweep: _Sweep, part: tuple[Value, Value], cells: Pointer, sums: Pointer) -> None:
    """Each digit of the taps in base four adds four of the sums so far, and that many cells."""
    size, step = cells.element.size, sweep.step * cells.element.size
    so_far, done, shift = Variable(cells.address), Variable(1), Variable(0)
    for _ in repeat(lambda: sweep.taps >> shift >= 2 * _RADIX):
        shift.add(2)
    for _ in repeat(lambda: shift >= 0):
        taps = sweep.taps >> shift
        terms = [Pointer.at(so_far + j * done * step) for j in range(_RADIX)]
        terms += [cells + (_RADIX * done + j) * step for j in range(_RADIX - 1)]
        for used, place in sweep.places(part, taps, taps - _RADIX * (done - 1), len(terms)):
            first, *rest = ((at + place * size).load(vector(cells.element)) for at in terms[:used])
            (sums + place * size).store(sum(rest, first))
        so_far.set(sums.address)
        done.set(taps)
        shift.add(-2)


def _average(box: _Box) -> None:
    scalar, back = box.task.sums, box.task.operation is kernels.average_grad
    full, size = vector(scalar), scalar.size
    source, target = (OUT, DX) if back else (X, OUT)
    box.fill_gaps(box.first, full(0))
    for spot in box.spots(box.sources, [source], full.lanes, counted=back):
        value = box.read(source, spot, scalar)
        (box.first + spot.place * size).store(value / spot.divisor if back else value)

    current, spare = Variable(box.first.address), Variable(box.second.address)
    for sweep in box.wide_axes(full.lanes):
        cells, sums = Pointer.at(current.get(), scalar), Pointer.at(spare.get())
        for part in sweep.parts(box.cells):
            _add_up(sweep, part, cells, sums)
        current.set(sums.address)
        spare.set(cells.address)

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


class _Extremes:
    """The first half of the scratch has the best values, and the second their `CELL`, or -1."""

    def __init__(self, box: _Box) -> None:
        self.box, self.order = box, Order.of(box.arrays[X][1], box.task.largest)
        self.tracked = DX in box.arrays or WINNERS in box.arrays
        halves = (box.first, self.order.scalar), (box.second, box.task.position)
        self.halves = halves[: 1 + self.tracked]
        self.lanes = min(vector(scalar).lanes for _, scalar in self.halves)

    def run(self) -> None:
        ordinary = self._fill()
        cases = 2 if self.tracked or self.order.scalar.is_float else 1
        for sweep in self.box.wide_axes(self.lanes):
            for part in sweep.parts(self.box.cells):
                for case in switch(ordinary.to(I64, signed=False) * (cases - 1), cases):
                    self._compare(sweep, part, ordinary=bool(case))
        self._credit() if DX in self.box.arrays else self._report()

    def _load(self, place: Value, width: int) -> list[Value]:
        return [(half + place * kind.size).load(kind.times(width)) for half, kind in self.halves]

    def _store(self, place: Value, values: list[Value]) -> None:
        for (half, kind), value in zip(self.halves, values, strict=False):
            (half + place * kind.size).store(value)

    def _fill(self) -> Value:
        """Return whether all cells are ordinary: none is NaN, and none could tie with padding."""
        box, order, position = self.box, self.order, self.box.task.position
        for (half, kind), nothing in zip(self.halves, (order.worst, -1), strict=False):
            box.fill_gaps(half, kind.times(self.lanes)(nothing))
        along = box.axes[box.order[-1]].pitches[CELL].to(position)
        odd = {width: Variable(BOOL.times(width)(0)) for width, _ in _cases(self.lanes)}
        for spot in box.spots(box.sources, [X], self.lanes):
            value = order.flip(box.read(X, spot, order.scalar))
            cell = _steps(position, spot.width) * along + spot.offsets[CELL].to(position)
            self._store(spot.place, [value, cell])
            usual = order.exceeds(value, order.worst) if self.tracked else value.equals(value)
            odd[spot.width].set(odd[spot.width] | ~usual)
        return I32(sum(each.to(I32).sum() for each in odd.values())).equals(0)

    def _compare(self, sweep: _Sweep, part: tuple[Value, Value], ordinary: bool) -> None:
        """In place. The last pass joins windows that overlap, which changes no winner."""
        order, done = self.order, Variable(1)
        for _ in repeat(lambda: done < sweep.taps):
            taps = minimum(_RADIX * done, sweep.taps)
            shifts = [minimum(j * done, taps - done) * sweep.step for j in range(1, _RADIX)]
            for used, place in sweep.places(part, taps, (taps - 1) // done + 1, _RADIX):
                best = self._load(place, self.lanes)
                for shift in shifts[: used - 1]:
                    later = self._load(place + shift, self.lanes)
                    wins = (order.exceeds if ordinary else order.beats)(later[0], best[0])
                    if self.tracked and not ordinary:
                        wins |= best[1] < 0
                    best = [select(wins, *pair) for pair in zip(later, best, strict=True)]
                self._store(place, best)
            done.set(taps)

    def _report(self) -> None:
        box, order = self.box, self.order
        for spot in box.spots(box.targets, [OUT, WINNERS][: len(self.halves)], self.lanes):
            best, *cell = self._load(spot.place, spot.width)
            if box.task.operation is kernels.any_or_all and not order.largest:
                best = minimum(best, order.flip(best.type(1)))
            box.write(OUT, spot, order.flip(best))
            if cell:
                box.write(WINNERS, spot, cell[0].to(I64))

    def _credit(self) -> None:
        """Here `CELL` is an offset within a channel of the gradient, and `DX` the channel's."""
        box = self.box
        for spot in box.spots(box.targets, [], 1):
            _, cell = self._load(spot.place, 1)
            with when(cell >= 0):
                grad = box.read(OUT, spot, box.task.sums)
                box.port(DX, spot).add(spot.offsets[DX] + cell.to(I64), grad)


@kernel
def fold(arguments: Pointer, frame: Pointer, *, task: Task, order: tuple[int, ...]) -> None:
    """Do the task for the chunk's box. `order` has the scratch's axes, outermost first."""
    box = _Box(arguments, frame, task, order)
    _average(box) if task.operation in kernels.AVERAGES else _Extremes(box).run()
