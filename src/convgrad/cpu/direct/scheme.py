"""How a direct convolution is cut into panels, blocks and boxes."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

from convgrad.cpu.boxes import Order, Spread
from convgrad.cpu.phases import Phases
from convgrad.cpu.problem import Work

Lanes = Literal["channels", "groups", "width"]

DEPTH = 576
"""The most products that one register sums before it is added to memory."""
POSITIONS = {"channels": 160, "groups": 96, "width": 512}
"""The same for a weight gradient, small enough that the cells read stay in the nearest caches."""
UNALIGNED = 1.45
"""The cost of a load along the width, which may cross a cache line."""


def strays(work: Work, lanes: Lanes, pitch: int) -> bool:
    """Whether a weight gradient should pack cells that are `pitch` bytes apart in their array.

    A round pitch crowds them into a few cache sets. With groups in the lanes there is too little
    arithmetic to hide a walk through main memory that the prefetcher cannot follow.
    """
    far = lanes == "groups" and work.memory_share > 0.3
    return far or (lanes != "width" and pitch % 256 == 0)


class Scheme(NamedTuple):
    lanes: Lanes
    axes: list[Phases]  # the batch, then space
    merged: int  # how many target residues count as channels; 1 if none do
    columns: int  # vectors or numbers across the tile
    width: int  # target channels in a panel
    blocks: tuple[int, int, int]  # groups, target channels and source channels in a block
    source_order: Order
    target_order: Order
    box: list[int]
    source_spreads: list[Spread]
    target_spreads: list[Spread]

    @property
    def depth(self) -> int:
        """The (source channel, tap) pairs of a block, over all phases."""
        return self.blocks[2] * prod(sum(len(p.taps) for p in axis.phases) for axis in self.axes)

    @property
    def panels(self) -> int:
        """Those of one group in a block."""
        return -(-self.blocks[1] * self.merged // self.width)
