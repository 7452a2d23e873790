"""From any convolution to a plain one: (N, C, *space) with even zero padding, as cuDNN takes.

What cuDNN lacks is done to the input beforehand by `extend`, and undone on the input's gradient
by its adjoint `fold`. Both only slice, join and add, so the order of their sums is fixed.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from convgrad.geometry import Convolution, Window
from convgrad.geometry.window import Copy
from convgrad.gpu.operands import for_repeats, sum_type


@functools.lru_cache(maxsize=256)
def plain(conv: Convolution) -> Convolution:
    """Return the convolution that is left to do on the result of `extend`."""
    windows = []
    for w in conv.windows:
        kept = _kept(w)
        windows.append(
            Window(w.padded_size - 2 * kept, w.kernel, w.stride, w.dilation, 1, kept, kept)
        )
    axes = tuple(range(len(windows) + 2))
    return replace(conv, windows=tuple(windows), data_axes=axes, weight_axes=axes)


@functools.lru_cache(maxsize=256)
def lowered_axes(conv: Convolution) -> tuple[tuple[int, Window], ...]:
    """Return the axes that cuDNN cannot take as they are, each with its window."""
    return tuple(
        (axis, w)
        for axis, w in enumerate(conv.windows, 2)
        if w.dilated_size != w.size or not w.before == w.after == _kept(w)
    )


def extend(x: Tensor, conv: Convolution) -> Tensor:
    """Dilate, pad and crop an (N, C, *space) input, leaving even zero padding to the passes."""
    for axis, window in lowered_axes(conv):
        before, after = window.before - _kept(window), window.after - _kept(window)
        if window.mode != "zeros":
            runs = _runs(window)
            # Padding that is narrower than the input reads a cell at most three times.
            source = for_repeats(x) if len(runs) > 3 else x
            x = torch.cat([_read(source, axis, run) for run in runs], axis).to(x.dtype)
            continue
        if window.dilated_size != window.size:
            spaced = x.new_zeros(resized(x, axis, window.dilated_size))
            every(spaced, axis, 0, window.size, window.input_dilation).copy_(x)
            x = spaced
        x = pad(x, axis, before, after)
    return x


def fold(grad: Tensor, conv: Convolution) -> Tensor:
    """Return the gradient of `extend`'s input, given that of its result."""
    for axis, window in lowered_axes(conv):
        if window.mode == "zeros":
            grad = pad(grad, axis, _kept(window) - window.before, _kept(window) - window.after)
            grad = every(grad, axis, 0, window.size, window.input_dilation)
            continue
        runs = _runs(window)
        total = grad.new_zeros(resized(grad, axis, window.size), dtype=sum_type(grad))
        for run, part in zip(runs, grad.split([run.length for run in runs], axis), strict=True):
            if run.step < 1:
                part = part.flip(axis) if run.step else part.sum(axis, True, dtype=total.dtype)
            _cells(total, axis, run).add_(part)
        grad = total.to(grad.dtype)
    return grad


def pad(tensor: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    """Pad one axis with `value`, then crop it where a width is negative."""
    length = tensor.shape[axis] + before + after
    if before > 0 or after > 0:
        widths = (0, 0) * (tensor.ndim - 1 - axis) + (max(before, 0), max(after, 0))
        tensor = torch.constant_pad_nd(tensor, widths, value)
    return tensor if tensor.shape[axis] == length else tensor.narrow(axis, max(-before, 0), length)


def every(tensor: Tensor, axis: int, start: int, count: int, step: int) -> Tensor:
    """Return a view of `count` cells along one axis, `step` apart."""
    return tensor[(slice(None),) * axis + (slice(start, start + count * step, step),)]


def resized(tensor: Tensor, axis: int, size: int) -> tuple[int, ...]:
    return (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def _kept(window: Window) -> int:
    """Return the padding on both sides that needs no copy. cuDNN refuses an empty input."""
    if window.mode != "zeros" or not window.size:
        return 0
    return max(min(window.before, window.after), 0)


def _cells(tensor: Tensor, axis: int, run: Copy) -> Tensor:
    start = run.first - run.length + 1 if run.step < 0 else run.first
    return tensor.narrow(axis, start, run.length if run.step else 1)


def _read(x: Tensor, axis: int, run: Copy) -> Tensor:
    cells = _cells(x, axis, run)
    return cells.flip(axis) if run.step < 0 else cells.expand(resized(x, axis, run.length))


@functools.lru_cache(maxsize=256)
def _runs(window: Window) -> tuple[Copy, ...]:
    return tuple(window.copies(range(-window.before, window.size + window.after)))
