"""A step under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from convgrad.torch.compiler.hosts import NOW
from convgrad.torch.compiler.steps import Step
from convgrad.torch.host import Tensor, threads, to_array, untraced
from convgrad.torch.override import tally


def is_watched() -> bool:
    """Whether a transform, forward mode or a dispatch mode has to see each operation."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    )


def _arrays(tensors: Sequence[Tensor]) -> list[Any]:
    return [None if tensor is None else to_array(tensor) for tensor in tensors]


class Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, step: Step, *tensors: Tensor) -> Tensor:
        for place in step.changes:
            if tensors[place] is not None:
                tensors[place].data_ptr()  # A lazy copy gets its own memory.
        with threads():
            y, context.memo = step.forward(NOW, *_arrays(tensors))
        result = torch.from_numpy(y)
        saved = [t if step.saves(place) else None for place, t in enumerate(tensors)]
        context.save_for_backward(result if step.gates else None, *saved)
        context.step, context.shape = step, tensors[0].shape
        return result

    @staticmethod
    @untraced
    def backward(context: Any, grad: Tensor) -> Any:
        step, needs, saved = context.step, context.needs_input_grad[1:], context.saved_tensors
        is_plain = type(grad) is torch.Tensor and not torch._C._functorch.is_legacy_batchedtensor(
            grad
        )
        if torch.is_grad_enabled() or is_watched() or not is_plain:
            tally().add("backward", step.title, "the gradient is differentiated or transformed")
            return None, *_plain_backward(step, context.shape, grad, needs, *saved)
        tally().add("backward", step.title, "")
        with threads():
            given = to_array(grad)
            found = step.backward(given, context.memo, needs, *_arrays(saved))
        # Autograd adds in place to a gradient that it takes to be nobody else's.
        tensors = {id(given): grad}
        for array, need in zip(found, needs, strict=False):
            if need and id(array) not in tensors:
                is_view = array.ctypes.data == given.ctypes.data
                shared = [step // array.itemsize for step in array.strides]
                tensors[id(array)] = (
                    grad.as_strided(array.shape, shared) if is_view else torch.from_numpy(array)
                )
        return None, *(
            tensors[id(a)] if need else None for a, need in zip(found, needs, strict=False)
        )


def _activated(x: Tensor, activation: str) -> Tensor:
    name, *numbers = activation.split()
    if name == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, name.replace("clamp", "hardtanh"))(x, *map(float, numbers))


def _plain_backward(
    step: Step, shape: Any, grad: Tensor, needs: Sequence[bool], y: Tensor, *saved: Tensor
) -> list[Tensor]:
    """The gradients by PyTorch's operations, for which the step is done again."""
    keeps = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        if step.gates:
            y = y.detach().requires_grad_()
            (grad,) = torch.autograd.grad(
                _activated(y, step.activation), y, grad, create_graph=keeps
            )
        # Each gets a stand-in, so that one computed from another is not counted twice.
        inputs = [None if t is None else t.view_as(t) for t in saved]
        if inputs[0] is None:  # It was not saved, since the step is linear in it.
            inputs[0] = torch.zeros(shape, dtype=grad.dtype, requires_grad=True)
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need and t is not None]
        result = step.plain(*inputs)
        if step.activation and not step.gates:
            result = _activated(result, step.activation)
        found = iter(
            torch.autograd.grad(result, wanted, grad, create_graph=keeps) if wanted else ()
        )
    pairs = zip(inputs, needs, strict=True)
    return [(grad if t is None else next(found)) if need else None for t, need in pairs]


def _applier(step: Step) -> Callable[..., Tensor]:
    def fused(*tensors: Tensor) -> Tensor:
        return Fused.apply(step, *tensors)

    return fused


def attach(graph: Any) -> None:
    """Give autograd the steps that no region has taken."""
    for node in graph.nodes:
        if step := node.meta.get("step"):
            node.target = _applier(step)
