"""The first time a call is seen: check it, and have the back end plan it.

Each function allocates the result before planning, so that a size that cannot be allocated
fails at once. Untouched pages cost nothing, so that array is simply dropped afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from convgrad import geometry
from convgrad.geometry import Array, Ints, Modes, Options, Padding, Shape


class Settings(NamedTuple):
    """The raw options of a call, in the order in which the public functions pack them."""

    stride: Ints
    padding: Padding
    dilation: Ints
    input_dilation: Ints
    padding_mode: Modes
    groups: SupportsIndex
    layout: str | None
    weight_layout: str | None
    algorithm: str

    def options(self) -> Options:
        """Return the options that shape the geometry."""
        return Options(
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            input_dilation=self.input_dilation,
            padding_mode=self.padding_mode,
            groups=self.groups,
            layout=self.layout,
            weight_layout=self.weight_layout,
        )


@dataclass(frozen=True, slots=True)
class Result:
    """The shape and type of an array that a plan fills."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    empty: Callable[[tuple[int, ...], np.dtype[Any]], Array]

    def new(self) -> Array:
        return self.empty(self.shape, self.dtype)

    def target(self, out: object, *operands: Array | None) -> Array:
        """Return the array to write: the checked `out`, or a new one."""
        if out is None:
            return self.empty(self.shape, self.dtype)
        return geometry.check_out(out, self.shape, self.dtype, *operands)


@dataclass(frozen=True, slots=True)
class Plan:
    """A prepared call with one result."""

    run: Callable[..., object]
    result: Result
    nbytes: int


@dataclass(frozen=True, slots=True)
class BackwardPlan:
    """A prepared `conv_backward`: `run(grad, x, weight)` returns the gradients."""

    run: Callable[[Array, Array, Array], geometry.Gradients]
    nbytes: int


def forward(x: Array, weight: Array, bias: Array | None, out: object, settings: Settings) -> Plan:
    from convgrad import cpu

    dtype = geometry.result_type(x=x.dtype, weight=weight.dtype)
    conv = geometry.describe(x.shape, weight.shape, **settings.options())
    geometry.check_bias(bias, conv.out_channels, dtype)
    algorithm = geometry.parse_algorithm(settings.algorithm)
    result = Result(conv.output_shape, dtype, cpu.empty)
    target = result.target(out, x, weight, bias)
    run, nbytes = cpu.prepare_forward(conv, algorithm, x, weight, bias, target)
    return Plan(run, result, nbytes)


def grad_input(
    grad: Array, weight: Array, input_shape: Shape, out: object, settings: Settings
) -> Plan:
    from convgrad import cpu

    dtype = geometry.result_type(grad=grad.dtype, weight=weight.dtype)
    conv = geometry.describe(input_shape, weight.shape, **settings.options())
    geometry.check_grad(grad, conv)
    algorithm = geometry.parse_algorithm(settings.algorithm)
    result = Result(conv.input_shape, dtype, cpu.empty)
    target = result.target(out, grad, weight)
    run, nbytes = cpu.prepare_transposed(
        conv, algorithm, grad, weight, None, target, conjugate=True
    )
    return Plan(run, result, nbytes)


def grad_weight(
    grad: Array,
    x: Array,
    weight_shape: Shape,
    out: object,
    settings: Settings,
    per_example: bool = False,
) -> Plan:
    from convgrad import cpu
    from convgrad.cpu import examples

    dtype = geometry.result_type(grad=grad.dtype, x=x.dtype)
    conv = geometry.describe(x.shape, weight_shape, **settings.options())
    geometry.check_grad(grad, conv)
    algorithm = geometry.parse_algorithm(settings.algorithm)
    batch = (conv.batch,) if per_example else ()
    result = Result(batch + conv.weight_shape, dtype, cpu.empty)
    target = result.target(out, grad, x)
    prepare = examples.prepare_each if per_example else cpu.prepare_grad_weight
    run, nbytes = prepare(conv, algorithm, grad, x, target)
    return Plan(run, result, nbytes)


