"""One axis as Winograd tiles.

Every axis becomes small dense kernels of stride 1. A stride, or a kernel longer than the
transform, splits the taps into *pieces* that count as further source channels. The phases of a
transposed stride count as further target channels. A dilation spaces out the cells of a tile.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from convgrad.cpu import phases
from convgrad.cpu.boxes import Spread
from convgrad.cpu.problem import Array, Axis
from convgrad.cpu.winograd.matrices import Transforms, transforms


def decline(axis: Axis) -> str | None:
    if not phases.can_merge(axis):
        return "an axis has a dilated input together with a stride or a dilated kernel"
    if axis.taps > 1 and axis.stride > 1 and axis.dilation > 1:
        return "an axis has both a stride and a dilation"
    return None


def dense_taps(axis: Axis) -> int:
    """The length of the axis's kernels once strides are split off."""
    return -(-axis.taps // (axis.stride * axis.spacing))


class Tiling(NamedTuple):
    axis: Axis
    results: int
    taps: int

    @property
    def products(self) -> int:
        return self.results + self.taps - 1

    @property
    def matrices(self) -> Transforms:
        return transforms(self.results, self.taps)

    @property
    def gap(self) -> int:
        """Positions from one result of a tile to the next; that many tiles interleave."""
        return self.axis.dilation if self.products > 1 else 1

    @property
    def unit(self) -> int:
        return self.results * self.gap

    @property
    def positions(self) -> int:
        return self.axis.target if self.axis.spacing == 1 else phases.merge(self.axis).positions

    @property
    def pieces(self) -> list[int]:
        """The first tap of each piece, counted within a phase."""
        stride, taps = self.axis.stride, -(-self.axis.taps // self.axis.spacing)
        starts = range(0, taps, stride * self.taps)
        return [start + i for start in starts for i in range(min(stride, taps - start))]

    @property
    def source(self) -> Spread:
        axis = self.axis
        origin = -(axis.before // axis.spacing)
        if axis.taps == 1:
            return Spread((origin,), axis.stride, 1, 0)
        last = self.pieces[-1] + (self.taps - 1) * axis.stride
        return Spread((origin,), 1, axis.stride, last * axis.dilation)

    @property
    def target(self) -> Spread:
        """All phases side by side, as in the array."""
        period = self.axis.spacing
        return Spread((self.axis.before % period - (period - 1),), 1, period, period - 1)

    def tile_count(self, positions: int) -> int:
        whole, rest = divmod(positions, self.unit)
        return whole * self.gap + min(rest, self.gap)

    def tile_starts(self, positions: int) -> Array:
        group, member = np.divmod(np.arange(self.tile_count(positions)), self.gap)
        return np.asarray(group * self.unit + member)

    def weight_taps(self, phase: int) -> Array:
        """The kernel's tap for each (piece, tap of the transform); past the end there is none."""
        steps = np.add.outer(self.pieces, np.arange(self.taps) * self.axis.stride)
        return np.asarray(steps * self.axis.spacing + (self.axis.spacing - 1 - phase))
