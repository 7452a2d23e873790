"""Settling an output's results where witnesses could not, by ever dearer means.

1. A window of zeros gives zero, and one that holds a NaN gives NaN.
2. The box is transformed again in float64, without the cells that are far larger than most of the
   open results read. That is repeated while it settles more than direct sums would in its time.
3. What is left is summed directly.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from convgrad.cpu.conv.fft.kept import Kept
from convgrad.cpu.conv.fft.measures import Measures, peak_of
from convgrad.cpu.conv.fft.steps import DATA, RANK, TAPS, boxes, clear, kernels
from convgrad.cpu.guard.noise import Promise, Verdict, higher, is_finite
from convgrad.cpu.guard.witness import Reading
from convgrad.cpu.runtime.driver import (
    FRAME,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    resolve,
)
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, repeat, set_bits, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import BOOL, F64, Pointer, Type, Value, Variable, minimum, select, stack

RESCUE = Record(
    f"needs:{REF_WORDS} reach:{REF_WORDS} cells* taps* wide:6 sums:{REF_WORDS} "
    f"results:{REF_WORDS} inverse:2 terms worth"
)
"""`cells` and `taps` are the arguments of `to_spectra` and `taps_to_spectra` for single terms.
`wide` are the steps that add a term to the spectrum at `sums` in float64, which `inverse` takes to
`results`. A round of them takes as long as direct sums for so many vectors as it is `worth`."""

_INFINITY = float("inf")
_ROWS, _LONGEST_SUM = 8, 512
# Cells are kept up to this many times the typical peak of an open window, by the bytes of a result.
_SLACK = {4: 2.0**16, 8: 2.0**3}


class _Rescue:
    """`needs` has, for each result that is still open, the sum of magnitudes that would settle it.
    `reach` has the peak of each result's window."""

    def __init__(self, kept: Kept, output: Value, frame: Pointer, scalar: Type) -> None:
        self.kept, self.scalar, self.full = kept, scalar, vector(scalar)
        self.args, self.size = RESCUE.read(kept.args.rescue), kept.data.bytes
        self.needs, self.reach = (resolve(ref, frame) for ref in (self.args.needs, self.args.reach))
        self.results, self.frame = resolve(kept.data.box, frame), copied(frame)
        FRAME.read(self.frame).index[TARGET_BLOCK] = output

    def vectors(self) -> Iterator[Value]:
        return loop(self.size, step=self.full.size)

    def terms(self) -> Iterator[None]:
        for term in loop(self.args.terms):
            FRAME.read(self.frame).index[SOURCE_BLOCK] = term
            yield

    def runs(self) -> Iterator[tuple[Pointer, Fields, Pointer, Fields]]:
        """Each term's cells, with a box of zeros after them, and its taps."""
        data, taps = DATA.read(self.args.cells), TAPS.read(self.args.taps)
        cells = resolve(data.box, self.frame)
        for _ in self.terms():
            for _, first, run in kernels(taps, self.frame):
                with when(reduce(minimum, [run.counts[a] for a in range(RANK)]) > 0):
                    for _, own, _ in boxes(data, self.frame):
                        clear(cells, data.filled & -self.full.size, 2 * self.size, self.full)
                        call(data.move[0], data.move[1], own)
                    yield cells, taps, first, run

    def find_reach(self) -> None:
        """Windows double in width along each axis until they are the kernel's."""
        full = self.full
        clear(self.reach, 0, self.size, full)
        for cells, taps, _, run in self.runs():
            start = Variable(0)
            for a in loop(RANK):
                start.add(run.cells[a] * taps.cell_strides[a])
                width, count = Variable(1), run.counts[a]
                for _ in repeat(lambda: width < count):  # noqa: B023
                    more = minimum(width, count - width)
                    ahead = cells + more * taps.cell_steps[a] * taps.cell_strides[a]
                    for at in self.vectors():
                        both = abs((cells + at).load(full)), abs((ahead + at).load(full))
                        (cells + at).store(higher(*both))
                    width.add(more)
            for at in self.vectors():
                own = abs((cells + (start + at)).load(full))
                (self.reach + at).store(higher((self.reach + at).load(full), own))

    def begin(self, verdict: Verdict, factor: Value) -> None:
        full, trusted = self.full, is_finite(verdict.need)
        clear(self.needs, 0, self.size, full)
        for at, kept, _ in self.kept.vectors():
            suspects = verdict.suspects((self.results + at).load(full) * factor) & kept
            (self.needs + at).store(select(suspects, select(trusted, verdict.need, _INFINITY), 0))
        for at in self.vectors():
            reach, need = (self.reach + at).load(full), (self.needs + at).load(full)
            result = verdict.result((self.results + at).load(full) * factor)
            is_plain = (reach.equals(0) & trusted) | reach.differs(reach)
            (self.results + at).store(select(is_plain, reach, result))
            (self.needs + at).store(
                select(is_plain, 0, select(reach.equals(_INFINITY), reach, need))
            )

    def open_vectors(self) -> Iterator[tuple[Value, Value]]:
        for at in self.vectors():
            is_open = (self.needs + at).load(self.full) > 0
            with when(is_open.bits().differs(0)):
                yield at, is_open

    def count_open(self) -> Value:
        count = Variable(0)
        for _ in self.open_vectors():
            count.add(1)
        return count.get()

    def seek_witnesses(self) -> None:
        budget = Variable(self.size // self.scalar.size + 256)
        for at, kept, place in self.kept.vectors(lambda: budget > 0):
            needs = (self.needs + at).load(self.full)
            for lane in set_bits((kept & (needs > 0) & is_finite(needs)).bits()):
                need = self.needs + (at + lane * self.scalar.size)
                with when(self.kept.is_witnessed(place, lane, need.load(self.scalar), budget)):
                    need.store(self.scalar(0))

    def cut(self) -> Value:
        """Somewhat over the geometric mean of the open windows' peaks."""
        whole = Type(False, self.scalar.bits)
        total, count = Variable(F64.times(self.full.lanes)(0)), Variable(1)
        for at, is_open in self.open_vectors():
            reach = (self.reach + at).load(self.full)
            counts = is_open & is_finite(reach)
            total.add(select(counts, reach.view(whole).to(F64), 0))
            count.add(counts.bits().count_bits())
        mean = total.sum() / select(count > 1, count - 1, 1).to(F64)
        return mean.to(whole).view(self.scalar).to(F64) * _SLACK[self.scalar.size]

    def transform_again(self, promise: Promise) -> None:
        args, full, wide = self.args, self.full, F64.times(self.full.lanes)
        cut, times = self.cut(), F64.size // self.scalar.size
        resolve(DATA.read(Pointer.at(args.wide[1])).cut, self.frame).store(cut)
        for _ in self.terms():
            for step in loop(3):
                call(args.wide[2 * step], args.wide[2 * step + 1], self.frame)
        sums, results = (resolve(ref, self.frame) for ref in (args.sums, args.results))
        call(args.inverse[0], results, sums, args.inverse[1])
        factor = F64(2 * self.scalar.size) / self.size.to(F64)
        top = peak_of(results, self.size * times, vector(F64)) * factor
        verdict = Verdict.on(wide(Measures.load(sums + self.size * times, F64).size(top)), promise)
        least = full(float(np.finfo(f"f{self.scalar.size}").tiny))
        for at, is_open in self.open_vectors():
            new, old = (results + at * times).load(wide) * factor, (self.needs + at).load(full)
            need = select(
                verdict.suspects(new), higher(abs(verdict.need.to(self.scalar)), least), 0
            )
            is_better = is_open & ((self.reach + at).load(full).to(F64) < wide(cut)) & (need < old)
            (self.needs + at).store(select(is_better, need, old))
            new = verdict.result(new).to(self.scalar)
            (self.results + at).store(select(is_better, new, (self.results + at).load(full)))

    def sum_directly(self, reading: Reading) -> None:
        """The list of open vectors takes the place of `reach`."""
        full, listed, count = self.full, self.reach, Variable(0)
        for at, is_open in self.open_vectors():
            (self.results + at).store(select(is_open, 0, (self.results + at).load(full)))
            listed[count] = at
            count.add(1)
        for cells, taps, tap, run in self.runs():
            for first in loop(count, step=_ROWS):
                places = [listed[minimum(first + i, count - 1)] for i in range(_ROWS)]
                totals = stack(full, _ROWS)
                for i, at in enumerate(places):
                    totals[i] = (self.results + at).load(full)
                olds = [totals[i] for i in range(_ROWS)]
                for row, cell, length, steps in _stretches(taps, run, tap, cells):
                    starts, sums = [cell + at for at in places], [Variable(full(0)) for _ in places]
                    for k in loop(length):
                        weight = full(reading.formats[1].read(row + k * steps[0], self.scalar))
                        for start, total in zip(starts, sums, strict=True):
                            total.add((start + k * steps[1]).load(full) * weight)
                    for i, total in enumerate(sums):
                        totals[i] += total
                for i, (at, old) in enumerate(zip(places, olds, strict=True)):
                    (self.results + at).store(
                        select((self.needs + at).load(full) > 0, totals[i], old)
                    )


def _stretches(
    taps: Fields, run: Fields, tap: Pointer, cell: Pointer, a: int = 0
) -> Iterator[tuple[Pointer, Pointer, Value, tuple[Value, Value]]]:
    """A run's taps in rows that are short enough to be summed in a register."""
    cell += run.cells[a] * taps.cell_strides[a]
    steps, count = (taps.tap_strides[a], taps.cell_steps[a] * taps.cell_strides[a]), run.counts[a]
    for i in loop(count, step=_LONGEST_SUM if a == RANK - 1 else 1):
        moved = tap + i * steps[0], cell + i * steps[1]
        if a == RANK - 1:
            yield *moved, minimum(count - i, _LONGEST_SUM), steps
        else:
            yield from _stretches(taps, run, *moved, a + 1)


@kernel
def rescue(
    arguments: Pointer,
    frame: Pointer,
    output: Value,
    size: Pointer,
    *,
    scalar: Type,
    reading: Reading,
    promise: Promise,
) -> None:
    """Leave an output's final sums in the box. `size` points at the `Verdict`'s size."""
    self = _Rescue(Kept(arguments, frame, output, scalar, reading), output, frame, scalar)
    self.find_reach()
    self.begin(Verdict.on(self.full(size.load(scalar)), promise), self.kept.factor)
    left, pays = Variable(-1), Variable(BOOL(1))
    for _ in repeat(pays.get):
        before = left.get()
        with when(before > 0):
            self.transform_again(promise)
        self.seek_witnesses()
        left.set(self.count_open())
        worth = self.args.worth
        pays.set((left > worth) & ((before < 0) | (2 * (before - left) > worth)))
    with when(left > 0):
        self.sum_directly(reading)
