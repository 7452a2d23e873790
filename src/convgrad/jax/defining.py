"""Registering a primitive with JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

Rule = Callable[..., Any]


def define(name: str, types: Rule, lower: Rule, jvp: Rule, transpose: Rule, batch: Rule) -> Any:
    """Return a primitive with several results. Outside `jit`, each call is compiled by itself."""
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    @functools.lru_cache(maxsize=1024)
    def compiled(**parameters: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **parameters))

    def evaluate(*arrays: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**parameters)(*arrays)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    return primitive
