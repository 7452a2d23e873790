"""One pass of a convolution, on convgrad's kernels or on JAX's own operation.

The sum of `conv(input, weight) * output` is linear in each of its three arrays. A pass takes two
of them, in that order, and gives the partial derivative for the third, with nothing conjugated.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convgrad import ops
from convgrad.geometry import Convolution
from convgrad.geometry.layout import SPATIAL_LETTERS
from convgrad.jax.host import call_kernel
from convgrad.jax.operands import widened

_ROLES = ("input", "weight", "output")

_PAD_MODES = {
    "circular": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
}


class Pass(NamedTuple):
    """Which array of which convolution to compute. `precision` is for JAX's own operation."""

    result: str
    conv: Convolution
    algorithm: str = "auto"
    precision: Any = lax.Precision.HIGHEST

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(role for role in _ROLES if role != self.result)

    @property
    def shape(self) -> tuple[int, ...]:
        conv = self.conv
        return (conv.input_shape, conv.weight_shape, conv.output_shape)[_ROLES.index(self.result)]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the NumPy function that computes this pass."""
        return {**options_of(self.conv), "algorithm": self.algorithm}


def options_of(conv: Convolution) -> dict[str, Any]:
    """Return the options with which the public functions compute `conv`."""
    places = conv.data_axes[2:]
    order = sorted(range(len(places)), key=places.__getitem__)
    windows = [conv.windows[axis] for axis in order]
    letters = "".join(SPATIAL_LETTERS[order.index(axis) - len(order)] for axis in range(len(order)))

    def layout(names: str, axes: tuple[int, ...]) -> str:
        return "".join(name for _, name in sorted(zip(axes, names, strict=True)))

    def per_axis(name: str) -> Any:
        values = tuple(getattr(window, name) for window in windows)
        return values[0] if len(set(values)) == 1 else values  # One value is quicker to look up.

    return {
        "stride": per_axis("stride"),
        "padding": tuple((window.before, window.after) for window in windows),
        "dilation": per_axis("dilation"),
        "input_dilation": per_axis("input_dilation"),
        "padding_mode": per_axis("mode"),
        "groups": conv.groups,
        "layout": layout("NC" + letters, conv.data_axes),
        "weight_layout": layout("OI" + letters, conv.weight_axes),
    }


def on_cpu(first: Any, second: Any, *, task: Pass) -> Any:
    """Run the pass on convgrad's kernels."""
    options = task.options
    result = jax.ShapeDtypeStruct(task.shape, first.dtype)
    if task.result == "output":
        return call_kernel(functools.partial(ops.conv, **options), result, first, second)
    if task.result == "input":
        kernel = functools.partial(ops.conv_grad_input, input_shape=task.shape, **options)
    else:
        kernel = functools.partial(ops.conv_grad_weight, weight_shape=task.shape, **options)
    # The gradient functions conjugate a complex input or weight; this undoes that.
    return call_kernel(kernel, result, second, jnp.conj(first))


def portable(first: Any, second: Any, *, task: Pass) -> Any:
    """Run the pass on JAX's own convolution."""
    if task.result == "output":
        return _forward(task, first, second)
    # Made from both operands, so that under `shard_map` it varies wherever they do.
    zeros = jnp.where(False, first, 0).sum() + jnp.where(False, second, 0).sum()
    zeros = jnp.broadcast_to(zeros, task.shape)

    def linear(unknown: Any) -> Any:
        operands = (unknown, first) if task.result == "input" else (first, unknown)
        return _forward(task, *operands)

    return jax.vjp(linear, zeros)[1](second)[0]


def _forward(task: Pass, x: Any, weight: Any) -> Any:
    conv = task.conv
    padding = []
    for axis, window in zip(conv.data_axes[2:], conv.windows, strict=True):
        before, after = window.before, window.after
        if window.mode != "zeros":
            widths = [(0, 0)] * x.ndim
            widths[axis] = max(before, 0), max(after, 0)
            x = jnp.pad(widened(x), widths, _PAD_MODES[window.mode])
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
        precision=task.precision,
    )