def grad_weight_norms(grad: Array, x: Array, weight_shape: Shape, settings: Settings) -> Plan:
    from convgrad import cpu
    from convgrad.cpu import examples

    dtype = geometry.result_type(grad=grad.dtype, x=x.dtype)
    conv = geometry.describe(x.shape, weight_shape, **settings.options())
    geometry.check_grad(grad, conv)
    algorithm = geometry.parse_algorithm(settings.algorithm)
    run, nbytes = examples.prepare_norms(conv, algorithm, grad, x, dtype)
    return Plan(run, Result((conv.batch,), np.empty(0, dtype).real.dtype, cpu.empty), nbytes)


def grad_bias(grad: Array, layout: str | None) -> Plan:
    from convgrad import cpu

    dtype = geometry.result_type(grad=grad.dtype)
    axes = geometry.grad_axes(grad.shape, layout)
    result = Result((grad.shape[axes[1]],), dtype, cpu.empty)
    run, nbytes = cpu.prepare_grad_bias(grad, axes, result.new())
    return Plan(run, result, nbytes)


def transpose(
    x: Array,
    weight: Array,
    bias: Array | None,
    output_padding: Ints,
    output_size: Ints | None,
    settings: Settings,
) -> Plan:
    from convgrad import cpu

    dtype = geometry.result_type(x=x.dtype, weight=weight.dtype)
    conv = geometry.describe_transposed(
        x.shape,
        weight.shape,
        output_padding=output_padding,
        output_size=output_size,
        **settings.options(),
    )
    geometry.check_bias(bias, conv.in_channels, dtype)
    algorithm = geometry.parse_algorithm(settings.algorithm)
    result = Result(conv.input_shape, dtype, cpu.empty)
    run, nbytes = cpu.prepare_transposed(
        conv, algorithm, x, weight, bias, result.new(), conjugate=False
    )
    return Plan(run, result, nbytes)


def backward(grad: Array, x: Array, weight: Array, wrt: object, settings: Settings) -> BackwardPlan:
    from convgrad import cpu

    wanted = geometry.parse_wrt(wrt)
    input_type = geometry.result_type(grad=grad.dtype, weight=weight.dtype)
    weight_type = geometry.result_type(grad=grad.dtype, x=x.dtype)
    conv = geometry.describe(x.shape, weight.shape, **settings.options())
    geometry.check_grad(grad, conv)
    algorithm = geometry.parse_algorithm(settings.algorithm)

    # One pass shares work between the two gradients, but it has one arithmetic type.
    both = joint = None
    for_input = for_weight = None
    if {"input", "weight"} <= wanted and input_type == weight_type:
        both = Result(x.shape, input_type, cpu.empty), Result(weight.shape, weight_type, cpu.empty)
        joint = cpu.prepare_gradients(
            conv, algorithm, grad, x, weight, both[0].new(), both[1].new()
        )
    else:
        if "input" in wanted:
            for_input = grad_input(grad, weight, x.shape, None, settings)
        if "weight" in wanted:
            for_weight = grad_weight(grad, x, weight.shape, None, settings)
    for_bias = grad_bias(grad, settings.layout) if "bias" in wanted else None

    def run(grad: Array, x: Array, weight: Array) -> geometry.Gradients:
        dx = dw = db = None
        if both is not None and joint is not None:
            dx, dw = both[0].new(), both[1].new()
            joint.run(grad, x, weight, dx, dw)
        if for_input is not None:
            dx = for_input.result.new()
            for_input.run(grad, weight, None, dx)
        if for_weight is not None:
            dw = for_weight.result.new()
            for_weight.run(grad, x, dw)
        if for_bias is not None:
            db = for_bias.result.new()
            for_bias.run(grad, db)
        return geometry.Gradients(dx, dw, db)

    parts = (joint, for_input, for_weight, for_bias)
    return BackwardPlan(run, sum(part.nbytes for part in parts if part is not None))
