"""Convolutions of one input whose results are added, as in RepVGG and MobileOne.

Without gradients they are one convolution. Its weight is the sum of theirs, each with its batch
norm folded in, and is worked out again only when one of those changes.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from convgrad.torch.compiler.calls import Call
from convgrad.torch.compiler.effects import Memory, is_known
from convgrad.torch.compiler.nodes import Node, example, own_name, same
from convgrad.torch.host import Tensor


class _Branch(NamedTuple):
    """A convolution, a batch norm, or one after the other."""

    source: Node
    conv: Call | None
    norm: Call | None

    @property
    def weights(self) -> list[Node | None]:
        conv, norm = (call.tensors[1:] if call else () for call in (self.conv, self.norm))
        return [*(conv or [None] * 2), *(norm or [None] * 4)]

    @property
    def kernel(self) -> tuple[int, ...]:
        rank = example(self.source).ndim - 2
        return tuple(example(self.conv.tensors[1]).shape[2:]) if self.conv else (1,) * rank

    def lies_within(self, other: "_Branch") -> bool:
        """Whether it is the other with zeros for the outer taps."""
        if self.source is not other.source or not other.conv:
            return False
        theirs, ones = other.conv.options, (1,) * len(self.kernel)
        alone = {"stride": ones, "padding": (0,) * len(ones), "dilation": ones}
        own = self.conv.options if self.conv else theirs | alone
        if any(own[name] != theirs[name] for name in ("stride", "groups")):
            return False
        axes = zip(
            *(self.kernel, own["padding"], own["dilation"]),
            *(other.kernel, theirs["padding"], theirs["dilation"]),
            strict=True,
        )
        return all(
            k <= most
            and (most - k) % 2 == 0
            and 2 * (wide - p) == (most - k) * gap
            and (d == gap or k == 1)
            for k, p, d, most, wide, gap in axes
        )


class _Sum(NamedTuple):
    branches: list[_Branch]
    nodes: list[Node]


def _folded(shape: Any, eps: float, weight: Tensor, bias: Tensor, *norm: Tensor) -> list[Tensor]:
    """A branch as a float64 weight of this shape, and a bias."""
    scale, shift, mean, variance = (None if line is None else line.double() for line in norm)
    if weight is None:
        weight = torch.eye(shape[1], device="cpu").repeat(shape[0] // shape[1], 1)
        weight = weight.view(*shape[:2], *[1] * len(shape[2:]))
    weight = weight.double()
    bias = weight.new_zeros(shape[0]) if bias is None else bias.double()
    if variance is not None:
        factor = (1 if scale is None else scale) / (variance + eps).sqrt()
        weight = weight * factor.view(-1, *[1] * len(shape[1:]))
        bias = (bias - mean) * factor + (0 if shift is None else shift)
    margins = [(most - k) // 2 for most, k in zip(shape[:1:-1], weight.shape[:1:-1], strict=True)]
    return [F.pad(weight, [side for margin in margins for side in (margin, margin)]), bias]


def _summer(branches: list[_Branch], like: Tensor, part: int) -> Callable[..., Tensor]:
    shape, dtype = like.shape, like.dtype
    epsilons = [each.norm.options["eps"] if each.norm else 0 for each in branches]

    def summed(*weights: Tensor) -> Tensor:
        each = (_folded(shape, eps, *weights[6 * n :][:6]) for n, eps in enumerate(epsilons))
        total: Tensor = sum(pair[part] for pair in each)
        return total.to(dtype)

    return summed


def _is_fixed(node: Node, call: Call, constants: set[Node]) -> bool:
    """Whether it is a convolution or a batch norm that a branch may have."""
    if example(node).requires_grad or not constants.issuperset(filter(None, call.tensors[1:])):
        return False
    if call.kind == "conv":
        return "output_padding" not in call.options and type(call.options["padding"]) is tuple
    return call.kind == "norm" and not call.options["measures"]


def _terms(node: Node) -> list[Any]:
    """Those of a plain sum, without the zero that a loop may begin with."""
    is_sum = own_name(node) in ("add", "iadd") and not node.kwargs and len({*node.args}) == 2
    return [term for term in node.args if type(term) is not int or term] if is_sum else []


def _sums(graph: Any, calls: dict[Node, Call], constants: set[Node]) -> dict[Node, _Sum]:
    """The largest sums of branches, each of whose nodes only the next one reads."""
    found: dict[Node, _Sum] = {}

    def is_open(node: Node) -> bool:
        return node in found and len(node.users) == 1

    for node in graph.nodes:
        if (terms := _terms(node)) and all(map(is_open, terms)):
            branches, nodes = zip(*map(found.pop, terms), strict=True)
            found[node] = _Sum([*chain(*branches)], [*chain(*nodes), node])
        elif (call := calls.get(node)) and _is_fixed(node, call, constants):
            x = call.tensors[0]
            if call.kind == "conv":
                found[node] = _Sum([_Branch(x, call, None)], [node])
            elif is_open(x) and calls.get(x, call).kind == "conv":
                found[node] = _Sum([found.pop(x).branches[0]._replace(norm=call)], [x, node])
            else:
                found[node] = _Sum([_Branch(x, None, call)], [node])
    return {node: each for node, each in found.items() if each.branches[1:]}


def _can_merge(nodes: list[Node], source: Node, memory: Memory) -> bool:
    """Whether all may be done in the place of the last. Gradients may be switched on before it."""
    node, result = min(nodes), example(nodes[-1])
    if result.requires_grad or memory.is_written_after(source, node):
        return False
    while node is not nodes[-1] and is_known(node):
        node = node.next
    return node is nodes[-1] and all(same(example(each).shape, result.shape) for each in nodes)


def _merged(graph: Any, source: Node, conv: Call, branches: list[_Branch]) -> Node:
    like, made = example(conv.tensors[1]), []
    weights = tuple(node for each in branches for node in each.weights)
    for part, shape in enumerate((like.shape, like.shape[:1])):
        made.append(graph.call_function(_summer(branches, like, part), weights))
        made[-1].meta = {"example_value": like.new_empty(shape).detach(), "is_derived": True}
    return graph.call_function(getattr(F, f"conv{like.ndim - 2}d"), (source, *made), conv.options)


def merge(graph: Any, calls: dict[Node, Call], constants: set[Node], memory: Memory) -> bool:
    """Put a convolution in place of each such sum, and return whether there were any."""
    done: dict[Node, Node] = {}
    for last, (branches, nodes) in _sums(graph, calls, constants).items():
        main = next((b for b in branches if all(each.lies_within(b) for each in branches)), None)
        if main and main.conv and _can_merge(nodes, main.source, memory):
            with graph.inserting_before(last):
                new = _merged(graph, done.get(main.source, main.source), main.conv, branches)
            new.meta, done[last] = {"example_value": example(last), "branches": len(branches)}, new
            last.replace_all_uses_with(new)
            for node in sorted(nodes, reverse=True):
                graph.erase_node(node)
    return bool(done)
