"""When a direct convolution slides along an axis, in which shape, and what that costs.

With one column a tile has a load for each product, and sliding saves most of them.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.kernels.slide import SLIDE, Sliding, slide
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts.boxes import Spread
from convgrad.cpu.parts.phases import Pattern
from convgrad.cpu.parts.problem import Work, scalar_of
from convgrad.cpu.runtime.program import Program, Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size, cheapest, even, larger, pieces, smaller, where

_LONGEST_WINDOW, _MOST_RESULTS, _MOST_LINES, _POSITIONS = 7, 14, 6, 4
_LATENCY, _NEVER = 4.5, 1e300

SUMMED_POSITIONS = 512
"""The most positions that a register sums for a weight gradient."""

Line = tuple[Size, Size, Size]
"""A count of cells along an axis, and their pitches in two operands."""


def can_slide(pattern: Pattern, spread: Spread) -> bool:
    """Whether neighbouring results share cells that lie evenly in one piece."""
    steps = np.concatenate([np.diff(phase.offsets) for phase in pattern.phases])
    is_even = len(spread.origins) == 1 and len(steps) > 0 and bool((steps == 1).all())
    return is_even and pattern.advance <= 2 and len(pattern.phases) <= 2


def _cycles(shape: Sliding, height: int, lines: Size, length: Size, load: float) -> Size:
    """For one tile, whose depth is so many `lines` of this `length`."""

    def a_window(window: int) -> float:
        cells = (height - 1) * shape.paces[0] + (window - 1) * shape.paces[1] + 1
        loads = shape.lines * cells * load + window + 2
        return max(shape.lines * height * window / 2, loads / 2, _LATENCY * window) + 1

    a_line = length // shape.window * a_window(shape.window) + length % shape.window * a_window(1)
    return lines * a_line + (1.5 * shape.lines * height + 10)


def _step(
    program: Program,
    shape: Sliding,
    refs: Sequence[Ref],
    lines: Sequence[Table],
    along: Line,
    runs: Size,
    **fields: Any,
) -> Step:
    """The depth is a line of cells `along` the axis from each of the (x, y) offsets in `lines`."""
    (length, *pitches), window = along, shape.window
    rest = length % window
    for name, cells in (
        ("windows", program.progression(length // window, *(window * p for p in pitches))),
        (
            "singles",
            program.tabulate(rest, lambda i: [(length - rest + i) * p for p in pitches], 2),
        ),
    ):
        table = program.outer(*lines, cells)
        fields[name] = table.address, table.length, pieces(table.length, runs)
    x, y, out = (ref.words for ref in refs)
    return program.step(slide, SLIDE.pack(x=x, y=y, out=out, runs=runs, **fields), shape=shape)


class Results(NamedTuple):
    """Sliding over results, with a few taps in registers. It cannot add to what is there."""

    shape: Sliding
    taps: int
    unit: int = 1  # cells from one sum to the next; a whole vector if it lies along the axis

    @classmethod
    def of(cls, work: Work, taps: int, pace: int, tile: Shape | None = None) -> "Results":
        """It takes the place of a `tile`, whose loads of y and whose epilogue it keeps."""
        windows = range(_LONGEST_WINDOW, 3, -1) if taps > _LONGEST_WINDOW else [max(taps, 1)]
        window = min(windows, key=lambda n: taps // n + taps % n)
        heights = min(work.machine.target.registers - window - 1, _MOST_RESULTS), 7, 4, 2, 1
        shape = Sliding(scalar_of(work.dtype), 1, heights, window, (pace, 1), taps % window > 0)
        if tile:
            shape = shape._replace(y_vector=tile.y_vector, epilogue=tile.epilogue)
        return cls(shape, taps)

    def _costs(self, count: Size, lines: Size, load: float) -> list[Size]:
        """At each height, for `count` results in a line. The last tile overlaps the one before."""

        def cost(height: int) -> Size:
            cycles, cells = _cycles(self.shape, height, lines, self.taps, load), height * self.unit
            return where(larger(count, self.unit) < cells, _NEVER, pieces(count, cells) * cycles)

        return list(map(cost, self.shape.heights))

    def cycles(self, count: Size, lines: Size, load: float) -> Size:
        return reduce(smaller, self._costs(count, lines, load))

    def step(
        self,
        program: Program,
        refs: Sequence[Ref],
        rows: Sequence[Table | Line],
        lines: Table,
        tap_bytes: int,
        **fields: Any,
    ) -> Step:
        """`rows` has the (x, out) offsets along each axis, and a `Line` for the one that slides.
        `lines` has the (x, y) offsets at which lines of taps begin."""
        count, *pitches = next(row for row in rows if not isinstance(row, Table))
        kind = cheapest(self._costs(count, lines.length, 1))
        cells = sum(h * self.unit * (kind == k) for k, h in enumerate(self.shape.heights))

        def start(i: Size) -> list[Size]:
            return [smaller(i * cells, larger(count - cells, 0)) * pitch for pitch in pitches]

        starts = program.tabulate(pieces(count, cells), start, 2)
        tiles = program.outer(*(row if isinstance(row, Table) else starts for row in rows))
        along = self.taps, pitches[0] * self.unit // self.shape.paces[0], tap_bytes
        fields |= {"starts": tiles.address, "tiles": tiles.length, "height": kind}
        return _step(
            program,
            self.shape,
            refs,
            [lines],
            along,
            1,
            pitches=(*along[1:], pitches[1] * self.unit),
            **fields,
        )


class Taps(NamedTuple):
    """Sliding over the taps of a weight gradient, with a few positions in registers."""

    shape: Sliding

    @classmethod
    def of(cls, work: Work, lines: int, taps: int, pace: int, masked: bool) -> "Taps | None":
        """For so many `lines` of taps, if one fits in the registers."""
        most = min((work.machine.target.registers - _POSITIONS - 1) // taps, _MOST_LINES)
        if not most:
            return None
        scalar, each = scalar_of(work.dtype), even(lines, most)
        return cls(Sliding(scalar, each, (taps,), _POSITIONS, (1, pace), True, masked=masked))

    def cycles(self, lines: int, others: Size, positions: Size, load: float) -> Size:
        a_tile = _cycles(self.shape, self.shape.heights[0], others, positions, load)
        return pieces(lines, self.shape.lines) * a_tile

    def step(
        self,
        program: Program,
        refs: Sequence[Ref],
        rows: Sequence[Table],
        tap_bytes: int,
        others: Sequence[Table],
        along: Line,
        **fields: Any,
    ) -> Step:
        """`rows` has the (x, out) offsets at which lines of taps begin. `along` has the (x, y)
        offsets of the positions along the axis, and `others` those along the others."""
        tiles = pieces(prod(table.length for table in rows), self.shape.lines)
        runs = pieces(prod(table.length for table in others) * along[0], SUMMED_POSITIONS)
        fields |= {
            "pitches": (along[1] // self.shape.paces[1], along[2], tap_bytes),
            "starts": program.outer(*rows, length=tiles * self.shape.lines).address,
            "tiles": tiles,
        }
        return _step(program, self.shape, refs, others, along, larger(runs, 1), adds=1, **fields)
