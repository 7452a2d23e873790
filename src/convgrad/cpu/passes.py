"""A convolution's passes on real, non-empty arrays whose weight is ready for the kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu import phases, planner
from convgrad.cpu.planner import Choice
from convgrad.cpu.problem import Array, Axis, Operand, Operands, Problem, Runner, Work
from convgrad.geometry import Convolution

NOTHING = np.empty(0)
"""Stands in the slots that a run does not use."""


class Prepared(NamedTuple):
    """A function for arrays like those that it was prepared with, and the memory its plan holds."""

    run: Callable[..., object]
    nbytes: int


class Frame:
    """A convolution without the axes that have nothing to do, and its arrays seen that way."""

    def __init__(self, conv: Convolution, dtype: np.dtype[Any], algorithm: str) -> None:
        self.conv, self.dtype, self.algorithm = conv, dtype, algorithm
        problem = Problem.of(conv)
        axes = [_plain(axis) for axis in problem.axes]
        self._kept = [a for a, axis in enumerate(axes) if axis != Axis()] or [0]
        self.problem = replace(problem, axes=tuple(axes[a] for a in self._kept))
        self._channels_last = conv.data_axes[1] > max(conv.data_axes[2 + a] for a in self._kept)

    def data(self, array: Array) -> Operand:
        return Operand.of(array, self.conv.data_axes).pick((0, 1, *(2 + a for a in self._kept)))

    def weight(self, array: Array) -> Operand:
        whole = Operand.of(array, self.conv.weight_axes)
        return whole.pick((0, 1, *(2 + a for a in self._kept))).grouped(self.conv.groups)

    def work(self, problem: Problem, apply: bool = False, correlate: bool = False) -> Work:
        return Work(problem, self.dtype, self._channels_last, apply, correlate)

    def forward(self) -> Choice:
        return planner.require((self.work(self.problem, apply=True),), self.algorithm)

    def backward(self) -> Problem:
        """The input gradient's problem, leaving out what comes back through copied padding."""
        transposed = self.problem.transposed()
        axes = [
            _circular(axis, other) or other
            for axis, other in zip(self.problem.axes, transposed.axes, strict=True)
        ]
        return replace(transposed, axes=tuple(axes))

    @property
    def folded_axes(self) -> list[int]:
        """The axes whose padding passes gradient back to the cells that it copies."""
        pairs = zip(self.problem.axes, self.backward().axes, strict=True)
        return [a for a, (axis, back) in enumerate(pairs) if axis.mode != back.mode]

    def grad_input(self) -> Choice:
        return planner.require((self.work(self.backward(), apply=True),), self.algorithm)

    def gradient_works(self, per_example: bool) -> tuple[Work, ...]:
        """Either operand can be the source, and the better one depends on the channel counts."""
        awkward = self.folded_axes or prod(a.stride for a in self.problem.axes) > phases.MANY
        problems = [self.problem] if awkward else [self.problem, self.backward()]
        return tuple(
            self.work(p, correlate=True)._replace(per_example=per_example)
            for p in dict.fromkeys(problems)
        )

    def grad_weight(self, per_example: bool = False) -> Choice:
        return planner.require(self.gradient_works(per_example), self.algorithm)

    def both_gradients(self) -> Choice | None:
        """One pass for both, where that is the quicker way."""
        apart = self.grad_input().score + self.grad_weight().score
        if self.folded_axes:
            return None
        choice = planner.choose((self.work(self.backward(), True, True),), self.algorithm)
        return choice if isinstance(choice, Choice) and choice.score < apart else None


def _plain(axis: Axis) -> Axis:
    """The axis without options that have no effect on it."""
    if axis.taps == 1:
        axis = axis._replace(dilation=1)
    if axis.target == 1:
        axis = axis._replace(stride=1)
    return axis._replace(spacing=1) if axis.source == 1 else axis


def _circular(axis: Axis, transposed: Axis) -> Axis | None:
    """The gradient of a circular convolution that keeps the size is circular too."""
    keeps = axis.mode == "circular" and axis.stride == 1 and axis.source == axis.target
    return transposed._replace(mode="circular") if keeps else None


