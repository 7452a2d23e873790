"""A step under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import new_in, order_of
from convgrad.cpu.runtime.heap import HEAP, HUGE_BYTES, Life
from convgrad.cpu.runtime.tapes import Tape
from convgrad.geometry import Array
from convgrad.torch.compiler.layouts import order_in_memory, restored
from convgrad.torch.compiler.nodes import Node, example, hint
from convgrad.torch.compiler.recordings import Recordings
from convgrad.torch.compiler.steps import Needs, Step, activated
from convgrad.torch.host import Tensor, threads, untraced
from convgrad.torch.override import tally


def is_watched() -> bool:
    """Whether a transform, forward mode or a dispatch mode has to see each operation."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    )


def _is_parameter(node: Node | None) -> bool:
    return isinstance(example(node), torch.nn.Parameter)


def _is_foreign(node: Node) -> bool:
    value = example(node)
    is_data = value.requires_grad and value.ndim > 1 and not _is_parameter(node)
    return is_data and "step" not in node.meta


def _whole(host: Tape, grad: Array) -> Array:
    """A part of a gradient would keep the rest alive, and autograd could not add to it in place."""
    if host.is_whole(host.place(grad)):
        return grad
    return copy(host, new_in(host, grad.shape, grad.dtype, order_of(grad)), grad)


class _Trained:
    def __init__(self, step: Step, operands: Sequence[Node | None], gives_back: bool) -> None:
        self.gives_back = gives_back
        lives = [Life.LASTING if _is_parameter(node) else Life.BRIEF for node in operands]
        self.step, self._forwards = step, Recordings(4 << 20, lambda _: Life.SAVED)
        self._backwards = Recordings(4 << 20, lives.__getitem__)
        self.saves = list(map(step.saves, range(len(operands))))
        # Other code may count on a gradient that is laid out like the value that it made.
        self.foreign = [n for n, node in enumerate(operands) if node and _is_foreign(node)]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for place in self.step.changes:
            if tensors[place] is not None:
                tensors[place].data_ptr()  # A lazy copy gets its own memory.
        with threads():
            return self._forwards.play(self.step.forward, tensors)

    def backward(self, needs: Needs, tensors: Sequence[Tensor]) -> list[Tensor]:
        def work(host: Tape, *arrays: Any) -> list[Any]:
            found = self.step.backward(host, needs, *arrays)
            pairs = zip(found, needs, strict=True)
            return [_whole(host, array) if need else None for array, need in pairs]

        with threads():
            return self._backwards.play(work, tensors, needs)


class Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, trained: _Trained, *tensors: Tensor) -> Tensor:
        result, *kept = trained.forward(tensors)
        saved = [t if saves else None for t, saves in zip(tensors, trained.saves, strict=True)]
        saved = [result if trained.step.gates else None, *saved, *kept]
        # A node that saves nothing can be passed through twice, as PyTorch's `cat` can.
        context.blanks = saved if all(t is None for t in saved) else None
        context.save_for_backward(*() if context.blanks else saved)
        context.trained, context.shapes = trained, [t.shape for t in tensors[: trained.step.inputs]]
        context.orders = [(n, order_in_memory(tensors[n])) for n in trained.foreign]
        return result

    @staticmethod
    @untraced
    def backward(context: Any, grad: Tensor) -> Any:
        trained, needs = context.trained, context.needs_input_grad[1:]
        saved = context.blanks or context.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
        if torch.is_grad_enabled() or is_watched() or is_batched or type(grad) is not torch.Tensor:
            reason = "the gradient is differentiated or transformed"
            tally().add("backward", trained.step.title, reason)
            return None, *_plain_backward(
                trained.step, context.shapes, grad, needs, *saved[: 1 + len(needs)]
            )
        tally().add("backward", trained.step.title, "")
        if trained.gives_back:
            torch.autograd.Variable._execution_engine.queue_callback(HEAP.give_back)
        found = trained.backward(needs, [grad, *saved])
        for n, order in context.orders:
            if needs[n] and not found[n].permute(order).is_contiguous():
                found[n] = restored(found[n], order)
        return None, *found


def _plain_backward(
    step: Step, shapes: Any, grad: Tensor, needs: Sequence[bool], y: Tensor, *saved: Tensor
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
        for n, shape in enumerate(shapes):
            if inputs[n] is None:  # It was not saved, since the step is linear in it.
                inputs[n] = torch.zeros(shape, dtype=grad.dtype, requires_grad=True)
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
    weights = map(example, filter(_is_parameter, graph.find_nodes(op="placeholder")))
    # An optimiser makes copies of a weight, and those of a huge one need the activations' room.
    has_huge = any(
        w.requires_grad and hint(w.numel()) * w.element_size() >= HUGE_BYTES for w in weights
    )
    for number, node in enumerate([node for node in graph.nodes if "step" in node.meta]):
        node.target = _applier(_Trained(node.meta["step"], node.args, has_huge and not number))
