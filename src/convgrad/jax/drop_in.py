"""`jax.lax.conv_general_dilated`, with JAX itself left to check and normalise the arguments."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convgrad.geometry import Axes, Convolution, Kind, Op, Window, algebra
from convgrad.geometry.layout import declared_order
from convgrad.geometry.limits import is_within_limits
from convgrad.jax import host, needs, primitive

PARAMETERS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count"),
)


class _Translation(NamedTuple):
    op: Op
    precision: Any
    batch_groups: int
    output_order: Axes
    dtype: Any


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """Convolve as `jax.lax.conv_general_dilated` does, on convgrad's kernels if on a CPU.

    >>> x, weight = jnp.array([[[1.0, 2.0, 4.0]]]), jnp.ones((1, 1, 2))
    >>> jax.grad(lambda w: conv_general_dilated(x, w, (1,), "VALID").sum())(weight)
    Array([[[3., 6.]]], dtype=float32)

    The arguments, results and errors are JAX's. What the kernels do not serve goes to JAX's own
    operation: other platforms, integers, 8-bit floats, weakly typed results, empty arrays, symbolic
    shapes, arrays on a mesh, and no or more than four spatial axes.
    """
    sliding = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    groups = feature_group_count, batch_group_count
    arguments = _hashable((*sliding, *groups, precision, preferred_element_type))
    if out_sharding is not None:  # Older releases of JAX have no such parameter.
        return lax.conv_general_dilated(lhs, rhs, *arguments, out_sharding=out_sharding)
    result = served(lhs, rhs, arguments, "auto")
    return lax.conv_general_dilated(lhs, rhs, *arguments) if result is None else result


def served(lhs: Any, rhs: Any, arguments: tuple[Any, ...], algorithm: str) -> Any:
    """The result for JAX's further `arguments`, in their order, or None if only JAX can serve."""
    if not (_is_served(lhs) and _is_served(rhs)) or host.is_left_to_jax(lhs, rhs):
        return None
    types, default = (jax.typeof(lhs), jax.typeof(rhs)), jnp.result_type(float)
    translation = _translate(*types, _hashable(arguments), algorithm, default)
    return translation and _convolve(translation, lhs, rhs)


def _is_served(array: Any) -> bool:
    return (
        isinstance(array, jax.Array | np.ndarray)
        and array.dtype.name in host.NATIVE_TYPES
        and 3 <= array.ndim <= 6
        and all(isinstance(size, int) and size > 0 for size in array.shape)
    )


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, lax.ConvDimensionNumbers):
        return lax.ConvDimensionNumbers(*map(_hashable, value))
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple | Iterator) else value


@functools.lru_cache(maxsize=1024)
def _translate(
    x: Any, weight: Any, arguments: tuple[Hashable, ...], algorithm: str, _default_float: Hashable
) -> _Translation | None:
    """Describe the call in our terms, or return None if only JAX can serve it.

    The default float is part of the cache's key because `jax_enable_x64` changes result types.
    """
    traced = jax.make_jaxpr(lambda *arrays: lax.conv_general_dilated(*arrays, *arguments))
    program = host.on_jax(traced, x, weight)
    given, dtype = program.eqns[-1].params, program.out_avals[0].dtype
    if missing := [name for name in PARAMETERS if name not in given]:
        needs.warn(f"{', '.join(missing)} in its convolution primitive")
        return None
    # Our results are never weakly typed, which would change how later operations promote them.
    if dtype.name not in host.NATIVE_TYPES or program.out_avals[0].weak_type:
        return None
    data_axes, weight_axes, output_axes = (tuple(map(int, s)) for s in given["dimension_numbers"])
    # The kernels take the spatial axes in the order in which the data has them.
    space = sorted(range(len(data_axes) - 2), key=lambda axis: data_axes[2 + axis])
    steps = given["window_strides"], given["rhs_dilation"], given["lhs_dilation"]
    sizes = (x.shape[axis] for axis in data_axes[2:]), (weight.shape[a] for a in weight_axes[2:])
    axes = list(zip(*sizes, *steps, *zip(*given["padding"], strict=True), strict=True))
    windows = tuple(Window(*map(int, axes[axis])) for axis in space)  # type: ignore[arg-type]
    # Batch groups become feature groups once their examples are moved to the channels.
    split = int(given["batch_group_count"])
    conv = Convolution(
        x.shape[data_axes[0]] // split,
        x.shape[data_axes[1]] * split,
        weight.shape[weight_axes[0]],
        int(given["feature_group_count"]) * split,
        windows,
        *((*order[:2], *(order[2 + a] for a in space)) for order in (data_axes, weight_axes)),
    )
    if not is_within_limits(conv):
        return None  # Such as a kernel that fits nowhere, for which JAX has an empty result.
    *_, precision, _ = arguments  # As passed, since None follows a setting that may change.
    order = declared_order(data_axes, output_axes)
    return _Translation(Op(Kind.CONV, conv, algorithm), precision, split, order, dtype)


def _convolve_arrays(translation: _Translation, x: Any, weight: Any) -> Any:
    op, precision, split, output_order, dtype = translation
    if split > 1:
        batch, channels = op.geometry.data_axes[:2]
        x = x.reshape(*x.shape[:batch], split, op.geometry.batch, *x.shape[batch + 1 :])
        x = algebra.fold(primitive.library(), x, batch, channels)
    result = primitive.run(op, x.astype(dtype), weight.astype(dtype), None, precision=precision)
    return jnp.transpose(result, output_order)


_convolve = jax.jit(_convolve_arrays, static_argnums=0, inline=True)
