"""The stages of each pass, on operands of any type. Complex ones take up to four real terms."""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from convgrad.cpu.conv import folding, shortcuts
from convgrad.cpu.conv.frame import ForWeight, Frame
from convgrad.cpu.conv.planner import Choice, Survey
from convgrad.cpu.guard import wholes
from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.kernels.sums import Finish
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.problem import Axis, Ending, Operand, Operands, Problem
from convgrad.cpu.parts.sums import Sums
from convgrad.cpu.runtime.sizes import Size

_MOST_NARROW_TERMS = 9  # that are added to a 16-bit result one by one, each with a rounding
# While the products' magnitudes add up to less, float64 sums of whole numbers are near enough.
_ROUNDED_SUM = 2.0**39

_MOST_MARKS = 2.0**22  # products of two finite cells, whose sum stays far below one mark

_GUARDED = "guarded: each result that rounding may have spoiled is checked, and redone if need be"
_WHOLE = "guarded: whole numbers are done again, by direct sums, or in float64 and rounded"
_NOISY = "guarded: a weight gradient that is small beside its rounding error is done again"
_NOT_FINITE = "guarded: a weight gradient that is not finite is done again, with NaN apart"


class _Term(NamedTuple):
    plane: int  # 0 for the result's real part
    negative: bool
    first: Operand
    second: Operand


def _terms(first: Operand, second: Operand, conjugate: bool) -> list[_Term]:
    """The real products in `first` times `second` or its conjugate, by plane and then by sign."""
    terms = [
        _Term((i + j) % 2, (i + j == 2) != (conjugate and j == 1), a, b)
        for (i, a), (j, b) in product(enumerate(first.planes()), enumerate(second.planes()))
    ]
    return sorted(terms, key=lambda term: term[:2])


def fill(frame: Frame, target: Operand, ending: Ending) -> None:
    """Write the epilogue of an empty sum: that of zeros through a weight of zero."""
    batch, channels, *space = target.shape
    problem = Problem(batch, 1, 1, channels, tuple(Axis(size, size) for size in space))
    choice = Survey([frame.work(problem, apply=True)], "direct").choose()
    zeros = Operand.constant(0, (batch, 1, *space))
    weight = Operand.constant(0, (1, channels, 1, *[1] * len(space)))
    biases = ending.bias.planes() if ending.bias else []
    for plane, bias in zip(target.planes(), [*biases, None, None], strict=False):
        operands = Operands(zeros, weight, plane, ending._replace(bias=bias))
        choice.offer.write(frame.program, operands)


def _leaves_gaps(problem: Problem) -> bool:
    """Whether there are target cells that no phase writes."""
    return not all(phases.pattern_of(axis).complete for axis in problem.axes if axis.spacing > 1)


def _choose(frame: Frame, problem: Problem, request: str, operands: Operands) -> Choice:
    assert operands.weight and operands.target
    ending, work = operands.ending, frame.work(problem, apply=True)
    at_once = operands.target.dtype.kind != "c" and not ending.residual
    is_plain = not (ending.scale or ending.activation or (ending.bias and ending.rounded.size == 2))
    if frame.shortcut and at_once:
        return shortcuts.survey(work, frame.shortcut).choose()
    survey = frame.survey(work._replace(plain=at_once and is_plain), request)
    if request == "auto" and frame.shortcut is None and at_once:
        shortcuts.watch(frame.program, work, operands.weight, survey.lowest)
    return survey.choose()


def apply(frame: Frame, operands: Operands, transposed: bool, conjugate: bool) -> Choice:
    """The forward pass, or its transpose. The weight is the problem's own."""
    assert operands.weight and operands.target
    program, ending, result = frame.program, operands.ending, operands.target
    problem = frame.backward if transposed else frame.problem
    slabs = list(folding.slabs(frame)) if transposed else []
    if slabs and (ending.activation or ending.residual):
        raise ValueError("with copied padding, a transpose takes only a bias and a scale")
    narrow = None
    if slabs and result.dtype.itemsize == 2 and folding.most_terms(frame) > _MOST_NARROW_TERMS:
        wide = program.shared("float32 result", prod(result.shape) * frame.dtype.itemsize)
        narrow, result = result, result.like(wide, frame.dtype)
    request = "direct" if narrow else frame.request  # whose stages all share one section
    choice = _choose(frame, problem, request, operands)
    borders = [(folding.choose(frame, slab, a, request), fold) for slab, a, fold in slabs]
    if not all(each.algorithm.local for each in (choice, *(border for border, _ in borders))):
        _watch_weight(frame, operands)
    if _leaves_gaps(problem):
        fill(frame, result, ending)
    biases, begun = ending.bias.planes() if ending.bias else [], set()
    minus = Operand.constant(-1, result.shape[1:2])
    for plane, negative, source, weight in _terms(operands.source, operands.weight, conjugate):
        target = result.planes()[plane]
        unbiased = ending._replace(bias=None, scale=minus if negative else ending.scale)
        term = Operands(source, weight, target, unbiased)
        if plane in begun:
            own = unbiased._replace(residual=target)
        else:
            own = unbiased._replace(bias=biases[plane] if plane < len(biases) else None)
        begun.add(plane)
        choice.offer.write(program, term._replace(ending=own))
        for border, fold in borders:
            border.offer.write(program, term._replace(fold=fold))
    if narrow:
        Sums.of_one(program, frame.dtype, narrow, result.ref).finish()
    return choice


