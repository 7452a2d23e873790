"""The transforms, blocks and boxes worth weighing for a Winograd convolution.

A chunk goes through its block's sources a *slab* at a time, and through its targets a *strip* at a
time, so that what it holds stays small however many channels there are.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt
from typing import NamedTuple

from convgrad.cpu.conv.winograd import tiling
from convgrad.cpu.conv.winograd.tiling import Tiling, Tilings
from convgrad.cpu.parts import boxes, phases, tiles
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import Size, clipped, even, larger, pieces, round_up

DEPTH = 256
"""The most products that one register sums before it is added to memory."""

_PRODUCTS = (4, 6, 7, 8)  # the points of a transform along one axis
# The promised error over that of a direct sum, with a margin, by the bytes in a number.
_MOST_GROWTH = {4: 22.0, 8: 110.0}
_MOST_PIECES = 256

_THREAD_BYTES = (2 << 20) - (32 << 10)
_SUMS_BYTES = 960 << 10
_WEIGHTS_BYTES, _ROUND_BYTES = 16 << 20, 20 << 20
# The tiles that a box needs to be worth a sweep over weights or sums, from the core's cache or not.
_NEAR_TILES, _FAR_TILES, _SUMMED_TILES = 18, 36, 54


class Scheme(NamedTuple):
    work: Work
    tilings: Tilings
    shares_tiles: bool
    width: int  # target channels in a panel
    slab: int
    strip: int
    targets: int  # channels in a block
    sources: int
    positions: list[Size]  # along the batch and space
    box: list[Size]

    @property
    def blocks(self) -> tuple[int, int, int]:
        return 1, self.targets, self.sources

    @property
    def boxes(self) -> Size:
        return prod(map(pieces, self.positions, self.box))

    def panels_in(self, targets: int) -> int:
        """Each phase has its own."""
        return int(pieces(targets, self.width)) * self.tilings.phases

    def weight_bytes(self, targets: int, sources: int) -> int:
        """Of the transformed weights, or of their gradient's sums."""
        rows = self.tilings.points * self.tilings.pieces * sources
        return rows * self.panels_in(targets) * self.width * self.work.item

    @property
    def source_pitch(self) -> int:
        """The bytes of a slab at one point of one tile."""
        return boxes.row_pitch(
            self.tilings.pieces * round_up(self.slab, self.work.vector) * self.work.item
        )

    @property
    def result_pitch(self) -> int:
        """The same for a strip."""
        return boxes.row_pitch(self.panels_in(self.strip) * self.width * self.work.item)

    @property
    def round_tile_bytes(self) -> int:
        """What a tile takes of shared scratch, if tiles are shared."""
        problem = self.work.problem
        size = pieces(problem.sources, self.slab) * self.source_pitch
        size += pieces(problem.targets, self.strip) * self.result_pitch * self.work.correlate
        return int(problem.groups * self.tilings.points * size)

    @property
    def round_bytes(self) -> int:
        """Of shared tiles: what stays in the last cache, or what sharing the weights would take."""
        problem = self.work.problem
        weights = problem.groups * self.weight_bytes(problem.targets, problem.sources)
        least = min(self.work.machine.caches.shared, 32 << 20) * 3 // 8
        return int(clipped(weights, least, _ROUND_BYTES))

    def thread_bytes(self, box: list[Size]) -> Size:
        """The scratch that a thread needs."""
        work, tilings = self.work, self.tilings
        slabs = 0 if self.shares_tiles else pieces(self.sources, self.slab)
        strips = work.apply or not self.shares_tiles
        size = tilings.points * (slabs * self.source_pitch + strips * self.result_pitch)
        size *= tilings.tile_count(box)
        # Both sides pass through one box.
        source, target = (
            prod(getattr(t, side).extent(n) for t, n in zip(tilings, box, strict=True))
            * boxes.row_pitch(round_up(channels, work.vector) * work.item)
            for side, channels in (("source", self.slab), ("target", self.strip))
        )
        size += larger(source, target)
        staged = self.weight_bytes(self.width, self.slab) // tilings.phases // tilings.points
        size += staged * prod(t.taps for t in tilings) + 256 * tilings.points * (slabs + 2)
        if work.correlate:
            return size + self.weight_bytes(self.targets, self.sources)
        return size + self.weight_bytes(self.strip, self.slab) * (
            self.shares_tiles and not work.packed
        )

    @property
    def fits(self) -> Size:
        shared = self.tilings.tile_count(self.box) * (self.round_tile_bytes * self.shares_tiles)
        return (self.thread_bytes(self.box) <= _THREAD_BYTES) & (shared <= _ROUND_BYTES)

    def _wanted_tiles(self) -> int:
        work, tilings = self.work, self.tilings
        if self.shares_tiles:
            a_tile = tilings.points * self.result_pitch
            wanted = clipped(
                work.machine.room * 5 // 8 // a_tile, 48, 64 if work.correlate else 144
            )
            return int(clipped(self.round_bytes // self.round_tile_bytes, 1, wanted))
        slabs = pieces(self.sources, self.slab)
        a_tile = tilings.points * (slabs * self.source_pitch + self.result_pitch)
        is_near = self.weight_bytes(self.targets, self.sources) < work.machine.room // 2
        least = _NEAR_TILES if is_near else _SUMMED_TILES if work.correlate else _FAR_TILES
        return int(clipped(work.machine.room * 3 // 8 // a_tile, least, DEPTH))

    def boxed(self, most: Size = DEPTH) -> Scheme:
        """With a box of whole tiles: as many as suit the caches, or `most` if that is fewer."""
        tilings, work = self.tilings, self.work
        halos = [t.source.reach / t.source.pace + 0.01 * a for a, t in enumerate(tilings)]
        halos[-1] += 2 if work.channels_last else 16
        units = [t.unit for t in tilings]

        def rounded(box: list[Size]) -> list[Size]:
            return list(map(round_up, box, units))

        def tile_count(box: list[Size]) -> Size:
            return prod(map(pieces, box, units)) * prod(t.gap for t in tilings)

        wanted = self._wanted_tiles()
        wished = rounded(boxes.ideal(halos, tile_count, wanted))
        # A box that is long and thin has more halo than the wished one, hence the margin.
        while wanted > 1 and self.thread_bytes(wished) > 0.93 * _THREAD_BYTES:
            wanted = wanted * 7 // 8
            wished = rounded(boxes.ideal(halos, tile_count, wanted))
        totals = [1, *self.positions[1:]] if work.per_example else self.positions
        limit = clipped(most, 1, min(wanted, tile_count(wished) * 9 // 8))
        return self._replace(box=rounded(boxes.fit(totals, wished, tile_count, limit, units)))

    def __str__(self) -> str:
        results, taps = ("x".join(str(t[k]) for t in self.tilings.changed) for k in (1, 2))
        return f"F({results}, {taps}), {'tiles' if self.shares_tiles else 'weights'} shared"


def schemes(work: Work) -> list[Scheme] | str:
    axes = work.problem.axes
    for axis in axes:
        if reason := tiling.decline(axis):
            return reason
    if all(tiling.dense_taps(axis) == 1 for axis in axes):
        return "no two windows overlap, so there is nothing to share"
    found = (_blocked(work, each, shares) for each in _tilings(work) for shares in (False, True))
    return [scheme.boxed() for scheme in found if scheme]


def _tilings(work: Work) -> Iterator[Tilings]:
    """Transforms of one size on the last few axes. Other axes split into single taps."""
    axes = [axis._replace(source=1, target=1, before=0) for axis in work.problem.all_axes]
    lengths = [tiling.dense_taps(axis) for axis in axes]
    long = [a for a, length in enumerate(lengths) if length > 1]
    for count in range(min(len(long), 2), min(len(long), 3) + 1):
        for products in _PRODUCTS:
            result = [Tiling(axis) for axis in axes]
            for a in long[-count:]:
                taps = min(
                    range(2, min(lengths[a], products - 1) + 1),
                    key=lambda r: -(-lengths[a] // r) / (products - r + 1),
                )
                result[a] = Tiling(axes[a], products - taps + 1, taps)
            tilings = Tilings(result)
            is_accurate = prod(t.matrices.growth for t in result) <= _MOST_GROWTH[work.item]
            if is_accurate and max(tilings.pieces, tilings.phases) <= _MOST_PIECES:
                yield tilings


def _blocked(work: Work, tilings: Tilings, shares_tiles: bool) -> Scheme | None:
    problem, vector = work.problem, work.vector
    width = tiles.best_columns(work.machine, pieces(problem.targets, vector)) * vector
    # A dilation makes the smallest box large, so its channels come in thinner slices.
    channels = 256 // work.item // (1 + any(t.gap > 1 for t in tilings))
    slab = even(problem.sources, max(channels * 3 // 2 // tilings.pieces, 128 // work.item), vector)
    slab = slab if slab == problem.sources else even(problem.sources, min(slab, channels), vector)
    strip = even(problem.targets, channels // tilings.phases, width)
    positions = list(map(phases.merged_positions, problem.all_axes))
    scheme = Scheme(
        work,
        tilings,
        shares_tiles,
        width,
        slab,
        strip,
        problem.targets,
        problem.sources,
        positions,
        [],
    )
    weights = scheme.weight_bytes(problem.targets, problem.sources)
    if shares_tiles:
        if weights < work.machine.room or work.per_example or (work.apply and work.correlate):
            return None
        strip = (
            strip
            if work.correlate
            else even(problem.targets, channels // 2 // tilings.phases, width)
        )
        while (
            work.correlate
            and strip > width
            and scheme.weight_bytes(strip, slab) > _SUMS_BYTES * 2 // 3
        ):
            strip = even(problem.targets, strip // 2, width)
        return scheme._replace(
            strip=strip, targets=strip, sources=slab if work.correlate else problem.sources
        )
    if work.apply and problem.groups * weights > _WEIGHTS_BYTES and not work.packed:
        return None
    if not work.correlate or weights <= _SUMS_BYTES:
        return scheme

    # The sums are too many for one block. Square ones repeat the fewest transforms.
    pairs = _SUMS_BYTES / (scheme.weight_bytes(width, 1) / width)
    sources = (
        problem.sources
        if work.apply
        else even(problem.sources, int(sqrt(pairs)) // vector * vector, vector)
    )
    targets = even(problem.targets, int(pairs / sources) // width * width, width)
    if work.apply and targets * sources > pairs:
        return None
    slab = slab if work.apply else min(slab, sources)
    return scheme._replace(slab=slab, strip=min(strip, targets), targets=targets, sources=sources)
