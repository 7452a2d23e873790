"""The three passes of a plain convolution through PyTorch, which calls cuDNN on a GPU."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convgrad.geometry import Convolution, Window
from convgrad.gpu.lowering import every, pad
from convgrad.gpu.operands import allocate, widened, without_autocast
from convgrad.gpu.planner import Slot, shape_of

# PyTorch's switches are process-wide. The lock is held only while work is being queued.
# A fork waits for it, so that the child inherits neither the lock nor a changed switch.
_switches = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_switches.acquire,
        after_in_parent=_switches.release,
        after_in_child=_switches.release,
    )


def tf32_allowed() -> bool:
    """Ask for the switch of matrix products too, since that of cuDNN is on unless turned off."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with _switches:
        # Where `fp32_precision` exists it follows `allow_tf32`, and reading that one may raise.
        if hasattr(cudnn, "conv"):
            return bool(cudnn.conv.fp32_precision == matmul.fp32_precision == "tf32")
        return bool(cudnn.allow_tf32 and matmul.allow_tf32)


@contextmanager
def settings(direct: bool) -> Iterator[None]:
    """Keep float32 exact, and with `direct` avoid cuDNN, which may pick Winograd or FFT."""
    with _switches, ExitStack() as undo:
        if not tf32_allowed():
            _forbid_tf32(undo)
        if direct:
            _turn_off(torch.backends.cudnn, "enabled", undo)
        yield


def _forbid_tf32(undo: ExitStack) -> None:
    """Without cuDNN, PyTorch convolves by matrix products, so their switch counts as well."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if not hasattr(cudnn, "conv"):
        _turn_off(cudnn, "allow_tf32", undo)
        if matmul.allow_tf32:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            matmul.allow_tf32 = False
        return
    # The wider switch comes first: once set, the narrower one never inherits again.
    for owner, heir in (cudnn, cudnn.conv), (cudnn.conv, cudnn.conv), (matmul, matmul):
        if heir.fp32_precision == "tf32":
            undo.callback(_restore, owner, owner.fp32_precision)
            owner.fp32_precision = "ieee"


def _turn_off(owner: Any, name: str, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, False)


def _restore(owner: Any, precision: str) -> None:
    """A switch that inherited its value must go on inheriting, which "none" asks for."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision


def run(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, direct: bool) -> Tensor:
    """Compute one slot from the other two, which come in the order of `Slot`."""
    dtype = first.dtype
    # PyTorch's own kernels and `_four_axes` keep running sums in the operands' type.
    if direct or len(conv.windows) == 4 or not (first.is_cuda and torch.backends.cudnn.enabled):
        first, second = widened(first), widened(second)
    switched = first.is_cuda and (direct or first.dtype == torch.float32)
    with settings(direct) if switched else nullcontext(), without_autocast(first.device):
        return _pass(conv, slot, first, second).to(dtype)


def _pass(conv: Convolution, slot: Slot, first: Tensor, second: Tensor) -> Tensor:
    windows = conv.windows
    if len(windows) == 4:
        return _four_axes(conv, slot, first, second)
    if len(windows) == 1:
        # PyTorch would do the same, but only after copying the channels to the front.
        return _pass(_one_row(conv), slot, first.unsqueeze(2), second.unsqueeze(2)).squeeze(2)
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    options = strides, [w.before for w in windows], dilations, False, [0] * len(windows)
    if slot == Slot.OUTPUT:
        return torch.convolution(first, second, None, *options, conv.groups)
    # The operand whose gradient is wanted is read only for its shape and memory format.
    if slot == Slot.INPUT:
        x, weight = allocate(first, shape_of(conv, slot)), second
    else:
        first, x = _spaced(first), _spaced(second)
        weight = allocate(second, shape_of(conv, slot))
    wanted = slot == Slot.INPUT, slot == Slot.WEIGHT, False
    backward = torch.ops.aten.convolution_backward.default
    return backward(first, x, weight, None, *options, conv.groups, wanted)[slot - 1]


def _spaced(data: Tensor) -> Tensor:
    """Give a batch of one the stride of a longer one.

    With a shorter stride, PyTorch's own grouped weight gradient mistakes the memory format.
    """
    if len(data) > 1 or data.stride(0) >= data.numel():
        return data
    return data.as_strided(data.shape, (data.numel(), *data.stride()[1:]))


@functools.lru_cache(maxsize=256)
def _one_row(conv: Convolution) -> Convolution:
    axes = tuple(range(4))
    return replace(conv, windows=(Window(1, 1), *conv.windows), data_axes=axes, weight_axes=axes)


def _four_axes(conv: Convolution, slot: Slot, first: Tensor, second: Tensor) -> Tensor:
    """Each tap of the first axis is a 3-D convolution, with that axis merged into the batch."""
    outer = conv.windows[0]
    steps, axes = outer.output_size, tuple(range(5))
    inner = replace(
        conv, batch=conv.batch * steps, windows=conv.windows[1:], data_axes=axes, weight_axes=axes
    )
    taps = range(outer.kernel)

    def met(padded: Tensor, tap: int) -> Tensor:
        return every(padded, 2, tap * outer.dilation, steps, outer.stride)

    def merged(data: Tensor) -> Tensor:
        return data.transpose(1, 2).flatten(0, 1)

    def parted(data: Tensor) -> Tensor:
        return data.unflatten(0, (conv.batch, steps)).transpose(1, 2)

    if slot == Slot.OUTPUT:
        x = pad(first, 2, outer.before, outer.after)
        return parted(sum(_pass(inner, slot, merged(met(x, k)), second[:, :, k]) for k in taps))
    grad = merged(first)
    if slot == Slot.WEIGHT:
        x = pad(second, 2, outer.before, outer.after)
        return torch.stack([_pass(inner, slot, grad, merged(met(x, k))) for k in taps], 2)
    batch, channels, _, *space = conv.input_shape
    dx = grad.new_zeros(batch, channels, outer.padded_size, *space)
    for k in taps:
        met(dx, k).add_(parted(_pass(inner, slot, grad, second[:, :, k])))
    return pad(dx, 2, -outer.before, -outer.after).contiguous()
