"""Convolution, its gradients and its transpose, as three plain passes."""

from dataclasses import replace
from math import inf, prod

import torch
from torch import Tensor

from convgrad.geometry import Convolution, Kind, Op
from convgrad.gpu import cudnn, planner
from convgrad.gpu.lowering import extend, fold, plain
from convgrad.gpu.operands import declared, permuted, result_type, widened
from convgrad.gpu.planner import Slot, shape_of

# The elements of per-example gradients that exist at a time while their norms are taken.
_NORM_ELEMENTS = 1 << 24
# Examples side by side are a batch of one, which PyTorch cannot split to fit 32-bit indices.
_PART_ELEMENTS = 1 << 30


def apply(op: Op, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run the forward pass, its transpose or the input gradient."""
    conv, dtype = op.geometry, result_type(data, weight)
    # For channels last this view is PyTorch's channels_last format, so nothing is copied.
    data = permuted(data, conv.data_axes).to(dtype)
    weight = permuted(weight, conv.weight_axes).to(dtype)
    if op.kind is Kind.CONV:
        y = _compute(plain(conv), Slot.OUTPUT, extend(data, conv), weight, op.algorithm)
    else:
        weight = weight.conj() if op.kind is Kind.GRAD_INPUT else weight
        y = fold(_compute(plain(conv), Slot.INPUT, data, weight, op.algorithm), conv)
    if bias is not None:
        y = y + bias.to(dtype).reshape(len(bias), *[1] * (y.ndim - 2))
    return declared(y, conv.data_axes)


def correlate(op: Op, grad: Tensor, x: Tensor) -> Tensor:
    """Return the weight gradient, each example's, or their norms."""
    conv, dtype, request = op.geometry, result_type(grad, x), op.algorithm
    grad, x = (permuted(data, conv.data_axes).to(dtype) for data in (grad, x.conj()))
    core, x = plain(conv), extend(x, conv)
    if op.kind is Kind.GRAD_WEIGHT:
        return declared(_compute(core, Slot.WEIGHT, grad, x, request), conv.weight_axes)
    if op.kind is Kind.GRAD_WEIGHT_EACH:
        parts = _in_parts(core, grad, x, _PART_ELEMENTS)
        each = _joined([_per_example(*part, request) for part in parts])
        return declared(each, (0, *(axis + 1 for axis in conv.weight_axes)))
    # A kernel may take the norms without ever storing the gradients.
    fused = request == planner.EXAMPLES and not x.is_complex() and grad.numel() and x.numel()
    parts = _in_parts(core, grad, x, _PART_ELEMENTS if fused else _NORM_ELEMENTS)
    norms = [_fused_norms(*part) if fused else _norms(*part, request) for part in parts]
    return _joined(norms).to(dtype.to_real())


def grad_bias(op: Op, grad: Tensor) -> Tensor:
    batch, _, *space = op.geometry.data_axes
    return grad.sum((batch, *space), dtype=result_type(grad))


def _compute(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, request: str) -> Tensor:
    """Compute one slot from the other two, which have one type and come in the order of `Slot`.

    Nothing is conjugated.
    """
    if first.is_complex():

        def part(a: Tensor, b: Tensor) -> Tensor:
            return _compute(conv, slot, a.resolve_neg(), b.resolve_neg(), request)

        real = part(first.real, second.real) - part(first.imag, second.imag)
        return torch.complex(real, part(first.real, second.imag) + part(first.imag, second.real))
    shape = shape_of(conv, slot)
    if 0 in shape or not first.numel() or not second.numel():
        return first.new_zeros(shape)
    algorithm = planner.choose(conv, slot, request)
    if algorithm in (planner.CUDNN, planner.DIRECT):
        return cudnn.run(conv, slot, first, second, algorithm == planner.DIRECT)
    from convgrad.gpu import launch

    return launch.run(conv, slot, first, second, algorithm)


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
    counts = {n: getattr(core, n) * core.batch for n in ("in_channels", "out_channels", "groups")}
    apart = replace(core, batch=1, **counts)
    return apart, grad.flatten(0, 1)[None], x.flatten(0, 1)[None]


def _per_example(core: Convolution, grad: Tensor, x: Tensor, request: str) -> Tensor:
    if not core.batch:
        return grad.new_zeros(0, *core.weight_shape)
    apart, grad, x = _apart(core, grad, x)
    each = _compute(apart, Slot.WEIGHT, grad, x, request)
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
