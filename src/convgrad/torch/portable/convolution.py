"""Convolution, its transpose and its weight gradient, on (N, C, *space) and (O, I, *space)."""

from collections.abc import Sequence
from math import prod

import torch
from torch.nn import functional

from convgrad.torch.host import Tensor
from convgrad.torch.portable import cells
from convgrad.torch.portable.sizes import Axis


def forward(x: Tensor, weight: Tensor, bias: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    if len(axes) > 3:
        y = _matrices(weight, groups) @ _grouped_columns(x, axes, groups)
        return _biased(y.reshape(x.shape[0], weight.shape[0], *[a.outputs for a in axes]), bias)
    padding = [cells.even_padding(axis) for axis in axes]
    for at, axis in enumerate(axes):
        if padding[at] is None:
            x, padding[at] = cells.extend(x, at + 2, axis), 0
    stride, dilation = _steps(axes)
    return getattr(functional, f"conv{len(axes)}d")(
        x, weight, bias, stride, padding, dilation, groups
    )


def transpose(y: Tensor, weight: Tensor, bias: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    if len(axes) > 3:
        columns = _matrices(weight, groups).mT @ _grouped(y, groups)
        shape = y.shape[0], weight.shape[1] * groups, prod(weight.shape[2:]), columns.shape[-1]
        return _biased(cells.from_columns(columns.reshape(shape), axes), bias)
    stride, dilation = _steps(axes)
    x = getattr(functional, f"conv_transpose{len(axes)}d")(
        y, weight, stride=stride, groups=groups, dilation=dilation
    )
    for at, axis in enumerate(axes, 2):
        x = cells.fold(x, at, axis)
    return _biased(x, bias)


def weight_gradients(grad: Tensor, x: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    """Return each example's. ONNX has no operator for these, so they are products of matrices."""
    each = _grouped(grad, groups) @ _grouped_columns(conjugate(x), axes, groups).mT
    kernel = [axis.window.kernel for axis in axes]
    return each.reshape(*grad.shape[:2], x.shape[1] // groups, *kernel)


def norms(each: Tensor) -> Tensor:
    """Return the norm of each example's gradient, scaled so that the squares stay in range."""
    rows = each.flatten(1)
    peak = rows.detach().abs().amax(1)
    scale = torch.where((peak > 0) & (peak < torch.inf), peak, 1)
    return torch.linalg.vector_norm(rows / scale[:, None], dim=1) * scale


def conjugate(tensor: Tensor) -> Tensor:
    return tensor.conj().resolve_conj() if tensor.is_complex() else tensor


def _steps(axes: Sequence[Axis]) -> tuple[list[int], list[int]]:
    return [axis.window.stride for axis in axes], [axis.window.dilation for axis in axes]


def _biased(data: Tensor, bias: Tensor) -> Tensor:
    return data if bias is None else data + bias.reshape(-1, *[1] * (data.ndim - 2))


def _matrices(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, weight.shape[0] // groups, prod(weight.shape[1:]))


def _grouped(data: Tensor, groups: int) -> Tensor:
    return data.reshape(data.shape[0], groups, data.shape[1] // groups, prod(data.shape[2:]))


def _grouped_columns(x: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    return _grouped(cells.to_columns(x, axes).flatten(1, 2), groups)
