"""A small constant matrix applied along each axis of a tile, with channels in the lanes.

    out[i, j] = sum over a, b of  rows[i][a] * columns[j][b] * source[a, b]

The matrices are compiled in.

For the guard, a tile has two more points, which are multiplied and summed like the others. Its
*peak* is its largest magnitude, and bounds the error even where large terms cancel. Its *floor* is
the least magnitude of the taps, or the least sum of a window's magnitudes. The floors' products
add up to less than any result's terms do, and for most tiles that is enough to clear them all.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.winograd.stages import Matrix
from convgrad.cpu.guard.noise import Promise, Verdict, floored, higher, peak
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.runtime.driver import REF_WORDS, report_non_finite, resolve
from convgrad.cpu.runtime.memory import LINE
from convgrad.geometry import Array, Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    BOOL,
    F64,
    I16,
    Pointer,
    Type,
    Value,
    Variable,
    minimum,
    select,
    stack,
)

TRANSFORM = Record(
    f"ends:{2 * REF_WORDS} strides:8 source tiles* tile_count vectors* vector_count "
    f"channels:{REF_WORDS} row_bytes marks:{REF_WORDS} errors:2"
)
"""There are two ends, each with four strides, and `source` says which is read. A tile is an offset
at each end, and with `windows` also how many results it lacks along each axis. A vector is those
two offsets and one in `channels`, which holds the epilogue's rows.

`errors` are floats: a result's error is at most that of rounding one of them times the largest
weighted point, or the other times the peak.
"""

EXTRA_POINTS = 2
_INFINITY = float("inf")
_HEADROOM = 256  # a result is the sum of at most so many weighted points


class Marks(NamedTuple):
    """For one vector of a tile: the sum that its results need, and each one's suspect lanes."""

    need: Pointer
    lanes: Pointer

    @classmethod
    def at(cls, first: Pointer, number: Value, results: int) -> "Marks":
        """The first line of the buffer says whether there are any suspects."""
        start = first + (number * cls.size(results) + LINE)
        return cls(start, Pointer((start + LINE).name, I16))

    @staticmethod
    def kind(results: int) -> Type:
        return I16.times(1 << (results - 1).bit_length())

    @staticmethod
    def size(results: int) -> int:
        return LINE * (2 + (I16.size * results > LINE))


class Final(NamedTuple):
    """What the last transform does with its results."""

    epilogue: Epilogue
    promise: Promise


class _Line(NamedTuple):
    step: int  # the last axis goes first, as its cells are nearest in the source
    place: list[Value]  # along the other axes
    number: Value | int  # the same in row-major order
    cells: list[Value]
    results: list[Pointer]


class _Lines:
    """A walk through a tile, one axis after the other, by way of arrays on the stack."""

    def __init__(self, full: Type, olds: list[int], news: list[int], ends: Sequence[Any]) -> None:
        self.full, self.rank = full, len(olds)
        self.shapes = [olds[:a] + news[a:] for a in range(self.rank, -1, -1)]
        self.between = [stack(full, prod(shape)) for shape in self.shapes[1:-1]]
        dense = (
            [prod(s[a + 1 :]) * full.size for a in range(self.rank)] for s in self.shapes[1:-1]
        )
        self.strides = [ends[0], *dense, ends[1]]

    def walk(self, first: Pointer, last: Pointer, step: int) -> Iterator[_Line]:
        axis, (old, new) = self.rank - 1 - step, self.shapes[step : step + 2]
        source, to = self.strides[step : step + 2]

        def sweep(
            read: Pointer, write: Pointer, place: list[Value], number: Any
        ) -> Iterator[_Line]:
            if (a := len(place) + (len(place) >= axis)) == self.rank:
                cells = [(read + k * source[axis]).load(self.full) for k in range(old[axis])]
                yield _Line(
                    step, place, number, cells, [write + k * to[axis] for k in range(new[axis])]
                )
                return
            for i in loop(old[a]):
                moved = read + i * source[a], write + i * to[a]
                yield from sweep(*moved, [*place, i], number * old[a] + i)

        read, write = [first, *self.between, last][step : step + 2]
        return sweep(read, write, [], 0)

    def extra(self, start: Pointer, end: int, number: int) -> Pointer:
        """Where the peak or the floor is, after the points at one end."""
        strides = self.strides[-end]
        return start + (self.shapes[-end][0] * strides[0] + number * strides[-1])


