"""What it takes to run the kernels on XLA's own buffers on a CPU."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import prod
from typing import Any

import jax
import numpy as np

from convgrad.geometry import Array, Op
from convgrad.jax import needs
from convgrad.ops import dense

_TARGET = "convgrad"
NATIVE_TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


insists_on_jax = ContextVar("insists_on_jax", default=False)


def on_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose convolutions must stay JAX's own, even under `enable`."""
    token = insists_on_jax.set(True)
    try:
        return function(*arguments)
    finally:
        insists_on_jax.reset(token)


def is_left_to_jax(*arrays: Any) -> bool:
    """Tell whether we have no primitives, or the arrays have shardings that ours would lose."""
    if not needs.ARE_MET:
        return True
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def call_kernel(op: Op, results: Sequence[Any], *arrays: Any) -> Any:
    """Have the kernels fill buffers of the shapes and types of `results`. Both may hold None.

    The key follows from the call, so a program from JAX's persistent cache finds its own again.
    """
    from convgrad.cpu.runtime import xla

    forms = [None if a is None else (a.shape, np.dtype(a.dtype)) for a in (*arrays, *results)]
    key = int.from_bytes(hashlib.sha256(repr((op, forms)).encode()).digest()[:8]) >> 1
    xla.answers.setdefault(key, functools.partial(_fill, key, op, forms))
    function = jax.ffi.ffi_call(_TARGET, [result for result in results if result is not None])
    return function(*(array for array in arrays if array is not None), key=np.int64(key))


def _view(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def _fill(key: int, op: Op, forms: list[Any], board: Any, addresses: Sequence[int]) -> None:
    given = iter(addresses)
    arrays = [form and _view(next(given), *form) for form in forms]
    if op.indices and arrays[-1].dtype != np.int64:  # JAX's, without `jax_enable_x64`
        dense.fill(op, *arrays[:-1], wide := np.empty(arrays[-1].shape, np.int64))
        arrays[-1][...] = wide
    else:
        board.post(key, dense.fill(op, *arrays), [n for n, form in enumerate(forms) if form])


@functools.cache
def _is_registered() -> bool:
    from convgrad.cpu.runtime import xla

    capsule = jax.ffi.pycapsule(ctypes.c_void_p(xla.handler()))
    try:
        jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")
    except RuntimeError:
        needs.warn("version 0.1 of XLA's foreign function interface")
        return False
    return True


def runs_here(context: Any) -> bool:
    """An exported program outlives this process, so it cannot call back into it."""
    try:
        module = context.module_context
        is_local = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    except AttributeError as error:
        needs.warn(f"{error.name} in its lowering context")
        return False
    return is_local and _is_registered()
