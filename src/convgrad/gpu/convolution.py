"""Convolution, its gradients and its transpose on tensors. `convgrad.conv` has the options."""

from collections.abc import Collection
from dataclasses import replace
from math import inf, prod
from typing import Unpack

import torch
from torch import Tensor

from convgrad import geometry
from convgrad.geometry import Convolution, Gradients, Ints, Options, Shape
from convgrad.geometry.options import parse_flag
from convgrad.gpu import planner
from convgrad.gpu.descriptions import describe, describe_transposed
from convgrad.gpu.lowering import extend, fold, plain
from convgrad.gpu.operands import (
    check_out,
    check_tensors,
    declared,
    deliver,
    is_tracked,
    numpy_type,
    outline,
    permuted,
    product_type,
    result_type,
    widened,
)
from convgrad.gpu.passes import compute
from convgrad.gpu.planner import Slot, shape_of, side_by_side

# The elements of per-example gradients that exist at a time while their norms are taken.
_NORM_ELEMENTS = 1 << 24
# Examples side by side are a batch of one, which PyTorch cannot split to fit 32-bit indices.
_PART_ELEMENTS = 1 << 30


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Tensor:
    """Slide `weight` over `x`, as `convgrad.conv` does.

    >>> conv(torch.tensor([[[1.0, 2.0, 4.0]]]), torch.tensor([[[-1.0, 1.0]]]), padding="causal")
    tensor([[[1., 1., 2.]]])
    """
    check_tensors(x=x, weight=weight, bias=bias, out=out)
    spec, dtype = describe(x.shape, weight.shape, **options), product_type(x, weight)
    _check_bias(bias, spec.out_channels, dtype)
    check_out(out, shape_of(spec, Slot.OUTPUT), dtype, x, weight, bias)
    lowered = extend(_data(x, spec, dtype), spec)
    y = compute(plain(spec), Slot.OUTPUT, lowered, _taps(weight, spec, dtype), _name(algorithm))
    return deliver(declared(_add_bias(y, bias), spec.data_axes), out)


