"""Choosing the multiply-add tile's shape, and filling in its tables."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from convgrad.cpu.kernels.tile import TILE, Shape, tile
from convgrad.cpu.problem import Array
from convgrad.cpu.program import Op, Program, Ref
from convgrad.jit import host
from convgrad.jit.values import F32, F64, Type

_MOST_ROWS = 9  # each row takes a general register for its address
_LATENCY = 4


def scalar_of(dtype: np.dtype[Any]) -> Type:
    return F32 if dtype.itemsize == 4 else F64


def lanes_of(dtype: np.dtype[Any]) -> int:
    return host().vector_bytes // dtype.itemsize


def heights(columns: int) -> tuple[int, int]:
    """The tallest tile whose sums and factors fit in registers, and a short one for ends."""
    tall = min((host().registers - columns - 1) // columns, _MOST_ROWS)
    return tall, 4 if tall > 4 else tall - 1


def _step_cycles(height: int, columns: int, load: float) -> float:
    return max(height * columns / 2, (height * load + columns + 0.5) / 2, _LATENCY)


@functools.lru_cache(maxsize=4096)
def _cover(rows: int, tall: int, short: int, columns: int) -> tuple[int, int]:
    options = [(max(-(-(rows - n * short) // tall), 0), n) for n in range(4)]
    return min(
        options,
        key=lambda n: (
            n[0] * _step_cycles(tall, columns, 1) + n[1] * _step_cycles(short, columns, 1)
        ),
    )


def cycles(rows: int, columns: int, depth: float, load: float = 1) -> float:
    """The time for one panel. `load` is the cost of a load of x, above 1 if it is unaligned."""
    tall, short = heights(columns)
    return sum(
        count * (depth * _step_cycles(height, columns, load) + height * (columns + 1) + 8)
        for count, height in zip(_cover(rows, tall, short, columns), (tall, short), strict=True)
    )


def best_columns(needed: int, load: float = 1) -> int:
    """How many vectors or numbers wide a panel should be, to cover `needed` of them soonest."""

    def cost(columns: int) -> tuple[float, int]:
        tall = heights(columns)[0]
        return -(-needed // columns) * _step_cycles(tall, columns, load) / tall, -tall

    return min(range(1, host().registers // 16 + 3), key=cost)


def outer_sum(*offsets: Array) -> Array:
    """Every sum of one entry from each array, in row-major order."""
    total = offsets[0]
    for offset in offsets[1:]:
        total = np.add.outer(total, offset).ravel()
    return total


def runs(total: int, most: int) -> Iterator[tuple[int, int]]:
    """(first, count) for equal runs of `most` or less; one empty run if there is nothing."""
    count = max(-(-total // most), 1)
    for i in range(count):
        yield total * i // count, total * (i + 1) // count - total * i // count


class Rows:
    """A tile's two row tables, filled up to whole tiles by repeating the last row."""

    def __init__(self, program: Program, shape: Shape, x: Array, out: Array) -> None:
        self.program, self.shape = program, shape
        tall, short = shape.heights
        tiles = _cover(len(x), tall, short, shape.columns)
        # Copies of a row must share its tile, or they would each add to the output.
        spare = tiles[0] * tall + tiles[1] * short - len(x)
        assert spare < (short if tiles[1] else tall)
        picks = np.minimum(np.arange(len(x) + spare + tall), len(x) - 1)
        self._fields: dict[str, Any] = {
            "rows": program.table(x[picks]),
            "out_rows": program.table(out[picks]),
            "tiles": tiles,
        }

    def multiply(self, x: Ref, y: Ref, out: Ref, **fields: Any) -> Op:
        arguments = TILE.pack(x=x.words, y=y.words, out=out.words, **self._fields, **fields)
        return self.program.op(self.program.link(tile, shape=self.shape), arguments)
