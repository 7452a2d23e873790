"""The three passes of a plain convolution as one differentiable PyTorch function.

`<conv(x, w), g>` is linear in each operand, so the derivative of a pass is another pass: put the
incoming gradient in the slot that was computed, and compute the operand's slot instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convgrad.geometry import Convolution
from convgrad.gpu import cudnn, planner
from convgrad.gpu.operands import is_tracked, is_vectorized
from convgrad.gpu.planner import Slot, shape_of, side_by_side


def compute(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, request: str) -> Tensor:
    """Compute one slot from the other two, which have one type and come in the order of `Slot`.

    Nothing is conjugated.
    """
    if is_vectorized(first) or is_vectorized(second):
        return _vectorized(conv, slot, first, second, request)
    if not first.is_complex():
        if is_tracked(first, second):
            return _Pass.apply(first, second, conv, slot, request)
        return _evaluate(conv, slot, first, second, request)

    def part(a: Tensor, b: Tensor) -> Tensor:
        return compute(conv, slot, a.resolve_neg(), b.resolve_neg(), request)

    real = part(first.real, second.real) - part(first.imag, second.imag)
    return torch.complex(real, part(first.real, second.imag) + part(first.imag, second.real))


def _evaluate(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, request: str) -> Tensor:
    shape = shape_of(conv, slot)
    if 0 in shape or not first.numel() or not second.numel():
        return first.new_zeros(shape)
    algorithm = planner.choose(conv, slot, request)
    if algorithm in (planner.CUDNN, planner.DIRECT):
        return cudnn.run(conv, slot, first, second, algorithm == planner.DIRECT)
    from convgrad.gpu import launch

    return launch.run(conv, slot, first, second, algorithm)


def _vectorized(
    conv: Convolution, slot: Slot, first: Tensor, second: Tensor, request: str
) -> Tensor:
    """Map over the batch of `is_grads_batched` or `vectorize=True`, which `vmap` never sees."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    mapped = [0 if is_vectorized(tensor) else None for tensor in (first, second)]
    bare = [
        torch._remove_batch_dim(t, level, 1, 0) if is_vectorized(t) else t for t in (first, second)
    ]
    if any(map(is_vectorized, bare)):
        raise NotImplementedError("batched gradients cannot be nested; use torch.func.vmap")
    count = len(bare[mapped.index(0)])
    result, axis = _as_one(count, mapped, bare[0], bare[1], conv, slot, request)
    return torch._add_batch_dim(result.movedim(axis, 0).contiguous(), 0, level)


def _as_one(
    count: int,
    mapped: Sequence[int | None],
    first: Tensor,
    second: Tensor,
    conv: Convolution,
    slot: Slot,
    request: str,
) -> tuple[Tensor, int]:
    """Return the result of `count` passes, and the axis along which they lie in it."""
    if not count:
        return first.new_zeros(0, *shape_of(conv, slot)), 0
    if slot != Slot.WEIGHT and mapped[1] is None:
        # With one weight for all, the mapped axis is only more examples.
        longer = replace(conv, batch=count * conv.batch)
        result = compute(longer, slot, first.movedim(mapped[0], 0).flatten(0, 1), second, request)
        return result.unflatten(0, (count, conv.batch)), 0
    operands = []
    for tensor, axis, other in zip((first, second), mapped, _others(slot), strict=False):
        stacked = tensor.expand(count, *tensor.shape) if axis is None else tensor
        place = _channel_axis(other)
        operands.append(stacked.movedim(axis or 0, place).flatten(place, place + 1))
    result = compute(side_by_side(conv, count), slot, operands[0], operands[1], request)
    place = _channel_axis(slot)
    return result.unflatten(place, (count, shape_of(conv, slot)[place])), place


def _others(slot: Slot) -> list[Slot]:
    return [other for other in Slot if other != slot]


def _channel_axis(slot: Slot) -> int:
    """Return the axis along which a slot's groups lie."""
    return 0 if slot == Slot.WEIGHT else 1


class _Pass(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(first: Tensor, second: Tensor, conv: Convolution, slot: Slot, request: str) -> Any:
        # Autograd forbids changing in place a view that was made in here.
        return _evaluate(conv, slot, first, second, request).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, ctx.conv, ctx.slot, ctx.request = inputs
        # A missing tangent must not become zeros, which an infinite operand would turn into NaN.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(first, second)
        ctx.save_for_forward(first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        known = dict(zip(_others(ctx.slot), ctx.saved_tensors, strict=True))
        known[ctx.slot] = grad.to(ctx.saved_tensors[0].dtype)
        # That algorithm has no other pass, and a weight gradient's derivatives need both others.
        request = "auto" if ctx.request == planner.EXAMPLES else ctx.request

        def gradient(slot: Slot) -> Tensor:
            first, second = (known[other] for other in _others(slot))
            return compute(ctx.conv, slot, first, second, request)

        needs = zip(_others(ctx.slot), ctx.needs_input_grad, strict=False)
        return (*(gradient(slot) if needed else None for slot, needed in needs), None, None, None)

    @staticmethod
    def jvp(ctx: Any, d_first: Tensor | None, d_second: Tensor | None, *_: None) -> Any:
        # PyTorch turns forward mode off here, which would make jvp(jvp(f)) silently zero.
        with forward_ad._set_fwd_grad_enabled(True):
            first, second = (forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors)
            return sum(
                compute(ctx.conv, ctx.slot, a, b, ctx.request)
                for a, b in ((d_first, second), (first, d_second))
                if a is not None and b is not None
            )

    @staticmethod
    def vmap(info: Any, mapped: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _as_one(info.batch_size, mapped, *inputs)
