"""The dense route: write the entries out a tile at a time, and convolve the tiles.

A tile is a run of examples or, where one example is too large, a run of its output rows.
Arrays are (batch, channel, *space), laid out in memory as the convolution declares.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.sparse.entries import Entries
from convgrad.geometry import Array, Convolution, Window

TILE_BYTES = 16 << 20


class Tile(NamedTuple):
    """`conv` is the tile's own convolution. `cells` has the input row behind each of its input's
    rows, or -1 for zeros; it is None where the tile has whole examples.
    """

    conv: Convolution
    examples: slice
    rows: slice
    cells: Array | None

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return empty(shape, dtype).transpose(self.conv.data_axes)

    def output(self, data: Array | Entries) -> Array:
        """The tile's part of an array with the output's shape."""
        if not isinstance(data, Entries):
            return data[self.examples, :, self.rows]
        tile = self._new(self.conv.output_shape, data.dtype)
        data.write(tile, self.examples.start, self.rows.start)
        return tile

    def input(self, data: Array | Entries) -> Array:
        """The tile's part of an array with the input's shape."""
        if self.cells is None and not isinstance(data, Entries):
            return data[self.examples]
        tile = self._new(self.conv.input_shape, data.dtype)
        if self.cells is None:
            assert isinstance(data, Entries)
            data.write(tile, self.examples.start)
            return tile
        tile[:, :, self.cells < 0] = 0
        for here, there in _runs(self.cells):
            if isinstance(data, Entries):
                data.write_rows(tile[:, :, here], self.examples.start, there.start)
            else:
                tile[:, :, here] = data[self.examples, :, there]
        return tile

    def add_to_input(self, target: Array, tile: Array) -> None:
        """The transpose of `input`, for a tile of rows."""
        assert self.cells is not None
        for here, there in _runs(self.cells):
            target[self.examples, :, there] += tile[:, :, here]


def _runs(cells: Array) -> Iterator[tuple[slice, slice]]:
    """Evenly spaced rows of a tile, with the consecutive input rows that they show."""
    places = np.flatnonzero(cells >= 0)
    for run in np.split(places, np.flatnonzero(np.diff(cells[places]) != 1) + 1):
        if len(run):
            first, step = int(cells[run[0]]), int(run[1] - run[0]) if len(run) > 1 else 1
            yield slice(run[0], run[-1] + 1, step), slice(first, first + len(run))


def _cells(window: Window, start: int, count: int) -> Array:
    """The input row at each of `count` places of the padded input, or -1."""
    place, size = np.arange(start, start + count) - window.before, window.size
    if window.mode == "zeros":
        cell, rest = np.divmod(place, window.input_dilation)
        return np.where((rest == 0) & (cell >= 0) & (cell < size), cell, -1)
    if window.mode == "replicate":
        return place.clip(0, size - 1)
    period = {"circular": size, "reflect": max(2 * size - 2, 1), "symmetric": 2 * size}[window.mode]
    turn = place % period
    return np.where(turn < size, turn, period - turn - (window.mode == "symmetric"))


def even_runs(total: int, most: int) -> Iterator[range]:
    """As few runs as hold at most `most` each (but at least one), all but the last equal."""
    size = -(-total // -(-total // max(1, most)))
    return (range(first, min(first + size, total)) for first in range(0, total, size))


def cut(conv: Convolution, examples: range, example_bytes: int) -> Iterator[Tile]:
    """Tiles that cover `examples`, each of which takes `example_bytes` when written out."""
    window, *others = conv.windows
    for run in even_runs(len(examples), TILE_BYTES // example_bytes):
        some = slice(examples.start + run.start, examples.start + run.stop)
        if example_bytes <= TILE_BYTES:
            yield Tile(replace(conv, batch=len(run)), some, slice(0, window.output_size), None)
            continue
        # Fewer rows than the kernel spans would mostly repeat their neighbours' input.
        most = max(window.output_size * TILE_BYTES // example_bytes, window.extent // window.stride)
        for rows in even_runs(window.output_size, most):
            size = (len(rows) - 1) * window.stride + window.extent
            inner = Window(size, window.kernel, window.stride, window.dilation)
            yield Tile(
                replace(conv, batch=1, windows=(inner, *others)),
                some,
                slice(rows.start, rows.stop),
                _cells(window, rows.start * window.stride, size),
            )


def example_bytes(*operands: Array | Entries) -> int:
    """The memory that one example of each sparse operand takes when written out."""
    return sum(prod(a.shape[1:]) * a.dtype.itemsize for a in operands if isinstance(a, Entries))
