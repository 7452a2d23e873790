"""From a convolution's `Op` and arrays to a layer and its sizes, and from those to a program."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv import exchange, ordered, passes, planner
from convgrad.cpu.conv.direct.moments import refusal
from convgrad.cpu.conv.frame import ForWeight, Frame
from convgrad.cpu.conv.planner import NEVER, Choice, Survey
from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.kernels.activations import activation
from convgrad.cpu.parts.problem import (
    Axis,
    Ending,
    Operand,
    Operands,
    Problem,
    Shortcut,
    Work,
    arithmetic_type,
)
from convgrad.cpu.runtime.entry import NOISY, NOT_FINITE, SEPARABLE, SPARSE
from convgrad.cpu.runtime.plan import LastingPlan, PackedWeight, Plan
from convgrad.cpu.runtime.program import Program, argument
from convgrad.geometry import Array, Axes, Epilogue, Kind, Op, result_type
from convgrad.geometry.layout import declared_order
from convgrad.geometry.options import ORDERS

# Arrays in these roles have the same shape in every call of a layer.
_SIZELESS = ("weight", "bias", "moments")
_SHORTCUTS: dict[int, Shortcut] = {SEPARABLE: "separable", SPARSE: "sparse"}
_STEPS = attrgetter("kernel", "stride", "dilation", "input_dilation", "mode")


class Attempt(NamedTuple):
    """What earlier runs of a call have found out about its values."""

    whole: bool = False  # both operands hold whole numbers
    mends: bool = False  # the weight gradient is there, but some of its sums are not finite
    sifts: bool = False  # and they are not just NaN
    noisy: bool = False  # it is too small, or too large, for a fast algorithm in its own type
    strict: bool = False  # only the defining sums will do
    shortcut: Shortcut = ""  # that the weight allows


_FIRST = Attempt()


class Layer(NamedTuple):
    """All about a call that is not a size. `forms` has (role, type, shape, strides) for each array
    that is there; the last two only if they are the layer's."""

    kind: Kind
    request: str
    epilogue: Epilogue
    channels: tuple[int, int, int]  # groups, and each one's inputs and outputs
    windows: tuple[tuple[int, int, int, int, str], ...]  # taps, stride, dilation, spacing, mode
    data_axes: Axes
    weight_axes: Axes
    forms: tuple[Any, ...]
    attempt: Attempt = _FIRST


def describe(op: Op, arrays: Sequence[Array | None]) -> tuple[Layer, list[Sequence[int]]]:
    """The sizes are the batch, then (input, output, padding before) for each axis, and then the
    strides of each array whose shape varies."""
    planner.check_name(op.algorithm)
    conv, kind, epilogue = op.geometry, op.kind, op.epilogue
    roles = [*kind.roles, *["bias"] * epilogue.scale, *kind.results * epilogue.residual]
    roles += [*["moments"] * epilogue.moments, *kind.results]
    sizes: list[Sequence[int]] = [(conv.batch,)]
    sizes += [(window.size, window.output_size, window.before) for window in conv.windows]
    forms: list[Any] = []
    for role, array in zip(roles, arrays, strict=True):
        if array is None:
            forms.append(None)
            continue
        shape = array.shape
        if shape != op.shape_of(role):  # the last look before kernels, which check nothing
            raise RuntimeError(f"internal error: the {role} has shape {shape} in {op}")
        # NumPy leaves the stride of an axis of length 1 arbitrary.
        strides = tuple([s if n > 1 else 0 for n, s in zip(shape, array.strides, strict=True)])
        if role in _SIZELESS:
            forms.append((role, array.dtype, shape, strides))
        else:
            forms.append((role, array.dtype, None, strides[1:] if role == "weights" else None))
            sizes.append(strides)
    groups = conv.groups
    channels = groups, conv.in_channels // groups, conv.out_channels // groups
    windows = tuple(map(_STEPS, conv.windows))
    axes = conv.data_axes, conv.weight_axes
    return Layer(kind, op.algorithm, epilogue, channels, windows, *axes, tuple(forms)), sizes


def plan(
    op: Op,
    arrays: Sequence[Array | None],
    kept: PackedWeight | None = None,
    attempt: Attempt = _FIRST,
) -> Plan:
    layer, sizes = describe(op, arrays)
    layer = layer._replace(attempt=attempt, request="direct" if attempt.strict else layer.request)
    redo = partial(_redo, op, kept, attempt, [array is None for array in arrays])
    return LastingPlan(write, layer, sizes, len(arrays), redo, kept)


