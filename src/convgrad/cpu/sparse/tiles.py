"""The dense route: write the entries out a tile at a time, and convolve the tiles.

A tile is a run of examples or, where one example is too large, a run of its output rows.
Arrays are (batch, channel, *space), laid out in memory as the convolution declares.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.sizes import even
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

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return empty(shape, dtype).transpose(self.conv.data_axes)

    def output(self, data: Array | Entries) -> Array:
        """The tile's part of an array with the output's shape."""
        if not isinstance(data, Entries):
            return data[self.examples, :, self.rows]
        tile = self.new(self.conv.output_shape, data.dtype)
        data.write(tile, self.examples.start, self.rows.start)
        return tile

    def input(self, data: Array | Entries) -> Array:
        """The tile's part of an array with the input's shape."""
        if self.cells is None and not isinstance(data, Entries):
            return data[self.examples]
        tile = self.new(self.conv.input_shape, data.dtype)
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


def _cells(window: Window, places: range) -> Array:
    """The input row that each place shows, or -1."""
    if window.mode != "zeros":
        copies = window.copies(places)
        return np.concatenate([first + step * np.arange(length) for first, length, step in copies])
    cell, rest = np.divmod(np.arange(places.start, places.stop), window.input_dilation)
    return np.where((rest == 0) & (cell >= 0) & (cell < window.size), cell, -1)


def even_runs(whole: range, most: int) -> Iterator[range]:
    """As few runs as hold at most `most` each (but at least one), all but the last equal."""
    size = even(len(whole), most)
    return (whole[first : first + size] for first in range(0, len(whole), size))


def cut(conv: Convolution, examples: range, *operands: Entries) -> Iterator[Tile]:
    """Tiles that cover `examples`, with room to write out the operands."""
    window, *others = conv.windows
    example_bytes = sum(prod(a.shape[1:]) * a.dtype.itemsize for a in operands)
    for run in even_runs(examples, TILE_BYTES // example_bytes):
        some = slice(run.start, run.stop)
        if example_bytes <= TILE_BYTES:
            yield Tile(replace(conv, batch=len(run)), some, slice(0, window.output_size), None)
            continue
        # Fewer rows than the kernel spans would mostly repeat their neighbours' input.
        most = max(window.output_size * TILE_BYTES // example_bytes, window.extent // window.stride)
        for rows in even_runs(range(window.output_size), most):
            places = window.span(rows)
            inner = Window(len(places), window.kernel, window.stride, window.dilation)
            part = replace(conv, batch=1, windows=(inner, *others))
            yield Tile(part, some, slice(rows.start, rows.stop), _cells(window, places))