class Results(NamedTuple):
    """Where a weight gradient goes. `weight` is the frame's view of one."""

    weight: Operand
    step: Size = None  # if each example has its own, the bytes from one to the next
    norms: Operand | None = None  # if given, it takes their norms, and `weight` is only a layout


def correlate(
    frame: Frame,
    way: ForWeight,
    grad: Operand,
    x: Operand,
    results: Results,
    also: Operands | None = None,
    checked: bool = True,
    finish: Finish = "",
) -> None:
    """The weight gradient. A joint way computes the input gradient that `also` describes with it.

    Unless it need not be `checked`, a way that multiplies by zeros around the output gradient
    doubts sums that are not finite.
    """
    checked &= not way.straight or any(map(phases.slides, frame.problem.axes))
    program, terms = frame.program, _terms(grad, x, conjugate=True)
    planes = [
        tuple(sum(term[:2] == (plane, negative) for term in terms) for negative in (False, True))
        for plane in range(len(results.weight.planes()))
    ]
    weight = results.weight if way.straight else results.weight.transposed()
    examples = None if results.step is None else frame.problem.batch
    is_fast = not way.choice.algorithm.local
    if is_fast and also:
        _watch_weight(frame, also)
    if is_fast and not (results.norms or x.filter):
        _watch_cells(frame, grad, x)
    if is_fast:
        program.notes[_NOISY] = None
    if is_fast or checked:
        program.notes[_NOT_FINITE] = None
    if is_fast and frame.promise.exact_below and not results.norms:
        finish = finish or "round"
    if also and also.target and _leaves_gaps(frame.backward):
        fill(frame, also.target, also.ending)
    program.section()
    sums = Sums(program, frame.dtype, weight, planes, examples, results.step, results.norms, finish)
    for number, (_, _, grads, cells) in enumerate(terms):
        source, paired = (cells, grads) if way.straight else (grads, cells)
        gradient = partial(sums.partials, number, checked)
        operands = also or Operands(source, sifted=finish == "not finite")
        operands = operands._replace(paired=paired, gradient=gradient)
        way.choice.offer.write(program, operands)
    sums.finish()
    program.section()


def mend(
    frame: Frame, way: ForWeight, grad: Operand, x: Operand, results: Results, sifts: bool
) -> None:
    """Do a weight gradient again whose sums were not all finite.

    The usual way sums the finite cells. Direct sums over the boxes that have others then say where
    those reach. Unless it `sifts`, a long kernel has an FFT count the NaN in each sum instead,
    which an infinity spoils.
    """
    correlate(frame, way, grad._replace(filter="finite"), x._replace(filter="finite"), results)
    each, pinned = results.step is not None, frame.pinned()
    wide = frame.widened(Promise.of(8, whole=True))
    direct = Survey(pinned.gradient_works(each)[:1], "direct")
    is_real = "c" not in (grad.dtype.kind, x.dtype.kind)
    if is_real and not (sifts or results.norms or way.choice.algorithm.local):
        fft = Survey(wide.gradient_works(each)[:1], "fft")
        if (4 * fft.lowest < direct.lowest) & (frame.problem.target_cells <= _MOST_MARKS):
            marks = grad._replace(filter="marks"), x._replace(filter="marks")
            correlate(wide, ForWeight(fft.choose(), True), *marks, results, finish="marks")
            return
    correlate(pinned, ForWeight(direct.choose(), True), grad, x, results, finish="not finite")


def zeros(frame: Frame, result: Operand) -> None:
    """Clear a dense array."""
    flat = result._replace(shape=(prod(result.shape),), strides=(result.dtype.itemsize,))
    Sums(frame.program, frame.dtype, flat, [(0, 0)] * len(result.planes())).finish()


def _watch_weight(frame: Frame, operands: Operands) -> None:
    assert operands.weight
    frame.program.notes[_GUARDED] = None
    if not frame.promise.exact_below:
        strides = list(map(abs, operands.weight.strides))
        order = sorted(range(len(strides)), key=strides.__getitem__)
        wholes.watch(frame.program, [(operands.weight, order), (operands.source, frame.order)])
        frame.program.notes[_WHOLE] = None


def _watch_cells(frame: Frame, grad: Operand, x: Operand) -> None:
    bound = _ROUNDED_SUM / frame.problem.target_cells if frame.promise.exact_below else 0
    wholes.watch(frame.program, [(grad, frame.order), (x, frame.order)], bound)
    frame.program.notes[_WHOLE] = None
