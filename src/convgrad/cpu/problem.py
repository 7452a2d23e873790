"""The one form in which every CPU algorithm sees a pass.

A `Problem` maps a *source* to a *target* through a weight. The forward pass is the problem of the
convolution itself and the input gradient is its transpose, so an algorithm writes two things:

    apply       target[n, t, o]  = sum over s, k of  weight[t, s, k] * source[n, s, cell(o, k)]
    correlate   weight[t, s, k]  = sum over n, o of  target[n, t, o] * source[n, s, cell(o, k)]

where, along each axis, cell(o, k) = (o * stride + k * dilation - before) / spacing if that is whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convgrad.geometry import Convolution

Array = NDArray[Any]


class Axis(NamedTuple):
    """One spatial axis. Cells outside the source are given by `mode`."""

    source: int = 1
    target: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spacing: int = 1
    before: int = 0
    mode: str = "zeros"

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    def transposed(self) -> Axis:
        """The axis of the input gradient, with zero padding; its taps run backwards."""
        return Axis(
            self.target,
            self.source,
            self.taps,
            self.spacing,
            self.dilation,
            self.stride,
            self.reach - self.before,
        )


@dataclass(frozen=True)
class Problem:
    """Sizes only. `sources` and `targets` count the channels of one group."""

    batch: int
    groups: int
    sources: int
    targets: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, conv: Convolution) -> Problem:
        axes = tuple(
            Axis(
                w.size,
                w.output_size,
                w.kernel,
                w.stride,
                w.dilation,
                w.input_dilation,
                w.before,
                w.mode,
            )
            for w in conv.windows
        )
        groups = conv.groups
        return cls(
            conv.batch, groups, conv.in_channels // groups, conv.out_channels // groups, axes
        )

    def transposed(self) -> Problem:
        axes = tuple(axis.transposed() for axis in self.axes)
        return Problem(self.batch, self.groups, self.targets, self.sources, axes)

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @property
    def source_cells(self) -> int:
        return self.batch * prod(axis.source for axis in self.axes)

    @property
    def target_cells(self) -> int:
        return self.batch * prod(axis.target for axis in self.axes)

    @property
    def weights(self) -> int:
        return self.groups * self.targets * self.sources * self.taps

    @property
    def zero_padded(self) -> bool:
        return all(axis.mode == "zeros" for axis in self.axes)


class Operand(NamedTuple):
    """How an array lies in memory, apart from its address.

    Data is (batch, channel, *space) and a weight is (group, target, source, *taps). `offset` is
    the first element's distance in bytes from the address of the array that the caller holds.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
