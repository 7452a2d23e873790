"""What it takes to run the kernels on XLA's own buffers on a CPU."""

import _thread
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from convgrad.geometry import Array, Op
from convgrad.jax import needs
from convgrad.ops import dense

if needs.ARE_MET:
    from jax.experimental.buffer_callback import buffer_callback

NATIVE_TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def is_left_to_jax(*arrays: Any) -> bool:
    """Tell whether we have no primitives, or the arrays have shardings that ours would lose."""
    if not needs.ARE_MET:
        return True
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


class _Resend:
    """Interrupts again when freed. The finalizer is native, so it cannot swallow that itself."""

    __del__ = _thread.interrupt_main


def call_kernel(op: Op, results: Sequence[Any], *arrays: Any) -> Any:
    """Have the kernels fill buffers of the shapes and types of `results`. Operands may be None."""

    def callback(_context: object, outs: Any, *buffers: Any) -> None:
        try:
            _fill(op, [b if b is None else np.asarray(b) for b in buffers], *map(np.asarray, outs))
        except KeyboardInterrupt as interrupt:
            # XLA keeps only the text, in an error that `except Exception` would swallow.
            vars(interrupt)["resend"] = _Resend()
            raise

    return buffer_callback(callback, tuple(results))(*arrays)


def _fill(op: Op, operands: list[Any], result: Array, *indices: Array) -> None:
    """Without `jax_enable_x64`, JAX's indices are narrower than the kernels'."""
    wide = [a if a.dtype == np.int64 else np.empty(a.shape, np.int64) for a in indices]
    dense.fill(op, *operands, result, *wide)
    if indices and wide[0] is not indices[0]:
        indices[0][...] = wide[0]


def runs_here(context: Any) -> bool:
    """An exported program outlives this process, so it cannot call back into it."""
    try:
        module = context.module_context
        return tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    except AttributeError as error:
        needs.warn(f"{error.name} in its lowering context")
        return False
