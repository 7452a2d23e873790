"""Preparing a call on any arrays: empty ones, complex ones, and weights of another type."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from convgrad.cpu import folding, passes, planner
from convgrad.cpu.passes import NOTHING, Frame, Prepared, bias_operand, bind, bind_apply, mended
from convgrad.cpu.problem import Array, Operands
from convgrad.geometry import Convolution


def arithmetic_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The real type in which results of `dtype` are summed."""
    wide = dtype.itemsize == (16 if dtype.kind == "c" else 8)
    return np.dtype(np.float64 if wide else np.float32)


def is_empty(conv: Convolution) -> bool:
    return 0 in (*conv.input_shape, *conv.weight_shape, *conv.output_shape)


def _fill(conv: Convolution, out: Array, bias: Array | None) -> None:
    np.moveaxis(out, conv.data_axes[1], -1)[...] = 0 if bias is None else bias


def _cast(array: Array | None, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):  # the kernels overflow to infinity silently too
        return NOTHING if array is None else array.astype(dtype, copy=False)


def _real_pass(
    frame: Frame,
    transposed: bool,
    source: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    adds: bool = False,
) -> Prepared:
    """`run(source, weight, bias, out)`, for the forward pass or its transpose."""
    dtype = frame.dtype
    ready = weight.dtype == dtype and (bias is None or bias.dtype == dtype)

    def cast(weight: Array, bias: Array | None) -> tuple[Array, Array]:
        # The bias is rounded to the result's type first, which may be the narrower one.
        return _cast(weight, dtype), _cast(_cast(bias, result_type), dtype)

    result_type = out.dtype
    ready &= bias is None or result_type == dtype
    weight, shift = cast(weight, bias)
    taps = frame.weight(weight).transposed() if transposed else frame.weight(weight)
    shifts = None if bias is None else bias_operand(shift)
    operands = Operands(frame.data(source), taps, shifts, frame.data(out), accumulate=adds)
    choice = frame.grad_input() if transposed else frame.forward()
    inner, nbytes = (bind if adds else bind_apply)(choice, operands)
    border = None
    if transposed and frame.folded_axes:
        border = folding.prepare(frame, taps, operands.source, frame.data(out))

    def run(source: Array, weight: Array, bias: Array | None, out: Array) -> object:
        if not ready:
            weight, bias = cast(weight, bias)
        spoiled = inner(source, weight, NOTHING if bias is None else bias, out, NOTHING, NOTHING)
        if border:
            border.run(source, weight, out)
        return spoiled

    return Prepared(run, nbytes + (border.nbytes if border else 0))


def _parts(array: Array | None) -> list[Array]:
    if array is None:
        return []
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _complex_pass(
    frame: Frame,
    transposed: bool,
    conjugate: bool,
    source: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
) -> Prepared:
    """Up to four real passes over the real and imaginary parts, where they lie."""

    def steps(
        source: Array, weight: Array, bias: Array | None, out: Array
    ) -> list[tuple[Any, ...]]:
        weights = _parts(weight.conj() if conjugate else weight)
        biases = _parts(_cast(bias, out.dtype)) if bias is not None else [None, None]
        result: list[tuple[Any, ...]] = []
        for k, target in enumerate(_parts(out)):
            terms = [
                (part, -w if i + j == 2 else w)
                for i, part in enumerate(_parts(source))
                for j, w in enumerate(weights)
                if (i + j) % 2 == k
            ]
            result += [
                (*term, None if n else biases[k], target, n > 0) for n, term in enumerate(terms)
            ]
        return result

    def prepare(frame: Frame, *arrays: Any) -> list[Prepared]:
        return [_real_pass(frame, transposed, *step) for step in steps(*arrays)]

    def run_all(plans: list[Prepared], *arrays: Any) -> bool:
        return any(plan.run(*step[:-1]) for plan, step in zip(plans, steps(*arrays), strict=True))

    def run(*arrays: Any) -> None:
        # A sum that a smeared NaN was added to cannot be mended, so everything is done again.
        if run_all(plans, *arrays):
            run_all(prepare(Frame(frame.conv, frame.dtype, "direct"), *arrays), *arrays)

    plans = prepare(frame, source, weight, bias, out)
    return Prepared(run, sum(plan.nbytes for plan in plans))