def _redo(
    op: Op,
    kept: PackedWeight | None,
    last: Attempt,
    unwanted: list[bool],
    status: int,
    given: Sequence[Any],
) -> list[Plan]:
    """The plans that finish a call. Two gradients go on apart, as only one may be concerned."""
    arrays = [None if no else array for no, array in zip(unwanted, given, strict=True)]
    operands, (dx, dw, db) = arrays[:3], arrays[3:] if op.kind is Kind.GRADIENTS else [None] * 3
    if status in (NOT_FINITE, NOISY):
        arrays = arrays if dw is None else [*operands, None, dw, None]
        attempt = last._replace(mends=True, sifts=last.mends, strict=last.sifts)
        if status == NOISY:
            attempt = Attempt(noisy=True, strict=last.noisy or last.mends)
        elif last.sifts and not last.noisy and op.kind in (Kind.GRAD_WEIGHT, Kind.GRADIENTS):
            attempt = last._replace(noisy=True)  # finite cells overflow, and may not in float64
        return [plan(op, arrays, kept, attempt)]
    if dx is not None and dw is not None:
        return [plan(op, [*operands, dx, None, None]), plan(op, [*operands, None, dw, db])]
    shortcut = _SHORTCUTS.get(status)
    attempt = Attempt(shortcut=shortcut) if shortcut else Attempt(True, strict=last.whole)
    return [plan(op, arrays, kept, attempt)]


def write(program: Program, layer: Layer) -> list[Choice]:
    """Add the call's stages, and return what was chosen for them."""
    call = Call(program, layer)
    match layer.kind, call.operands:
        case Kind.CONV, (source, weight, None, target) if call.is_ordered:
            return call.in_order(source, weight, target)
        case _, (source, weight, bias, *_, moments, target) if layer.epilogue.moments:
            return call.measured(source, weight, bias, moments, target)
        case Kind.CONV | Kind.TRANSPOSE, (source, weight, bias, *rest, target):
            scale = rest[0] if layer.epilogue.scale else None
            residual = rest[-1] if layer.epilogue.residual else None
            ending = Ending(bias, scale, residual, layer.epilogue.activation)
            return call.apply(source, weight, target, ending, layer.kind is Kind.TRANSPOSE)
        case Kind.GRAD_INPUT, (grad, weight, dx):
            return call.apply(grad, weight, dx, Ending(), True, conjugate=True)
        case Kind.GRAD_BIAS, (grad, db):
            return call.for_bias(grad, db)
        case Kind.GRADIENTS, (grad, x, weight, dx, dw, db):
            return call.gradients(grad, x, weight, dx, dw) + (call.for_bias(grad, db) if db else [])
        case _, (grad, x, result):
            return call.gradients(grad, x, None, None, result)
    raise AssertionError(layer)