def _window_sums(sizes: list[Value], window: int) -> Iterator[Value]:
    """A window is the end of one run of cells and the start of the next, so nothing cancels."""
    run, count = window - 1, len(sizes) - window + 1
    for cut in range(1, count + run, run):
        first, stop = max(cut - run, 0), min(cut, count)
        ends = list(accumulate(sizes[first:cut][::-1]))
        starts = list(accumulate(sizes[cut : cut + run]))
        yield from (ends[cut - 1 - k] + starts[k + run - cut] for k in range(first, stop))


class _Bounds:
    """Finds the peak and the floor of cells that have these `windows`, or else of taps."""

    def __init__(self, full: Type, sizes: list[int], windows: tuple[int, ...]) -> None:
        self.peak, self.floor, self._windows = Variable(full(0)), Variable(full(0)), windows
        if windows:
            results = [n - window + 1 for n, window in zip(sizes, windows, strict=True)]
            self._sums = _Lines(full, sizes, results, [[0] * len(sizes)] * 2)
            # A result past the target's end must not count, and reads infinity from here.
            self._most, self._ends = max(results), stack(full.times(1), 2 * max(results))
            for k in range(2 * self._most):
                self._ends[k] = 0 if k < self._most else _INFINITY

    def begin(self, lacks: Pointer) -> None:
        self.peak.set(0)
        self.floor.set(_INFINITY)
        self._lacks = lacks

    def _add_windows(self, axis: int, sizes: list[Value], results: Sequence[Pointer]) -> None:
        window = self._windows[axis]
        count = len(sizes) - window + 1
        ends = self._ends + (self._lacks[axis] + (self._most - count)) * self._ends.element.size
        for k, own in enumerate(_window_sums(sizes, window)):
            total = own + self.peak.type(ends[k])
            if axis:
                results[k].store(total)
            else:
                self.floor.set(minimum(total, self.floor))

    def take(self, line: _Line) -> None:
        sizes = list(map(abs, line.cells))
        self.peak.set(higher(self.peak, reduce(higher, sizes)))
        if not self._windows:
            self.floor.set(minimum(reduce(minimum, sizes), self.floor))
            return
        count, size = self._sums.shapes[-1][-1], self.peak.type.size
        starts = [array + line.number * (count * size) for array in self._sums.between[:1]]
        places = [start + k * size for start in starts for k in range(count)]
        self._add_windows(len(self._windows) - 1, sizes, places)

    def finish(self) -> tuple[Value, Value]:
        for step in range(1, len(self._windows)):
            for line in self._sums.walk(self._ends, self._ends, step):
                self._add_windows(len(self._windows) - 1 - step, line.cells, line.results)
        return floored(self.peak), self.floor


class _Largest:
    """The largest magnitude in some lines, each weighted by its place along every axis."""

    def __init__(self, full: Type, along: Array, others: Sequence[Array]) -> None:
        self.value, self._along = Variable(full(0)), along.astype("f").tolist()
        self._others = stack(full.times(1), prod(map(len, others)))
        for number, factors in enumerate(product(*others)):
            self._others[number] = float(prod(factors))

    def take(self, cells: list[Value], number: Value | int) -> None:
        pairs = list(zip(cells, self._along, strict=True))
        peaks = [peak(c for c, own in pairs if own == w) * w for w in sorted(set(self._along))]
        factor = self.value.type(self._others[number])
        self.value.set(higher(self.value, reduce(higher, peaks) * factor))


def _gauge(matrix: Matrix) -> Array:
    """One over each point's size for taps of unit noise, in a few steps to spare products."""
    return np.asarray(2 ** (np.round(-np.log2(np.square(matrix.dense).sum(1))) / 2))


