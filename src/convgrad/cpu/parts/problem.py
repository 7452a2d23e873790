"""The one form in which every CPU algorithm sees a pass.

A `Problem` maps a *source* to a *target* through a weight. The forward pass is the problem of the
convolution itself and the input gradient is its transpose, so an algorithm writes two things:

    apply       target[n, t, o]  = sum over s, k of  weight[t, s, k] * source[n, s, cell(o, k)]
    correlate   weight[t, s, k]  = sum over n, o of  target[n, t, o] * source[n, s, cell(o, k)]

where, along each axis, cell(o, k) = (o * stride + k * dilation - before) / spacing, if whole.
The batch, the lengths, the padding and the data's strides are symbols; the rest is the layer's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.kernels.formats import Filter, Format
from convgrad.cpu.model.machine import Bill, Machine
from convgrad.cpu.runtime.entry import CONSTANTS_SLOT
from convgrad.cpu.runtime.program import CONSTANTS, Program, Ref
from convgrad.cpu.runtime.sizes import Size, larger, real
from convgrad.geometry import Epilogue
from convgrad.jit.values import F32, F64, Type

DType = np.dtype[Any]
Shortcut = Literal["", "separable", "sparse"]
"""What a weight's values allow: each group's kernel may be a product of one line for each axis, or
have few taps that are not zero."""


def arithmetic_type(dtype: DType) -> DType:
    """The real type in which results of `dtype` are summed."""
    wide = dtype.itemsize == (16 if dtype.kind == "c" else 8)
    return np.dtype(np.float64 if wide else np.float32)


def scalar_of(dtype: DType) -> Type:
    return F32 if dtype.itemsize == 4 else F64


class Axis(NamedTuple):
    """One spatial axis. Cells outside the source are given by `mode`."""

    source: Size = 1
    target: Size = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spacing: int = 1
    before: Size = 0
    mode: str = "zeros"
    pinned: bool = False  # it may not slide; see `phases`

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    def transposed(self) -> Axis:
        """The axis of the input gradient, with zero padding; its taps run backwards."""
        steps = self.spacing, self.dilation, self.stride
        return Axis(self.target, self.source, self.taps, *steps, self.reach - self.before)


class Problem(NamedTuple):
    """Sizes only. `sources` and `targets` count the channels of one group."""

    batch: Size
    groups: int
    sources: int
    targets: int
    axes: tuple[Axis, ...]

    def transposed(self) -> Problem:
        axes = tuple(axis.transposed() for axis in self.axes)
        return Problem(self.batch, self.groups, self.targets, self.sources, axes)

    @property
    def all_axes(self) -> list[Axis]:
        """The batch, as an axis with one tap, and then space."""
        return [Axis(self.batch, self.batch), *self.axes]

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @property
    def source_cells(self) -> Size:
        return prod(real(axis.source) for axis in self.all_axes)

    @property
    def target_cells(self) -> Size:
        return prod(real(axis.target) for axis in self.all_axes)

    @property
    def weights(self) -> int:
        return self.groups * self.targets * self.sources * self.taps

    def blocks(self, sizes: tuple[int, int, int]) -> int:
        """How many blocks of so many groups, targets and sources it takes."""
        totals = (self.groups, self.targets, self.sources)
        return prod(-(-total // size) for total, size in zip(totals, sizes, strict=True))


class Operand(NamedTuple):
    """An array as a program sees it: data as (batch, channel, *space), and a weight as (group,
    target, source, *taps)."""

    ref: Ref
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    filter: Filter = ""

    @classmethod
    def constant(cls, value: int, shape: Sequence[Size]) -> Operand:
        """-1, 0 or 1 everywhere."""
        ref = Ref(CONSTANTS_SLOT, (value + 1) * CONSTANTS.itemsize)
        return cls(ref, CONSTANTS.dtype, tuple(shape), (0,) * len(shape))

    @property
    def format(self) -> Format:
        return Format.of(self.dtype)._replace(filter=self.filter)

    def planes(self) -> list[Operand]:
        """The real part, and the imaginary one if there is one."""
        if self.dtype.kind != "c":
            return [self]
        dtype = np.empty(0, self.dtype).real.dtype
        return [self._replace(ref=self.ref.plus(k * dtype.itemsize), dtype=dtype) for k in (0, 1)]

    def pick(self, axes: Sequence[int]) -> Operand:
        """With these axes in this order. The others have length 1."""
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
            ref=self.ref.plus(sum((n - 1) * s for n, s in zip(taps, strides, strict=True))),
            strides=(*result.strides[:3], *(-stride for stride in strides)),
        )

    def like(self, ref: Ref, dtype: DType) -> Operand:
        """An array of another type whose axes lie in the same order. Both are dense."""
        strides = tuple(stride // self.dtype.itemsize * dtype.itemsize for stride in self.strides)
        return Operand(ref, dtype, self.shape, strides)


class Work(NamedTuple):
    """All that may decide the algorithm and the order of its sums.

    With both `apply` and `correlate`, the two share one source and may share work on it.
    """

    machine: Machine
    problem: Problem
    dtype: DType
    channels_last: bool
    apply: bool
    correlate: bool
    per_example: bool = False  # `correlate` keeps each example's gradient apart
    packed: bool = False  # the forms of the weight are there already
    promise: Promise = Promise.of(4)
    plain: bool = False  # it writes whole results, with no epilogue but a bias that is not rounded
    shortcut: Shortcut = ""
    cold: bool = False  # the weight's forms have left the last cache since their last use
    saves: bool = False  # the result is for a backward pass, and so goes to memory long unused

    @property
    def item(self) -> int:
        return self.dtype.itemsize

    @property
    def vector(self) -> int:
        return self.machine.lanes(self.dtype)

    @property
    def memory_share(self) -> Size:
        """How much of the data should have to come from main memory."""
        problem = self.problem
        elements = problem.source_cells * problem.sources
        elements += problem.target_cells * (problem.targets * (self.apply + self.correlate))
        share = self.machine.from_memory(elements * (problem.groups * self.item))
        return larger(share, 0.5) if self.saves else share

    def weight_share(self, size: Size) -> Size:
        """The same for a form of the weight that has so many bytes."""
        share = self.machine.from_memory(size)
        return larger(share, 0.5) if self.cold else share  # fetching ahead hides about half


class Ending(NamedTuple):
    """An epilogue's operands. The bias and the scale have a value for each of all the channels."""

    bias: Operand | None = None
    scale: Operand | None = None
    residual: Operand | None = None  # it may be the target itself
    activation: str = ""
    rounded: Format = Format("f", 8)  # the bias is first cast to this, the result's format

    @property
    def epilogue(self) -> Epilogue:
        given = (operand is not None for operand in (self.bias, self.scale, self.residual))
        return Epilogue(*given, self.activation)  # type: ignore[call-arg, arg-type]


