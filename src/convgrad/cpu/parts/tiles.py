"""Choosing the multiply-add tile's shape, and filling in its arguments."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convgrad.cpu.kernels.tile import MOST_FETCHING, MOST_ROWS, TILE, Shape, tile
from convgrad.cpu.model.machine import Machine
from convgrad.cpu.runtime.program import Program, Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size, larger, pieces, where

_LATENCY, _OTHER_TILE = 4, 0.125


def heights(machine: Machine, columns: int) -> tuple[int, int]:
    """The tallest tile whose sums and factors fit in registers, and a short one for ends."""
    tall = min((machine.target.registers - columns - 1) // columns, MOST_ROWS)
    return tall, 4 if tall > 4 else tall - 1


def _step_cycles(height: int, columns: int, load: float = 1) -> float:
    return max(height * columns / 2, (height * load + columns + 0.5) / 2, _LATENCY)


def _cover(rows: Size, tall: int, short: int, columns: int) -> tuple[Size, Size]:
    """How many tall and short tiles cover the rows soonest."""
    most = 1 + (2 * _step_cycles(short, columns) < _step_cycles(tall, columns))
    shorts = pieces(rows % tall, short)
    too_many = shorts > most
    return rows // tall + too_many, where(too_many, 0, shorts)


def cover(rows: Size, shape: Shape) -> tuple[Size, Size]:
    """The same, but two short tiles may also stand in for a tall one and an end."""
    (tall, short), columns = shape.heights, shape.sums
    talls, shorts = _cover(rows, tall, short, columns)
    is_better = _step_cycles(short, columns) < _step_cycles(tall, columns)
    swaps = is_better & (talls > 0) & (shorts == 1) & (tall + rows % tall <= 2 * short)
    return talls - swaps, shorts + swaps


def cycles(machine: Machine, rows: Size, columns: int, depth: Size, load: float = 1) -> Size:
    """The time for one panel. `load` is the cost of a load of x, above 1 if it is unaligned."""
    tall, short = heights(machine, columns)
    return sum(
        count * (depth * _step_cycles(height, columns, load) + (height * (columns + 1) + 8))
        for count, height in zip(_cover(rows, tall, short, columns), (tall, short), strict=True)
    )


def best_columns(machine: Machine, needed: int, load: float = 1, narrows: bool = False) -> int:
    """How many vectors or numbers wide a panel should be, to cover `needed` of them soonest.

    If it `narrows`, the last panel has a tile of its own width.
    """

    def a_row(columns: int) -> float:
        tall = heights(machine, columns)[0]
        return _step_cycles(tall, columns, load) / tall

    def cost(columns: int) -> tuple[float, int]:
        whole, rest = divmod(needed, columns)
        last = (
            min(a_row(rest) + _OTHER_TILE, a_row(columns)) if narrows and rest else a_row(columns)
        )
        return whole * a_row(columns) + last * bool(rest), -columns

    return min(range(1, machine.target.registers // 16 + 3), key=cost)


class Rows:
    """A tile's rows: the outer sum of `tables` of (x, out) offsets, in row-major order.

    Copies of the last row fill up the last tile. In another, they would add to its output again.
    """

    def __init__(self, program: Program, shape: Shape, tables: Sequence[Table]) -> None:
        self.program, self.shape = program, shape
        tall, short = shape.heights
        rows = prod(table.length for table in tables)
        self._tiles = cover(rows, shape)
        length = (self._tiles[0] + 1) * tall + self._tiles[1] * short
        self._address = program.outer(*tables, length=length).address

    def multiply(
        self, x: Ref, y: Ref, out: Ref, depth: Table, most: int, adds: bool, **fields: Any
    ) -> Step:
        """The products over `depth`, of which a register sums at most `most`."""
        assert most <= MOST_FETCHING
        runs = pieces(depth.length, most)
        words = TILE.pack(
            x=x.words,
            y=y.words,
            out=out.words,
            rows=self._address,
            tiles=self._tiles,
            depth=depth.address,
            depth_count=depth.length,
            run=pieces(depth.length, larger(runs, 1)),
            runs=larger(runs, 1) if self.shape.y_packed else runs,  # an empty sum has an epilogue
            adds=int(adds),
            **fields,
        )
        return self.program.step(tile, words, shape=self.shape)
