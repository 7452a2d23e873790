"""Convolution for JAX: `jax.lax.conv_general_dilated` on convgrad's kernels.

>>> import jax.numpy as jnp
>>> x, weight = jnp.array([[[1.0, 2.0, 4.0]]]), jnp.array([[[-1.0, 1.0]]])
>>> conv_general_dilated(x, weight, (1,), "VALID")
Array([[[1., 2.]]], dtype=float32)

`enable()` sends every model through it, unchanged. `convgrad.conv` and the other public functions
take JAX arrays without this import.
"""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError("convgrad.jax needs JAX: pip install 'convgrad[jax]'", name="jax")

from convgrad.jax.drop_in import conv_general_dilated
from convgrad.jax.override import disable, enable, enabled

__all__ = ["conv_general_dilated", "disable", "enable", "enabled"]