class _Judge:
    """Estimates a tile's error, and marks its suspects."""

    def __init__(
        self, args: Fields, frame: Pointer, lines: _Lines, matrices: Sequence[Matrix], final: Final
    ) -> None:
        full, scalar = lines.full, lines.full.times(1)
        self._lines, self._promise, self._results = lines, final.promise, prod(lines.shapes[-1])
        *others, along = (abs(matrix.dense).max(0) for matrix in matrices)
        self._largest, self.seen = _Largest(full, along, others), Variable(full(0))
        self._errors = [full(args.errors[k].view(F64).to(scalar)) for k in (0, 1)]
        self._all_marks = resolve(args.marks, frame)
        self._all_marks[0] = 0

    def take(self, line: _Line) -> None:
        self._largest.take(line.cells, line.number)

    def decide(self, first: Pointer, number: Value) -> None:
        top, floor = (self._lines.extra(first, 0, k).load(self._lines.full) for k in (0, 1))
        # The detour through a larger number makes it overflow wherever a result may.
        by_points = self._largest.value * _HEADROOM * (self._errors[0] * (1 / _HEADROOM))
        verdict = Verdict.on(higher(abs(by_points), abs(top * self._errors[1])), self._promise)
        self._largest.value.set(0)
        is_open = verdict.suspects(floor)
        self.verdict = verdict._replace(need=select(is_open, verdict.need, 0))
        self._is_open = is_open.bits().differs(0)
        self._marks = Marks.at(self._all_marks, number, self._results)
        self._marks.lanes.store(Marks.kind(self._results)(0))
        with when(self._is_open):
            self._all_marks[0] = 1
            self._marks.need.store(self.verdict.need)
            self.seen.add(verdict.need)

    def mark(self, line: _Line, results: list[Value]) -> None:
        with when(self._is_open):
            for k, result in enumerate(results):
                place = k * (self._results // len(results)) + line.number
                self._marks.lanes[place] = self.verdict.suspects(result).bits().to(I16)


@kernel
def transform(
    arguments: Pointer,
    frame: Pointer,
    *,
    scalar: Type,
    matrices: tuple[Matrix, ...],
    windows: tuple[int, ...] | None = None,
    gauged: bool = False,
    final: Final | None = None,
) -> None:
    """With `windows` it also writes peaks and floors: of cells, or of taps if there are none. If
    those are `gauged`, the peak covers their points too. A `final` transform reads both bounds,
    leaves `Marks`, and applies the epilogue."""
    args, full, rank = TRANSFORM.read(arguments), vector(scalar), len(matrices)
    ends = args.source, 1 - args.source
    source, out = (resolve(args.ends + 8 * REF_WORDS * end, frame) for end in ends)
    news, olds = ([m.dense.shape[side] for m in matrices] for side in (0, 1))
    lines = _Lines(full, olds, news, [[args.strides[4 * e + a] for a in range(rank)] for e in ends])
    bounds = None if windows is None else _Bounds(full, olds, windows)
    judge = final and _Judge(args, frame, lines, matrices, final)
    at_points = None
    if gauged:
        along, *others = map(_gauge, matrices)
        at_points = _Largest(full, along, others)
    channels = resolve(args.channels, frame)
    for t in loop(args.tile_count):
        tile = args.tiles + t * (8 * (2 + len(windows or ())))
        for v in loop(args.vector_count):
            first, last = (
                start + (tile[end] + args.vectors[3 * v + end])
                for start, end in zip((source, out), ends, strict=True)
            )
            if bounds:
                bounds.begin(tile + 16)
            for step in range(rank):
                for line in lines.walk(first, last, step):
                    if not step and (taker := bounds or judge):
                        taker.take(line)
                    if judge and rank == 1:
                        judge.decide(first, t * args.vector_count + v)
                    results = matrices[rank - 1 - step].times(line.cells)
                    if at_points and step == rank - 1:
                        at_points.take(results, line.number)
                    if judge and final and step == rank - 1:
                        judge.mark(line, results)
                        sums = list(map(judge.verdict.result, results))
                        rows = channels + args.vectors[3 * v + 2]
                        results = _finished(final, sums, line.results, rows, args.row_bytes)
                    for cell, result in zip(line.results, results, strict=True):
                        cell.store(result)
                if judge and not step and rank > 1:
                    judge.decide(first, t * args.vector_count + v)
            if bounds and at_points:
                bounds.peak.set(higher(bounds.peak, abs(at_points.value)))
                at_points.value.set(0)
            for k, bound in enumerate(bounds.finish() if bounds else ()):
                lines.extra(last, 1, k).store(bound)
    if judge:
        report_non_finite(judge.seen, frame, mended=True)


def _finished(
    final: Final, sums: list[Value], cells: list[Pointer], rows: Pointer, row_bytes: Value
) -> list[Value]:
    totals, full = [Variable(each) for each in sums], sums[0].type
    epilogue.finish(
        final.epilogue,
        totals,
        lambda row: [(rows + row * row_bytes).load(full)] * len(cells),
        lambda: [cell.load(full) for cell in cells],
        adds=BOOL(final.epilogue.residual),
    )
    return [total.get() for total in totals]
