"""One axis as Winograd tiles.

Every axis becomes small dense kernels of stride 1. A stride, or a kernel longer than the
transform, splits the taps into *pieces* that count as further source channels. The phases of a
transposed stride count as further target channels. A dilation spaces out the cells of a tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from convgrad.cache import Remembered
from convgrad.cpu.conv.winograd.matrices import Transforms, products_for, transforms
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.boxes import Spread
from convgrad.cpu.parts.problem import Axis
from convgrad.cpu.runtime.sizes import Size, pieces, smaller
from convgrad.geometry import Array


def decline(axis: Axis) -> str | None:
    if not phases.can_merge(axis):
        return "an axis has a dilated input together with a stride or a dilated kernel"
    if axis.taps > 1 and axis.stride > 1 and axis.dilation > 1:
        return "an axis has both a stride and a dilation"
    return None


def dense_taps(axis: Axis) -> int:
    """The length of the axis's kernels once strides are split off."""
    return -(-axis.taps // (axis.stride * axis.spacing))


@dataclass(frozen=True)
class Tiling:
    """F(results, taps) along an axis that has no sizes. F(1, 1) changes nothing."""

    axis: Axis
    results: int = 1
    taps: int = 1

    @Remembered
    def cells(self) -> int:
        return self.results + self.taps - 1

    @Remembered
    def products(self) -> int:
        return products_for(self.cells)

    @Remembered
    def matrices(self) -> Transforms:
        return transforms(self.results, self.taps)

    @Remembered
    def gap(self) -> int:
        """Positions from one result of a tile to the next; that many tiles interleave."""
        return self.axis.dilation if self.products > 1 else 1

    @Remembered
    def unit(self) -> int:
        return self.results * self.gap

    @Remembered
    def pieces(self) -> list[int]:
        """The first tap of each piece, counted within a phase."""
        stride, taps = self.axis.stride, -(-self.axis.taps // self.axis.spacing)
        starts = range(0, taps, stride * self.taps)
        return [start + i for start in starts for i in range(min(stride, taps - start))]

    @Remembered
    def source(self) -> Spread:
        axis = self.axis
        if axis.taps == 1:
            return Spread((0,), axis.stride, 1, 0)
        last = self.pieces[-1] + (self.taps - 1) * axis.stride
        return Spread((0,), 1, axis.stride, last * axis.dilation)

    @Remembered
    def target(self) -> Spread:
        """All phases side by side, as in the array."""
        period = self.axis.spacing
        return Spread((1 - period,), 1, period, period - 1)

    def tile_count(self, positions: Size) -> Size:
        if self.gap == 1:
            return pieces(positions, self.results)
        return positions // self.unit * self.gap + smaller(positions % self.unit, self.gap)

    def tile_start(self, number: Size) -> Size:
        return number // self.gap * self.unit + number % self.gap

    @Remembered
    def full_share(self) -> float:
        """The share of the phases in which a piece has all its taps."""
        lasts = (self.weight_taps(phase)[0, -1] for phase in range(self.axis.spacing))
        return float(np.mean([last < self.axis.taps for last in lasts]))

    @Remembered
    def full_pieces(self) -> float:
        """The share of the longest phase's pieces that have all their taps, and so have a floor."""
        return max(
            float(np.mean(self.weight_taps(self.axis.spacing - 1)[:, -1] < self.axis.taps)), 0.1
        )

    def weight_taps(self, phase: int) -> Array:
        """The kernel's tap for each (piece, tap of the transform); past the end there is none."""
        steps = np.add.outer(self.pieces, np.arange(self.taps) * self.axis.stride)
        return np.asarray(steps * self.axis.spacing + (self.axis.spacing - 1 - phase))


class Tilings(tuple[Tiling, ...]):
    """One for the batch, and one for each axis of space."""

    @Remembered
    def changed(self) -> list[Tiling]:
        return [tiling for tiling in self if tiling.products > 1]

    @Remembered
    def is_long(self) -> bool:
        """Whether some axis has its points on the circle."""
        return any(tiling.products > tiling.cells for tiling in self)

    @Remembered
    def points(self) -> int:
        return prod(tiling.products for tiling in self)

    @Remembered
    def results(self) -> int:
        return prod(tiling.results for tiling in self)

    @Remembered
    def pieces(self) -> int:
        return prod(len(tiling.pieces) for tiling in self)

    @Remembered
    def phases(self) -> int:
        return prod(tiling.axis.spacing for tiling in self)

    def tile_count(self, box: Sequence[Size]) -> Size:
        return prod(map(Tiling.tile_count, self, box))

    def strides(self, field: str, pitch: Size) -> list[Size]:
        """Row-major strides over a tile's `products` or `taps`."""
        sizes = [getattr(tiling, field) for tiling in self.changed]
        return [prod(sizes[a + 1 :]) * pitch for a in range(len(sizes))]
