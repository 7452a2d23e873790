"""Whole layers as single operations, which saves passes over memory and steps in Python.

A first-order backward pass is fused too. One that is being recorded uses Tensor operations
instead, so that it can be differentiated in turn.
"""

from typing import Any, NamedTuple

import numpy as np

from convgrad import autograd
from convgrad.autograd import Call, Tensor, is_grad_enabled, operation
from convgrad.cpu import pointwise
from convgrad.geometry import GRADIENT_NAMES, Array
from convgrad.ops.convolution import conv, conv_backward

# A matrix product is a convolution of one tap along the rows. BLAS's threads would fight ours.
_AS_ROWS: dict[str, Any] = {"layout": "NWC", "weight_layout": "WOI"}


def relu(x: Tensor) -> Tensor:
    y: Tensor = _relu(x) if pointwise.supports(x.data) else autograd.relu(x)
    return y


@operation
def _relu(x: Array) -> Array:
    return pointwise.relu(x)


@_relu.rule(saves="result", fresh=True)
def _relu_rule(grad: Tensor, call: Call) -> Any:
    if is_grad_enabled():
        return autograd.where(call.result <= 0, 0, grad)
    return pointwise.relu_grad(grad.data, call.result.data)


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


class Statistics(NamedTuple):
    """Each channel's mean, as `pivot + offset`, and variance. The last two are float64."""

    pivot: Array
    offset: Array
    variance: Array
    eps: float
    of_batch: bool  # they were measured on the input, so gradients flow through them

    @property
    def inverse_std(self) -> Array:
        return (self.variance + self.eps) ** -0.5

    def table(self, weight: Array, bias: Array) -> list[Array]:
        scale = weight * self.inverse_std
        return [self.pivot, scale, bias - self.offset * scale]


@operation
def batch_norm(x: Array, weight: Array, bias: Array, *, stats: Statistics, rectify: bool) -> Array:
    """Normalise each channel by `stats`, scale and shift it, and then apply ReLU if `rectify`."""
    return pointwise.normalise(x, stats.table(weight, bias), rectify)


@batch_norm.rule(saves="x weight bias", fresh=True)
def _batch_norm_rule(grad: Tensor, call: Call) -> tuple[Any, Any, Any]:
    # With z the standardised input and g the gradient through ReLU, the input's gradient is
    # scale * (g - mean(g) - z * mean(g * z)); the means are absent with running statistics.
    x, weight, bias = call.inputs
    stats, rectify = call.options["stats"], call.options["rectify"]
    table = stats.table(weight.data, bias.data)
    if is_grad_enabled():
        if rectify:
            grad = autograd.where(pointwise.normalise(x.data, table, True) <= 0, 0, grad)
        return _recorded_gradients(grad, x, weight, stats)
    g = np.ascontiguousarray(grad.data)
    grad_bias, moment = pointwise.gradient_sums(g, x.data, table, rectify)
    grad_weight = (moment - stats.offset * grad_bias) * stats.inverse_std
    grad_x = None
    if call.needs[0]:
        slope = level = np.zeros(len(weight))
        if stats.of_batch:
            share = table[1] / -(x.size // len(weight))
            slope = share * grad_weight * stats.inverse_std
            level = share * grad_bias - slope * stats.offset
        grad_x = pointwise.input_gradient(g, x.data, [*table, slope, level], rectify)
    return grad_x, grad_weight.astype(weight.dtype), grad_bias.astype(bias.dtype)


def _recorded_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stats: Statistics
) -> tuple[Tensor, Tensor, Tensor]:
    axes, column = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    centred = x - stats.pivot.reshape(column)
    inverse_std: Any
    if stats.of_batch:
        centred = centred - centred.mean(axes, keepdims=True)
        inverse_std = ((centred * centred).mean(axes, keepdims=True) + stats.eps) ** -0.5
    else:
        centred = centred - stats.offset.astype(x.dtype).reshape(column)
        inverse_std = stats.inverse_std.astype(x.dtype).reshape(column)
    z = centred * inverse_std
    grad_weight, grad_bias = (grad * z).sum(axes), grad.sum(axes)
    if stats.of_batch:
        count = x.size // len(weight)
        grad = grad - (grad_bias.reshape(column) + z * grad_weight.reshape(column)) / count
    return grad * (weight.reshape(column) * inverse_std), grad_weight, grad_bias
