"""Pooling and patches on tensors, in operations that PyTorch's own autograd can follow.

A window is a box, so each operation is done along one axis at a time, on views of the windows.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convgrad.geometry import Axes, Op
from convgrad.geometry.pooling import Pooling, PoolWindow, check_index_range, worst_value
from convgrad.gpu.lowering import every, pad, resized
from convgrad.gpu.operands import declared, for_repeats, numpy_type, result_type, widened

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def extreme(op: Op, x: Tensor) -> Any:
    axes = op.geometry.data_axes
    planes = _orderable(x).permute(axes)
    indices = _winners(op.geometry, planes, op.largest)
    best = declared(_pick(planes, indices, _worst(planes, op.largest)), axes)
    if x.dtype in _SIGNED:
        best = (best ^ torch.iinfo(best.dtype).min).view(x.dtype)
    return (best, declared(indices, axes)) if op.indices else best


def extreme_grad(op: Op, grad: Tensor, x: Tensor, indices: Tensor | None) -> Tensor:
    pool = op.geometry
    if indices is None:
        planes = _orderable(x).permute(pool.data_axes)
        return _credit(pool, grad, _winners(pool, planes, op.largest))
    # This waits for the device, but a bad index there would end the process's use of it.
    if indices.numel() and not indices.is_meta:
        bounds = torch.stack(indices.long().aminmax()).tolist()
        check_index_range(np.array(bounds), prod(along.size for along in pool.windows))
    return scatter(op, grad, indices)


def gather(op: Op, x: Tensor, indices: Tensor) -> Tensor:
    """Only derivatives call this and `scatter`, with indices that are known to be in range."""
    axes = op.geometry.data_axes
    return declared(_pick(x.permute(axes), indices.permute(axes).long(), 0), axes)


def scatter(op: Op, values: Tensor, indices: Tensor) -> Tensor:
    return _credit(op.geometry, values, indices.permute(op.geometry.data_axes).long())


def average(op: Op, x: Tensor) -> Tensor:
    pool = op.geometry
    total = widened(x).permute(pool.data_axes)
    for axis, along in enumerate(pool.windows, 2):
        total = _windows(total, axis, along).sum(-1)
    mean = total / _divisors(pool, op.count_padding, x.device)
    return declared(mean.to(result_type(x)), pool.data_axes)


def average_grad(op: Op, grad: Tensor) -> Tensor:
    pool = op.geometry
    shares = widened(grad).permute(pool.data_axes) / _divisors(pool, op.count_padding, grad.device)
    for axis, along in enumerate(pool.windows, 2):
        shares = _overlap_add(shares[..., None].expand(*shares.shape, along.kernel), axis, along)
    return declared(shares.to(result_type(grad)), pool.data_axes)


def im2col(op: Op, x: Tensor) -> Tensor:
    pool = op.geometry
    patches = for_repeats(x).permute(pool.data_axes)
    for axis, along in enumerate(pool.windows, 2):
        patches = _windows(patches, axis, along)
    columns = patches.permute(_taps_first(pool)).to(
        x.dtype, copy=True, memory_format=torch.contiguous_format
    )
    return columns.view(pool.columns_shape)


def col2im(op: Op, columns: Tensor) -> Tensor:
    pool = op.geometry
    patches = widened(columns).reshape(pool.batch, pool.channels, *pool.kernel, *pool.positions)
    patches = patches.permute(_taps_first(pool))
    for axis, along in reversed(list(enumerate(pool.windows, 2))):
        patches = _overlap_add(patches, axis, along)
    return declared(patches.to(result_type(columns)), pool.data_axes)


def _worst(x: Tensor, largest: bool) -> float:
    return worst_value(numpy_type(x.dtype), largest)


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


def _orderable(x: Tensor) -> Tensor:
    """PyTorch cannot compare wide unsigned types. With the top bit flipped, signed ones will do."""
    signed = _SIGNED.get(x.dtype)
    return x if signed is None else x.view(signed) ^ torch.iinfo(signed).min


def _pick(planes: Tensor, indices: Tensor, missing: float) -> Tensor:
    if not prod(planes.shape[2:]):
        return planes.new_full(indices.shape, missing)
    cells = for_repeats(planes).flatten(2).gather(2, indices.flatten(2).clamp(min=0))
    return cells.to(planes.dtype).reshape(indices.shape).masked_fill(indices < 0, missing)


def _credit(pool: Pooling, values: Tensor, indices: Tensor) -> Tensor:
    axes = pool.data_axes
    batch, channels, *space = (pool.input_shape[axis] for axis in axes)
    wide = widened(values).permute(axes).flatten(2)
    # One extra cell in front takes what index -1 is given.
    sums = wide.new_zeros(batch, channels, 1 + prod(space))
    sums = sums.scatter_add(2, indices.flatten(2) + 1, wide)[..., 1:]
    return declared(sums.reshape(batch, channels, *space).to(result_type(values)), axes)


def _windows(tensor: Tensor, axis: int, along: PoolWindow, fill: float = 0) -> Tensor:
    """Replace an axis by its windows' positions, and put their taps on a new last axis."""
    # `unfold` needs room for a window, even where none is wanted.
    real, read = max(along.real_end, 0), along.span(range(max(along.output_size, 1)))
    padded = pad(tensor.narrow(axis, 0, real), axis, along.before, read.stop - real, fill)
    windows = padded.unfold(axis, along.extent, along.stride)[..., :: along.dilation]
    return windows if along.output_size else windows.narrow(axis, 0, 0)


def _overlap_add(patches: Tensor, axis: int, along: PoolWindow) -> Tensor:
    """Apply the adjoint of `_windows`."""
    read = along.span(range(max(along.output_size, 1)))
    total = patches.new_zeros(resized(patches, axis, len(read))[:-1])
    for k, tap in enumerate(patches.unbind(-1)):
        every(total, axis, k * along.dilation, along.output_size, along.stride).add_(tap)
    real = max(along.real_end, 0)
    total = pad(total, axis, -along.before, real - read.stop)
    return pad(total, axis, 0, along.size - real)


def _starts(along: PoolWindow, device: torch.device) -> Tensor:
    return torch.arange(along.output_size, device=device) * along.stride - along.before


def _divisors(pool: Pooling, count_padding: bool, device: torch.device) -> Tensor:
    counts = torch.ones((), dtype=torch.int64, device=device)
    for along in pool.windows:
        taps = torch.arange(along.kernel, device=device) * along.dilation
        places = _starts(along, device)[:, None] + taps
        if count_padding:
            counted = places < along.size + along.after
        else:
            counted = (places >= 0) & (places < along.real_end)
        counts = counts[..., None] * counted.sum(1)
    return counts.clamp(min=1)


def _taps_first(pool: Pooling) -> Axes:
    """Return the permutation that exchanges the axes of the positions with those of the taps."""
    rank = len(pool.windows)
    return (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
