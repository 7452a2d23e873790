"""A sparse operand: its entries as given, sorted into buckets, or written out a tile at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.parts.problem import Array
from convgrad.cpu.parts.tiles import scalar_of
from convgrad.cpu.runtime.memory import empty
from convgrad.cpu.sparse import sorting
from convgrad.cpu.sparse.launch import launch
from convgrad.jit.values import I32, I64

_ENTRIES_A_PART = 8192
_BUCKETS_A_BAND = 3
_MOST_BUCKETS = 1 << 18


def padded(words: Sequence[int]) -> list[int]:
    """One word for each axis that a kernel's record has room for."""
    return [*words, *[0] * (sorting.AXES - len(words))]


def _parts(tile: Array) -> int:
    return max(1, min(len(tile), costs.CHUNKS, tile.size // (8 * _ENTRIES_A_PART)))


def _target(tile: Array, first: int) -> dict[str, Any]:
    strides = padded(tile.strides)
    return {"first": first, "target": tile.ctypes.data, "strides": strides, "examples": len(tile)}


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

    def _refuse(self) -> NoReturn:
        self.check()
        raise ValueError(f"the coordinates of {self.name} changed while they were being read")

    def _raw(self) -> dict[str, Any]:
        return {
            "coords": padded([column.ctypes.data for column in self.coords]),
            "sizes": padded(self.shape),
            "values": self.values.ctypes.data,
        }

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
        total = batch * buckets
        parts = max(1, min(costs.CORES, len(self) // max(total, _ENTRIES_A_PART)))
        cursors, ends = np.zeros((2, parts, total), np.int64)
        starts = np.zeros(total + 1, np.int64)
        records = empty((len(self) * (8 + self.dtype.itemsize),), np.dtype(np.uint8))
        bits = [(size - 1).bit_length() for size in self.shape[1:]]
        table: dict[str, Any] = {
            "records": records.ctypes.data,
            "starts": starts.ctypes.data,
            "buckets": buckets,
            "shift": shift,
            "fields": padded([0, *accumulate(bits)]),
        }
        job = sorting.SORT.pack(
            **self._raw(),
            **table,
            count=len(self),
            parts=parts,
            cursors=cursors.ctypes.data,
            ends=ends.ctypes.data,
            table_bytes=8 * total,
        )
        if launch(sorting.count.address(index=self._index), job, parts):
            self._refuse()
        ends[...] = cursors.T.cumsum().reshape(total, parts).T
        np.subtract(ends, cursors, out=cursors)
        starts[1:] = ends[-1]
        real, axes = scalar_of(self.dtype), len(self.shape)
        if launch(sorting.place.address(index=self._index, real=real, axes=axes), job, parts):
            self._refuse()
        return Sorted(np.array(sorting.SORTED.pack(**table), np.int64), starts, records)

    def write(self, tile: Array, first: int, low: int = 0) -> None:
        """Fill `tile`, a block of memory, with the examples from `first` and rows from `low`."""
        whole = tile.shape[2] == self.shape[2]
        whole &= max(tile.nbytes, self.shape[0]) <= sorting.LARGEST_SPREAD
        if not (whole and self._sorted is None and self._spread(tile, first)):
            self.write_rows(tile, first, low)

    def write_rows(self, tile: Array, first: int, low: int) -> None:
        """The same for a tile with any strides."""
        tile.fill(0)
        parts = _parts(tile)
        job = sorting.GATHER.pack(
            **_target(tile, first),
            sorted=self.sorted(tile.shape[2]).words.ctypes.data,
            low=low,
            high=low + tile.shape[2],
            parts=parts,
        )
        launch(sorting.gather.address(real=scalar_of(self.dtype), axes=tile.ndim), job, parts)

    def _spread(self, tile: Array, first: int) -> bool:
        """Try to do without sorting: entries usually come one example after another."""
        batch, examples, parts = self.shape[0], len(tile), _parts(tile)
        if self._bounds is None:
            # Out of order, these are arbitrary runs that still cover every entry once.
            found = self.coords[0].searchsorted(np.arange(1, batch, dtype=self.coords[0].dtype))
            self._bounds = np.maximum.accumulate(np.concatenate([[0], found, [len(self)]]))
            # A stray entry must be found before the tile that it belongs to is used.
            if examples < batch and (self.coords[0][1:] < self.coords[0][:-1]).any():
                return False
        example_bytes, ahead = tile.nbytes // examples, 1
        if tile.strides[0] != example_bytes:  # the examples are interleaved
            parts, ahead = 1, examples
        real = scalar_of(self.dtype)
        work = sorting.spread.address(index=self._index, real=real, axes=tile.ndim)
        job = {**_target(tile, first), **self._raw(), "ahead": ahead}
        job["bounds"] = self._bounds[first:].ctypes.data
        return any(
            not launch(work, sorting.SPREAD.pack(**job, example_bytes=example_bytes, parts=n), n)
            for n in dict.fromkeys((parts, 1))
        )
