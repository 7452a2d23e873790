"""The one form in which every CPU algorithm sees a pass.

A `Problem` maps a *source* to a *target* through a weight. The forward pass is the problem of the
convolution itself and the input gradient is its transpose, so an algorithm writes two things:

    apply       target[n, t, o]  = sum over s, k of  weight[t, s, k] * source[n, s, cell(o, k)]
    correlate   weight[t, s, k]  = sum over n, o of  target[n, t, o] * source[n, s, cell(o, k)]

where, along each axis, cell(o, k) = (o * stride + k * dilation - before) / spacing, if whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from convgrad.cpu import costs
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

    def blocks(self, sizes: tuple[int, int, int]) -> int:
        """How many blocks of so many groups, targets and sources it takes."""
        totals = (self.groups, self.targets, self.sources)
        return prod(-(-total // size) for total, size in zip(totals, sizes, strict=True))


class Operand(NamedTuple):
    """How an array lies in memory, apart from its address.

    Data is (batch, channel, *space) and a weight is (group, target, source, *taps). `offset` is
    the first element's distance in bytes from the address of the array that the caller holds.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, array: Array, axes: Sequence[int]) -> Operand:
        """The array with its axes in the given order."""
        shape = tuple(array.shape[a] for a in axes)
        # NumPy leaves the stride of an axis of length 1 arbitrary.
        strides = tuple(array.strides[a] if array.shape[a] > 1 else 0 for a in axes)
        return cls(array.dtype, shape, strides)

    def pick(self, axes: Sequence[int]) -> Operand:
        """Without the other axes, which have length 1."""
        shape, strides = (tuple(sizes[a] for a in axes) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def grouped(self, groups: int) -> Operand:
        """An (out, in, *taps) weight as (group, target, source, *taps)."""
        each = self.shape[0] // groups
        shape = (groups, each, *self.shape[1:])
        return self._replace(shape=shape, strides=(each * self.strides[0], *self.strides))

    def transposed(self) -> Operand:
        """The weight of the transposed problem: channels exchanged and taps reversed."""
        taps, strides = self.shape[3:], self.strides[3:]
        result = self.pick((0, 2, 1, *range(3, len(self.shape))))
        return result._replace(
            strides=(*result.strides[:3], *(-stride for stride in strides)),
            offset=self.offset + sum((n - 1) * s for n, s in zip(taps, strides, strict=True)),
        )

    def view(self, array: Array) -> Array:
        """The operand as an array of its own, over the memory of the one that the caller holds."""
        address = array.ctypes.data + self.offset
        interface = {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (address, not array.flags.writeable),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=array)).view(
            self.dtype
        )


class Work(NamedTuple):
    """All that may decide the algorithm and the order of its sums.

    With both `apply` and `correlate`, the two share one source and may share work on it.
    """

    problem: Problem
    dtype: np.dtype[Any]
    channels_last: bool
    apply: bool
    correlate: bool
    per_example: bool = False  # `correlate` writes one gradient after another, and adds none up

    @property
    def memory_share(self) -> float:
        """How much of the data should have to come from main memory."""
        problem = self.problem
        elements = problem.source_cells * problem.sources
        elements += problem.target_cells * problem.targets * (self.apply + self.correlate)
        return costs.spill(elements * problem.groups * self.dtype.itemsize, costs.SHARED_CACHE)


SOURCE, WEIGHT, BIAS, TARGET, PAIRED, GRADIENT = range(6)


class Operands(NamedTuple):
    """The arrays of a run, in the order of their slots.

    `apply` reads the source, weight and bias and writes the target. `correlate` reads the source
    and `paired`, which has the target's shape, and writes the weight's `gradient`. The weight, bias
    and gradient have the work's dtype, and the gradient fills a block of memory without gaps.
    """

    source: Operand
    weight: Operand | None = None
    bias: Operand | None = None
    target: Operand | None = None
    paired: Operand | None = None
    gradient: Operand | None = None
    accumulate: bool = False  # add to the target
    checked: bool = False  # even a local algorithm reports a gradient that is not finite

    @property
    def arrays(self) -> tuple[Operand | None, ...]:
        return self.source, self.weight, self.bias, self.target, self.paired, self.gradient


class Runner(Protocol):
    shared_bytes: int
    thread_bytes: int
    nbytes: int

    def __call__(self, *arrays: Array) -> int:
        """Run on one array for each slot. Not zero if non-finite values spoiled the result."""


class Offer(NamedTuple):
    """An algorithm's estimate, and how to get it going. A dry build compiles nothing."""

    seconds: float
    build: Callable[[Operands, bool], Runner]
    bill: costs.Bill | None = None  # what the estimate is made of, for fitting its prices
