"""A step under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from convgrad.cpu.runtime.tapes import Host
from convgrad.torch.compiler.calls import Node, example
from convgrad.torch.compiler.layouts import order_in_memory, restored
from convgrad.torch.compiler.recordings import Recordings
from convgrad.torch.compiler.steps import Needs, Step, activated
from convgrad.torch.host import Tensor, untraced
from convgrad.torch.override import tally


def is_watched() -> bool:
    """Whether a transform, forward mode or a dispatch mode has to see each operation."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    )


def _is_foreign(node: Node) -> bool:
    value = example(node)
    is_data = value.requires_grad and value.ndim > 1 and not isinstance(value, torch.nn.Parameter)
    return is_data and "step" not in node.meta


class _Trained:
    def __init__(self, step: Step, operands: Sequence[Node | None]) -> None:
        self.step, self._recordings = step, Recordings(reuses=True, max_bytes=4 << 20)
        self.saves = list(map(step.saves, range(len(operands))))
        # Other code may count on a gradient that is laid out like the value that it made.
        self.foreign = [n for n, node in enumerate(operands) if node and _is_foreign(node)]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for place in self.step.changes:
            if tensors[place] is not None:
                tensors[place].data_ptr()  # A lazy copy gets its own memory.
        return self._recordings.play(self.step.forward, tensors)

    def backward(self, needs: Needs, tensors: Sequence[Tensor]) -> list[Tensor]:
        def work(host: Host, *arrays: Any) -> list[Any]:
            found = self.step.backward(host, needs, *arrays)
            return [array if need else None for array, need in zip(found, needs, strict=True)]

        return self._recordings.play(work, tensors, needs)


class Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, trained: _Trained, *tensors: Tensor) -> Tensor:
        result, *kept = trained.forward(tensors)
        saved = [t if saves else None for t, saves in zip(tensors, trained.saves, strict=True)]
        context.save_for_backward(result if trained.step.gates else None, *saved, *kept)
        context.trained, context.shape = trained, tensors[0].shape
        context.orders = [(n, order_in_memory(tensors[n])) for n in trained.foreign]
        return result

    @staticmethod
    @untraced
    def backward(context: Any, grad: Tensor) -> Any:
        trained, needs, saved = context.trained, context.needs_input_grad[1:], context.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
        if torch.is_grad_enabled() or is_watched() or is_batched or type(grad) is not torch.Tensor:
            reason = "the gradient is differentiated or transformed"
            tally().add("backward", trained.step.title, reason)
            return None, *_plain_backward(
                trained.step, context.shape, grad, needs, *saved[: 1 + len(needs)]
            )
        tally().add("backward", trained.step.title, "")
        found = trained.backward(needs, [grad, *saved])
        for n, order in context.orders:
            if needs[n] and not found[n].permute(order).is_contiguous():
                found[n] = restored(found[n], order)
        return None, *found


def _plain_backward(
    step: Step, shape: Any, grad: Tensor, needs: Sequence[bool], y: Tensor, *saved: Tensor
) -> list[Tensor]:
    """The gradients by PyTorch's operations, for which the step is done again."""
    keeps = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        if step.gates:
            y = y.detach().requires_grad_()
            (grad,) = torch.autograd.grad(
                activated(y, step.activation), y, grad, create_graph=keeps
            )
        # Each gets a stand-in, so that one computed from another is not counted twice.
        inputs = [None if t is None else t.view_as(t) for t in saved]
        if inputs[0] is None:  # It was not saved, since the step is linear in it.
            inputs[0] = torch.zeros(shape, dtype=grad.dtype, requires_grad=True)
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need and t is not None]
        result = step.plain(*inputs)
        if not step.gates:
            result = activated(result, step.activation)
        found = iter(
            torch.autograd.grad(result, wanted, grad, create_graph=keeps) if wanted else ()
        )
    pairs = zip(inputs, needs, strict=True)
    return [(grad if t is None else next(found)) if need else None for t, need in pairs]


def _applier(trained: _Trained) -> Callable[..., Tensor]:
    def fused(*tensors: Tensor) -> Tensor:
        return Fused.apply(trained, *tensors)

    return fused


def attach(graph: Any) -> None:
    """Give autograd the steps that no region has taken."""
    for node in graph.nodes:
        if step := node.meta.get("step"):
            node.target = _applier(_Trained(step, node.args))
