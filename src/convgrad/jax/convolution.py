"""The convolution functions on JAX arrays.

Arguments are checked while tracing, by the same rules as for NumPy arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp

from convgrad import geometry, ops
from convgrad.cpu.conv.planner import check_name
from convgrad.geometry import Array, Convolution
from convgrad.geometry.options import parse_flag
from convgrad.jax import host, primitive
from convgrad.jax.operands import promoted, widened
from convgrad.jax.passes import Pass


def _task(
    result: str, describe: Any, *shapes: Any, algorithm: Any = "auto", **options: Any
) -> Pass:
    if options.pop("out", None) is not None:
        raise TypeError("out= cannot be used with JAX arrays, which cannot be written to")
    algorithm = geometry.parse_algorithm(algorithm)
    check_name(algorithm)
    return Pass(result, describe(*shapes, **options), algorithm)


def _biased(result: Any, bias: Any, conv: Convolution) -> Any:
    if bias is None:
        return result
    (bias,) = promoted(bias=bias)
    axis = conv.data_axes[1]
    geometry.check_bias(bias, result.shape[axis], result.dtype)
    spread = jax.lax.broadcast_in_dim(widened(bias.astype(result.dtype)), result.shape, (axis,))
    return (widened(result) + spread).astype(result.dtype)


def conv(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    x, weight = promoted(x=x, weight=weight)
    task = _task("output", geometry.describe, x.shape, weight.shape, **options)
    return _biased(primitive.run(task, input=x, weight=weight), bias, task.conv)


def conv_transpose(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    x, weight = promoted(x=x, weight=weight)
    task = _task("input", geometry.describe_transposed, x.shape, weight.shape, **options)
    return _biased(primitive.run(task, weight=weight, output=x), bias, task.conv)


def conv_grad_input(grad: Any, weight: Any, input_shape: Any, **options: Any) -> Any:
    grad, weight = promoted(grad=grad, weight=weight)
    task = _task("input", geometry.describe, input_shape, weight.shape, **options)
    geometry.check_grad(grad, task.conv)
    return primitive.run(task, weight=jnp.conj(weight), output=grad)


def _weight_task(grad: Any, x: Any, weight_shape: Any, **options: Any) -> tuple[Pass, Any, Any]:
    grad, x = promoted(grad=grad, x=x)
    task = _task("weight", geometry.describe, x.shape, weight_shape, **options)
    geometry.check_grad(grad, task.conv)
    return task, x, grad


def conv_grad_weight(
    grad: Any, x: Any, weight_shape: Any, *, per_example: Any = False, **options: Any
) -> Any:
    task, x, grad = _weight_task(grad, x, weight_shape, **options)
    if parse_flag("per_example", per_example):
        return primitive.each_weight(task, jnp.conj(x), grad)
    return primitive.run(task, input=jnp.conj(x), output=grad)


def _norms(task: Pass, x: Any, grad: Any) -> Any:
    each = primitive.each_weight(task, jnp.conj(x), grad)
    wide, axes = widened(each), tuple(range(1, each.ndim))
    # With the largest magnitude near 1, the squares stay in range. XLA flushes subnormal numbers
    # to zero, so neither the scale nor its inverse may be one.
    tiny = jnp.finfo(wide.dtype).tiny
    peaks = abs(jax.lax.stop_gradient(wide)).max(axes, initial=0).clip(tiny, 1 / tiny)
    wide = wide * jnp.expand_dims(1 / peaks, axes).astype(wide.dtype)
    squares = (wide * jnp.conj(wide)).real.sum(axes)
    # The inner choice keeps the derivative finite for an example with no gradient.
    norms = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    return (peaks * norms).astype(each.real.dtype)


def _norms_kernel(task: Pass, x: Array, grad: Array, *, out: Array) -> None:
    out[...] = ops.conv_grad_weight_norms(grad, x, task.shape, **task.options)


def conv_grad_weight_norms(grad: Any, x: Any, weight_shape: Any, **options: Any) -> Any:
    return host.shortcut(_norms, _norms_kernel, *_weight_task(grad, x, weight_shape, **options))


def conv_grad_bias(grad: Any, *, layout: Any = None) -> Any:
    (grad,) = promoted(grad=grad)
    batch, _, *space = geometry.grad_axes(grad.shape, layout)
    return grad.sum((batch, *space))


def conv_backward(
    grad: Any, x: Any, weight: Any, *, wrt: Any = geometry.GRADIENT_NAMES, **options: Any
) -> geometry.Gradients:
    wanted = geometry.parse_wrt(wrt)
    input_shape, weight_shape = (array.shape for array in promoted(x=x, weight=weight))
    _weight_task(grad, x, weight_shape, **options)  # The bias's gradient would check nothing.
    return geometry.Gradients(
        conv_grad_input(grad, weight, input_shape, **options) if "input" in wanted else None,
        conv_grad_weight(grad, x, weight_shape, **options) if "weight" in wanted else None,
        conv_grad_bias(grad, layout=options.get("layout")) if "bias" in wanted else None,
    )
