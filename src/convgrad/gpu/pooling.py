"""Pooling and patches on tensors. `convgrad.max_pool` and its kin describe the options.

A window is a box, so each operation is done along one axis at a time, on views of the windows.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convgrad.geometry import Axes, Ints, Padding, Shape
from convgrad.geometry.options import parse_flag, parse_shape
from convgrad.geometry.pooling import (
    Pooling,
    PoolWindow,
    check_index_range,
    check_pooled,
    lookup_axes,
    ordered_type,
    worst_value,
)
from convgrad.gpu.descriptions import describe_pooling
from convgrad.gpu.lowering import every, pad, resized
from convgrad.gpu.operands import (
    check_tensors,
    declared,
    for_repeats,
    numpy_type,
    outline,
    result_type,
    widened,
)

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def max_pool(
    x: Tensor,
    window: Ints,
    *,
    return_indices: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Any:
    """Return the largest cell of each window, as `convgrad.max_pool` does."""
    check_tensors(x=x)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout, ceil_mode)
    return _extreme(pool, x, parse_flag("return_indices", return_indices), largest=True)


def max_pool_grad(
    grad: Tensor,
    x: Tensor,
    window: Ints,
    *,
    indices: Tensor | None = None,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Tensor:
    """Return the gradient of `max_pool`, as `convgrad.max_pool_grad` does."""
    check_tensors(grad=grad, x=x, indices=indices)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout, ceil_mode)
    return _extreme_grad(pool, grad, x, indices, layout, largest=True)


def min_pool(
    x: Tensor,
    window: Ints,
    *,
    return_indices: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Any:
    """Return the smallest cell of each window, as `convgrad.min_pool` does."""
    check_tensors(x=x)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout, ceil_mode)
    return _extreme(pool, x, parse_flag("return_indices", return_indices), largest=False)


def min_pool_grad(
    grad: Tensor,
    x: Tensor,
    window: Ints,
    *,
    indices: Tensor | None = None,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Tensor:
    """Return the gradient of `min_pool`, as `convgrad.min_pool_grad` does."""
    check_tensors(grad=grad, x=x, indices=indices)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout, ceil_mode)
    return _extreme_grad(pool, grad, x, indices, layout, largest=False)


def avg_pool(
    x: Tensor,
    window: Ints,
    *,
    count_padding: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Tensor:
    """Return the mean of each window, as `convgrad.avg_pool` does."""
    check_tensors(x=x)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout, ceil_mode)
    total = widened(x).permute(pool.data_axes)
    for axis, along in enumerate(pool.windows, 2):
        total = _windows(total, axis, along).sum(-1)
    mean = total / _divisors(pool, count_padding, x.device)
    return declared(mean.to(result_type(x)), pool.data_axes)


def avg_pool_grad(
    grad: Tensor,
    input_shape: Shape,
    window: Ints,
    *,
    count_padding: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Tensor:
    """Return the gradient of `avg_pool`, as `convgrad.avg_pool_grad` does."""
    check_tensors(grad=grad)
    pool = describe_pooling(input_shape, window, stride, padding, dilation, layout, ceil_mode)
    check_pooled("grad", outline(grad), pool.output_shape)
    shares = widened(grad).permute(pool.data_axes) / _divisors(pool, count_padding, grad.device)
    for axis, along in enumerate(pool.windows, 2):
        shares = _overlap_add(shares[..., None].expand(*shares.shape, along.kernel), axis, along)
    return declared(shares.to(result_type(grad)), pool.data_axes)


def im2col(
    x: Tensor,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Tensor:
    """Copy each window into a column, as `convgrad.im2col` does."""
    check_tensors(x=x)
    pool = describe_pooling(x.shape, window, stride, padding, dilation, layout)
    patches = for_repeats(x).permute(pool.data_axes)
    for axis, along in enumerate(pool.windows, 2):
        patches = _windows(patches, axis, along)
    columns = patches.permute(_taps_first(pool)).to(
        x.dtype, copy=True, memory_format=torch.contiguous_format
    )
    return columns.view(pool.columns_shape)


def col2im(
    columns: Tensor,
    input_shape: Shape,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Tensor:
    """Add each column back where `im2col` took it from, as `convgrad.col2im` does."""
    check_tensors(columns=columns)
    pool = describe_pooling(input_shape, window, stride, padding, dilation, layout)
    check_pooled("columns", outline(columns), pool.columns_shape)
    patches = widened(columns).reshape(pool.batch, pool.channels, *pool.kernel, *pool.positions)
    patches = patches.permute(_taps_first(pool))
    for axis, along in reversed(list(enumerate(pool.windows, 2))):
        patches = _overlap_add(patches, axis, along)
    return declared(patches.to(result_type(columns)), pool.data_axes)


def gather(x: Tensor, indices: Tensor, layout: str | None = None) -> Tensor:
    """Return the cells of `x` at positions in its flattened spatial axes, and 0 for index -1.

    Only autograd calls this and `scatter`, with indices that are known to be in range. A check
    would make every backward pass wait for the device.
    """
    check_tensors(x=x, indices=indices)
    axes = lookup_axes(tuple(x.shape), outline(indices), layout)
    return declared(_pick(x.permute(axes), indices.permute(axes).long(), 0), axes)


def scatter(
    values: Tensor, indices: Tensor, input_shape: Shape, layout: str | None = None
) -> Tensor:
    """Return the sums of `values` at their `indices`: the gradient of `gather`."""
    check_tensors(values=values, indices=indices)
    shape = parse_shape("input_shape", input_shape)
    axes = lookup_axes(shape, outline(indices), layout)
    check_pooled("values", outline(values), tuple(indices.shape))
    return _credit(values, indices.permute(axes).long(), shape, axes)


def _extreme(pool: Pooling, x: Tensor, return_indices: bool, largest: bool) -> Any:
    planes = _orderable(x).permute(pool.data_axes)
    indices = _winners(pool, planes, largest)
    best = declared(_pick(planes, indices, _worst(planes, largest)), pool.data_axes)
    if x.dtype in _SIGNED:
        best = (best ^ torch.iinfo(best.dtype).min).view(x.dtype)
    return (best, declared(indices, pool.data_axes)) if return_indices else best


def _extreme_grad(
    pool: Pooling, grad: Tensor, x: Tensor, indices: Tensor | None, layout: Any, largest: bool
) -> Tensor:
    check_pooled("grad", outline(grad), pool.output_shape)
    if indices is not None:
        _check_indices(indices, pool, layout)
        return scatter(grad, indices, pool.input_shape, layout)
    winners = _winners(pool, _orderable(x).permute(pool.data_axes), largest)
    return _credit(grad, winners, pool.input_shape, pool.data_axes)


def _worst(x: Tensor, largest: bool) -> float:
    return worst_value(ordered_type(numpy_type(x.dtype)), largest)


def _winners(pool: Pooling, planes: Tensor, largest: bool) -> Tensor:
    """Find each window's winner. Taking the last axis first gives the first in row-major order."""
    best, worst = planes.detach(), _worst(planes, largest)
    if not prod(planes.shape[2:]):
        return best.new_full((*best.shape[:2], *pool.positions), -1, dtype=torch.int64)
    indices, cells = None, 1
    for axis, along in reversed(list(enumerate(pool.windows, 2))):
        windows = _windows(best, axis, along, worst)
        best, tap = windows.max(-1) if largest else windows.min(-1)
        starts = _starts(along, planes.device).view(-1, *[1] * (best.ndim - 1 - axis))
        place = starts + tap * along.dilation
        # Padding wins only by a tie with every real cell, and then the first of those is meant.
        place = torch.where(place < 0, place % along.dilation, place)
        real = (place < along.real_end) & (place < starts + along.extent)
        inner = 0 if indices is None else indices.gather(axis, place * real)
        indices = torch.where(real & (inner >= 0), place * cells + inner, -1)
        cells *= along.size
    return indices


