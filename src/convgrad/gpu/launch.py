"""Tiles and arguments for the Triton kernels. The planner has checked that they can serve."""

from contextlib import nullcontext
from math import prod
from subprocess import CalledProcessError
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convgrad.geometry import Convolution, Window
from convgrad.gpu import kernels, planner
from convgrad.gpu.cudnn import tf32_allowed
from convgrad.gpu.operands import allocate, channels_last
from convgrad.gpu.planner import Slot


def run(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, algorithm: str) -> Tensor:
    """Compute one slot of a plain convolution from the other two, none of them empty."""
    first, second = _in_memory(first), _in_memory(second)
    if slot != Slot.WEIGHT:
        return _slide(conv, first, second, back=slot == Slot.INPUT)
    if algorithm == planner.DEPTHWISE:
        return _narrow_weight(conv, first, second)
    return _tiled_weight(conv, first, second, norm=False)


def norms(conv: Convolution, grad: Tensor, x: Tensor) -> Tensor:
    """Return the norm of each tile of the weight gradient, one group after another."""
    return _tiled_weight(conv, _in_memory(grad), _in_memory(x), norm=True)


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on the current stream of its tensors' device."""
    device = arguments[0].device
    if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
        raise ValueError(f"the Triton algorithms need CUDA tensors, but these are on {device}")
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        try:
            # Triton's default for fused multiply-adds differs between its releases.
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        except CalledProcessError as error:
            raise RuntimeError(
                "Triton could not build its launcher, for which it needs a C compiler and "
                "Python's headers; install them, or use algorithm='cudnn'"
            ) from error


def _in_memory(tensor: Tensor) -> Tensor:
    """PyTorch may keep a negation, or all zeros, as a flag that a kernel would not see."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()


def _slide(conv: Convolution, source: Tensor, weight: Tensor, back: bool) -> Tensor:
    batch, channels, *space = shape = conv.input_shape if back else conv.output_shape
    target = allocate(source, shape)
    # From (group, output, input, tap) to (source, tap, group, target).
    taps = weight.flatten(2).unflatten(0, (conv.groups, -1))
    taps = taps.permute((1, 3, 0, 2) if back else (2, 3, 0, 1)).contiguous()
    lanes = _fitted(channels, 1, 32) if channels_last(source) else 1
    positions = 512 // lanes
    grid = (triton.cdiv(batch * prod(space), positions) * triton.cdiv(channels, lanes),)
    start(
        kernels.slide,
        grid,
        *(source, taps, target, *_form(source), *_form(target)),
        WINDOW=_window(conv),
        SOURCES=taps.shape[0],
        TARGETS=taps.shape[3],
        BACK=back,
        POSITIONS=positions,
        CHANNELS=lanes,
        SUM=_sum_types(source)[1],
    )
    return target


def _narrow_weight(conv: Convolution, grad: Tensor, x: Tensor) -> Tensor:
    columns, splits = prod(conv.weight_shape[1:]), planner.weight_splits(conv)
    lanes = _fitted(conv.out_channels, 1, 32) if channels_last(x) else 1
    across = _fitted(columns, 1, 16)
    partial = grad.new_empty(splits, *conv.weight_shape, dtype=_sum_types(grad)[0])
    share = triton.cdiv(grad.numel() // conv.out_channels, splits)
    start(
        kernels.narrow_weight,
        (triton.cdiv(columns, across) * triton.cdiv(conv.out_channels, lanes), splits),
        *(grad, x, partial, *_form(grad), *_form(x), share),
        **_weight_constants(conv, grad),
        POSITIONS=min(2048 // (lanes * across), 256),
        CHANNELS=lanes,
        COLUMNS=across,
    )
    return partial.sum(0).to(grad.dtype)


def _tiled_weight(conv: Convolution, grad: Tensor, x: Tensor, norm: bool) -> Tensor:
    columns, outputs = prod(conv.weight_shape[1:]), conv.out_channels // conv.groups
    # `tl.dot` takes no side under 16.
    down, across = _fitted(outputs, 16, 64), _fitted(columns, 16, 64)
    programs = conv.groups * triton.cdiv(outputs, down) * triton.cdiv(columns, across)
    if norm:
        target = grad.new_empty(programs, dtype=_sum_types(grad)[0])
    else:
        target = grad.new_empty(conv.weight_shape)
    start(
        kernels.tiled_weight,
        (programs,),
        *(grad, x, target, *_form(grad), *_form(x)),
        **_weight_constants(conv, grad),
        POSITIONS=16,
        CHANNELS=down,
        COLUMNS=across,
        PRECISION="tf32" if grad.dtype == torch.float32 and tf32_allowed() else "ieee",
        NORM=norm,
    )
    return target


def _weight_constants(conv: Convolution, grad: Tensor) -> dict[str, Any]:
    return {
        "WINDOW": _window(conv),
        "INPUTS": conv.in_channels // conv.groups,
        "OUTPUTS": conv.out_channels // conv.groups,
        "SUM": _sum_types(grad)[1],
    }


def _window(conv: Convolution) -> tuple[tuple[int, ...], ...]:
    windows = (Window(1, 1),) * (3 - len(conv.windows)) + conv.windows
    return tuple(zip(*((w.kernel, w.stride, w.dilation, w.before) for w in windows), strict=True))


def _form(data: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes and strides of the data as (N, C, D, H, W)."""
    size, step, missing = tuple(data.shape), data.stride(), 5 - data.ndim
    return (*size[:2], *[1] * missing, *size[2:]), (*step[:2], *[0] * missing, *step[2:])


def _fitted(count: int, least: int, most: int) -> int:
    return int(min(max(triton.next_power_of_2(count), least), most))


def _sum_types(data: Tensor) -> tuple[torch.dtype, Any]:
    """Return the type of sums, as PyTorch and Triton name it."""
    if data.dtype == torch.float64:
        return torch.float64, tl.float64
    return torch.float32, tl.float32
