"""A convolution as problems: without the axes that have nothing to do, and in both directions."""

from copy import copy
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.conv.planner import NEVER, Choice, Survey
from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.problem import Axis, DType, Operand, Problem, Shortcut, Work
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import Size, fixed, identity, larger, pieces, real, smaller
from convgrad.geometry import Axes
from convgrad.geometry.options import STEADY

_MOST_PHASES, _MOST_MERGED = 1 << 10, 1 << 20
_FAST = "winograd", "fft"  # which need windows that overlap
_MOSTLY_LIVE, _LONGEST_STEP = 0.7, 1 << 20


class ForWeight(NamedTuple):
    """How the weight gradient is computed."""

    choice: Choice
    straight: bool  # the source is the input; else it is the output gradient
    joint: bool = False  # the offer can give the input gradient too


class Frame:
    """`axes` takes the data to (batch, channel, *space), and `request` names the algorithm."""

    def __init__(
        self, program: Program, problem: Problem, dtype: DType, axes: Axes, request: str
    ) -> None:
        self.promise = Promise.of(dtype.itemsize)
        self.shortcut: Shortcut | None = ""
        """What the weight allows, or None if a run is to find out."""
        self.program, self.dtype, self.request, self._axes = program, dtype, request, axes
        space = [_plain(axis) for axis in problem.axes]
        kept = [a for a, axis in enumerate(space) if axis.taps > 1 or axis != Axis()] or [0]
        self._kept = (0, 1, *(2 + a for a in kept))
        self._channels_last = axes[1] > max(axes[2 + a] for a in kept)
        self.problem = problem._replace(axes=tuple(space[a] for a in kept))

    def widened(self, promise: Promise) -> "Frame":
        """The same with sums in float64."""
        other = copy(self)
        other.dtype, other.promise = np.dtype(np.float64), promise
        return other

    def pinned(self) -> "Frame":
        """The same with axes that do not slide, so that no zero meets a NaN that it should not."""
        other, axes = copy(self), tuple(axis._replace(pinned=True) for axis in self.problem.axes)
        other.problem = self.problem._replace(axes=axes)
        return other

    def cropped(self, weight: Operand) -> tuple["Frame", Operand]:
        """The same without the taps that meet nothing but zero padding, if those are many."""
        spans = list(map(_live_taps, self.problem.axes))
        counts = [stop - first for first, stop in spans]
        is_worth = (prod(map(real, counts)) < _MOSTLY_LIVE * self.problem.taps) & (
            reduce(smaller, counts) > 0
        )
        if self.request in (*_FAST, STEADY) or not is_worth:
            return self, weight
        other, axes, ref = copy(self), [], weight.ref
        for axis, span, stride in zip(self.problem.axes, spans, weight.strides[3:], strict=True):
            first, stop = map(fixed, span)
            axes.append(
                _plain(axis._replace(taps=stop - first, before=axis.before - first * axis.dilation))
            )
            ref = ref.plus(first * stride)
        other.problem = self.problem._replace(axes=tuple(axes))
        return other, weight._replace(ref=ref, shape=(*weight.shape[:3], *(a.taps for a in axes)))

    @property
    def order(self) -> list[int]:
        """The data's axes from the one whose cells the layout puts nearest."""
        space = list(range(len(self._kept) - 1, 1, -1))
        return [1, *space, 0] if self._channels_last else [*space, 1, 0]

    def data(self, operand: Operand) -> Operand:
        return operand.pick(self._axes).pick(self._kept)

    def weight(self, operand: Operand, axes: Axes) -> Operand:
        return operand.pick(axes).pick(self._kept).grouped(self.problem.groups)

    def work(self, problem: Problem, apply: bool = False, correlate: bool = False) -> Work:
        work = Work(
            self.program.machine, problem, self.dtype, self._channels_last, apply, correlate
        )
        return work._replace(
            packed=self.program.packed, cold=self.program.cold, promise=self.promise
        )

    def survey(self, work: Work, request: str) -> Survey:
        """Remembered, since an input gradient is first weighed against the joint ways."""
        sizes = tuple(part for part in work if part is not work.machine)
        key, known = (identity(sizes), request), self.program.known
        survey: Survey = known.get(key) or known.setdefault(key, Survey([work], request))
        return survey

    @property
    def backward(self) -> Problem:
        """The input gradient's problem, leaving out what comes back through copied padding."""
        transposed = self.problem.transposed()
        axes = list(map(_circular, self.problem.axes, transposed.axes))
        return transposed._replace(axes=tuple(axes if self.request in _FAST else _spanned(axes)))

    @property
    def folded_axes(self) -> list[int]:
        """The axes whose padding passes gradient back to the cells that it copies."""
        pairs = zip(self.problem.axes, self.backward.axes, strict=True)
        return [a for a, (axis, back) in enumerate(pairs) if axis.mode != back.mode]

    def gradient_works(self, per_example: bool = False) -> list[Work]:
        """Either operand can be the source, and the better one depends on the channel counts."""
        problem, strides = self.problem, prod(axis.spacing for axis in self.backward.axes)
        alike = problem.sources == problem.targets and all(
            a.stride == a.spacing for a in problem.axes
        )
        one_way = alike or strides > phases.MANY or self.folded_axes
        problems = [problem] if one_way else [problem, self.backward]
        return [self.work(p, correlate=True)._replace(per_example=per_example) for p in problems]

    def for_weight(self, per_example: bool, strict: bool, shares: bool) -> ForWeight:
        """With `shares`, the way that is best for both gradients, whether or not both are wanted.

        So the weight gradient's bits do not depend on `wrt`. A `strict` one is each result's
        defining sum whatever the values: with the output gradient as the source, every cell of x
        meets the zeros around it, so a NaN would reach taps that never read it.
        """
        works = self.gradient_works(per_example)
        alone = Survey(works[:1] if strict else works, self.request)
        if shares and not (strict or per_example or self.folded_axes):
            joint = Survey([self.work(self.backward, True, True)], self.request)
            if joint.choices:
                work = self.work(self.backward, True)._replace(plain=True)
                for_input = self.survey(work, self.request)
                if joint.lowest < smaller(alone.lowest + for_input.lowest, NEVER):
                    return ForWeight(joint.choose(), False, True)
        choice = alone.choose()
        return ForWeight(choice, choice.form == 0)


