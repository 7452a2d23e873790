"""Whole layers as single operations, which saves passes over memory and steps in Python.

A first-order backward pass is fused too. One that is being recorded uses Tensor operations
instead, so that it can be differentiated in turn.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from convgrad import autograd
from convgrad.autograd import Call, Tensor, is_grad_enabled, operation
from convgrad.cpu import pointwise
from convgrad.cpu.kernels.activations import activation
from convgrad.cpu.pointwise import Statistics, normalisation, rows
from convgrad.geometry import GRADIENT_NAMES, Array
from convgrad.ops.convolution import conv, conv_backward

Plain = Callable[..., Tensor]
"""The same layer in Tensor operations."""

# A matrix product is a convolution of one tap along the rows. BLAS's threads would fight ours.
_AS_ROWS: dict[str, Any] = {"layout": "NWC", "weight_layout": "WOI"}


def relu(x: Tensor) -> Tensor:
    y: Tensor = _relu(x) if pointwise.supports(x.data) else autograd.relu(x)
    return y


@operation
def _relu(x: Array) -> Any:
    return pointwise.apply(x, activation="relu")


@_relu.rule(saves="result", fresh=True)
def _relu_rule(grad: Tensor, call: Call) -> Any:
    if is_grad_enabled():
        return autograd.where(call.result <= 0, 0, grad)
    return pointwise.activation_grad(grad.data, call.result.data, "relu")[0]


def _through_plain(grad: Tensor, call: Call) -> list[Tensor | None]:
    # Each input gets a stand-in, so that one computed from another is not counted twice.
    inputs = [t.reshape(t.shape) for t in call.inputs]
    wanted = [t for t, need in zip(inputs, call.needs, strict=True) if need]
    found = iter(autograd.grad(call.options["plain"](*inputs), wanted, grad, create_graph=True))
    return [next(found) if need else None for need in call.needs]


def activated(x: Tensor, name: str, plain: Plain) -> Tensor:
    """One of the kernels' activations, where they can compute it."""
    if pointwise.supports(x.data) and 8 * x.dtype.itemsize <= activation(name).most_bits:
        y: Tensor = _activated(x, name=name, plain=plain)
        return y
    return plain(x)


@operation
def _activated(x: Array, *, name: str, plain: Plain) -> Any:
    return pointwise.apply(x, activation=name)


@_activated.rule(saves="x", fresh=True)
def _activated_rule(grad: Tensor, call: Call) -> Any:
    if is_grad_enabled():
        return _through_plain(grad, call)[0]
    return pointwise.activation_grad(grad.data, call.inputs[0].data, call.options["name"])[0]


@operation
def affine(x: Array, weight: Array, bias: Array | None) -> Any:
    """`x @ weight.T + bias` for a matrix `x`."""
    return conv(x[None], weight[None], bias, **_AS_ROWS)[0]


@affine.rule(saves="x weight", fresh=True)
def _affine_rule(grad: Tensor, call: Call) -> list[Any]:
    operands = [t if is_grad_enabled() else t.data for t in (grad, *call.inputs[:2])]
    wrt = tuple(name for name, need in zip(GRADIENT_NAMES, call.needs, strict=True) if need)
    *matrices, bias = conv_backward(*(a[None] for a in operands), wrt=wrt, **_AS_ROWS)
    return [*(None if matrix is None else matrix[0] for matrix in matrices), bias]


@operation
def label_losses(x: Array, *, labels: Array) -> tuple[Array, Array]:
    """`-log(softmax(x))` along axis 1 at `labels`; and the softmax, for the rule."""
    shifted = x - x.max(1, keepdims=True)
    powers = np.exp(shifted)
    total = powers.sum(1, keepdims=True)
    return (np.log(total) - np.take_along_axis(shifted, labels[:, None], 1))[:, 0], powers / total


@label_losses.rule(saves="x", fresh=True)
def _label_losses_rule(grad: Tensor, call: Call) -> Any:
    (x,) = call.inputs
    classes = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    chosen = call.options["labels"][:, None] == classes
    if is_grad_enabled():
        return grad[:, None] * (autograd.softmax(x, 1) - chosen)
    return grad.data[:, None] * (call.extras[0].data - chosen)


def _table(stats: Statistics, weight: Array, bias: Array) -> Array:
    return stats.table(np.asarray(weight, float), np.asarray(bias, float))


@operation
def batch_norm(x: Array, weight: Array, bias: Array, *, stats: Statistics, rectify: bool) -> Any:
    """Normalise each channel by `stats`, scale and shift it, and then apply ReLU if `rectify`."""
    return pointwise.apply(x, _table(stats, weight, bias), activation="relu" * rectify)


@batch_norm.rule(saves="x weight bias", fresh=True)
def _batch_norm_rule(grad: Tensor, call: Call) -> tuple[Any, Any, Any]:
    x, weight, bias = call.inputs
    stats, gate = call.options["stats"], "relu" * call.options["rectify"]
    table = _table(stats, weight.data, bias.data)
    if is_grad_enabled():
        if gate:
            grad = autograd.where(pointwise.apply(x.data, table) <= 0, 0, grad)
        return _recorded_gradients(grad, x, weight, stats)
    found = normalisation.backward(grad.data, x.data, table, stats, gate, None, call.needs[0])
    return found.input, found.weight.astype(weight.dtype), found.bias.astype(bias.dtype)


def _recorded_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stats: Statistics
) -> tuple[Tensor, Tensor, Tensor]:
    axes, column = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    pivot, offset, _, inverse_std = (line.reshape(column) for line in stats.lines.astype(x.dtype))
    centred = x - pivot
    if stats.measured:
        centred = centred - centred.mean(axes, keepdims=True)
        inverse_std = ((centred * centred).mean(axes, keepdims=True) + stats.eps) ** -0.5
    else:
        centred = centred - offset
    z = centred * inverse_std
    grad_weight, grad_bias = (grad * z).sum(axes), grad.sum(axes)
    if stats.measured:
        count = x.size // len(weight)
        grad = grad - (grad_bias.reshape(column) + z * grad_weight.reshape(column)) / count
    return grad * (weight.reshape(column) * inverse_std), grad_weight, grad_bias


@operation
def layer_norm(x: Array, weight: Array, bias: Array, *, eps: float, plain: Plain) -> Any:
    """Normalise each row of a matrix, and scale and shift each column. All are of one type."""
    x, weight, bias = map(np.ascontiguousarray, (x, weight, bias))
    return rows.normalise(x, weight, bias, eps)


@layer_norm.rule(saves="x weight bias", fresh=True)
def _layer_norm_rule(grad: Tensor, call: Call) -> Any:
    if is_grad_enabled():
        return _through_plain(grad, call)
    g, x, weight = (np.ascontiguousarray(t.data) for t in (grad, *call.inputs[:2]))
    return rows.backward(g, x, weight, call.extras[0].data)
