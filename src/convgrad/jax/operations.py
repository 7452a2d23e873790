"""The back end for JAX arrays. It settles the types, and leaves to JAX what XLA can fuse."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from convgrad.geometry import Kind, Op, algebra, as_array
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.parsing import result_types
from convgrad.jax import gathering, primitive, windows
from convgrad.jax.windows import widened
from convgrad.ops import dense

_KEEP_TYPES = (Kind.EXTREME, Kind.IM2COL)


def adopt(name: str, value: Any, operands: Sequence[Any]) -> Any:
    array = value if isinstance(value, jax.Array) else as_array(name, value)
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} has dtype {array.dtype}, but it must hold numbers")
    check_dtype(name, array.dtype)
    return jnp.asarray(array)


def run(op: Op, *arrays: Any) -> Any:
    kind = op.kind
    dense.check_algorithm(op)
    result_types(kind, *[None if array is None else array.dtype for array in arrays])
    if kind.gathers:
        return _gathered(op, arrays)
    if kind is Kind.GRADIENTS:
        return algebra.apart(run, op, *arrays)
    if kind is Kind.EXTREME_GRAD:
        (grad,), (x, indices) = _promoted(arrays[0]), arrays[1:]
        if indices is None:
            finding = algebra.related(op, Kind.EXTREME, indices=True)
            _, indices = primitive.run(finding, jax.lax.stop_gradient(x))
            return primitive.run(algebra.related(op, Kind.SCATTER), grad, indices)
        # A program cannot raise for an index out of range, so it drops it, as JAX's own do.
        return windows.credited(op.geometry, grad, indices)
    if kind is Kind.GRAD_BIAS:
        batch, _, *space = op.geometry.data_axes
        return _promoted(*arrays)[0].sum((batch, *space))
    if "bias" not in kind.operands:
        return primitive.run(op, *(arrays if kind in _KEEP_TYPES else _promoted(*arrays)))
    result = primitive.run(algebra.related(op, kind), *_promoted(*arrays[:2]), None)
    if arrays[2] is None:
        return result
    bias = widened(arrays[2].astype(result.dtype))
    spread = jax.lax.broadcast_in_dim(bias, result.shape, (op.geometry.data_axes[1],))
    return (widened(result) + spread).astype(result.dtype)


def _gathered(op: Op, arrays: Sequence[Any]) -> Any:
    """The kernels of these ops take single or double precision, the same for all operands."""
    named = list(zip(op.kind.roles, arrays, strict=True))
    first = _promoted(*[a for role, a in named if a is not None and role not in ("bias", "table")])[
        0
    ]
    dtype = widened(first).dtype
    cast = [a if a is None or role == "table" else a.astype(dtype) for role, a in named]
    return jax.tree.map(lambda result: result.astype(first.dtype), gathering.run(op, *cast))


def _promoted(*arrays: Any) -> list[Any]:
    """Cast the operands to JAX's promotion of them, or to its default float if that is exact."""
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    return [array.astype(dtype) for array in arrays]
