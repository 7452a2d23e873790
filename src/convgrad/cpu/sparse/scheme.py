"""The entry-by-entry route: how a pass is cut up, what it costs, and running it.

Arrays are (batch, channel, *space) and weights (out, in, *kernel), whatever their strides.
"""

from __future__ import annotations

import functools
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.parts.problem import Array
from convgrad.cpu.parts.tiles import scalar_of
from convgrad.cpu.runtime.memory import LINE, empty, round_up
from convgrad.cpu.sparse.entries import Entries, padded
from convgrad.cpu.sparse.launch import launch
from convgrad.cpu.sparse.links import Link
from convgrad.cpu.sparse.products import PRODUCTS, Form, products
from convgrad.cpu.sparse.tables import MOVE, move
from convgrad.geometry import Convolution, Window
from convgrad.jit import host

_BAND_BYTES = 256 << 10
_LARGEST_BAND_BYTES = 8 << 20  # a longer row is reached in place
_BLOCK_BYTES = 256
_TOTALS_BYTES = 8 << 20
_MOVED_BYTES = 128 << 10
_SHORTEST_SUM = 8192

# Cycles, fitted to benchmarks/sparse_input.py.
_SORT, _ENTRY, _TAP, _VECTOR, _SCALAR, _PACK, _TABLE = 14, 20, 3, 1.6, 6.0, 0.9, 1.5
_CALL = 200_000  # more Python than on the dense route


