"""A sparse operand: its entries as given, sorted into buckets, or written out a tile at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import scalar_of
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.sparse import programs, sorting
from convgrad.geometry import Array
from convgrad.jit import Kernel
from convgrad.jit.values import I32, I64, Type

_WORD = np.dtype(np.int64)
_BUCKETS_A_BAND = 3
_MOST_BUCKETS = 1 << 18


def padded(words: Sequence[int]) -> list[int]:
    """One word for each axis that a kernel's record has room for."""
    return [*words, *[0] * (sorting.AXES - len(words))]


def _words(numbers: Sequence[int] | Array) -> Array:
    words = empty((len(numbers),), _WORD)
    words[:] = numbers
    return words


class Sorted(NamedTuple):
    """`words` is a `sorting.SORTED` record, which points into the other two."""

    words: Array
    starts: Array
    records: Array


class Entries:
    """Coordinates and values in any order. Entries in the same place add up.

    The methods that run kernels need axes (batch, channel, *space) and float32 or float64 values.
    """

    def __init__(
        self, name: str, shape: Sequence[int], coords: Sequence[Array], values: Array
    ) -> None:
        if len(coords) != len(shape) or any(c.shape != (values.size,) for c in (*coords, values)):
            raise ValueError(
                f"{name} must have {len(shape)} coordinate arrays of its values' shape "
                f"{values.shape}, but they have shapes {[c.shape for c in coords]}"
            )
        if any(c.dtype.kind not in "iu" for c in coords):
            kinds = ", ".join(str(c.dtype) for c in coords)
            raise TypeError(f"{name} must have integer coordinates, not {kinds}")
        index = np.int32 if all(c.dtype == np.int32 for c in coords) else np.int64
        self.name, self.shape = name, tuple(shape)
        self.coords: list[Array] = [np.ascontiguousarray(c, index) for c in coords]
        self.values = np.ascontiguousarray(values)
        self.dtype = values.dtype
        self._index = I32 if index is np.int32 else I64
        self._sorted: Sorted | None = None
        self._bounds: Array | None = None

    def __len__(self) -> int:
        return len(self.values)

    def transpose(self, axes: Sequence[int]) -> Entries:
        other = self.with_values(self.values)
        other.shape = tuple(self.shape[axis] for axis in axes)
        other.coords = [self.coords[axis] for axis in axes]
        return other

    def with_values(self, values: Array) -> Entries:
        """The same places with other values, one for each."""
        other = object.__new__(Entries)
        vars(other).update(vars(self), _sorted=None, _bounds=None)
        other.values, other.dtype = np.ascontiguousarray(values), values.dtype
        return other

    def check(self) -> None:
        """Refuse coordinates outside the shape. Kernels do this for themselves."""
        for column, size in zip(self.coords, self.shape, strict=True):
            for at in (column.min(), column.max()) if len(self) else ():
                if not 0 <= at < size:
                    raise ValueError(
                        f"{self.name} has an entry at index {at} along an axis of length {size}; "
                        f"its coordinates or shape were changed after it was built"
                    )

    def to_array(self) -> Array:
        """The whole operand, for one that is small."""
        try:
            places = np.ravel_multi_index(tuple(self.coords), self.shape)
        except ValueError:
            self.check()
            raise
        array = np.zeros(self.shape, self.dtype)
        np.add.at(array.reshape(-1), places, self.values)
        return array

    def _raw(self) -> Array:
        coords, sizes = padded([column.ctypes.data for column in self.coords]), padded(self.shape)
        return _words(sorting.RAW.pack(coords=coords, sizes=sizes, values=self.values.ctypes.data))

    def sorted(self, rows: int) -> Sorted:
        """The entries by example and row. The first call says how many rows are read at a time.

        The sort is stable, so threads do not affect it.
        """
        if self._sorted is None:
            self._sorted = self._sort(rows)
        return self._sorted

    def _sort(self, band_rows: int) -> Sorted:
        batch, _, rows, *_ = self.shape
        least = max(band_rows // _BUCKETS_A_BAND, batch * rows // _MOST_BUCKETS, 1)
        shift = least.bit_length() - 1
        buckets = ((rows - 1) >> shift) + 1
        starts = empty((batch * buckets + 1,), _WORD)
        records = empty((len(self) * (8 + self.dtype.itemsize),), np.dtype(np.uint8))
        bits = [(size - 1).bit_length() for size in self.shape[1:]]
        table = sorting.SORTED.pack(
            records=records.ctypes.data,
            starts=starts.ctypes.data,
            buckets=buckets,
            shift=shift,
            fields=padded([0, *accumulate(bits)]),
        )
        words, layer = _words(table), (self._index, scalar_of(self.dtype), len(self.shape))
        if programs.run(programs.sort, layer, ((len(self), batch * buckets),), self._raw(), words):
            self.check()
            raise ValueError(f"the coordinates of {self.name} changed while they were being read")
        return Sorted(words, starts, records)

    def write(self, tile: Array, first: int, low: int = 0) -> None:
        """Fill `tile`, a block of memory, with the examples from `first` and rows from `low`."""
        whole = tile.shape[2] == self.shape[2]
        whole &= max(tile.nbytes, self.shape[0]) <= sorting.LARGEST_SPREAD
        if not (whole and self._sorted is None and self._spread(tile, first)):
            self.write_rows(tile, first, low)

    def write_rows(self, tile: Array, first: int, low: int) -> None:
        """The same for a tile with any strides."""
        tile.fill(0)
        job = (first, len(tile), low, low + tile.shape[2], *padded(tile.strides))
        self._write(sorting.gather, len(tile), job, self.sorted(tile.shape[2]).words, tile)

    def _write(
        self, kernel: Kernel, most: int, job: tuple[int, ...], *arrays: Array, **options: Type
    ) -> bool:
        """Run a kernel in `most` parts or fewer. Its record is their number, and then `job`."""
        tile = arrays[1]
        layer = kernel, (("real", scalar_of(self.dtype)), ("axes", tile.ndim), *options.items())
        work = most, tile.nbytes, len(self) * tile.size // prod(self.shape)
        return programs.run(programs.write_out, layer, (work, job), *arrays)

    def _spread(self, tile: Array, first: int) -> bool:
        """Try to do without sorting: entries usually come one example after another."""
        batch, examples = self.shape[0], len(tile)
        if self._bounds is None:
            # Out of order, these are arbitrary runs that still cover every entry once.
            found = self.coords[0].searchsorted(np.arange(1, batch, dtype=self.coords[0].dtype))
            self._bounds = _words(np.maximum.accumulate(np.concatenate([[0], found, [len(self)]])))
            # A stray entry must be found before the tile that it belongs to is used.
            if examples < batch and (self.coords[0][1:] < self.coords[0][:-1]).any():
                return False
        example_bytes = tile.nbytes // examples
        interleaved = tile.strides[0] != example_bytes
        parts, ahead = (1, examples) if interleaved else (examples, 1)
        job = (first, examples, example_bytes, ahead, *padded(tile.strides))
        arrays = self._raw(), tile, self._bounds[first:]
        return any(
            not self._write(sorting.spread, most, job, *arrays, index=self._index)
            for most in dict.fromkeys((parts, 1))
        )