def _check_indices(indices: Tensor, pool: Pooling, layout: str | None) -> None:
    check_pooled("indices", outline(indices), pool.output_shape)
    if indices.is_floating_point():
        raise TypeError(f"indices must hold integers, not {indices.dtype}")
    lookup_axes(pool.input_shape, outline(indices), layout)
    # This waits for the device, but a bad index there would end the process's use of it.
    if indices.numel() and not indices.is_meta:
        bounds = torch.stack(indices.long().aminmax()).tolist()
        check_index_range(np.array(bounds), prod(along.size for along in pool.windows))


def _orderable(x: Tensor) -> Tensor:
    """PyTorch cannot compare wide unsigned types. With the top bit flipped, signed ones will do."""
    signed = _SIGNED.get(x.dtype)
    return x if signed is None else x.view(signed) ^ torch.iinfo(signed).min


def _pick(planes: Tensor, indices: Tensor, missing: float) -> Tensor:
    if not prod(planes.shape[2:]):
        return planes.new_full(indices.shape, missing)
    cells = for_repeats(planes).flatten(2).gather(2, indices.flatten(2).clamp(min=0))
    return cells.to(planes.dtype).reshape(indices.shape).masked_fill(indices < 0, missing)


def _credit(values: Tensor, indices: Tensor, shape: tuple[int, ...], axes: Axes) -> Tensor:
    batch, channels, *space = (shape[axis] for axis in axes)
    wide = widened(values).permute(axes).flatten(2)
    # One extra cell in front takes what index -1 is given.
    sums = wide.new_zeros(batch, channels, 1 + prod(space))
    sums = sums.scatter_add(2, indices.flatten(2) + 1, wide)[..., 1:]
    return declared(sums.reshape(batch, channels, *space).to(result_type(values)), axes)


