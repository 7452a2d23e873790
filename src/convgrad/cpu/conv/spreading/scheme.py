"""The boxes and blocks of a pass that spreads, and what it costs.

Along an axis, source cell j and tap k, counted from the last, go to cell `j * spacing + k *
dilation` of the target's box. Only a *window* of that box is complete, and is written out.
"""

from math import prod
from typing import NamedTuple

from convgrad.cpu.model.machine import Bill, spill, total
from convgrad.cpu.parts import tiles, traffic
from convgrad.cpu.parts.boxes import Spread, row_pitch
from convgrad.cpu.parts.problem import Axis, Work
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    even,
    larger,
    pieces,
    real,
    smaller,
    where,
    whole,
)

_COLUMNS, _PRODUCTS_BYTES, _MOST_BYTES = 1024, 96 << 10, 2 << 20
_MOST_TERMS = 4096  # that are added to one cell, one after another
_LONG_CYCLES = 300_000
CELL = Spread((0,), 1, 1, 0)


class Stretch(NamedTuple):
    """A box along one axis."""

    axis: Axis
    first: Size  # source cell of the first box
    step: Size  # source cells from one box to the next
    cells: Size
    window: Size

    @classmethod
    def all_of(cls, axis: Axis) -> "Stretch":
        return cls(axis, 0, axis.source, axis.source, axis.target)

    @classmethod
    def part_of(cls, axis: Axis, step: Size) -> "Stretch":
        halo = pieces(axis.reach, axis.spacing)
        return cls(axis, -(axis.before // axis.spacing), step, step + halo, step * axis.spacing)

    @property
    def skip(self) -> Size:
        """Where the window starts, from the first cell that is spread to."""
        return self.axis.reach - self.axis.before - self.first * self.axis.spacing

    @property
    def extent(self) -> Size:
        reached = (self.cells - 1) * self.axis.spacing + (self.axis.reach + 1)
        return larger(-self.skip, 0) + larger(reached, self.skip + self.window)


class Scheme:
    """A box has some examples, or else a part of one along its first axis."""

    def __init__(self, work: Work) -> None:
        self.work, problem, machine = work, work.problem, work.machine
        most, vector = max(_COLUMNS // problem.taps, 1), work.vector
        unit = vector if problem.targets >= vector and 8 * most >= vector else 1
        self.targets = min(even(problem.targets, min(most, 48), unit), problem.targets)
        self.columns = tiles.best_columns(machine, pieces(self.targets * problem.taps, vector))
        self.width, self.heights = self.columns * vector, tiles.heights(machine, self.columns)
        self.panels = pieces(self.targets * problem.taps, self.width)
        self.pitch = row_pitch(self.panels * self.width * work.item)
        self.cell_bytes = [row_pitch(n * work.item) for n in (problem.sources, self.targets)]
        is_dense = problem.axes[-1].dilation == 1 and self.cell_bytes[1] == self.targets * work.item
        self.joined = problem.axes[-1].taps if is_dense else 1
        """How many taps have their targets side by side in the box."""
        self._fit()

    def _bytes(self, space: list[Stretch]) -> Size:
        cells = prod(real(s.cells) for s in space), prod(real(s.extent) for s in space)
        return cells[0] * self.cell_bytes[0] + cells[1] * self.cell_bytes[1]

    def _fit(self) -> None:
        (batch, axis, *_), tall = self.work.problem.all_axes, self.heights[0]
        entire, *others = map(Stretch.all_of, self.work.problem.axes)
        one, two = (self._bytes([Stretch.part_of(axis, n), *others]) for n in (1, 2))
        budget = clipped(6 * one, self.work.machine.room * 0.5, _MOST_BYTES * 0.5)
        step = whole(larger(budget - one, 0.0) / (two - one)) + 1
        part = Stretch.part_of(axis, even(pieces(axis.target, axis.spacing), step))
        size = self._bytes([entire, *others])
        first = (where(size <= budget, a, b) for a, b in zip(entire[1:], part[1:], strict=True))
        space = [Stretch(axis, *first), *others]
        # Enough examples for the weight to be worth a sweep, and else many boxes.
        wanted = larger(48 / prod(real(s.cells) for s in space), batch.source / 16)
        examples = even(batch.source, whole(smaller(wanted, budget / size)))
        self.box = [Stretch(batch, 0, examples, examples, examples), *space]
        self.cells = whole(prod(real(s.cells) for s in self.box))
        most = clipped(_PRODUCTS_BYTES // self.pitch // tall, 1, 8) * tall
        self.rows = even(self.cells, most, tall)
        """The cells that are multiplied at a time."""
        terms = prod(real(smaller(s.cells, s.axis.taps)) for s in space)
        scratch = self._bytes(self.box) + real(self.rows) * (self.pitch + self.cell_bytes[0])
        self.fits = (scratch <= _MOST_BYTES) & (terms <= _MOST_TERMS)

    def bill(self) -> Bill:
        work, problem, machine = self.work, self.work.problem, self.work.machine
        blocks = problem.blocks((1, self.targets, problem.sources))
        chunks = prod(real(pieces(s.axis.target, s.window)) for s in self.box) * blocks
        turns, cells = real(pieces(self.cells, self.rows)), real(self.cells)
        weights = self.panels * self.width * problem.sources * work.item
        vectors, rest = divmod(self.joined * self.targets, work.vector)
        adds = problem.taps // self.joined * (vectors + rest.bit_count() + 0.5)
        a_turn = {
            "step": 2,
            "channels": self.panels
            * tiles.cycles(machine, self.rows, self.columns, problem.sources),
            "far weight": weights * machine.past_core(weights),
        }
        spreads = [CELL] * len(self.box)
        sources, windows = [s.cells for s in self.box], [s.window for s in self.box]
        a_box = total(
            (turns, a_turn),
            (cells, {"spread vector": adds}),
            (self._bytes(self.box), {"cleared byte": 0.5}),
            (1, traffic.bill(work, True, "channels", spreads, sources, (1, problem.sources))),
            (1, traffic.bill(work, False, "channels", spreads, windows, (1, self.targets))),
            (1, {"step": 4}),
        )
        # Other ways can cut their work finer, so a long time in few chunks counts against this one.
        chunks *= 1 + spill(machine.cycles(a_box), _LONG_CYCLES) / chunks
        return total((chunks, a_box), (blocks * weights / work.item, {"weight": not work.packed}))