class Fold(NamedTuple):
    """The target is padding, from `origins` on along each axis, of the array that is given for it.

    Results are added to the cells that the padding copies.
    """

    origins: Sequence[Size]
    modes: Sequence[str]


class Partials(NamedTuple):
    """Where chunks leave a weight gradient, and how a stage is to deal its boxes for that."""

    weight: Operand  # dense and of the work's type; its reference moves with the part
    parts: Size
    examples: Size | None  # in each round, if they come in rounds
    checked: bool  # even a local algorithm reports a sum that is not finite
    turns: Size = 1  # how many partial sums each of those parts takes, one after the other


class Dealing(NamedTuple):
    """Into how many partial sums a gradient goes, or each example's."""

    parts: Size
    team: Size = 1  # so many of them are added up first
    joins: Size = False  # each team is one chunk, whose members add to one copy in turn


class Gradient(Protocol):
    def __call__(self, dealing: Dealing) -> Partials:
        """Make room for the partial sums."""


class Operands(NamedTuple):
    """`apply` is wanted if there is a target, and `correlate` if there is a gradient.

    The latter reads the source and `paired`, which has the target's shape. An offer for both must
    give each the same bits whether or not the other is wanted.
    """

    source: Operand
    weight: Operand | None = None
    target: Operand | None = None
    ending: Ending = Ending()
    fold: Fold | None = None
    paired: Operand | None = None
    gradient: Gradient | None = None
    moments: Operand | None = None  # takes each channel's sums of the results and their squares
    sifted: bool = False  # `correlate` may leave out the boxes whose cells are all finite


class Offer(NamedTuple):
    """One way in which an algorithm can do a work.

    `write` adds its stages to the last section. For `apply` alone it may open sections of its own.
    """

    name: str  # for people
    bill: Bill  # for all of it, on one core
    write: Callable[[Program, Operands], None]
    fits: Size = True  # whether its scratch stays within bounds
    is_steady: bool = False  # all such offers for a short kernel take the same sums in one order
    measures: bool = False  # whether it can take `Operands.moments`
