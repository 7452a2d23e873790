"""Checks on a call's tensors, their types, and the way back to the declared layout."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from convgrad.geometry import Array, Axes

_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_EXACT = ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_NAMES = {getattr(torch, name): name for name in (*_INEXACT, *_EXACT)}


def check_tensors(**operands: object) -> None:
    """Require dense tensors of known types on one device. The keywords name them in errors."""
    devices = {}
    for name, value in operands.items():
        if value is None and name in ("bias", "out", "indices"):
            continue
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name} must be a tensor on the same device as the other operands, "
                f"not {type(value).__name__}"
            )
        if value.layout != torch.strided:
            raise TypeError(f"{name} must be dense, not {value.layout}; use .to_dense()")
        if value.dtype not in _NAMES:
            raise TypeError(
                f"{name} has dtype {value.dtype}, but it must hold booleans, integers or one of "
                f"{', '.join(_INEXACT)}"
            )
        devices[name] = value.device
    check_devices(devices)


def check_devices(devices: dict[str, Any]) -> None:
    """Require the named operands to be on one device."""
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"the operands must be on one device, but {places}")


def result_type(*tensors: Tensor) -> torch.dtype:
    """Return PyTorch's promotion of the tensors, or float64 where none is inexact."""
    inexact = [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]
    return functools.reduce(torch.promote_types, inexact) if inexact else torch.float64


def product_type(first: Tensor, second: Tensor) -> torch.dtype:
    """Return the type of a convolution's result. Autocast lowers it, as it does PyTorch's own."""
    dtype, kind = result_type(first, second), first.device.type
    if dtype.is_floating_point and dtype != torch.float64 and _is_autocast(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    kind = device.type
    return torch.autocast(kind, enabled=False) if _is_autocast(kind) else nullcontext()


def _is_autocast(kind: str) -> bool:
    return bool(torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))


def is_tracked(*tensors: Tensor) -> bool:
    """Say whether autograd, in either mode, or a transform such as `vmap` follows a tensor."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    recording = torch.is_grad_enabled()
    return any((recording and tensor.requires_grad) or is_vectorized(tensor) for tensor in tensors)


def is_vectorized(tensor: Tensor) -> bool:
    """Say whether a tensor hides the batch of `is_grads_batched` or `vectorize=True`."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor))


def sum_type(tensor: Tensor) -> torch.dtype:
    """Return a type fit for sums: the tensor's result type, and at least float32."""
    return torch.promote_types(result_type(tensor), torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(sum_type(tensor))


def for_repeats(tensor: Tensor) -> Tensor:
    """Widen a tensor whose cells will be copied many times, if autograd will add the copies up."""
    return widened(tensor) if tensor.is_floating_point() and is_tracked(tensor) else tensor


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    """Return a type that geometry's checks treat as they would this one."""
    return np.dtype("float32" if dtype == torch.bfloat16 else _NAMES[dtype])


def outline(tensor: Tensor) -> Array:
    """Return an array of the tensor's shape and type with no memory, for geometry's checks."""
    return np.broadcast_to(np.zeros((), numpy_type(tensor.dtype)), tuple(tensor.shape))


def permuted(tensor: Tensor, axes: Axes) -> Tensor:
    return tensor if axes == tuple(range(len(axes))) else tensor.permute(axes)


def declared(tensor: Tensor, axes: Axes) -> Tensor:
    """Undo `permute(axes)`, giving a C-contiguous tensor."""
    return permuted(tensor, tuple([axes.index(axis) for axis in range(len(axes))])).contiguous()


def channels_last(data: Tensor) -> bool:
    """Say whether the channels of an (N, C, *space) view lie next to each other in memory."""
    return bool(data.shape[1] > 1 and data.stride(1) == 1)


def allocate(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return an unfilled tensor that has its channels last in memory if `like` does."""
    if not channels_last(like):
        return like.new_empty(shape)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def check_out(out: Tensor | None, shape: tuple[int, ...], dtype: Any, *operands: Any) -> None:
    """Require `out`, if there is one, to be able to take the result."""
    if out is None:
        return
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape {shape}, not {tuple(out.shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out must have the result's dtype {dtype}, not {out.dtype}")
    if not out.is_contiguous():
        raise ValueError(f"out must be C-contiguous, but its strides are {out.stride()}")
    start, end = _span(out)
    for first, last in (_span(operand) for operand in operands if operand is not None):
        if max(start, first) < min(end, last):
            raise ValueError("out must not overlap an operand, which would be overwritten")


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _span(tensor: Tensor) -> tuple[int, int]:
    """Return the addresses that bound a tensor's elements."""
    if tensor.is_meta or not tensor.numel():
        return 0, 0
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size()
