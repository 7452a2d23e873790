"""Joins along the channels. In a region, their parts are made where they are to lie.

Joins that grow, as in a DenseNet, each have the one before as their first part.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import Order, channels_last, new_in
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler.calls import Call
from convgrad.torch.compiler.effects import Memory
from convgrad.torch.compiler.nodes import Node, example
from convgrad.torch.compiler.steps import Line, Needs, Parts, Permute, Step, stretches
from convgrad.torch.host import Tensor


@dataclass(eq=False)
class Join(Step):
    widths: tuple[int, ...]

    def __post_init__(self) -> None:
        self.inputs = len(self.widths)

    def saves(self, place: int) -> bool:
        return False

    def forward(self, host: Host, *parts: Array) -> list[Array]:
        return [Joining(host).finish(Home(self, 0, sum(self.widths)), self, parts)]

    def backward(self, host: Host, needs: Needs, grad: Any, *saved: None) -> list[Array]:
        if isinstance(grad, Parts):
            return list(grad)
        return [grad[:, first:stop] for first, stop in stretches(self.widths)]

    def plain(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)


def nest(calls: dict[Node, Call], memory: Memory) -> None:
    """Where a join begins with all the parts of an earlier one, put that in their place."""
    earlier: dict[tuple[Node, ...], Node] = {}
    for node, call in list(calls.items()):
        if call.kind != "cat":
            continue
        parts = call.tensors
        for count in reversed(range(1, len(parts))):
            first = earlier.get(parts[:count])
            if first and example(first).requires_grad == example(node).requires_grad:
                calls[node] = call._replace(tensors=(first, *parts[count:]))
                node.args, node.kwargs = (list(calls[node].tensors), 1), {}
                break
        # Its gradient will grow, so nobody may be watching that.
        is_unseen = calls.keys() >= node.users.keys() and not memory.is_outside(node)
        if is_unseen and not any(memory.is_written_after(each, node) for each in (node, *parts)):
            earlier[parts] = node


class Home(NamedTuple):
    """Some channels of the result of a join that has memory of its own."""

    whole: Join
    first: int
    stop: int

    def parts(self, widths: Sequence[int]) -> list["Home"]:
        return [Home(self.whole, *pair) for pair in stretches(widths, self.first)]


def homes_of(lines: Sequence[Line], inputs: int, results: Collection[int]) -> dict[Any, Home]:
    """For each join, and each part that may lie in one. What may leave the region lies apart."""
    apart = {*results, *(places[0] for step, places in lines if isinstance(step, Permute))}
    homes: dict[Any, Home] = {}
    for number, (step, places) in reversed(list(enumerate(lines, inputs))):
        if not isinstance(step, Join):
            continue
        home = homes.setdefault(number, Home(step, 0, sum(step.widths)))
        for place, part in zip(places, home.parts(step.widths), strict=True):
            if place not in apart:
                homes.setdefault(place, part)
    return homes


class Joining:
    """The joins' results on one tape. Each is made when its first part is."""

    def __init__(self, host: Host) -> None:
        self._host, self._wholes, self._filled = host, dict[Join, Array](), set[Home]()

    def at(self, home: Home, dtype: Any, shape: Order) -> Array:
        if home.whole not in self._wholes:
            sizes = shape[0], sum(home.whole.widths), *shape[2:]
            self._wholes[home.whole] = new_in(self._host, sizes, dtype, channels_last(len(shape)))
        if (part := self._wholes[home.whole][:, home.first : home.stop]).shape != shape:
            raise RuntimeError(
                f"internal error: a part of {shape} cells has a place of {part.shape}"
            )
        return part

    def finish(self, home: Home, step: Join, parts: Sequence[Array]) -> Array:
        """Copy in those that were made elsewhere."""
        for own, given in zip(home.parts(step.widths), parts, strict=True):
            part = self.at(own, given.dtype, given.shape)
            if own not in self._filled and part.ctypes.data != given.ctypes.data:
                copy(self._host, part, given)
            self._filled.add(own)
        return self._wholes[home.whole][:, home.first : home.stop]
