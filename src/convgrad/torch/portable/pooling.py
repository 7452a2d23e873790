"""Pooling and its gradients, on (N, C, *space)."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from convgrad.geometry.pooling import worst_value
from convgrad.gpu.operands import numpy_type
from convgrad.torch.host import Tensor
from convgrad.torch.portable import cells
from convgrad.torch.portable.sizes import Axis


def extreme(x: Tensor, axes: Sequence[Axis], largest: bool) -> Tensor:
    if x.is_floating_point() and (options := _stock_options(axes)):
        return _stock_max(x, options) if largest else -_stock_max(-x, options)
    return winners(x, axes, largest)[0]


def winners(x: Tensor, axes: Sequence[Axis], largest: bool) -> tuple[Tensor, Tensor]:
    """Return each window's best value, and its index."""
    read, worst = cells.window_cells(axes, x.device), worst_value(numpy_type(x.dtype), largest)
    columns = cells.take(x.flatten(2), 2, read, worst)
    tap = (columns.max(2, True) if largest else columns.min(2, True))[1]
    # Padding wins only by a tie with every real cell, and then the first of those is meant.
    first_real = (read >= 0).int().argmax(0)
    read = read.expand(columns.shape)
    tap = torch.where(read.gather(2, tap) < 0, first_real, tap)
    return _unflattened(columns.gather(2, tap), axes), _unflattened(read.gather(2, tap), axes)


def average(x: Tensor, axes: Sequence[Axis], count_padding: bool) -> Tensor:
    # In three dimensions PyTorch refuses a window that is larger than the unpadded input.
    if len(axes) < 3 and not x.is_complex() and (options := _stock_options(axes)):
        pool = getattr(functional, f"avg_pool{len(axes)}d")
        return pool(x, *options, count_include_pad=count_padding)
    sums = cells.to_columns(x, axes).sum(2)
    return _unflattened(sums, axes) / _divisors(axes, count_padding, x.device)


def average_grad(grad: Tensor, axes: Sequence[Axis], count_padding: bool) -> Tensor:
    shares = (grad / _divisors(axes, count_padding, grad.device)).flatten(2)
    read = cells.window_cells(axes, grad.device)
    columns = shares[:, :, None].expand(*grad.shape[:2], *read.shape)
    return cells.scattered(columns.flatten(2), read.flatten(), axes)


def _stock_max(x: Tensor, options: list[tuple[int, ...]]) -> Tensor:
    if x.ndim > 3:
        return getattr(functional, f"max_pool{x.ndim - 2}d")(x, *options)
    # `max_pool1d` makes a tracer fix the length.
    (kernel,), (stride,), (padding,) = options
    return functional.max_pool2d(x.unsqueeze(2), (1, kernel), (1, stride), (0, padding)).squeeze(2)


def _stock_options(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """Return PyTorch's kernel, stride and padding, or nothing if its pooling will not do."""
    options = []
    for axis in axes:
        window, padding = axis.window, cells.even_padding(axis)
        unusual = window.dilation > 1 or getattr(window, "ceil_mode", False) or not window.size
        if unusual or padding is None or padding > window.kernel // 2:
            return []
        options.append((window.kernel, window.stride, padding))
    return list(zip(*options, strict=True)) if len(axes) < 4 else []


def _unflattened(values: Tensor, axes: Sequence[Axis]) -> Tensor:
    return values.reshape(*values.shape[:2], *[axis.outputs for axis in axes])


def _divisors(axes: Sequence[Axis], count_padding: bool, device: torch.device) -> Tensor:
    counts = torch.ones((), dtype=torch.int64, device=device)
    for axis in axes:
        places = cells.tap_places(axis, device)
        if count_padding:
            counted = places < axis.size + axis.after
        else:
            counted = (places >= 0) & (places < axis.size + min(axis.window.after, 0))
        counts = counts[..., None] * counted.sum(0)
    return counts.clamp(min=1)
