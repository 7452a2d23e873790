"""Turning the operands of a public function into JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from convgrad import geometry
from convgrad.geometry.dtypes import check_dtype


def as_jax(name: str, value: Any) -> Any:
    """Return `value` as a JAX array of a type that the kernels can read."""
    array = value if isinstance(value, jax.Array) else geometry.as_array(name, value)
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} has dtype {array.dtype}, but it must hold numbers")
    check_dtype(name, array.dtype)
    return jnp.asarray(array)


def widened(array: Any) -> Any:
    """Return 16-bit floats as float32, in which to sum them.

    Use it too before repeating cells, since the derivative of a repetition is a sum.
    """
    return array.astype(jnp.float32) if array.dtype.name in ("float16", "bfloat16") else array


def promoted(**operands: Any) -> list[Any]:
    """Cast the operands to JAX's promotion of them, or to its default float if that is exact."""
    arrays = [as_jax(name, value) for name, value in operands.items()]
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    return [array.astype(dtype) for array in arrays]
