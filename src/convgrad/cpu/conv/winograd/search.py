"""The search for witnesses, for a whole vector of target channels at a time.

Sparse data, such as a gradient after max pooling, leaves a suspect in most vectors, and each takes
dozens of terms. So the magnitudes of the weights are gathered once for all the cells of a box.
"""

from collections.abc import Sequence

from convgrad.cpu.guard.witness import Reading, Witnesses
from convgrad.cpu.kernels.copy import first_lanes
from convgrad.cpu.kernels.formats import Format
from convgrad.jit.control import loop, repeat, when
from convgrad.jit.machine import add_product_now
from convgrad.jit.values import (
    BOOL,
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

_CHAINS, _KEPT_BYTES = 4, 32 << 10
_FAR = 64  # Sums that all grow so many times too slowly lie beside an outlier.


def run_for(channels: int) -> int:
    return 32 if channels % 32 == 0 or channels > 100 else 16


class Strided:
    """Reads vectors of cells that are `step` bytes apart. Lanes past `count` repeat the last."""

    def __init__(self, step: Value, count: Value, form: Format, kind: Type) -> None:
        self._form, self._kind = form, kind
        self._is_adjacent = step.equals(form.size) & (count >= kind.lanes)
        self._offsets = [minimum(count - 1, lane) * step for lane in range(kind.lanes)]

    def read(self, first: Pointer) -> Value:
        value, read, kind = Variable(self._kind(0)), self._form.read, self._kind
        with when(self._is_adjacent):
            value.set(read(first, kind))
        with when(~self._is_adjacent):
            value.set(concatenate([read(first + at, kind.times(1)) for at in self._offsets]))
        return value.get()


class Search:
    """In a kernel. A *run* is some source channels at one tap.

    It keeps the weights of the first runs, and of the latest one beyond those.
    """

    def __init__(self, witnesses: Witnesses, reading: Reading, full: Type) -> None:
        self._witnesses, self._formats, self._full = witnesses, reading.formats, full
        self._run = reading.run
        self._slots = _KEPT_BYTES // (self._run * full.size)
        self._weights, self._tags = stack(full, self._slots * self._run), stack(I64, self._slots)
        self._cells = stack(full.times(1), self._run)
        self.runs = (witnesses.args.channels + (self._run - 1)) // self._run * witnesses.args.count
        """In one result."""

    def begin(self, phase: Value, channel: Value, lanes: Value) -> None:
        """For the results of so many target channels, from this one on."""
        step = self._witnesses.args.weight_steps[0]
        self._phase, self._weight = phase, self._witnesses.weight + channel * step
        self._targets = Strided(step, lanes, self._formats[1], self._full)
        for slot in loop(self._slots):
            self._tags[slot] = -1

    def _fetch(self, source: Pointer, count: Value) -> Value:
        """Leave the magnitudes of a run's cells on the stack. The result is 0 if they all are."""
        step, read = self._witnesses.args.source_step, self._formats[0].read
        kind, seen = self._full.times(self._run), Variable(0)
        is_adjacent, is_whole = step.equals(self._formats[0].size), count.equals(self._run)
        first_few = first_lanes(count, self._run)
        for fits, mask in ((is_whole, None), (~is_whole, first_few)):
            with when(is_adjacent & fits):
                self._cells.store(cells := abs(read(source, kind, mask)))
                seen.set(cells.differs(0).bits())
        with when(~is_adjacent):
            self._cells.store(kind(0))
            for k in loop(count):
                self._cells[k] = cell = abs(read(source + k * step, kind.times(1)))
                seen.set(seen | cell.view(Type(False, kind.bits)).to(I64))
        return seen.get()

    def _add(
        self, total: Variable, source: Pointer, weight: Pointer, count: Value, tag: Value
    ) -> None:
        args, full, run = self._witnesses.args, self._full, self._run
        slot = minimum(tag, self._slots - 1)
        is_new = self._tags[slot].differs(tag)
        with when((self._fetch(source, count) | select(is_new, 0, 1)).differs(0)):
            rows = self._weights + slot * (run * full.size)
            with when(is_new):
                self._tags[slot] = tag
                for k in loop(run):
                    row = weight + minimum(k, count - 1) * args.weight_steps[1]
                    rows[k] = abs(self._targets.read(row))
            sums = [Variable(full(0)) for _ in range(_CHAINS)]
            for first in loop(run, step=2 * _CHAINS):  # Unrolled, it would shuffle for each cell.
                for n, chain in enumerate(sums * 2):
                    add_product_now(chain, full(self._cells[first + n]), rows[first + n])
            total.add((sums[0] + sums[1]) + (sums[2] + sums[3]))

    def lacking(
        self, place: Sequence[Value], need: Value, suspects: Value, budget: Variable
    ) -> Value:
        """Those of the suspects at an example and position, as bits, that may lack their `need`.

        It gives up if a sum grows too slowly for an eighth of the terms, or all far too slowly.
        Each run is taken from the `budget`.
        """
        args, full, run = self._witnesses.args, self._full, self._run
        pace = need * (full(1) / full(self.runs.to(full.times(1))))
        impatient = budget - maximum(self.runs >> 3, 3)
        total, due, left = Variable(full(0)), Variable(full(0)), Variable(suspects)
        first, number, tag, hopes = Variable(0), Variable(0), Variable(0), Variable(BOOL(1))
        for _ in repeat(lambda: left.differs(0) & (first < args.channels) & hopes):
            source, offset, inside = self._witnesses.term(place, self._phase, number)
            with when(inside):
                source += first * args.source_step
                weight = self._weight + (offset + first * args.weight_steps[1])
                self._add(total, source, weight, minimum(args.channels - first, run), tag)
                left.set(left & (~(total > need)).bits())
                budget.add(-1)
                due.add(pace)
                lags = (left & (~(total * 2 > due)).bits()).differs(0) & (budget <= impatient)
                is_lost = ((total * _FAR > due) | total.equals(0)).bits().equals(0)
                hopes.set(~(lags | is_lost) & (budget > 0))
            is_last = (number + 1).equals(args.count)
            number.set(select(is_last, 0, number + 1))
            first.add(select(is_last, run, 0))
            tag.add(1)
        return left.get()
