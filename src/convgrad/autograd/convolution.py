"""The convolution functions on Tensors.

`Re <conv(x, w), g>` is linear in each of `x`, `w` and `g`, and its three partial derivatives are
`conv_grad_input`, `conv_grad_weight` and `conv`. So each one's rule is made of the other two.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgrad import geometry, ops
from convgrad.autograd.devices import bridged
from convgrad.autograd.elementwise import conj, where
from convgrad.autograd.mode import recording
from convgrad.autograd.rules import Call, Operation
from convgrad.autograd.shapes import broadcast_to, reshape, transpose
from convgrad.autograd.tensor import Tensor
from convgrad.geometry.layout import grad_axes
from convgrad.geometry.options import without

conv = Operation(bridged(ops.conv))
grad_input = Operation(bridged(ops.conv_grad_input))
grad_weight = Operation(bridged(ops.conv_grad_weight))
grad_weight_norms = Operation(bridged(ops.conv_grad_weight_norms))
grad_bias = Operation(bridged(ops.conv_grad_bias))
transposed = Operation(bridged(ops.conv_transpose))
backward = bridged(ops.conv_backward)


def gradients(
    grad: Tensor,
    x: Any,
    weight: Any,
    shapes: Sequence[tuple[int, ...]],
    needs: Sequence[bool],
    options: dict[str, Any],
) -> list[Any]:
    """Return the wanted gradients of `conv`, each as a recorded call of its own.

    `x` is read only for the weight's gradient, and `weight` only for the input's.
    """
    return [
        grad_input(grad, weight, input_shape=shapes[0], **options) if needs[0] else None,
        grad_weight(grad, x, weight_shape=shapes[1], **options) if needs[1] else None,
        grad_bias(grad, layout=options.get("layout")) if needs[2] else None,
    ]


@conv.rule(saves={"x": "weight", "weight": "x"}, fresh=True)
def _conv_rule(grad: Tensor, call: Call) -> Any:
    (x, weight, _), needs = call.inputs, call.needs
    if needs[0] and needs[1] and not recording.get():
        wrt = geometry.GRADIENT_NAMES[: 2 + needs[2]]  # One pass shares work between the two.
        return backward(grad.data, x.data, weight.data, wrt=wrt, **call.options)
    return gradients(grad, x, weight, call.shapes, needs, call.options)


@grad_input.rule(saves={"grad": "weight", "weight": "grad"}, fresh=True)
def _grad_input_rule(outer: Tensor, call: Call) -> tuple[Any, Any]:
    (grad, weight), options = call.inputs, without(call.options, "input_shape")
    return (
        conv(outer, weight, None, **options) if call.needs[0] else None,
        grad_weight(grad, outer, weight_shape=call.shapes[1], **options) if call.needs[1] else None,
    )


@grad_weight.rule(saves={"grad": "x", "x": "grad"}, fresh=True)
def _grad_weight_rule(outer: Tensor, call: Call) -> tuple[Any, Any]:
    if call.options.get("per_example"):
        return _per_example_rule(outer, call)
    (grad, x), options = call.inputs, without(call.options, "weight_shape", "per_example")
    return (
        conv(x, outer, None, **options) if call.needs[0] else None,
        grad_input(grad, outer, input_shape=call.shapes[1], **options) if call.needs[1] else None,
    )


def _per_example_rule(outer: Tensor, call: Call) -> tuple[Any, Any]:
    """`outer` is a weight for each example: fold the batch into the groups to apply them all."""
    options = without(call.options, "weight_shape", "per_example", "algorithm")
    problem = geometry.describe(call.shapes[1], outer.shape[1:], **options)
    if not outer.size:
        return None, None
    axes = problem.data_axes
    options.update(groups=problem.batch * problem.groups, layout=None, weight_layout=None)
    # An algorithm named for the unfolded problem may not serve this one; "direct" always does.
    if str(call.options.get("algorithm")).lower() == "direct":
        options["algorithm"] = "direct"

    def folded(shape: Sequence[int]) -> list[int]:
        batch, channels, *space = (shape[axis] for axis in axes)
        return [1, batch * channels, *space]

    def fold(data: Tensor) -> Tensor:
        return reshape(transpose(data, axes), folded(data.shape))

    def unfold(data: Tensor, shape: Sequence[int]) -> Tensor:
        return transpose(reshape(data, [shape[axis] for axis in axes]), np.argsort(axes))

    weights = transpose(outer, (0, *(axis + 1 for axis in problem.weight_axes)))
    weights = reshape(weights, (-1, *weights.shape[2:]))
    (grad, x), (grad_shape, x_shape) = call.inputs, call.shapes
    for_grad = for_x = None
    if call.needs[0]:
        for_grad = unfold(conv(fold(x), weights, None, **options), grad_shape)
    if call.needs[1]:
        spread = grad_input(fold(grad), weights, input_shape=folded(x_shape), **options)
        for_x = unfold(spread, x_shape)
    return for_grad, for_x


@grad_weight_norms.rule(saves="grad x result", fresh=True)
def _norms_rule(outer: Tensor, call: Call) -> tuple[Any, Any]:
    each, norms = grad_weight(*call.inputs, per_example=True, **call.options), call.result
    scale = outer / where(norms == 0, 1, norms)  # A zero norm passes no gradient.
    return _per_example_rule(each * scale[(..., *[None] * (each.ndim - 1))], call)


@grad_bias.rule(saves="")
def _grad_bias_rule(outer: Tensor, call: Call) -> Tensor:
    shape = call.shapes[0]
    channel = grad_axes(shape, call.options.get("layout"))[1]
    column = reshape(outer, [n if axis == channel else 1 for axis, n in enumerate(shape)])
    return broadcast_to(column, shape)


@transposed.rule(saves={"x": "weight", "weight": "x"}, fresh=True)
def _transposed_rule(outer: Tensor, call: Call) -> tuple[Any, Any, Any]:
    # The call was conv_grad_input(x, conj(weight)), with the padding that it resolved.
    (x, weight, _), (x_shape, shape, _), needs = call.inputs, call.shapes, call.needs
    problem = geometry.describe_transposed(x_shape, shape, **without(call.options, "algorithm"))
    options = without(call.options, "output_padding", "output_size")
    options["padding"] = tuple((window.before, window.after) for window in problem.windows)
    return (
        conv(outer, conj(weight), None, **options) if needs[0] else None,
        conj(grad_weight(x, outer, weight_shape=shape, **options)) if needs[1] else None,
        grad_bias(outer, layout=options.get("layout")) if needs[2] else None,
    )
