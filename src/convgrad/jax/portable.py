"""Every `Op` in JAX's own operations, for other platforms, meshes and exported programs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convgrad.geometry import Convolution, Kind, Op, algebra
from convgrad.geometry.window import NUMPY_MODES
from convgrad.jax import windows
from convgrad.jax.windows import widened

_POOLINGS: dict[Kind, Callable[..., Any]] = {
    Kind.AVERAGE: lambda op, x: windows.means(op.geometry, x, op.count_padding),
    Kind.AVERAGE_GRAD: lambda op, grad: windows.shares(op.geometry, grad, op.count_padding),
    Kind.IM2COL: lambda op, x: windows.columns(op.geometry, x),
    Kind.COL2IM: lambda op, columns: windows.column_sums(op.geometry, columns),
    Kind.GATHER: lambda op, *arrays: windows.picked(op.geometry, *arrays),
    Kind.SCATTER: lambda op, *arrays: windows.credited(op.geometry, *arrays),
    Kind.EXTREME: lambda op, x: windows.extremes(op.geometry, x, op.largest)[: len(op.shapes)],
}


def run(library: algebra.Library, op: Op, precision: Any, *arrays: Any) -> Any:
    """Compute an op without a bias. `library` runs any others that it is defined by."""
    kind = op.kind
    if kind.pools:
        return _POOLINGS[kind](op, *arrays)
    if kind is Kind.NORMS:
        return _norms(library.run(algebra.related(op, Kind.GRAD_WEIGHT_EACH), *arrays))
    if kind is Kind.GRAD_WEIGHT_EACH:
        return algebra.by_example(library, algebra.related(op, Kind.GRAD_WEIGHT), *arrays)
    first, second = arrays
    # Made from both operands, so that under `shard_map` it varies wherever they do.
    zeros = jnp.where(False, first, 0).sum() + jnp.where(False, second, 0).sum()
    zeros = jnp.broadcast_to(zeros, op.shapes[0])
    if 0 in op.geometry.output_shape:
        return zeros
    if kind is Kind.CONV:
        return _forward(op.geometry, first, second, precision)
    factor = second if kind is Kind.TRANSPOSE else jnp.conj(second)

    def linear(unknown: Any) -> Any:
        x, weight = (factor, unknown) if kind is Kind.GRAD_WEIGHT else (unknown, factor)
        return _forward(op.geometry, x, weight, precision)

    return jax.vjp(linear, zeros)[1](first)[0]


def _forward(conv: Convolution, x: Any, weight: Any, precision: Any) -> Any:
    padding = []
    for axis, window in zip(conv.data_axes[2:], conv.windows, strict=True):
        before, after = window.before, window.after
        if window.mode != "zeros":
            widths = [(0, 0)] * x.ndim
            widths[axis] = max(before, 0), max(after, 0)
            x = jnp.pad(widened(x), widths, NUMPY_MODES[window.mode])
            before, after = min(before, 0), min(after, 0)
        padding.append((before, after))
    return lax.conv_general_dilated(
        x.astype(weight.dtype),
        weight,
        [window.stride for window in conv.windows],
        padding,
        [window.input_dilation for window in conv.windows],
        [window.dilation for window in conv.windows],
        lax.ConvDimensionNumbers(conv.data_axes, conv.weight_axes, conv.data_axes),
        conv.groups,
        precision=precision,
    )


def _norms(each: Any) -> Any:
    wide, axes = widened(each), tuple(range(1, each.ndim))
    # With the largest magnitude near 1, the squares stay in range. XLA flushes subnormal numbers
    # to zero, so neither the scale nor its inverse may be one.
    tiny = jnp.finfo(wide.dtype).tiny
    peaks = abs(lax.stop_gradient(wide)).max(axes, initial=0).clip(tiny, 1 / tiny)
    wide = wide * jnp.expand_dims(1 / peaks, axes).astype(wide.dtype)
    squares = (wide * jnp.conj(wide)).real.sum(axes)
    # The inner choice keeps the derivative finite for an example with no gradient.
    norms = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return (peaks * norms).astype(each.real.dtype)
