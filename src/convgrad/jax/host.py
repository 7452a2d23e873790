"""Primitives that run a NumPy kernel on XLA's own buffers on a CPU, and plain JAX elsewhere."""

import _thread
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from convgrad.jax import needs

if needs.ARE_MET:
    from jax.experimental.buffer_callback import buffer_callback
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

NATIVE_TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")

Function = Callable[..., Any]


def is_left_to_jax(*arrays: Any) -> bool:
    """Tell whether we have no primitives, or the arrays have shardings that ours would lose."""
    if not needs.ARE_MET:
        return True
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


class _Resend:
    """Interrupts again when freed. The finalizer is native, so it cannot swallow that itself."""

    __del__ = _thread.interrupt_main


def _writable(buffer: Any) -> Any:
    """View a buffer through a memoryview, as an `out`'s owner must allow weak references."""
    array = np.asarray(buffer)
    return np.asarray(array.view(np.uint8).data).view(array.dtype)


def call_kernel(kernel: Function, result: Any, *arrays: Any) -> Any:
    """Have `kernel(*arrays, out=...)` fill a buffer of the shape and type of `result`."""

    def callback(_context: object, out: Any, *buffers: Any) -> None:
        try:
            kernel(*map(np.asarray, buffers), out=_writable(out))
        except KeyboardInterrupt as interrupt:
            # XLA keeps only the text, in an error that `except Exception` would swallow.
            vars(interrupt)["resend"] = _Resend()
            raise

    return buffer_callback(callback, result)(*arrays)


def _runs_here(context: Any) -> bool:
    """An exported program outlives this process, so it cannot call back into it."""
    try:
        module = context.module_context
        return tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    except AttributeError as error:
        needs.warn(f"{error.name} in its lowering context")
        return False


def define(name: str, result_type: Function, on_cpu: Function, portable: Function) -> Any:
    """Return a primitive with one result, which is still to be given rules for transformations.

    Each function takes the primitive's operands and its keyword parameters.
    """
    primitive = Primitive(name)
    primitive.def_abstract_eval(result_type)

    @functools.lru_cache(maxsize=1024)
    def compiled(**parameters: Hashable) -> Any:
        return jax.jit(functools.partial(primitive.bind, **parameters))

    def evaluate(*arrays: Any, **parameters: Hashable) -> Any:
        with jax.disable_jit(False):
            return compiled(**parameters)(*arrays)

    def lower(context: Any, *operands: Any, **parameters: Hashable) -> Any:
        here = _runs_here(context)
        filled = all(aval.size for aval in (*context.avals_in, *context.avals_out))
        rule = mlir.lower_fun(on_cpu if here and filled else portable, multiple_results=False)
        return rule(context, *operands, **parameters)

    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, lower)
    return primitive


def shortcut(definition: Function, kernel: Function, setting: Hashable, *arrays: Any) -> Any:
    """Return `definition(setting, *arrays)`, computed by `kernel(setting, *arrays, out=...)`.

    Derivatives, `vmap` and other platforms use the definition.
    """
    if is_left_to_jax(*arrays):
        return definition(setting, *arrays)
    return _shortcut.bind(*arrays, definition=definition, kernel=kernel, setting=setting)


def _defined(*arrays: Any, definition: Function, kernel: Function, setting: Hashable) -> Any:
    return definition(setting, *arrays)


def _shortcut_type(*avals: Any, **parameters: Any) -> Any:
    result = jax.eval_shape(functools.partial(_defined, **parameters), *avals)
    return jax.core.ShapedArray(result.shape, result.dtype)


def _shortcut_on_cpu(*arrays: Any, **parameters: Any) -> Any:
    result = _shortcut_type(*map(jax.typeof, arrays), **parameters)
    kernel = functools.partial(parameters["kernel"], parameters["setting"])
    return call_kernel(kernel, result, *arrays)


def _shortcut_jvp(arrays: Any, tangents: Any, **parameters: Any) -> Any:
    moving = [place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*values: Any) -> Any:
        chosen = dict(zip(moving, values, strict=True))
        return _defined(*(chosen.get(i, array) for i, array in enumerate(arrays)), **parameters)

    _, tangent = jax.jvp(function, [arrays[i] for i in moving], [tangents[i] for i in moving])
    return _shortcut.bind(*arrays, **parameters), tangent


def _shortcut_batch(arrays: Any, axes: Any, **parameters: Any) -> Any:
    return jax.vmap(functools.partial(_defined, **parameters), tuple(axes))(*arrays), 0


if needs.ARE_MET:
    _shortcut = define("convgrad_shortcut", _shortcut_type, _shortcut_on_cpu, _defined)
    ad.primitive_jvps[_shortcut] = _shortcut_jvp
    batching.primitive_batchers[_shortcut] = _shortcut_batch
