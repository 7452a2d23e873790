"""The interfaces for extending JAX, which change between releases, and the probe for them."""

import functools
import pkgutil
import warnings
from typing import Any

import jax

NEEDS = (
    "jax:typeof",
    "jax.core:ShapedArray",
    "jax.extend.core:Primitive",
    "jax.ffi:ffi_call",
    "jax.ffi:pycapsule",
    "jax.ffi:register_ffi_target",
    "jax.interpreters.ad:Zero",
    "jax.interpreters.ad:is_undefined_primal",
    "jax.interpreters.ad:primitive_jvps",
    "jax.interpreters.ad:primitive_transposes",
    "jax.interpreters.batching:primitive_batchers",
    "jax.interpreters.mlir:lower_fun",
    "jax.interpreters.mlir:register_lowering",
    "jax.sharding:get_abstract_mesh",
)


@functools.cache
def warn(missing: str) -> None:
    """Say, once, why JAX is doing the work."""
    warnings.warn(
        f"JAX {jax.__version__} lacks {missing}, so convgrad will use JAX's own operations. "
        f"Upgrade whichever of the two is older.",
        RuntimeWarning,
        stacklevel=2,
    )


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


_missing = [name.replace(":", ".") for name in NEEDS if _find(name) is None]
ARE_MET = not _missing
if _missing:
    warn(", ".join(_missing))
