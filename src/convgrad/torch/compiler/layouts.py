"""Steps leave channels last. Where that could show, a value gets eager PyTorch's layout back.

It is done where the memory is made, so that its views, and writes through them, are as in eager.
"""

from math import prod
from typing import Any

import torch

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.runtime.tapes import NOW
from convgrad.torch.compiler import effects
from convgrad.torch.compiler.moves import Move
from convgrad.torch.compiler.nodes import Node, example, hint, name_of
from convgrad.torch.compiler.steps import Permute
from convgrad.torch.host import Tensor, threads, to_array

_MANY_CELLS = 1 << 15  # from here on our transposition makes up for the time it takes to start


def restored(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(tensor.shape[axis], 1)
    if list(tensor.stride()) == strides:
        return tensor
    # Even the stride of an axis of one cell counts: PyTorch chooses its results' layouts by it.
    result = tensor.new_empty_strided(tensor.shape, strides)
    if tensor.numel() < _MANY_CELLS or tensor.requires_grad or not _is_plain(tensor):
        return result.copy_(tensor)
    with threads():
        copy(NOW, to_array(result), to_array(tensor))
    return result


def _is_plain(tensor: Tensor) -> bool:
    is_float = tensor.dtype in (torch.float32, torch.float64)
    return is_float and type(tensor) is torch.Tensor and tensor.is_cpu


def order_in_memory(value: Tensor) -> tuple[int, ...]:
    def place(axis: int) -> tuple[int, int]:
        return -hint(value.stride(axis)), -hint(value.shape[axis])

    return tuple(sorted(range(value.ndim), key=place))


def _is_reshape(node: Node) -> bool:
    return node.op.startswith("call") and name_of(node) in effects.RESHAPES


def _pinned(graph: Any, memory: effects.Memory) -> set[int]:
    """The storages whose layout matters."""
    pinned = set().union(*map(effects.reads, filter(effects.sees_layout, graph.nodes)))
    # In another layout a reshape may copy where it shared, or share where it copied.
    pairs = [
        effects.storages([node, node.all_input_nodes[0]])
        for node in filter(_is_reshape, graph.nodes)
    ]
    pinned |= {each for pair in pairs if any(map(memory.writers.get, pair)) for each in pair}
    while more := [pair for pair in pairs if pair & pinned and pair - pinned]:
        pinned.update(*more)
    return pinned


def _has_layout(node: Node) -> bool:
    value = example(node)
    return bool(torch.is_tensor(value) and value.ndim > 1 and value.layout == torch.strided)


def _is_unseen(node: Node) -> bool:
    """Whether only steps read it, which take any layout."""
    return all(
        (step := user.meta.get("step"))
        and (not isinstance(step, Move | Permute) or _is_unseen(user))
        for user in node.users
    )


def _far_smaller_inputs(node: Node) -> list[Node]:
    """With their layouts put back, the node's result is likely to need no copy."""

    def cells(each: Node) -> int:
        return prod(map(hint, example(each).shape))

    inputs = filter(_has_layout, [] if effects.writes(node) else node.all_input_nodes)
    return [each for each in inputs if 2 * cells(each) <= cells(node)]


def _restoring(graph: Any, node: Node) -> Node:
    new = graph.call_function(restored, (node, order_in_memory(example(node))))
    new.meta = {"example_value": example(node)}
    return new


def restore(graph: Any) -> None:
    memory = effects.Memory(graph)
    pinned, loose = _pinned(graph, memory), set[Node]()
    for node in list(graph.nodes):
        value, step = example(node), node.meta.get("step")
        if step and step.is_contiguous and value.is_contiguous():
            continue
        if not step and loose.isdisjoint(node.all_input_nodes):
            continue
        if node.op == "call_method" and node.target in ("view", "view_as"):
            node.target = node.target.replace("view", "reshape")
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}
        storage = min(effects.storages(node), default=None)
        # A step that stands for a call in place makes new memory too.
        makes = memory.makers.get(storage or 0) == node or (step and not isinstance(step, Permute))
        if storage not in pinned or not makes:
            if storage is not None and (storage not in pinned or not torch.is_tensor(value)):
                loose.add(node)
        elif _has_layout(node) and not _is_unseen(node):
            for small in filter(loose.__contains__, () if step else _far_smaller_inputs(node)):
                with graph.inserting_before(node):
                    node.replace_input_with(small, _restoring(graph, small))
            with graph.inserting_after(node):
                new = _restoring(graph, node)
            node.replace_all_uses_with(new, lambda user, new=new: user is not new)
