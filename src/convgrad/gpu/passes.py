"""The three passes of a plain convolution as one differentiable PyTorch function.

`<conv(x, w), g>` is linear in each operand, so the derivative of a pass is another pass: put the
incoming gradient in the slot that was computed, and compute the operand's slot instead.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convgrad.geometry import Convolution
from convgrad.gpu import cudnn, planner
from convgrad.gpu.operands import is_tracked
from convgrad.gpu.planner import Slot, shape_of, side_by_side


def compute(conv: Convolution, slot: Slot, first: Tensor, second: Tensor, request: str) -> Tensor:
    """Compute one slot from the other two, which have one type and come in the order of `Slot`.

    Nothing is conjugated.
    """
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
        ctx.save_for_backward(first, second)
        ctx.save_for_forward(first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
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
        first, second = ctx.saved_tensors
        pairs = [(d_first, second), (first, d_second)]
        return sum(
            _Pass.apply(a, b, ctx.conv, ctx.slot, ctx.request)
            for a, b in pairs
            if a is not None and b is not None
        )

    @staticmethod
    def vmap(info: Any, mapped: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        first, second, conv, slot, request = inputs
        count = info.batch_size
        if not count:
            return first.new_zeros(0, *shape_of(conv, slot)), 0
        if slot != Slot.WEIGHT and mapped[1] is None:
            # With one weight for all, the mapped axis is only more examples.
            longer = replace(conv, batch=count * conv.batch)
            data = first.movedim(mapped[0], 0).flatten(0, 1)
            result = _Pass.apply(data, second, longer, slot, request)
            return result.unflatten(0, (count, conv.batch)), 0
        operands = []
        for tensor, axis, other in zip((first, second), mapped, _others(slot), strict=False):
            stacked = tensor.expand(count, *tensor.shape) if axis is None else tensor
            place = _channel_axis(other)
            operands.append(stacked.movedim(axis or 0, place).flatten(place, place + 1))
        result = _Pass.apply(*operands, side_by_side(conv, count), slot, request)
        place = _channel_axis(slot)
        return result.unflatten(place, (count, shape_of(conv, slot)[place])), place
