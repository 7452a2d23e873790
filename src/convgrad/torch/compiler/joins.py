"""Joins along the channels, whose parts are made where they are to lie.

Joins that grow, as in a DenseNet, are all parts of the last one's memory.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import Order, channels_last, new_in
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler.steps import Line, Permute, Step


@dataclass(eq=False)
class Join(Step):
    """Only within a region."""

    widths: tuple[int, ...]


class Home(NamedTuple):
    """Some channels of the result of a join that has memory of its own."""

    whole: Join
    first: int
    stop: int

    def parts(self, widths: Sequence[int]) -> list["Home"]:
        edges = accumulate(widths, initial=self.first)
        return [Home(self.whole, *pair) for pair in pairwise(edges)]


def homes_of(lines: Sequence[Line], inputs: int, results: Collection[int]) -> dict[Any, Home]:
    """For each join, and each part that may lie in one. What may leave the region lies apart."""
    apart = {*results, *(places[0] for step, places in lines if isinstance(step, Permute))}
    homes: dict[Any, Home] = {}
    for number, (step, places) in reversed(list(enumerate(lines, inputs))):
        if not isinstance(step, Join):
            continue
        home, width = Home(step, 0, sum(step.widths)), sum(step.widths)
        if number not in apart and (first := homes.get(places[0])):
            within = first._replace(stop=first.first + width)
            home = within if within.parts(step.widths) == list(map(homes.get, places)) else home
        for place, part in zip(
            places, homes.setdefault(number, home).parts(step.widths), strict=True
        ):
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