def bind(choice: Choice, operands: Operands) -> Prepared:
    """A run over all six slots, which returns whether non-finite values spoiled its result."""
    runner = _build(choice, operands)
    return Prepared(runner, runner.nbytes)


def bind_apply(choice: Choice, operands: Operands) -> Prepared:
    """As `bind`, but a spoiled target is computed again by a direct sum."""
    first = bind(choice, operands)
    if choice.algorithm.local:
        return first
    return mended(first, lambda *_: bind(planner.require((choice.work,), "direct"), operands))


def mended(first: Prepared, prepare_second: Callable[..., Prepared]) -> Prepared:
    """Runs `first`, and if that is spoiled a second plan, made from the arrays on first need."""
    second: list[Prepared] = []

    def run(*arrays: Array) -> None:
        if first.run(*arrays):
            if not second:
                second.append(prepare_second(*arrays))
            second[0].run(*arrays)

    return Prepared(run, first.nbytes)


def _build(choice: Choice, operands: Operands) -> Runner:
    _check(choice.work, operands)
    runner = choice.offer.build(operands, False)
    work = choice.work
    if not work.apply or operands.accumulate:
        return runner
    if all(phases.split(axis).complete for axis in work.problem.axes if axis.spacing > 1):
        return runner
    return _Prefilled(runner, operands)


def _check(work: Work, operands: Operands) -> None:
    """The last look before addresses go to generated code, which checks nothing."""
    problem = work.problem
    source = (problem.batch, problem.groups * problem.sources, *(a.source for a in problem.axes))
    target = (problem.batch, problem.groups * problem.targets, *(a.target for a in problem.axes))
    weight = (problem.groups, problem.targets, problem.sources, *(a.taps for a in problem.axes))
    shapes = source, weight, target[1:2], target, target, weight
    fits = all(not o or o.shape == s for o, s in zip(operands.arrays, shapes, strict=True))
    native = operands.weight, operands.bias, operands.gradient
    if not fits or any(o and o.dtype != work.dtype for o in native):
        raise RuntimeError(f"internal error: {operands} do not fit {work}")


class _Prefilled:
    """Writes the bias first, for targets with many cells that no tap reaches."""

    def __init__(self, runner: Runner, operands: Operands) -> None:
        self._runner, self._operands = runner, operands
        self.shared_bytes, self.thread_bytes = runner.shared_bytes, runner.thread_bytes
        self.nbytes = runner.nbytes

    def __call__(self, *arrays: Array) -> int:
        _, _, bias, target, *_ = arrays
        assert self._operands.target
        cells = np.moveaxis(self._operands.target.view(target), 1, -1)
        cells[...] = bias if self._operands.bias else 0
        return self._runner(*arrays)


def bias_operand(bias: Array | None) -> Operand | None:
    return None if bias is None else Operand.of(bias, (0,))


def weight_gradient(
    frame: Frame, grad: Array, x: Array, out: Array, strict: bool = False
) -> Prepared:
    """`run(grad, x, out)`. With `strict`, each result is its defining sum whatever the values.

    With the output gradient as the source, every cell of x meets the zeros around it, so a NaN
    would reach taps that never read it. That, like a smeared one, calls for the strict way.
    """
    per_example = out.ndim > x.ndim
    works = frame.gradient_works(per_example)
    choice = planner.require(works[:1], "direct") if strict else frame.grad_weight(per_example)
    straight, one = choice.work == works[0], frame.weight(out[0] if per_example else out)
    source, paired = (x, grad) if straight else (grad, x)
    operands = Operands(
        frame.data(source),
        paired=frame.data(paired),
        gradient=one if straight else one.transposed(),
        checked=not straight,
    )
    inner, nbytes = bind(choice, operands)

    def run(grad: Array, x: Array, out: Array) -> object:
        source, paired = (x, grad) if straight else (grad, x)
        return inner(source, NOTHING, NOTHING, NOTHING, paired, out)

    if straight and choice.algorithm.local:
        return Prepared(run, nbytes)
    return mended(Prepared(run, nbytes), partial(weight_gradient, frame, strict=True))