def conv_grad_input(
    grad: Tensor,
    weight: Tensor,
    input_shape: Shape,
    *,
    out: Tensor | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Tensor:
    """Return the gradient with respect to the input, as `convgrad.conv_grad_input` does."""
    check_tensors(grad=grad, weight=weight, out=out)
    spec = describe(input_shape, weight.shape, **options)
    _check_grad(grad, spec)
    check_out(out, shape_of(spec, Slot.INPUT), product_type(grad, weight), grad, weight)
    return deliver(declared(_spread(grad, weight.conj(), spec, algorithm), spec.data_axes), out)


def conv_grad_weight(
    grad: Tensor,
    x: Tensor,
    weight_shape: Shape,
    *,
    per_example: bool = False,
    out: Tensor | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Tensor:
    """Return the gradient with respect to the weight, as `convgrad.conv_grad_weight` does."""
    check_tensors(grad=grad, x=x, out=out)
    spec, dtype = describe(x.shape, weight_shape, **options), product_type(grad, x)
    _check_grad(grad, spec)
    batch = (spec.batch,) if parse_flag("per_example", per_example) else ()
    check_out(out, (*batch, *shape_of(spec, Slot.WEIGHT)), dtype, grad, x)
    core, request = plain(spec), _name(algorithm)
    grad, x = _data(grad, spec, dtype), extend(_data(x.conj(), spec, dtype), spec)
    if not per_example:
        dw = compute(core, Slot.WEIGHT, grad, x, request)
        return deliver(declared(dw, spec.weight_axes), out)
    parts = _in_parts(core, grad, x, _PART_ELEMENTS)
    each = _joined([_per_example(*part, request) for part in parts])
    return deliver(declared(each, (0, *(axis + 1 for axis in spec.weight_axes))), out)


def conv_grad_weight_norms(
    grad: Tensor,
    x: Tensor,
    weight_shape: Shape,
    *,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Tensor:
    """Return each example's gradient norm, as `convgrad.conv_grad_weight_norms` does."""
    check_tensors(grad=grad, x=x)
    spec, dtype = describe(x.shape, weight_shape, **options), product_type(grad, x)
    _check_grad(grad, spec)
    core, request = plain(spec), _name(algorithm)
    grad, x = _data(grad, spec, dtype), extend(_data(x.conj(), spec, dtype), spec)
    fused = request == planner.EXAMPLES and _can_fuse(grad, x)
    parts = _in_parts(core, grad, x, _PART_ELEMENTS if fused else _NORM_ELEMENTS)
    norms = [_fused_norms(*part) if fused else _norms(*part, request) for part in parts]
    return _joined(norms).to(dtype.to_real())


def conv_grad_bias(grad: Tensor, *, layout: str | None = None) -> Tensor:
    """Return the gradient with respect to the bias, as `convgrad.conv_grad_bias` does."""
    check_tensors(grad=grad)
    batch, _, *space = geometry.grad_axes(grad.shape, layout)
    # Without a type, autocast on a GPU would make the sum float32.
    return grad.sum((batch, *space), dtype=result_type(grad))


def conv_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    wrt: str | Collection[str] = geometry.GRADIENT_NAMES,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Gradients:
    """Return the gradients that `wrt` names, as `convgrad.conv_backward` does."""
    check_tensors(grad=grad, x=x, weight=weight)
    wanted, request = geometry.parse_wrt(wrt), _name(algorithm)
    _check_grad(grad, describe(x.shape, weight.shape, **options))
    dx = dw = db = None
    if "input" in wanted:
        dx = conv_grad_input(grad, weight, x.shape, algorithm=request, **options)
    if "weight" in wanted:
        dw = conv_grad_weight(grad, x, weight.shape, algorithm=request, **options)
    if "bias" in wanted:
        db = conv_grad_bias(grad, layout=options.get("layout"))
    return Gradients(dx, dw, db)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Tensor:
    """Apply the transpose of a convolution, as `convgrad.conv_transpose` does."""
    check_tensors(x=x, weight=weight, bias=bias)
    spec = describe_transposed(
        x.shape, weight.shape, output_padding=output_padding, output_size=output_size, **options
    )
    _check_bias(bias, spec.in_channels, product_type(x, weight))
    return declared(_add_bias(_spread(x, weight, spec, algorithm), bias), spec.data_axes)


def _name(algorithm: str) -> str:
    request = geometry.parse_algorithm(algorithm)
    planner.check_name(request)
    return request


def _data(tensor: Tensor, spec: Convolution, dtype: torch.dtype) -> Tensor:
    # For channels last this view is PyTorch's channels_last format, so nothing is copied.
    return permuted(tensor, spec.data_axes).to(dtype)


def _taps(weight: Tensor, spec: Convolution, dtype: torch.dtype) -> Tensor:
    return permuted(weight, spec.weight_axes).to(dtype)


def _spread(grad: Tensor, weight: Tensor, spec: Convolution, algorithm: str) -> Tensor:
    dtype = product_type(grad, weight)
    grad, weight = _data(grad, spec, dtype), _taps(weight, spec, dtype)
    return fold(compute(plain(spec), Slot.INPUT, grad, weight, _name(algorithm)), spec)


def _in_parts(
    core: Convolution, grad: Tensor, x: Tensor, most_weights: int
) -> list[tuple[Convolution, Tensor, Tensor]]:
    """Split the batch into runs of examples that are small enough to set side by side."""
    data = max(prod(grad.shape[1:]), prod(x.shape[1:]), 1)
    weights = max(prod(shape_of(core, Slot.WEIGHT)), 1)
    step = max(1, min(_PART_ELEMENTS // data, most_weights // weights))
    parts = zip(grad.split(step), x.split(step), strict=True)
    return [(replace(core, batch=len(grads)), grads, inputs) for grads, inputs in parts]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _apart(core: Convolution, grad: Tensor, x: Tensor) -> tuple[Convolution, Tensor, Tensor]:
    """Make each example a set of groups, so that the weight gradient sums over none of them."""
    apart = side_by_side(replace(core, batch=1), core.batch)
    return apart, grad.flatten(0, 1)[None], x.flatten(0, 1)[None]


def _per_example(core: Convolution, grad: Tensor, x: Tensor, request: str) -> Tensor:
    if not core.batch:
        return grad.new_zeros(0, *core.weight_shape)
    apart, grad, x = _apart(core, grad, x)
    each = compute(apart, Slot.WEIGHT, grad, x, request)
    return each.unflatten(0, (core.batch, core.out_channels))


def _norms(core: Convolution, grad: Tensor, x: Tensor, request: str) -> Tensor:
    each = widened(_per_example(core, grad, x, request))
    return _row_norms((torch.view_as_real(each) if each.is_complex() else each).flatten(1))


def _row_norms(rows: Tensor) -> Tensor:
    """Divide each row by its largest cell, so that the squares neither overflow nor vanish."""
    if not rows.numel():
        return rows.sum(1)
    peak = torch.linalg.vector_norm(rows.detach(), inf, dim=1)
    scale = torch.where((peak > 0) & (peak < inf), peak, 1)
    return torch.linalg.vector_norm(rows / scale[:, None], dim=1) * scale


def _fused_norms(core: Convolution, grad: Tensor, x: Tensor) -> Tensor:
    from convgrad.gpu import launch

    apart, grad, x = _apart(core, grad, x)
    planner.choose(apart, Slot.WEIGHT, planner.EXAMPLES)
    return _row_norms(launch.norms(apart, grad, x).view(core.batch, -1))


def _can_fuse(grad: Tensor, x: Tensor) -> bool:
    """Say whether a kernel may take the norms without ever storing the gradients."""
    return not is_tracked(grad, x) and not x.is_complex() and grad.numel() > 0 and x.numel() > 0


def _check_grad(grad: Tensor, spec: Convolution) -> None:
    if grad.shape != shape_of(spec, Slot.OUTPUT):
        geometry.check_grad(outline(grad), spec)


def _check_bias(bias: Tensor | None, channels: int, dtype: torch.dtype) -> None:
    if bias is not None:
        geometry.check_bias(outline(bias), channels, numpy_type(dtype))


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype).reshape(len(bias), *[1] * (y.ndim - 2))
