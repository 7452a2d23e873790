"""A function on arrays as a step in PyTorch's autograd and `torch.func`.

It is an `autograd.Function`, because a bare custom operator gives silent zeros under `jvp`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from convgrad.torch import batching
from convgrad.torch.host import Tensor, threads, to_array, to_tensor, untraced


class Call(NamedTuple):
    """What a rule knows. `inputs` holds None in place of the tensors that were not saved."""

    inputs: Sequence[Tensor]
    shapes: Sequence[Any]
    needs: Sequence[bool]
    options: dict[str, Any]
    indices: Tensor


@dataclass(frozen=True)
class Primitive:
    """`function(*arrays, **options)`, with its rules. Both rules are built of primitives.

    `roles` names what the inputs and then the result are, in the terms of `batching`.
    If the function has a second result, that is the indices of a pooling's winners.
    """

    function: Callable[..., Any]
    roles: tuple[str, ...]
    backward: Callable[[Tensor, Call], Sequence[Tensor]]
    tangent: Callable[["Primitive", Sequence[Tensor], Call], Tensor]
    saves: tuple[int, ...] = ()

    def __call__(self, *tensors: Tensor, **options: Any) -> Any:
        if any(map(_is_vectorized, tensors)):
            return self._vectorized(tensors, options)
        if is_recorded(*tensors):
            return _Step.apply(self, _Options(options), *tensors)
        return _run(self.function, tensors, options)

    def _vectorized(self, tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        """Map over the batch of `is_grads_batched` or `vectorize=True`, which `vmap` never sees."""
        level = torch._C._vmapmode_increment_nesting() - 1
        torch._C._vmapmode_decrement_nesting()
        axes = [0 if _is_vectorized(tensor) else None for tensor in tensors]
        bare = [
            torch._remove_batch_dim(t, level, 1, 0) if _is_vectorized(t) else t for t in tensors
        ]
        if any(map(_is_vectorized, bare)):
            raise NotImplementedError("batched gradients cannot be nested; use torch.func.vmap")
        size = len(bare[axes.index(0)])
        result, axis = batching.mapped(self, self.roles, size, bare, axes, options)
        return torch._add_batch_dim(result.movedim(axis, 0).contiguous(), 0, level)


@dataclass(frozen=True)
class _Options:
    """Hides the options from `torch.func`, which would take a dict apart."""

    values: dict[str, Any]


def _is_vectorized(tensor: Tensor) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_recorded(*tensors: Tensor) -> bool:
    """Whether a derivative or a transform may be following any of the tensors."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if any(map(_is_vectorized, tensors)):
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@untraced
def _run(function: Callable[..., Any], tensors: Sequence[Tensor], options: dict[str, Any]) -> Any:
    arrays = [None if tensor is None else to_array(tensor) for tensor in tensors]
    with threads():
        result = function(*arrays, **options)
    return tuple(map(to_tensor, result)) if isinstance(result, tuple) else to_tensor(result)


def _recall(context: Any) -> Call:
    *inputs, indices = context.saved_tensors
    return Call(inputs, context.shapes, context.needs_input_grad[2:], context.options, indices)


class _Step(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(*arguments: Any) -> Any:
        primitive, options, *tensors = arguments
        return _run(primitive.function, tensors, options.values)

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], result: Any) -> None:
        primitive, options, *tensors = arguments
        context.primitive, context.options = primitive, options.values
        context.shapes = [None if tensor is None else tensor.shape for tensor in tensors]
        saved = [tensor if k in primitive.saves else None for k, tensor in enumerate(tensors)]
        indices = result[1] if isinstance(result, tuple) else None
        if indices is not None:
            context.mark_non_differentiable(indices)
        context.set_materialize_grads(False)
        context.save_for_backward(*saved, indices)
        context.save_for_forward(*saved, indices)

    @staticmethod
    @untraced
    def backward(context: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        if outer is None:
            return (None,) * len(context.needs_input_grad)
        return None, None, *context.primitive.backward(outer, _recall(context))

    @staticmethod
    def jvp(context: Any, _primitive: None, _options: None, *tangents: Tensor) -> Any:
        call = _recall(context)
        # PyTorch turns forward mode off here, which would make jvp(jvp(f)) silently zero.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [t if t is None else forward_ad.unpack_dual(t).primal for t in call.inputs]
            call = call._replace(inputs=primals)
            result = context.primitive.tangent(context.primitive, tangents, call)
        return result if call.indices is None else (result, None)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        primitive, options, *tensors = arguments
        return batching.mapped(
            primitive, primitive.roles, info.batch_size, tensors, axes[2:], options.values
        )