def _plain(axis: Axis) -> Axis:
    """The axis without options that have no effect on it."""
    if axis.taps == 1:
        axis = axis._replace(dilation=1)
    if axis.stride > 1 and axis.target == 1:
        axis = axis._replace(stride=1)
    return axis._replace(spacing=1) if axis.spacing > 1 and axis.source == 1 else axis


def _live_taps(axis: Axis) -> tuple[Size, Size]:
    """The first tap that some window lays on the source, and the end of such taps. Both are
    rounded outwards, as each span needs a program and a form of the weight."""
    steps = axis.stride, axis.spacing, axis.dilation
    if axis.mode != "zeros" or axis.taps == 1 or max(steps) > _LONGEST_STEP:
        return 0, axis.taps
    first = pieces(larger(axis.before - (axis.target - 1) * axis.stride, 0), axis.dilation)
    last = ((axis.source - 1) * axis.spacing + axis.before) // axis.dilation
    unit = pieces(axis.taps, 5)
    return first // unit * unit, axis.taps - larger(axis.taps - 1 - last, 0) // unit * unit


def _spanned(axes: list[Axis]) -> list[Axis]:
    """Where the source is one cell, a target cell has one tap and the others meet padding. With a
    spacing as long as the kernel, that tap is its phase, and no zero is multiplied."""
    spaced = [
        axis._replace(spacing=axis.taps)
        if axis.taps > 1
        and (axis.stride, axis.dilation, axis.spacing, axis.mode) == (1, 1, 1, "zeros")
        and axis.source == 1
        else axis
        for axis in axes
    ]
    most = _MOST_MERGED if all(map(phases.merges_whole, spaced)) else _MOST_PHASES
    return spaced if prod(axis.spacing for axis in spaced) <= most else axes


def _circular(axis: Axis, transposed: Axis) -> Axis:
    """The gradient of a circular convolution that keeps the size is circular too."""
    keeps = axis.mode == "circular" and axis.stride == 1 and axis.source == axis.target
    return transposed._replace(mode="circular") if keeps else transposed