class Call:
    """A layer's problem and operands, with symbols for sizes."""

    def __init__(self, program: Program, layer: Layer) -> None:
        self.program, self.layer = program, layer
        rank, (groups, inputs, outputs) = len(layer.windows), layer.channels
        (batch,), *lengths = program.sizes[: 1 + rank]
        axes = tuple(
            Axis(source, target, *steps, before, mode)  # type: ignore[call-arg, arg-type]
            for (source, target, before), (*steps, mode) in zip(lengths, layer.windows, strict=True)
        )
        self.problem = Problem(batch, groups, inputs, outputs, axes)
        x: list[Any] = [batch, groups * inputs, *(axis.source for axis in axes)]
        y: list[Any] = [batch, groups * outputs, *(axis.target for axis in axes)]
        weight = groups * outputs, inputs, *(axis.taps for axis in axes)
        self.weight_shape = declared_order(weight, layer.weight_axes)
        shapes: dict[str, Any] = {
            "input": declared_order(x, layer.data_axes),
            "output": declared_order(y, layer.data_axes),
            "weights": (batch, *self.weight_shape),
            "norms": (batch,),
        }
        rows = iter(program.sizes[1 + rank :])
        self.operands: list[Any] = [None] * len(layer.forms)
        for place, form in enumerate(layer.forms):
            if form:
                role, dtype, shape, strides = form
                if role not in _SIZELESS:
                    shape, row = shapes[role], next(rows)
                    strides = row if strides is None else (row[0], *strides)
                self.operands[place] = Operand(argument(place), dtype, shape, strides)

    @property
    def is_empty(self) -> bool:
        """Whether there is not one product to take."""
        sizes = [size for axis in self.problem.all_axes for size in (axis.source, axis.target)]
        return not all((*self.layer.channels, *sizes))

    @property
    def is_ordered(self) -> bool:
        """Whether an order was asked for, and this is a real filter on each channel alone."""
        layer = self.layer
        if layer.request not in ORDERS:
            return False
        is_filter = layer.channels[1:] == (1, 1) and all(w[1:4] == (1, 1, 1) for w in layer.windows)
        is_real = layer.forms[1][1].char in "fd" and layer.forms[-1][1].kind != "c"
        return is_filter and is_real and not self.is_empty

    def in_order(self, source: Operand, weight: Operand, target: Operand) -> list[Choice]:
        frame = self.frame(ordered.arithmetic_type(weight.dtype, target.dtype))
        taps = frame.weight(weight, self.layer.weight_axes)
        operands = frame.data(source), taps, frame.data(target)
        ordered.write(self.program, frame.work(frame.problem), self.layer.request, *operands)
        return []

    def frame(self, dtype: np.dtype[Any], problem: Problem | None = None) -> Frame:
        request = "direct" if problem or self.layer.request in ORDERS else self.layer.request
        real = arithmetic_type(dtype)
        frame = Frame(self.program, problem or self.problem, real, self.layer.data_axes, request)
        return frame.pinned() if self.layer.attempt.strict else frame

    def exact(self, frame: Frame, works: Callable[[Frame], list[Work]]) -> Frame:
        """For whole numbers or noise: direct sums, or a fast algorithm in float64."""
        attempt, item = self.layer.attempt, frame.dtype.itemsize
        if attempt.strict or not (attempt.whole or attempt.noisy):
            return frame
        wide, plain = frame.widened(Promise.of(item, attempt.whole)), self.frame(frame.dtype)
        plain.request = "direct"
        rival = Survey(works(plain), "direct").lowest if frame.request == "auto" else NEVER
        if attempt.noisy:  # float64 may be noisy too, so it has to promise a large gain
            rival = rival / 3 * (item == 4)
        return wide if Survey(works(wide), wide.request).lowest < rival else plain

    def for_apply(
        self, frame: Frame, source: Operand, weight: Operand, target: Operand, ending: Ending
    ) -> Operands:
        residual = ending.residual and frame.data(ending.residual)
        ending = ending._replace(residual=residual, rounded=target.planes()[0].format)
        taps = frame.weight(weight, self.layer.weight_axes)
        return Operands(frame.data(source), taps, frame.data(target), ending)

    def apply(
        self,
        source: Operand,
        weight: Operand,
        target: Operand,
        ending: Ending,
        transposed: bool,
        conjugate: bool = False,
    ) -> list[Choice]:
        activation(ending.activation, 8 * arithmetic_type(target.dtype).itemsize)  # or refuse it
        if target.dtype.kind == "c" and any(ending[1:4]):
            raise TypeError(f"a {target.dtype} result takes a bias, and no other epilogue")
        if not all(target.shape):
            return []
        frame = self.frame(target.dtype)
        operands = self.for_apply(frame, source, weight, target, ending)
        assert operands.target and operands.weight
        if self.is_empty:
            passes.fill(frame, operands.target, operands.ending)
            return []
        is_bare = transposed and not any(ending[:4]) and target.dtype.char in "fd"
        if is_bare and exchange.suits(frame, self.layer.weight_axes):
            return [exchange.input_gradient(frame, operands)]
        frame, taps = frame.cropped(operands.weight)
        frame = self.exact(frame, lambda f: [f.work(f.backward if transposed else f.problem, True)])
        frame.shortcut = None if self.layer.attempt == _FIRST else self.layer.attempt.shortcut
        operands = operands._replace(weight=taps.transposed() if transposed else taps)
        return [passes.apply(frame, operands, transposed, conjugate)]

    def measured(
        self, source: Operand, weight: Operand, bias: Any, moments: Operand, target: Operand
    ) -> list[Choice]:
        """Direct sums whose epilogue has the moments, and at most a bias besides."""
        layer, frame = self.layer, self.frame(target.dtype)
        is_plain = layer.epilogue._replace(bias=False) == Epilogue(moments=True)
        if layer.kind is not Kind.CONV or not is_plain or self.is_empty:
            raise ValueError("only a plain convolution that has products can take moments")
        operands = self.for_apply(frame, source, weight, target, Ending(bias))
        work = frame.work(frame.problem, apply=True)._replace(saves=True)
        if reason := refusal(work, frame.data(target), moments):
            raise ValueError(f"cannot take the moments: {reason}")
        choice = Survey([work], "direct", measures=True).choose()
        choice.offer.write(self.program, operands._replace(moments=moments))
        return [choice]

    def gradients(self, grad: Operand, x: Operand, weight: Any, dx: Any, dw: Any) -> list[Choice]:
        if dw is None or self.is_empty:
            if dw is not None and all(dw.shape):
                passes.zeros(self.frame(dw.dtype), dw)
            return self.apply(grad, weight, dx, Ending(), True, True) if dx else []
        frame = self.frame(result_type(grad=grad.dtype, x=x.dtype))
        results, attempt = self._results(frame, grad, x, dw), self.layer.attempt
        each, is_real = results.step is not None, "c" not in (grad.dtype.kind, x.dtype.kind)
        frame = self.exact(frame, lambda f: f.gradient_works(each))
        alone = attempt.whole or attempt.noisy
        way = frame.for_weight(each, attempt.strict, shares=is_real and not alone)
        if attempt.mends:
            operands = frame, way, frame.data(grad), frame.data(x), results
            if attempt.strict:  # finite cells have overflowed
                passes.correlate(*operands, finish="gaps")
            else:
                passes.mend(*operands, attempt.sifts)
            return [way.choice]
        also, choices = None, [way.choice]
        if dx and way.joint and dx.dtype.kind != "c" and arithmetic_type(dx.dtype) == frame.dtype:
            also = self.for_apply(frame, grad, weight, dx, Ending())
            also = also._replace(weight=also.weight and also.weight.transposed())
        elif dx:
            choices[:0] = self.apply(grad, weight, dx, Ending(), True, True)
        passes.correlate(frame, way, frame.data(grad), frame.data(x), results, also)
        return choices

    def _results(self, frame: Frame, grad: Operand, x: Operand, out: Operand) -> passes.Results:
        kind, axes, step, norms = self.layer.kind, self.layer.weight_axes, None, None
        if kind is Kind.GRAD_WEIGHT_EACH:
            step, out = out.strides[0], out.pick(range(1, len(out.shape)))
        elif kind is Kind.NORMS:
            dtype, shape = result_type(grad=grad.dtype, x=x.dtype), self.weight_shape
            strides = tuple(prod(shape[a + 1 :]) * dtype.itemsize for a in range(len(shape)))
            step, norms, out = out.strides[0], out, Operand(out.ref, dtype, shape, strides)
        last = sum((n - 1) * stride for n, stride in zip(out.shape, out.strides, strict=True))
        if min(out.strides) < 0 or last != (prod(out.shape) - 1) * out.dtype.itemsize:
            raise RuntimeError(f"internal error: a gradient's strides {out.strides} leave gaps")
        return passes.Results(frame.weight(out, axes), step, norms)

    def for_bias(self, grad: Operand, db: Operand) -> list[Choice]:
        """The weight gradient of a pointwise convolution of ones."""
        if not all(grad.shape):
            if all(db.shape):
                passes.zeros(self.frame(db.dtype), db)
            return []
        batch, channels, *space = grad.pick(self.layer.data_axes).shape
        axes = tuple(Axis(size, size) for size in space)
        frame = self.frame(db.dtype, Problem(batch, 1, 1, channels, axes))
        grad, rank = frame.data(grad), len(frame.problem.axes)
        x = Operand.constant(1, (batch, 1, *grad.shape[2:]))
        weight = Operand(
            db.ref, db.dtype, (1, channels, 1, *[1] * rank), (0, *db.strides, 0, *[0] * rank)
        )
        choice = Survey(frame.gradient_works(), "direct").choose()
        way = ForWeight(choice, straight=choice.form == 0)
        passes.correlate(frame, way, grad, x, passes.Results(weight), checked=False)
        return []
