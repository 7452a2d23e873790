"""The primitives on CPU tensors, and their derivatives.

The three convolution passes are each other's derivatives. Pooling and patches are linear once the
winners are known, and come in pairs that are each other's gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from convgrad import geometry, ops
from convgrad.geometry import Array
from convgrad.geometry.options import without
from convgrad.gpu.operands import widened
from convgrad.ops import pooling
from convgrad.torch.host import Tensor, threads, to_array, to_tensor
from convgrad.torch.primitive import Call, Primitive, is_recorded


def grad_bias(grad: Tensor, layout: str | None = None) -> Tensor:
    batch, _, *space = geometry.grad_axes(grad.shape, layout)
    return grad.sum((batch, *space))


def _linear(primitive: Primitive, tangents: Sequence[Tensor], call: Call) -> Tensor:
    return primitive(tangents[0], *call.inputs[1:], **call.options)


def _bilinear(primitive: Primitive, tangents: Sequence[Tensor], call: Call) -> Tensor:
    """The product rule. A bias's tangent rides on the first term."""
    first, second = call.inputs[:2]
    d_first, d_second, *d_bias = tangents
    pairs = [(a, b) for a, b in ((d_first, second), (first, d_second)) if not _missing(a, b)]
    pairs = pairs or [(torch.zeros_like(first), torch.zeros_like(second))]
    result = primitive(*pairs[0], *d_bias, **call.options)
    return result + primitive(*pairs[1], **call.options) if pairs[1:] else result


def _missing(*tensors: Tensor) -> bool:
    return any(tensor is None for tensor in tensors)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool], options: dict[str, Any]
) -> list[Tensor]:
    """Return the wanted gradients of `conv`, for the input, the weight and the bias."""
    if not is_recorded(grad, x, weight):  # One call shares work between them.
        wrt = [name for name, need in zip(geometry.GRADIENT_NAMES, needs, strict=False) if need]
        with threads():
            arrays = ops.conv_backward(*map(to_array, (grad, x, weight)), wrt=wrt, **options)
        return [None if array is None else to_tensor(array) for array in arrays[: len(needs)]]
    return [
        grad_input(grad, weight, input_shape=x.shape, **options) if needs[0] else None,
        grad_weight(grad, x, weight_shape=weight.shape, **options) if needs[1] else None,
        *(grad_bias(grad, options.get("layout")) if need else None for need in needs[2:]),
    ]


def _conv_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    return gradients(outer, call.inputs[0], call.inputs[1], call.needs, call.options)


def _grad_input_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    (grad, weight), options = call.inputs, without(call.options, "input_shape")
    return (
        conv(outer, weight, **options) if call.needs[0] else None,
        grad_weight(grad, outer, weight_shape=weight.shape, **options) if call.needs[1] else None,
    )


def _grad_weight_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    (grad, x), options = call.inputs, without(call.options, "weight_shape")
    return (
        conv(x, outer, **options) if call.needs[0] else None,
        grad_input(grad, outer, input_shape=x.shape, **options) if call.needs[1] else None,
    )


def _each_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    """`outer` is a weight for each example, so map the summed rule over batches of one."""
    if not outer.numel():
        return [torch.zeros_like(tensor) for tensor in call.inputs]
    batch = geometry.grad_axes(call.shapes[0], call.options.get("layout"))[0]

    def one(weight: Tensor, *pair: Tensor) -> list[Tensor]:
        inputs = [tensor.unsqueeze(batch) for tensor in pair]
        results = _grad_weight_rule(weight, call._replace(inputs=inputs))
        return [result.squeeze(batch) for result in results if result is not None]

    results = iter(torch.vmap(one, (0, batch, batch), batch)(outer, *call.inputs))
    return [next(results) if need else None for need in call.needs]


def _directions(call: Call) -> Tensor:
    """Return each example's weight gradient over its norm. A zero norm passes no gradient."""
    each = grad_weight_each(*call.inputs, **call.options)
    if not each.numel():
        return each
    wide, axes = widened(each), tuple(range(1, each.ndim))
    # With the largest magnitude at 1, the squares stay in range.
    peaks = wide.detach().abs().amax(axes, keepdim=True)
    wide = wide / peaks.clamp(min=torch.finfo(peaks.dtype).tiny)
    norms = torch.linalg.vector_norm(wide, dim=axes, keepdim=True)
    return (wide / torch.where(norms == 0, 1, norms)).to(each.dtype)


