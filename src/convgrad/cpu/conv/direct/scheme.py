"""How a direct convolution is cut into panels, blocks and boxes."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

from convgrad.cpu.conv.direct.sliding import Taps, can_slide
from convgrad.cpu.parts import boxes
from convgrad.cpu.parts.boxes import Order, Spread
from convgrad.cpu.parts.phases import Pattern
from convgrad.cpu.parts.problem import Problem, Shortcut, Work
from convgrad.cpu.runtime.sizes import Size, pieces, round_up

Lanes = Literal["channels", "groups", "width"]

DEPTH = 576
"""The most products that one register sums before it is added to memory. Twins need it even."""
_POSITIONS = {"channels": 160, "groups": 96, "width": 512}
_STREAMS, _LONG_PITCH = 16, 1600
UNALIGNED = 1.45
"""The cost of a load along the width, which may cross a cache line."""
_ROW_COST = {"channels": 1, "groups": 6, "width": 17}  # in cells


def strays(work: Work, scheme: Scheme, pitch: Size) -> Size:
    """Whether a weight gradient should pack cells that are `pitch` bytes apart in their array.

    A round pitch crowds them into a few cache sets, and a long one spreads them over many pages.
    With groups in the lanes there is too little arithmetic to hide a walk through main memory that
    the prefetcher cannot follow.
    """
    if (lanes := scheme.lanes) == "width" or (lanes == "groups" and scheme.clips):
        return False
    if lanes == "groups":
        return (pitch % 256 == 0) | (work.memory_share > 0.3)
    return (pitch % 256 == 0) | (not work.apply and pitch > _LONG_PITCH)


class Scheme(NamedTuple):
    """Lists are for the batch and then space. Only `positions` and `box` depend on the sizes."""

    lanes: Lanes
    unit: int  # groups in the lanes
    patterns: tuple[Pattern, ...]
    columns: int  # vectors or numbers across the tile
    width: int  # target channels in a panel
    blocks: tuple[int, int, int]  # groups, target channels and source channels in a block
    source_order: Order
    target_order: Order
    source_spreads: list[Spread]
    target_spreads: list[Spread]
    positions: list[Size]
    box: list[Size]
    shortcut: Shortcut = ""
    may_slide: bool = True
    clips: bool = False  # products with the padding are left out
    packs_as_it_goes: bool = False  # a chunk has all the boxes, and packs the panels that it uses

    @property
    def sweeps(self) -> list[tuple[int, list[Spread]]]:
        """For a separable weight, each axis that has taps, and the box once it has been applied."""
        long = [a for a, spread in enumerate(self.source_spreads) if spread.reach]
        done = [spread._replace(reach=0) for spread in self.source_spreads]
        sweeps = [(a, done[: a + 1] + self.source_spreads[a + 1 :]) for a in long]
        return sweeps if self.shortcut == "separable" else []

    def slides(self, axis: int) -> bool:
        """Whether it can slide along an axis. Its vectors must lie across that."""
        is_across = self.lanes == "groups" or (
            self.lanes == "width" and axis < len(self.patterns) - 1
        )
        is_narrow = self.may_slide and is_across and self.columns == self.merged == 1
        return is_narrow and can_slide(self.patterns[axis], self.source_spreads[axis])

    @property
    def sliding_axis(self) -> int:
        """The last that it can slide along, or 0."""
        return max(filter(self.slides, range(len(self.patterns))), default=0)

    @property
    def run(self) -> int:
        """The most positions that a tile sums at once for a weight gradient. Their cells stay in
        the nearest caches, or if read in place are few enough for the prefetcher to follow."""
        return _STREAMS if self.clips and self.lanes == "groups" else _POSITIONS[self.lanes]

    @property
    def keeps_order(self) -> bool:
        """Whether it takes all the taps of a short kernel, and in row-major order."""
        later = self.patterns[self.sliding_axis + 1 :] if self.sliding_axis else ()
        return not self.clips and all(pattern.axis.taps == 1 for pattern in later)

    def sliding_taps(self, work: Work, sources: int, counts: list[int]) -> Taps | None:
        """How the gradient of a phase with so many taps along each axis slides, if it does."""
        if not (a := self.sliding_axis):
            return None
        lines, pace = sources * prod(counts) // counts[a], self.patterns[a].advance
        return Taps.of(work, lines, counts[a], pace, masked=self.lanes == "width")

    @property
    def merged(self) -> int:
        """How many target residues count as channels; 1 if none do."""
        return prod(pattern.period for pattern in self.patterns if pattern.merges)

    @property
    def depth(self) -> int:
        """The (source channel, tap) pairs of a block, over all phases."""
        taps = (sum(len(phase.taps) for phase in pattern.phases) for pattern in self.patterns)
        return self.blocks[2] * prod(taps)

    def twins(self, work: Work, sources: int | None = None) -> bool:
        """Whether the tile takes a block's source channels two at a time.

        `sources` is their count, if the block is not a whole one.
        """
        is_one_vector = (
            self.lanes == "channels" and work.problem.targets * self.merged <= work.vector
        )
        return is_one_vector and work.channels_last and (sources or self.blocks[2]) % 2 == 0

    def adds(self, problem: Problem) -> bool:
        """Whether a result takes more products than one register sums."""
        return problem.sources * problem.taps > DEPTH and not self.shortcut

    @property
    def target_step(self) -> int:
        """The fewest target channels that `apply` works out, with a narrower last tile."""
        return self.width // self.columns if self.lanes == "channels" else self.width

    def units_in(self, groups: int) -> int:
        return int(pieces(groups, self.unit))

    def panels_in(self, targets: int) -> int:
        return int(pieces(targets * self.merged, self.width))

    @property
    def panels(self) -> int:
        """In a whole block."""
        return self.units_in(self.blocks[0]) * self.panels_in(self.blocks[1])

    @property
    def boxes(self) -> Size:
        return prod(map(pieces, self.positions, self.box))

    def bytes_in(self, work: Work, box: list[Size]) -> Size:
        """Those that a block's kernels touch in a box, on both sides."""
        groups, targets, sources = self.blocks
        target_cell = self.panels_in(targets) * self.width / self.merged
        target_cell *= work.apply + work.correlate
        source, target = (
            prod(map(Spread.cells, side, box))
            for side in (self.source_spreads, self.target_spreads)
        )
        for _, spreads in self.sweeps[:-1]:
            source += prod(map(Spread.cells, spreads, box))
        unit = round_up(groups, self.unit) * work.item
        return source * float(sources * unit) + target * (target_cell * unit)

    def boxed(self, work: Work, budget: float, limit: Size = None) -> Scheme:
        """With a box shaped for `budget` bytes, and of no more than `limit` if that is given."""
        halos = [s.reach / s.pace + 0.01 * a for a, s in enumerate(self.source_spreads)]
        # Long rows copy and prefetch best, above all where their cells are adjacent.
        halos[-1] += _ROW_COST[self.lanes] if work.channels_last else _ROW_COST["width"]
        units = [1] * (len(halos) - 1) + [work.vector if self.lanes == "width" else 1]

        def size(box: list[Size]) -> Size:
            return self.bytes_in(work, box)

        totals = [1, *self.positions[1:]] if work.per_example else self.positions
        wished = boxes.ideal(halos, size, budget)
        limit = budget if limit is None else limit
        return self._replace(box=boxes.fit(totals, wished, size, limit, units))

    def budget(self, work: Work) -> float:
        """The bytes that a box should have."""
        usual = work.machine.room * {"channels": 5, "groups": 6, "width": 3}[self.lanes] / 16
        # A box should outlast the weights that stream past it, and be larger than its halo.
        weights = self.blocks[0] * self.blocks[1] * self.depth * work.item
        times = 3 ** (1 / (len(self.patterns) - 1)) - 1
        with_halo = self.bytes_in(work, [1 + s.reach / s.pace / times for s in self.source_spreads])
        return float(min(max(usual, weights, with_halo), 832 << 10))

    def __str__(self) -> str:
        merged = ", phases as channels" * (self.merged > 1)
        panels = {"separable": "an axis at a time", "sparse": "without the zeros"}.get(
            self.shortcut, f"panels of {self.width}"
        )
        return f"{self.lanes} in the lanes, {panels}{merged}{', no padding' * self.clips}"
