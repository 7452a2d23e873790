"""One half of the channels times the other, each after an activation: GLU, and WaveNet's gate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.passes import gated, gated_grad
from convgrad.cpu.pointwise.sweep import can_sweep, new_in, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler.calls import Call
from convgrad.torch.compiler.effects import can_wait
from convgrad.torch.compiler.nodes import Node, example, only_user, own_name, same
from convgrad.torch.compiler.steps import Needs, Step, activated, swept
from convgrad.torch.host import Tensor


@dataclass(eq=False)
class Gated(Step):
    axis: int
    names: tuple[str, ...]
    """Each half's activation."""

    def _halves(self, host: Host, x: Array) -> list[Array]:
        return [swept(host, half, order_of(x)) for half in np.split(x, 2, 1)]

    def forward(self, host: Host, x: Array) -> list[Array]:
        halves = self._halves(host, np.moveaxis(x, self.axis, 1))
        return [np.moveaxis(gated(halves, self.names, host), 1, self.axis)]

    def backward(self, host: Host, needs: Needs, grad: Array, _: None, x: Array) -> list[Any]:
        grad, x = (np.moveaxis(each, self.axis, 1) for each in (grad, x))
        halves = self._halves(host, x)
        grad = swept(host, grad, order := order_of(halves[0]))
        dx = new_in(host, x.shape, x.dtype, order)
        for way, half in zip((1, -1), np.split(dx, 2, 1), strict=True):
            out = half if can_sweep(half, order) else None
            found = gated_grad(grad, halves[::way], self.names[::way], out, host)
            if out is None:
                copy(host, half, found)
        return [np.moveaxis(dx, 1, self.axis)]

    def plain(self, x: Tensor) -> Tensor:
        first, second = map(activated, x.chunk(2, self.axis), self.names)
        return first * second


def _factor(node: Node, calls: Mapping[Node, Call]) -> tuple[list[Node], str] | None:
    """A slice and perhaps an activation that end in this node, each with one user."""
    nodes, name = [node], ""
    if (call := calls.get(node)) and call.kind == "activation" and not call.in_place:
        nodes, name = [call.tensors[0], node], call.options["name"]
    is_slice = nodes[0] in calls and own_name(nodes[0]) == "getitem"
    return (nodes, name) if is_slice and all(map(only_user, nodes)) else None


def _is_half(part: Node, whole: Node, axis: int, number: int) -> bool:
    own, other = example(part), example(whole)
    if not same(own.stride(), other.stride()):
        return False
    doubled = [size * (1 + (a == axis)) for a, size in enumerate(own.shape)]
    offset = other.storage_offset() + number * own.shape[axis] * own.stride(axis)
    return same([*doubled, own.storage_offset()], [*other.shape, offset])


def spelt_out(node: Node, calls: Mapping[Node, Call]) -> tuple[list[Node], Gated] | None:
    """The nodes and the step, if this slice is the first to be made of such a product's two."""
    product = only_user(node)
    if product in calls and calls[product].kind == "activation":
        product = only_user(product)
    if not (call := calls.get(product)) or call.kind != "mul" or call.in_place:
        return None
    factors = [found for each in {*call.tensors} if (found := _factor(each, calls))]
    (whole,) = calls[node].tensors
    if len(factors) != 2 or any(calls[own[0]].tensors != (whole,) for own, _ in factors):
        return None
    nodes = sorted([*factors[0][0], *factors[1][0], product])
    first = min(own[0].args[0] if own[0].args[0] is not whole else own[0] for own, _ in factors)
    is_tracked = all(example(each).requires_grad for each in nodes)
    if not is_tracked or example(whole).ndim < 2 or not can_wait([first], product):
        return None
    for axis in 1, example(whole).ndim - 1:
        for pair in factors, factors[::-1]:
            if all(_is_half(own[0], whole, axis, n) for n, (own, _) in enumerate(pair)):
                return nodes, Gated(axis, tuple(name for _, name in pair))
    return None
