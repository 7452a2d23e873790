"""Checks on a call's tensors, their types, and the way back to the declared layout."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from convgrad.geometry import Axes
from convgrad.geometry.layout import inverse

_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_EXACT = ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_NAMES = {getattr(torch, name): name for name in (*_INEXACT, *_EXACT)}


def check_tensor(name: str, tensor: Tensor) -> None:
    """Require a dense tensor of a known type."""
    if tensor.is_nested:
        raise TypeError(f"{name} must be dense, not nested; use .to_padded_tensor()")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}; use .to_dense()")
    if tensor.dtype not in _NAMES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but it must hold booleans, integers or one of "
            f"{', '.join(_INEXACT)}"
        )


def check_devices(devices: dict[str, Any]) -> None:
    """Require the named operands to be on one device."""
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"the operands must be on one device, but {places}")


def result_type(*tensors: Tensor) -> torch.dtype:
    """Return PyTorch's promotion of the tensors, or float64 where none is inexact."""
    inexact = [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]
    return functools.reduce(torch.promote_types, inexact) if inexact else torch.float64


def product_type(*factors: Tensor) -> torch.dtype:
    """Return the type of a convolution's result. Autocast lowers it, as it does PyTorch's own."""
    dtype, kind = result_type(*factors), factors[0].device.type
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


@functools.cache
def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    """Return a type that geometry's checks treat as they would this one."""
    return np.dtype("float32" if dtype == torch.bfloat16 else _NAMES[dtype])


def permuted(tensor: Tensor, axes: Axes) -> Tensor:
    return tensor if axes == tuple(range(len(axes))) else tensor.permute(axes)


def declared(tensor: Tensor, axes: Axes) -> Tensor:
    """Undo `permute(axes)`, giving a C-contiguous tensor."""
    return permuted(tensor, inverse(axes)).contiguous()


def channels_last(data: Tensor) -> bool:
    """Say whether the channels of an (N, C, *space) view lie next to each other in memory."""
    return bool(data.shape[1] > 1 and data.stride(1) == 1)


def allocate(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return an unfilled tensor that has its channels last in memory if `like` does."""
    if not channels_last(like):
        return like.new_empty(shape)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
