"""The CPU back end's one entry: from an `Op` and the forms of its arrays to a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from convgrad.cpu import calls, examples, planner, pooling
from convgrad.cpu.bias import prepare_grad_bias
from convgrad.cpu.passes import Prepared as Plan
from convgrad.cpu.problem import Array
from convgrad.geometry import Epilogue, Kind, Op, result_type

__all__ = ["Plan", "plan"]


def plan(op: Op, *arrays: Array | None) -> Plan:
    """Plan `op` for its operands and then its results, with None for those that are absent.

    Only their types, shapes and strides are read. `run(*arrays)` fills the results for arrays of
    the same forms. Results are dense, with their axes in any order. Nothing is cached here.
    """
    planner.check_name(op.algorithm)
    if op.epilogue._replace(bias=False) != Epilogue():
        raise NotImplementedError(f"only the bias is served, not {op.epilogue}")
    return _PLANNERS[op.kind](op, *arrays)


def _transposed(op: Op, *arrays: Any) -> Plan:
    conjugate = op.kind is not Kind.TRANSPOSE
    return calls.prepare_transposed(op.geometry, op.algorithm, *arrays, conjugate=conjugate)


def _grad_input(op: Op, grad: Array, weight: Array, dx: Array) -> Plan:
    run, nbytes = _transposed(op, grad, weight, None, dx)
    return Plan(lambda grad, weight, dx: run(grad, weight, None, dx), nbytes)


def _norms(op: Op, grad: Array, x: Array, norms: Array) -> Plan:
    dtype = result_type(grad=grad.dtype, x=x.dtype)
    return examples.prepare_norms(op.geometry, op.algorithm, grad, x, dtype)


def _gradients(op: Op, grad: Array, x: Array, weight: Array, dx: Any, dw: Any, db: Any) -> Plan:
    conv, algorithm = op.geometry, op.algorithm
    both = for_input = for_weight = for_bias = None
    # One pass shares work between the two gradients, but it has one arithmetic type.
    if dx is not None and dw is not None and dx.dtype == dw.dtype:
        both = calls.prepare_gradients(conv, algorithm, grad, x, weight, dx, dw)
    else:
        if dx is not None:
            for_input = _transposed(op, grad, weight, None, dx)
        if dw is not None:
            for_weight = calls.prepare_grad_weight(conv, algorithm, grad, x, dw)
    if db is not None:
        for_bias = prepare_grad_bias(grad, conv.data_axes, db)

    def run(grad: Array, x: Array, weight: Array, dx: Any, dw: Any, db: Any) -> None:
        if both:
            both.run(grad, x, weight, dx, dw)
        if for_input:
            for_input.run(grad, weight, None, dx)
        if for_weight:
            for_weight.run(grad, x, dw)
        if for_bias:
            for_bias.run(grad, db)

    return Plan(run, sum(part.nbytes for part in (both, for_input, for_weight, for_bias) if part))


def _extreme_grad(op: Op, grad: Array, x: Array, indices: Array | None, dx: Array) -> Plan:
    if indices is None:
        run, nbytes = pooling.extreme_grad(op.geometry, grad, x, dx, op.largest)
        return Plan(lambda grad, x, indices, dx: run(grad, x, dx), nbytes)
    run, nbytes = pooling.indexed_grad(op.geometry, grad, indices, dx)
    return Plan(lambda grad, x, indices, dx: run(grad, indices, dx), nbytes)


def _convolution(prepare: Callable[..., Plan]) -> Callable[..., Plan]:
    return lambda op, *arrays: prepare(op.geometry, op.algorithm, *arrays)


_PLANNERS: dict[Kind, Callable[..., Plan]] = {
    Kind.CONV: _convolution(calls.prepare_forward),
    Kind.TRANSPOSE: _transposed,
    Kind.GRAD_INPUT: _grad_input,
    Kind.GRAD_WEIGHT: _convolution(calls.prepare_grad_weight),
    Kind.GRAD_WEIGHT_EACH: _convolution(examples.prepare_each),
    Kind.NORMS: _norms,
    Kind.GRAD_BIAS: lambda op, grad, db: prepare_grad_bias(grad, op.geometry.data_axes, db),
    Kind.GRADIENTS: _gradients,
    Kind.EXTREME: lambda op, *arrays: pooling.extreme(op.geometry, op.largest, *arrays),
    Kind.EXTREME_GRAD: _extreme_grad,
    Kind.AVERAGE: lambda op, x, y: pooling.average(op.geometry, x, y, op.count_padding),
    Kind.AVERAGE_GRAD: lambda op, y, x: pooling.average_grad(op.geometry, y, x, op.count_padding),
    Kind.IM2COL: lambda op, x, columns: pooling.im2col(op.geometry, x, columns),
    Kind.COL2IM: lambda op, columns, dx: pooling.col2im(op.geometry, columns, dx),
    Kind.GATHER: lambda op, x, indices, y: pooling.gather(x, indices, y, op.geometry.data_axes),
    Kind.SCATTER: lambda op, *arrays: pooling.indexed_grad(op.geometry, *arrays),
}
