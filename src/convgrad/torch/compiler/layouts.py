"""Steps leave channels last. Where that could show, a value gets eager PyTorch's layout back.

It is done where the memory is made, so that its views, and writes through them, are as in eager.
"""

from typing import Any

import torch

from convgrad.torch.compiler import effects
from convgrad.torch.compiler.calls import Node, example, hint, name_of
from convgrad.torch.host import Tensor


def restored(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(tensor.shape[axis], 1)
    if list(tensor.stride()) == strides:
        return tensor
    # Even the stride of an axis of one cell counts: PyTorch chooses its results' layouts by it.
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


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
        if storage not in pinned or memory.makers.get(storage or 0) != node:
            if storage is not None and (storage not in pinned or not torch.is_tensor(value)):
                loose.add(node)
        elif value.ndim > 1 and value.layout == torch.strided:
            with graph.inserting_after(node):
                new = graph.call_function(restored, (node, order_in_memory(value)))
            new.meta = {"example_value": value}
            node.replace_all_uses_with(new, lambda user, new=new: user is not new)
