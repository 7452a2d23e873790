"""What lasts from call to call: a module's own tensors, and the values made of them alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from convgrad.torch.compiler import effects
from convgrad.torch.compiler.calls import Node, example, is_ordinary, own_name
from convgrad.torch.host import Tensor

_VIEWS = effects.words("contiguous expand flatten getitem reshape squeeze unsqueeze view")
_ARITHMETIC = effects.words("add sub mul div truediv neg pow exp sqrt rsqrt float double to")

Derive = Callable[..., Sequence[Tensor]]


def _is_usual(value: Any) -> bool:
    if not is_ordinary(value) or not all(type(size) is int and size for size in value.shape):
        return False
    return value.device.type == "cpu" and value.dtype in (torch.float32, torch.float64)


def is_kept_by_module(node: Node, memory: effects.Memory) -> bool:
    """Whether it is a parameter or a buffer, of a fixed shape, that the graph does not change."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_own = _is_source(node) and (is_static or isinstance(example(node), torch.nn.Parameter))
    return bool(is_own) and _is_usual(example(node)) and not memory.written_by(node)


def find(graph: Any, memory: effects.Memory) -> set[Node]:
    """A buffer of several axes is left out, as it may be a state that each call replaces."""
    found = set[Node]()
    for node in graph.nodes:
        if not _is_usual(value := example(node)) or memory.written_by(node):
            continue
        # A view of a parameter says that it has a gradient even where none is taken.
        name = own_name(node)
        is_plain = name in _VIEWS or (name in _ARITHMETIC and not value.requires_grad)
        if is_kept_by_module(node, memory):
            if value.ndim < 2 or isinstance(value, torch.nn.Parameter):
                found.add(node)
        elif is_plain and node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
            node.meta["is_derived"] = True
    return found


def _is_source(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def recipe(nodes: Sequence[Node]) -> tuple[list[Node], list[Node], Derive | None]:
    """The module's tensors that these need, the others among them, and what makes those."""
    graph, copies = fx.Graph(), dict[Node, Node]()

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = (
                graph.placeholder(node.name) if _is_source(node) else graph.node_copy(node, copied)
            )
        return copies[node]

    derived = [node for node in nodes if not _is_source(node)]
    made = dict(zip(nodes, map(copied, nodes), strict=True))
    graph.output([made[node] for node in derived])
    derive = fx.GraphModule({}, graph).forward if derived else None
    return list(filter(_is_source, copies)), derived, derive
