"""The entry-by-entry route: how a pass is cut up, what it costs, and running it.

Arrays are (batch, channel, *space) and weights (out, in, *kernel), whatever their strides.
"""

import functools
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.model.machine import Machine
from convgrad.cpu.parts.problem import scalar_of
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.sizes import even, pieces, round_up
from convgrad.cpu.sparse import programs
from convgrad.cpu.sparse.entries import Entries, padded
from convgrad.cpu.sparse.links import Link
from convgrad.cpu.sparse.products import SHAPE, Form
from convgrad.geometry import Array, Convolution

_BAND_BYTES = 256 << 10
_LARGEST_BAND_BYTES = 8 << 20  # a longer row is reached in place
_BLOCK_BYTES = 256
_TOTALS_BYTES = 8 << 20
_SHORTEST_SUM = 8192
_PART_CYCLES = 100_000
_MOST_CHUNKS = 256


def _machine() -> Machine:
    return hosts.current.get().machine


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
        (channels, own_lengths), (lanes, self.lengths) = sides if from_input else sides[::-1]
        most = _BLOCK_BYTES // dtype.itemsize
        widths = [n for n in range(most // 2, 2 * most) if lanes % n == 0 and groups == 1]
        self.width = min(widths, key=lambda n: (n % 8 > 0, abs(n - most)), default=lanes)
        self.blocks = lanes // self.width
        links = tuple(
            Link(w.kernel, w.stride, w.dilation, w.input_dilation, w.mode) for w in windows
        )
        real, taps = scalar_of(dtype), prod(link.taps for link in links)
        self.form = Form(real, links, from_input, correlate, "", groups, channels, self.width)
        self.table_size = groups * channels * taps * self.width
        self.table_bytes = round_up(self.table_size * dtype.itemsize, LINE)

        self.tile_strides = [0, dtype.itemsize] + [
            prod(self.lengths[axis + 1 :]) * groups * self.width * dtype.itemsize
            for axis in range(len(windows))
        ]
        rows, row_bytes = self.lengths[0], self.tile_strides[2]
        self.band_rows = even(rows, _BAND_BYTES // row_bytes)
        self.tile_bytes = round_up(self.band_rows * row_bytes, LINE)
        self.bands, self._own_rows = pieces(rows, self.band_rows), own_lengths[0]
        self._entry_rows = self.band_rows * own_lengths[0] // rows
        steps = (w.stride if from_input else w.input_dilation for w in windows)
        self._taps_met = taps / prod(steps)
        self._other_bytes = conv.batch * groups * lanes * prod(self.lengths) * dtype.itemsize

    def _product_cycles(self, count: int, access: str) -> float:
        machine, entries = _machine(), count * self.blocks
        taps = entries * self._taps_met
        vectors, rest = divmod(self.width, machine.lanes(self.dtype))
        bill = {"entry": entries, "entry tap": taps}
        if access == "scalars":
            bill["entry scalar"] = taps * self.width
        else:
            bill["entry vector"] = taps * (vectors + rest.bit_count())
        # In place, a result is first filled with its bias, which is no quicker than unpacking.
        if access == "packed" or (access == "scalars" and not self.correlate):
            bill["band byte"] = self._other_bytes
        elif not self.correlate:
            bill["copied byte"] = self._other_bytes
        return float(machine.cycles(bill))

    def _access(self, count: int, adjacent_channels: bool, adjacent_cells: bool) -> str:
        if adjacent_channels:
            return "vectors"
        if adjacent_cells and self.tile_bytes <= _LARGEST_BAND_BYTES:
            return min(("packed", "scalars"), key=lambda way: self._product_cycles(count, way))
        return "scalars"

    def cycles(self, count: int, others: int | None = None) -> float:
        """The estimate for `count` entries, and `others` if the other side is sparse too."""
        axes = self.conv.data_axes
        access = self._access(count, axes[1] == len(axes) - 1 or others is not None, True)
        bill = {"sorted entry": count + (others or 0), "entry": (others or 0) * self.blocks}
        bill |= {"table weight": self.blocks * self.table_size, "sparse call": 1}
        return float(_machine().cycles(bill)) + self._product_cycles(count, access)

    def _access_to(self, other: Array | Entries, count: int) -> str:
        if isinstance(other, Entries):
            return "entries"
        adjacent_channels = other.strides[1] == other.itemsize or other.shape[1] == 1
        if not self.correlate:  # the bias is then written cell after cell
            adjacent_channels &= np.moveaxis(other[0], 0, -1).flags.c_contiguous
        return self._access(count, adjacent_channels, other[0, 0].flags.c_contiguous)

    def run(
        self,
        entries: Entries,
        other: Array | Entries,
        examples: range,
        weights: Array,
        bias: Array | None = None,
    ) -> None:
        """Write `other`, from one weight and a contiguous `bias`; or write gradients.

        `weights` are (number, out, in, *kernel). A lone gradient is the sum of the `examples`,
        which are all that a dense `other` holds.
        """
        windows, form = self.conv.windows, self.form
        words = entries.sorted(self._entry_rows).words  # bad coordinates are refused first
        access, strides = self._access_to(other, len(entries)), []
        if isinstance(other, Entries):
            other = other.sorted(self.band_rows).words
        else:
            strides = list(other.strides)
        if access == "vectors" and not self.correlate:
            # NumPy leaves the stride of an axis of length 1 arbitrary.
            strides[-1] = other.shape[1] * other.itemsize
        elif access == "scalars" and not self.correlate:
            np.moveaxis(other, 1, -1)[...] = bias
        shape = SHAPE.pack(
            first=examples.start,
            bands=self.bands,
            band_rows=self.band_rows,
            strides=padded(strides),
            tile_strides=padded(self.tile_strides),
            lengths=padded(self.lengths),
            sizes=padded([w.size for w in windows]),
            befores=padded([w.before for w in windows]),
            padded=padded([w.padded_size for w in windows]),
            row_cells=prod(self.lengths[1:]),
            tile_bytes=self.tile_bytes if access in ("packed", "entries") else 0,
            longest_sum=max(_SHORTEST_SUM, 16 * form.groups * form.channels),
        )
        share = len(examples) / self.conv.batch
        cycles = int(share * self._product_cycles(len(entries), access))
        parts = len(weights) if len(weights) > 1 else self._parts(len(entries), len(examples))
        work = len(examples), parts, len(weights), weights.strides[0], cycles
        sizes = tuple(shape), (*work, self._own_rows, windows[0].after)
        layer = programs.Product(
            form._replace(access=access), self.blocks, self.table_bytes, weights.strides[1:]
        )
        programs.run(programs.multiply, layer, sizes, words, other, weights, bias)

    def _parts(self, count: int, examples: int) -> int:
        """Not by the access that is used, since that follows from an operand's strides."""
        cycles = int(self._product_cycles(count, "packed")) * examples // self.conv.batch
        most = min(cycles // _PART_CYCLES, examples * self.bands, _MOST_CHUNKS // self.blocks)
        if self.correlate:  # each part has tables to clear and add up, which it must pay for
            most = min(most, min(_TOTALS_BYTES, cycles // 8) // (self.blocks * self.table_bytes))
        return max(most, 1)


scheme_for = functools.lru_cache(maxsize=64)(Scheme)
