"""What lasts from call to call: a module's own tensors, and the values made of them alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from convgrad.torch.compiler import effects
from convgrad.torch.compiler.nodes import Node, example, fault_of, is_ordinary, own_name
from convgrad.torch.host import Tensor

_VIEWS = effects.words(
    "contiguous expand expand_as flatten getitem permute reshape reshape_as squeeze t transpose "
    "unsqueeze view view_as"
)
# Enough for standardised, spectrally normalised and low-rank weights.
_ARITHMETIC = effects.words(
    "add sub mul div truediv neg abs pow square exp sqrt rsqrt clamp sign tanh sigmoid softmax "
    "float double to clone cat flip pad sum mean var std norm batch_norm layer_norm normalize "
    "matmul mm mv dot vdot"
)

Derive = Callable[..., Sequence[Tensor]]


def _is_usual(value: Any) -> bool:
    is_fixed = is_ordinary(value) and not value.is_nested and {*map(type, value.shape)} <= {int}
    return is_fixed and not fault_of(value, value.dtype)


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
        is_plain |= "is_derived" in node.meta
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
