"""Standing in for torchvision's kernels of deformable convolution.

These take the dispatcher's last stop before a device's kernel. torchvision leaves that one free, so
it may be imported before or after `enable`, or never.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from convgrad.ops.deformable import deform_conv, deform_conv_backward
from convgrad.torch.host import Tensor, threads, to_array, to_tensor, untraced
from convgrad.torch.plans import Settings
from convgrad.torch.routes import Tally

_NAMES = {"forward": "deform_conv2d", "backward": "_deform_conv2d_backward"}
_KEY = "BackendSelect"
_FEWEST_SAMPLES = 10_000
_INVALID = "not a call that convgrad accepts"


def install(library: Any, tally: Tally, settings: Callable[[], Settings]) -> None:
    for operation, name in _NAMES.items():
        kernel = functools.partial(_kernel, operation, tally, settings)
        library.impl(name, kernel, _KEY, with_keyset=True)


def current_kernels() -> list[Any]:
    """Those that a call in flight may be in. There is none until torchvision is imported."""
    names = [name for name in _NAMES.values() if hasattr(torch.ops.torchvision, name)]
    return [torch.library.get_kernel(f"torchvision::{name}", _KEY) for name in names]


def _reason(tensors: list[Tensor], numbers: tuple[Any, ...], always: bool) -> str:
    """Why a call is left to torchvision, if it is."""
    x, weight, offset = tensors[-5:-2]
    if not x.ndim == weight.ndim == offset.ndim == 4 or min(numbers[2:4]) < 0:
        return _INVALID
    if offset.shape[1] != 2 * numbers[7] * weight.shape[2] * weight.shape[3]:
        return _INVALID
    if any(t.dtype != weight.dtype or t.layout != torch.strided for t in tensors):
        return "mixed types"
    if weight.dtype not in (torch.float32, torch.float64):
        return "not float32 or float64"
    samples = offset.numel() * x.shape[1] // max(2 * numbers[7], 1)
    if always or samples >= _FEWEST_SAMPLES or offset.isnan().any():  # It reads astray on NaN.
        return ""
    return "too small to gain"


def _compute(tensors: list[Tensor], numbers: tuple[Any, ...]) -> Any:
    *grad, x, weight, offset, mask, bias = map(to_array, tensors)
    *_, groups, _, is_masked = numbers
    options: dict[str, Any] = {
        "stride": numbers[:2],
        "padding": numbers[2:4],
        "dilation": numbers[4:6],
    }
    options |= {"groups": groups, "mask": mask if is_masked else None}
    with threads():
        if not grad:
            return to_tensor(deform_conv(x, offset, weight, bias, **options))
        found = deform_conv_backward(grad[0], x, offset, weight, **options)
    dx, dw, doffset, db = map(to_tensor, (found.input, found.weight, found.offset, found.bias))
    return (
        dx,
        dw,
        doffset,
        to_tensor(found.mask) if is_masked else torch.zeros_like(tensors[-2]),
        db,
    )


@untraced
def _kernel(
    operation: str, tally: Tally, settings: Callable[[], Settings], keys: Any, *arguments: Any
) -> Any:
    tensors, numbers = list(arguments[:-9]), arguments[-9:]
    if all(tensor.is_cpu for tensor in tensors):
        x, weight = tensors[-5:-3]
        kind = str(x.dtype).removeprefix("torch.")
        layer = f"{kind} {list(x.shape)} * {list(weight.shape)} deformable"
        reason = _reason(tensors, numbers, settings().always)
        try:
            result = None if reason else _compute(tensors, numbers)
        except ValueError:  # torchvision's own error is the one that its callers expect.
            reason = _INVALID
        tally.add(operation, layer, reason)
        if not reason:
            return result
    rest = keys.remove(getattr(torch.DispatchKey, _KEY))
    return getattr(torch.ops.torchvision, _NAMES[operation]).default.redispatch(rest, *arguments)