def _norms_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    directions = _directions(call)
    return _each_rule(directions * outer[(..., *[None] * (directions.ndim - 1))], call)


def _norms_tangent(_: Primitive, tangents: Sequence[Tensor], call: Call) -> Tensor:
    change = _bilinear(grad_weight_each, tangents, call)
    return (_directions(call).conj() * change).real.sum(tuple(range(1, change.ndim)))


def _transposed_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    # The call was grad_input(x, conj(weight)), with the padding that it resolved.
    (x, weight, *_), needs = call.inputs, call.needs
    shape = weight.shape
    problem = geometry.describe_transposed(x.shape, shape, **without(call.options, "algorithm"))
    options = without(call.options, "output_padding", "output_size")
    options["padding"] = tuple((window.before, window.after) for window in problem.windows)
    return (
        conv(outer, weight.conj(), **options) if needs[0] else None,
        grad_weight(x, outer, weight_shape=shape, **options).conj() if needs[1] else None,
        *(grad_bias(outer, options.get("layout")) if need else None for need in needs[2:]),
    )


def _convolution(
    function: Callable[..., Any], roles: str, rule: Any, tangent: Any = _bilinear
) -> Primitive:
    return Primitive(function, tuple(roles.split()), rule, tangent, saves=(0, 1))


conv = _convolution(ops.conv, "data weight bias data", _conv_rule)
transposed = _convolution(ops.conv_transpose, "data weight bias data", _transposed_rule)
grad_input = _convolution(ops.conv_grad_input, "data weight data", _grad_input_rule)
grad_weight = _convolution(ops.conv_grad_weight, "data data weight", _grad_weight_rule)
grad_weight_each = _convolution(
    functools.partial(ops.conv_grad_weight, per_example=True), "data data rows", _each_rule
)
grad_weight_norms = _convolution(
    ops.conv_grad_weight_norms, "data data rows", _norms_rule, _norms_tangent
)


def _pair(forward: Any, adjoint: Any, result: str) -> tuple[Primitive, Primitive]:
    """Make two linear functions each other's rule; the second also takes `input_shape`."""

    def forward_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
        return [second(outer, input_shape=call.shapes[0], **call.options)]

    def adjoint_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
        return [first(outer, **without(call.options, "input_shape"))]

    first = Primitive(forward, ("data", result), forward_rule, _linear)
    second = Primitive(adjoint, (result, "data"), adjoint_rule, _linear)
    return first, second


avg_pool, avg_pool_grad = _pair(ops.avg_pool, ops.avg_pool_grad, "data")
im2col, col2im = _pair(ops.im2col, ops.col2im, "rows")


def _gather_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    return _scatter(outer, call.inputs[1], input_shape=call.shapes[0], **call.options), None


def _scatter_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    return _gather(outer, call.inputs[1], layout=call.options.get("layout")), None


def _extreme_rule(outer: Tensor, call: Call) -> Sequence[Tensor]:
    layout = call.options.get("layout")
    return [_scatter(outer, call.indices, input_shape=call.shapes[0], layout=layout)]


def _extreme_tangent(_: Primitive, tangents: Sequence[Tensor], call: Call) -> Tensor:
    return _gather(tangents[0], call.indices, layout=call.options.get("layout"))


def _extreme_grad(grad: Array, indices: Array, input_shape: Any, **options: Any) -> Any:
    """A scatter that checks the pooling's options. Max and min are alike given their indices."""
    return ops.max_pool_grad(grad, np.broadcast_to(0.0, input_shape), indices=indices, **options)


_INDEXED = ("data", "data", "data")
_gather = Primitive(pooling.gather, _INDEXED, _gather_rule, _linear, saves=(1,))
_scatter = Primitive(pooling.scatter, _INDEXED, _scatter_rule, _linear, saves=(1,))
extreme_grad = Primitive(_extreme_grad, _INDEXED, _scatter_rule, _linear, saves=(1,))
max_pool = Primitive(ops.max_pool, ("data", "data"), _extreme_rule, _extreme_tangent)
min_pool = Primitive(ops.min_pool, ("data", "data"), _extreme_rule, _extreme_tangent)
