"""The main primitive. It runs an `Op` without a bias, and `geometry.algebra` gives its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convgrad.geometry import Kind, Op, algebra
from convgrad.jax import host, needs, portable
from convgrad.jax.defining import define

Arrays = Sequence[Any]


def run(op: Op, *arrays: Any, precision: Any = lax.Precision.HIGHEST) -> Any:
    """Compute an op from operands of one type. `precision` is for JAX's own convolution."""
    given = [array for array in arrays if array is not None]
    function = _portable if host.is_left_to_jax(*given) else _primitive.bind
    results = function(*given, op=op, precision=precision)
    return tuple(results) if op.indices else results[0]


def library(precision: Any = lax.Precision.HIGHEST) -> algebra.Library:
    function = functools.partial(run, precision=precision)
    return algebra.Library(function, jnp.moveaxis, jnp.broadcast_to)


def _with_bias(op: Op, values: Arrays, absent: Any = None) -> list[Any]:
    """A primitive has no place for an operand that is None."""
    return [*values, *[absent] * (len(op.kind.operands) - len(values))]


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _result_types(first: Any, *others: Any, op: Op, precision: Any) -> list[Any]:
    dtype = jnp.finfo(first.dtype).dtype if op.kind is Kind.NORMS else first.dtype
    types = zip(op.shapes, (dtype, jnp.result_type(int)), strict=False)
    return [jax.core.ShapedArray(*each) for each in types]


def _on_cpu(*arrays: Any, op: Op, precision: Any) -> Any:
    results = _result_types(*arrays, op=op, precision=precision)
    return host.call_kernel(op, results, *_with_bias(op, arrays))


def _portable(*arrays: Any, op: Op, precision: Any) -> list[Any]:
    return _listed(host.on_jax(portable.run, library(precision), op, precision, *arrays))


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    filled = all(aval.size for aval in (*context.avals_in, *context.avals_out))
    function = _on_cpu if host.runs_here(context) and filled else _portable
    return mlir.lower_fun(function, multiple_results=True)(context, *operands, **parameters)


def _jvp(arrays: Arrays, tangents: Arrays, *, op: Op, precision: Any) -> tuple[Any, Any]:
    full = algebra.related(op, op.kind, indices=True) if op.kind is Kind.EXTREME else op
    results = _primitive.bind(*arrays, op=full, precision=precision)
    moving = _with_bias(op, [None if type(t) is ad.Zero else t for t in tangents])
    change = algebra.tangent(library(precision), op, _with_bias(op, arrays), moving, results[-1])
    results = results[: len(op.shapes)]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [zeros[0] if change is None else change, *zeros[1:]]


def _transpose(cotangents: Arrays, *operands: Any, op: Op, precision: Any) -> list[Any]:
    """JAX transposes without conjugating, so its cotangents are the conjugates of gradients."""
    if type(cotangents[0]) is ad.Zero:
        return [None] * len(operands)
    needed = _with_bias(op, [ad.is_undefined_primal(operand) for operand in operands], False)
    known = _with_bias(op, [None if ad.is_undefined_primal(a) else a for a in operands])
    gradients = algebra.adjoint(library(precision), op, jnp.conj(cotangents[0]), known, needed)
    return [None if g is None else jnp.conj(g) for g in gradients[: len(operands)]]


def _batch(arrays: Arrays, axes: Arrays, *, op: Op, precision: Any) -> tuple[Any, Any]:
    operands = _with_bias(op, arrays), _with_bias(op, axes)
    result, axis = algebra.mapped(library(precision), op, *operands)
    return _listed(result), [axis] * len(op.shapes)


if needs.ARE_MET:
    from jax.interpreters import ad, mlir

    _primitive = define("convgrad", _result_types, _lower, _jvp, _transpose, _batch)
