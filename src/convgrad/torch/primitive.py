"""An `Op` as a step in PyTorch's autograd and `torch.func`, on any device.

It is an `autograd.Function`, because a bare custom operator gives silent zeros under `jvp`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from convgrad import gpu
from convgrad.geometry import Kind, Op, algebra
from convgrad.gpu.operands import is_tracked, is_vectorized
from convgrad.gpu.planner import EXAMPLES
from convgrad.ops import dense
from convgrad.torch.host import Tensor, threads, to_array, to_tensor, untraced

_LEVELS = 64  # The most that PyTorch nests batched gradients.


def is_on_host(tensor: Tensor) -> bool:
    """Tell whether the CPU's kernels are to serve a tensor, and not `convgrad.gpu`."""
    return bool(tensor.is_cpu)


def apply(op: Op, *tensors: Tensor) -> Any:
    """Run an op on tensors of fitting types and one device, and record it if need be."""
    if op.kind is Kind.GRAD_BIAS or (op.kind.pools and not is_on_host(tensors[0])):
        return gpu.run(op, *tensors)  # These are PyTorch's own operations, with its own rules.
    given = [tensor for tensor in tensors if tensor is not None]
    if not is_tracked(*given):
        return _run(op, tensors)
    if algebra.needs_steps(op, tensors):
        return algebra.in_steps(apply, op, *tensors)
    return _vectorized(op, tensors) if any(map(is_vectorized, given)) else _Step.apply(op, *tensors)


# The copy lets a tangent that is only a bias's be changed in place.
LIBRARY = algebra.Library(apply, torch.movedim, lambda tensor, shape: tensor.expand(shape).clone())


@untraced
def _run(op: Op, tensors: Sequence[Tensor]) -> Any:
    if not is_on_host(tensors[0]):
        return gpu.run(op, *tensors)
    arrays = [None if tensor is None else to_array(tensor) for tensor in tensors]
    with threads():
        result = dense.run(op, *arrays)
    return _each(to_tensor, result)


def _vectorized(op: Op, tensors: Sequence[Tensor]) -> Any:
    """Map over the batch of `is_grads_batched` or `vectorize=True`, which `vmap` never sees."""
    axes = [0 if tensor is not None and is_vectorized(tensor) else None for tensor in tensors]
    # PyTorch's count of levels is the calling thread's, and a GPU's backward runs on another.
    for level in range(_LEVELS):
        bare = [
            tensor if axis is None else torch._remove_batch_dim(tensor, level, 1, 0)
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        if not any(tensor is not None and is_vectorized(tensor) for tensor in bare):
            break
    else:
        raise NotImplementedError("batched gradients cannot be nested; use torch.func.vmap")
    result, axis = _mapped(op, bare, axes)

    def hidden(tensor: Tensor) -> Tensor:
        return torch._add_batch_dim(tensor.movedim(axis, 0).contiguous(), 0, level)

    return _each(hidden, result)


def _each(function: Callable[[Tensor], Any], result: Any) -> Any:
    """Apply a function to an op's result, or to each of its results that was wanted."""
    if isinstance(result, tuple):
        return tuple([None if tensor is None else function(tensor) for tensor in result])
    return function(result)


def _mapped(op: Op, tensors: Sequence[Tensor], axes: Sequence[int | None]) -> tuple[Any, int]:
    """An op that gathers has no wider form, so it is called for each slice."""
    if not op.kind.gathers:
        return algebra.mapped(LIBRARY, op, tensors, axes)
    pairs = list(zip(tensors, axes, strict=True))
    count = next(tensor.shape[at] for tensor, at in pairs if at is not None)
    if not count:
        none = apply(op, *[tensor if at is None else tensor.sum(at) for tensor, at in pairs])
        return _each(lambda tensor: tensor[None][:0], none), 0
    calls = [
        apply(op, *[tensor if at is None else tensor.select(at, n) for tensor, at in pairs])
        for n in range(count)
    ]
    if not isinstance(calls[0], tuple):
        return torch.stack(calls), 0
    return tuple([None if e[0] is None else torch.stack(e) for e in zip(*calls, strict=True)]), 0


class _Step(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(*arguments: Any) -> Any:
        result = _run(arguments[0], arguments[1:])
        # Autograd forbids changing in place a view that was made in here.
        return result if is_on_host(arguments[1]) else result.detach()

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], result: Any) -> None:
        op, *tensors = arguments
        read = algebra.reads(op.kind)
        saved = [tensor if place in read else None for place, tensor in enumerate(tensors)]
        kept = result[1] if op.indices else result if op.kind is Kind.NORMS else None
        if op.indices:
            context.mark_non_differentiable(kept)
        # That algorithm has no other pass, and a weight gradient's derivatives need both others.
        context.op = op.but(algorithm="auto") if op.algorithm == EXAMPLES else op
        # A missing tangent must not become zeros, which an infinite operand would turn into NaN.
        context.set_materialize_grads(False)
        context.save_for_backward(*saved, kept)
        context.save_for_forward(*saved, kept)

    @staticmethod
    @untraced
    def backward(context: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        (*inputs, kept), needs = context.saved_tensors, context.needs_input_grad
        if outer is None and context.op.kind is not Kind.DEFORM_GRADIENTS:  # That one refuses.
            return (None,) * len(needs)
        return None, *algebra.adjoint(LIBRARY, context.op, outer, inputs, needs[1:], kept)

    @staticmethod
    def jvp(context: Any, _op: None, *tangents: Tensor) -> Any:
        # PyTorch turns forward mode off here, which would make jvp(jvp(f)) silently zero.
        with forward_ad._set_fwd_grad_enabled(True):
            saved = context.saved_tensors
            *inputs, kept = [t if t is None else forward_ad.unpack_dual(t).primal for t in saved]
            result = algebra.tangent(LIBRARY, context.op, inputs, tangents, kept)
        return (result, None) if context.op.indices else result

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], op: Op, *tensors: Tensor) -> tuple[Any, Any]:
        result, axis = _mapped(op, tensors, axes[1:])
        return result, _each(lambda _: axis, result)
