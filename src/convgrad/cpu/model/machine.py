"""All that a plan may know about the computer. The number of its cores is no part of that."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from convgrad.cpu.model.prices import prices_for
from convgrad.jit import Target, host
from convgrad.jit.topology import Caches, caches

Bill: TypeAlias = dict[str, Any]
"""How many times each thing in the prices is done. The counts may be symbols."""


class Machine(NamedTuple):
    target: Target
    caches: Caches
    prices: dict[str, float]
    """In cycles of one core. Those of a byte from each level of memory are its bandwidths."""

    @classmethod
    def of(cls, target: Target, caches: Caches) -> Machine:
        return cls(target, caches, prices_for(target.isa))

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.target.vector_bytes // dtype.itemsize

    @property
    def room(self) -> int:
        """The bytes of its own cache that a thread plans for, within what its scratch may take."""
        return min(max(self.caches.core, 256 << 10), 1 << 20)

    def cycles(self, bill: Bill) -> Any:
        return sum(self.prices[thing] * count for thing, count in bill.items())

    def past_core(self, size: Any) -> Any:
        """The share of `size` bytes, used over and over, that comes from past the core's cache."""
        return spill(size, self.caches.core)

    def from_memory(self, size: Any) -> Any:
        """The same for main memory. Other cores and programs want the last cache too."""
        return spill(size, min(self.caches.shared, 32 << 20) // 2)


def spill(size: Any, cache: float) -> Any:
    ratio = size / cache
    return 1 - 1 / (1 + ratio * ratio)


def total(*bills: tuple[Any, Bill]) -> Bill:
    """The sum of bills, each so many times."""
    result: Bill = defaultdict(float)
    for times, bill in bills:
        for thing, count in bill.items():
            result[thing] += count * (1.0 * times)  # a product of sizes could overflow an integer
    return result


@functools.cache
def this_machine() -> Machine:
    return Machine.of(host(), caches())