def _source_rows(window: Window, from_input: bool, low: Array, high: Array) -> Array:
    """For each band of the other side, the first and the end row of entries that may reach it."""
    reach, stride, spacing = window.extent - 1, window.stride, window.input_dilation
    if from_input:
        rows = window.size
        first, last = low * stride - window.before, (high - 1) * stride + reach - window.before
        folds = (first < 0) | (last >= rows)
        first, last = -(-first // spacing), last // spacing
    else:
        rows = window.output_size
        border = max(window.before, window.after) + 1
        folds = (low < border) | (high > window.size - border)
        first = -(-(low * spacing + window.before - reach) // stride)
        last = ((high - 1) * spacing + window.before) // stride
    spans = np.stack([first, last + 1], axis=1).clip(0, rows)
    if window.mode != "zeros":
        spans[folds] = 0, rows
    return spans


class Scheme:
    """One pass with entries on the input's side or on the output's."""

    def __init__(
        self, conv: Convolution, dtype: np.dtype[Any], from_input: bool, correlate: bool
    ) -> None:
        self.conv, self.dtype = conv, dtype
        self.from_input, self.correlate = from_input, correlate
        windows, groups = conv.windows, conv.groups
        sides = [
            (conv.in_channels // groups, [w.size for w in windows]),
            (conv.out_channels // groups, [w.output_size for w in windows]),
        ]
        (self.channels, own_lengths), (lanes, self.lengths) = sides if from_input else sides[::-1]
        most = _BLOCK_BYTES // dtype.itemsize
        widths = [n for n in range(most // 2, 2 * most) if lanes % n == 0 and groups == 1]
        self.width = min(widths, key=lambda n: (n % 8 > 0, abs(n - most)), default=lanes)
        self.blocks = lanes // self.width
        self.kernel = [w.kernel for w in windows]
        self.table_size = groups * self.channels * prod(self.kernel) * self.width
        self.table_bytes = round_up(self.table_size * dtype.itemsize, LINE)

        self.tile_strides = [0, dtype.itemsize] + [
            prod(self.lengths[axis + 1 :]) * groups * self.width * dtype.itemsize
            for axis in range(len(windows))
        ]
        rows, row_bytes = self.lengths[0], self.tile_strides[2]
        self.band_rows = -(-rows // -(-rows // max(1, _BAND_BYTES // row_bytes)))
        self.tile_bytes = round_up(self.band_rows * row_bytes, LINE)
        low = np.arange(0, rows, self.band_rows, dtype=np.int64)
        high = np.minimum(low + self.band_rows, rows)
        self.sources = _source_rows(windows[0], from_input, low, high)

        self._entry_rows = self.band_rows * own_lengths[0] // rows
        self._offsets: dict[tuple[int, ...], tuple[Array, bool]] = {}
        steps = (w.stride if from_input else w.input_dilation for w in windows)
        self._taps_met = prod(self.kernel) / prod(steps)
        self._other_size = conv.batch * groups * lanes * prod(self.lengths)

    def _product_cycles(self, count: int, access: str) -> float:
        lanes = host().vector_bytes // self.dtype.itemsize
        vectors = self.width // lanes + (self.width % lanes).bit_count()
        tap = _TAP + (self.width * _SCALAR if access == "scalars" else vectors * _VECTOR)
        cycles = count * self.blocks * (_ENTRY + self._taps_met * tap)
        # In place, a result is first filled with its bias, which is no quicker than unpacking.
        if access == "packed" or (access == "scalars" and not self.correlate):
            cycles += self._other_size * _PACK * self.dtype.itemsize / 4
        elif not self.correlate:
            cycles += self._other_size * self.dtype.itemsize * costs.MEMORY
        return cycles

    def _access(self, count: int, adjacent_channels: bool, adjacent_cells: bool) -> str:
        if adjacent_channels:
            return "vectors"
        if adjacent_cells and self.tile_bytes <= _LARGEST_BAND_BYTES:
            return min(("packed", "scalars"), key=lambda way: self._product_cycles(count, way))
        return "scalars"

    def seconds(self, count: int, others: int | None = None) -> float:
        """The estimated time for `count` entries, and `others` if the other side is sparse too."""
        axes = self.conv.data_axes
        access = self._access(count, axes[1] == len(axes) - 1 or others is not None, True)
        cycles = count * _SORT + self._product_cycles(count, access)
        cycles += (others or 0) * (_SORT + _ENTRY * self.blocks)
        chunks = self.conv.batch * len(self.sources) * self.blocks
        cycles += self.blocks * self.table_size * _TABLE
        return costs.elapsed(cycles, chunks) + _CALL * costs.CYCLE

    def _access_to(self, other: Array | Entries, count: int) -> str:
        if isinstance(other, Entries):
            return "entries"
        adjacent_channels = other.strides[1] == other.itemsize or other.shape[1] == 1
        if not self.correlate:  # the bias is then written cell after cell
            adjacent_channels &= np.moveaxis(other[0], 0, -1).flags.c_contiguous
        return self._access(count, adjacent_channels, other[0, 0].flags.c_contiguous)

    def _run(
        self,
        entries: Entries,
        other: Array | Entries,
        access: str,
        examples: range,
        parts: int,
        table: Array,
        bias: int = 0,
    ) -> None:
        windows = self.conv.windows
        links = tuple(
            Link(w.kernel, w.stride, w.dilation, w.input_dilation, w.mode) for w in windows
        )
        form = Form(
            scalar_of(self.dtype),
            links,
            self.from_input,
            self.correlate,
            access,
            self.conv.groups,
            self.channels,
            self.width,
        )
        if isinstance(other, Entries):
            address, strides = other.sorted(self.band_rows).words.ctypes.data, []
        else:
            address, strides = other.ctypes.data, list(other.strides)
            if access == "vectors" and not self.correlate:
                # NumPy leaves the stride of an axis of length 1 arbitrary.
                strides[-1] = other.shape[1] * other.itemsize
        tile_bytes = self.tile_bytes if access in ("packed", "entries") else 0
        job = PRODUCTS.pack(
            entries=entries.sorted(self._entry_rows).words.ctypes.data,
            first=examples.start,
            examples=len(examples),
            parts=parts,
            blocks=self.blocks,
            bands=len(self.sources),
            band_rows=self.band_rows,
            sources=self.sources.ctypes.data,
            other=address,
            strides=padded(strides),
            tile_strides=padded(self.tile_strides),
            lengths=padded(self.lengths),
            sizes=padded([w.size for w in windows]),
            befores=padded([w.before for w in windows]),
            padded=padded([w.padded_size for w in windows]),
            row_cells=prod(self.lengths[1:]),
            tile_bytes=tile_bytes,
            table=table.ctypes.data,
            table_bytes=self.table_bytes,
            bias=bias,
            longest_sum=max(_SHORTEST_SUM, 16 * self.conv.groups * self.channels),
        )
        scratch = tile_bytes + (self.table_bytes if self.correlate else 0)
        launch(products.address(form=form), job, parts * self.blocks, scratch)

    def _tables(self, count: int) -> Array:
        """Room for `count` sets of tables, on cache lines so that no vector straddles two."""
        size = count * self.blocks * self.table_bytes
        room = empty((size + LINE,), np.dtype(np.uint8))
        return room[-room.ctypes.data % LINE :][:size].reshape(count, -1)

    def _move(self, tables: Array, weights: Array, inward: bool) -> None:
        """Copy between tables and (number, out, in, *kernel) weights, summing surplus tables."""
        strides = weights.strides[1:]
        if (offsets := self._offsets.get(strides)) is None:
            group = strides[0] * (weights.shape[1] // self.conv.groups)
            steps = (group, strides[1 if self.from_input else 0], *strides[2:])
            places = np.indices(
                (self.conv.groups, self.channels, *self.kernel), np.int64, sparse=True
            )
            rows = sum(map(np.multiply, places, steps), np.zeros(1, np.int64)).ravel()
            offsets = rows, bool((np.diff(rows) == self.dtype.itemsize).all())
            self._offsets = {strides: offsets}
        rows, adjacent = offsets
        count = len(weights) * self.blocks
        parts = min(-(-costs.CHUNKS // count), 1 + tables.nbytes // count // _MOVED_BYTES)
        job = MOVE.pack(
            tables=tables.ctypes.data,
            table_bytes=self.table_bytes,
            terms=len(tables) // len(weights),
            blocks=self.blocks,
            rows=len(rows),
            parts=parts,
            weights=weights.ctypes.data,
            weight_bytes=weights.strides[0],
            offsets=rows.ctypes.data,
            step=strides[0 if self.from_input else 1],
        )
        real = scalar_of(self.dtype)
        work = move.address(real=real, width=self.width, inward=inward, adjacent_rows=adjacent)
        launch(work, job, count * parts)

    def _parts(self, count: int, examples: int) -> int:
        by_work = int(self._product_cycles(count, "vectors")) // (4 * costs.CHUNK_CYCLES)
        return max(1, min(by_work, examples * len(self.sources), -(-costs.CHUNKS // self.blocks)))

    def apply(self, entries: Entries, weight: Array, bias: Array, out: Array) -> None:
        """Write the forward pass or its transpose. `bias` is contiguous."""
        entries.sorted(self._entry_rows)  # bad coordinates are refused before anything is written
        table = self._tables(1)
        self._move(table, weight[None], inward=True)
        access = self._access_to(out, len(entries))
        if access == "scalars":
            np.moveaxis(out, 1, -1)[...] = bias
        parts = self._parts(len(entries), len(out))
        self._run(entries, out, access, range(len(out)), parts, table, bias.ctypes.data)

    def weight_gradient(
        self, entries: Entries, other: Array | Entries, examples: range, out: Array
    ) -> None:
        """Write the examples' sum to `out[0]`, or each example's own if `out` has room for all.

        A dense `other` holds just these examples.
        """
        parts = len(out)
        if parts < len(examples) or len(examples) == 1:
            # Each part has tables to clear and add up, which its products must pay for.
            size = self.blocks * self.table_bytes
            paid = int(self._product_cycles(len(entries), "vectors")) // (2 * size)
            room = max(1, min(_TOTALS_BYTES // size, max(paid, costs.CORES // self.blocks)))
            parts = min(self._parts(len(entries), len(examples)), room)
        totals = self._tables(parts)
        self._run(entries, other, self._access_to(other, len(entries)), examples, parts, totals)
        self._move(totals, out, inward=False)


scheme_for = functools.lru_cache(maxsize=64)(Scheme)