def _reach(along: PoolWindow) -> int:
    """Return the length that the windows cover."""
    return (along.output_size - 1) * along.stride + along.extent


def _windows(tensor: Tensor, axis: int, along: PoolWindow, fill: float = 0) -> Tensor:
    """Replace an axis by its windows' positions, and put their taps on a new last axis."""
    real = max(along.real_end, 0)
    after = _reach(along) - along.before - real
    padded = pad(tensor.narrow(axis, 0, real), axis, along.before, after, fill)
    return padded.unfold(axis, along.extent, along.stride)[..., :: along.dilation]


def _overlap_add(patches: Tensor, axis: int, along: PoolWindow) -> Tensor:
    """Apply the adjoint of `_windows`."""
    total = patches.new_zeros(resized(patches, axis, _reach(along))[:-1])
    for k, tap in enumerate(patches.unbind(-1)):
        every(total, axis, k * along.dilation, along.output_size, along.stride).add_(tap)
    real = max(along.real_end, 0)
    total = pad(total, axis, -along.before, along.before + real - _reach(along))
    return pad(total, axis, 0, along.size - real)


def _starts(along: PoolWindow, device: torch.device) -> Tensor:
    return torch.arange(along.output_size, device=device) * along.stride - along.before


def _divisors(pool: Pooling, count_padding: bool, device: torch.device) -> Tensor:
    padded = parse_flag("count_padding", count_padding)
    counts = torch.ones((), dtype=torch.int64, device=device)
    for along in pool.windows:
        taps = torch.arange(along.kernel, device=device) * along.dilation
        places = _starts(along, device)[:, None] + taps
        if padded:
            counted = places < along.size + along.after
        else:
            counted = (places >= 0) & (places < along.real_end)
        counts = counts[..., None] * counted.sum(1)
    return counts.clamp(min=1)


def _taps_first(pool: Pooling) -> Axes:
    """Return the permutation that exchanges the axes of the positions with those of the taps."""
    rank = len(pool.windows)
    return (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
