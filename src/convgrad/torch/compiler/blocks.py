"""Blocks that PyTorch captures as one operator, and which would go wrong if run as they are.

A checkpoint would draw new random numbers for the backward pass, and refuse to count batches. A
custom autograd function would lose its second derivative without a word.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from convgrad.torch.compiler import effects
from convgrad.torch.compiler.nodes import name_of

Function = Callable[..., Any]


def _checkpointed(body: Any, run: Function) -> Function:
    memory, options = effects.Memory(body.graph), {"use_reentrant": False}
    written = [bool(memory.written_by(n)) for n in body.graph.nodes if n.op == "placeholder"]
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]

    def checkpointed(*inputs: Any) -> Any:
        # What the block writes goes around `checkpoint`, which wants its arguments to stay as is.
        own = [
            each if is_written else None for each, is_written in zip(inputs, written, strict=True)
        ]

        def block(*given: Any) -> Any:
            return run(*(a if b is None else b for a, b in zip(given, own, strict=True)))

        rest = (each if kept is None else None for each, kept in zip(inputs, own, strict=True))
        return checkpoint(block, *rest, **options)

    return checkpointed


def _refuse_to_record(grads: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch.compile has captured a custom autograd.Function, whose gradient cannot then be "
            "differentiated: keep that call out of the graph with torch.compiler.disable"
        )


def _differentiable_once(function: Function) -> Function:
    def applied(*inputs: Any, **options: Any) -> Any:
        results = function(*inputs, **options)
        each = results if isinstance(results, (list, tuple)) else [results]
        for node in {getattr(result, "grad_fn", None) for result in each} - {None}:
            node.register_prehook(_refuse_to_record)  # type: ignore[union-attr]
        return results

    return applied


def rewrite(module: Any, graph: Any, compile_body: Callable[[Any], Function]) -> None:
    for node in graph.nodes:
        name = name_of(node) if node.op == "call_function" else ""
        if name == "autograd_function_apply":
            node.target = _differentiable_once(node.target)
        elif name == "tag_activation_checkpoint":
            body = module.get_submodule(node.args[0].target)
            node.target = _checkpointed(body, compile_body(body))
            node.args, node.kwargs = node.args[1:], {}