def _apply(
    conv: Convolution,
    algorithm: str,
    transposed: bool,
    conjugate: bool,
    source: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
) -> Prepared:
    planner.check_name(algorithm)
    if is_empty(conv):
        return Prepared(lambda source, weight, bias, out: _fill(conv, out, bias), 0)
    frame = Frame(conv, arithmetic_type(out.dtype), algorithm)
    if out.dtype.kind == "c":
        return _complex_pass(frame, transposed, conjugate, source, weight, bias, out)
    return _real_pass(frame, transposed, source, weight, bias, out)


def prepare_forward(
    conv: Convolution, algorithm: str, x: Array, weight: Array, bias: Array | None, out: Array
) -> Prepared:
    """`run(x, weight, bias, out)`, for arrays with the shapes, strides and types of these."""
    return _apply(conv, algorithm, False, False, x, weight, bias, out)


def prepare_transposed(
    conv: Convolution,
    algorithm: str,
    grad: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    *,
    conjugate: bool,
) -> Prepared:
    """`run(grad, weight, bias, out)`: the input gradient, or a transposed convolution."""
    return _apply(conv, algorithm, True, conjugate, grad, weight, bias, out)


def prepare_grad_weight(
    conv: Convolution, algorithm: str, grad: Array, x: Array, out: Array
) -> Prepared:
    """`run(grad, x, out)`. If `out` has a leading batch axis, each example's is kept apart."""
    planner.check_name(algorithm)
    if is_empty(conv):
        return Prepared(lambda grad, x, out: out.fill(0), 0)
    frame = Frame(conv, arithmetic_type(out.dtype), algorithm)
    if out.dtype == frame.dtype:
        return passes.weight_gradient(frame, grad, x, out)
    sample = np.empty(out.shape, frame.dtype)
    plan = passes.weight_gradient(frame, _parts(grad)[0], _parts(x)[0], sample)

    def run(grad: Array, x: Array, out: Array) -> None:
        term = np.empty(out.shape, frame.dtype)
        sums = np.zeros((len(_parts(out)), *out.shape), frame.dtype)
        with np.errstate(all="ignore"):
            for i, grad_part in enumerate(_parts(grad)):
                for j, x_part in enumerate(_parts(x)):  # grad times the conjugate of x
                    plan.run(grad_part, x_part, term)
                    sums[(i + j) % 2] += -term if j > i else term
            for part, total in zip(_parts(out), sums, strict=True):
                part[...] = total

    return Prepared(run, plan.nbytes)


def prepare_gradients(
    conv: Convolution, algorithm: str, grad: Array, x: Array, weight: Array, dx: Array, dw: Array
) -> Prepared:
    """`run(grad, x, weight, dx, dw)`, where the two gradients have one type."""
    planner.check_name(algorithm)
    dtype = arithmetic_type(dx.dtype)
    arrays = grad, x, weight, dx, dw
    frame = None if is_empty(conv) else Frame(conv, dtype, algorithm)
    choice = frame and dx.dtype == weight.dtype == dtype and frame.both_gradients()
    if not (frame and choice):
        return _one_by_one(conv, algorithm, *arrays)
    taps, sums = frame.weight(weight).transposed(), frame.weight(dw).transposed()
    operands = Operands(
        frame.data(grad), taps, None, frame.data(dx), frame.data(x), sums, checked=True
    )
    inner, nbytes = bind(choice, operands)
    together = Prepared(lambda grad, x, w, dx, dw: inner(grad, w, NOTHING, dx, x, dw), nbytes)
    return mended(together, partial(_one_by_one, conv, "direct"))


def _one_by_one(
    conv: Convolution, algorithm: str, grad: Array, x: Array, weight: Array, dx: Array, dw: Array
) -> Prepared:
    for_input = prepare_transposed(conv, algorithm, grad, weight, None, dx, conjugate=True)
    for_weight = prepare_grad_weight(conv, algorithm, grad, x, dw)

    def run(grad: Array, x: Array, weight: Array, dx: Array, dw: Array) -> None:
        for_input.run(grad, weight, None, dx)
        for_weight.run(grad, x, dw)

    return Prepared(run, for_input.nbytes + for_weight.nbytes)
