"""How a Winograd convolution is cut into blocks and boxes, and the scratch that this takes.

A chunk goes through its block's sources a *slab* at a time, and through its targets a *strip* at a
time, so that what it holds stays small however many channels there are.
"""

from __future__ import annotations

from math import prod, sqrt
from typing import NamedTuple

from convgrad.cpu.conv.winograd.tiling import Tilings
from convgrad.cpu.conv.winograd.transform import EXTRA_POINTS, Marks
from convgrad.cpu.kernels.ahead import LIST_BYTES
from convgrad.cpu.parts import boxes, phases
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import Size, clipped, larger, pieces, real, round_up, where, whole

DEPTH = 256
"""The most products that one register sums before it is added to memory."""

_THREAD_BYTES = (2 << 20) - (32 << 10) - LIST_BYTES
_LONG_RUN = 128
_ROUND_BYTES = 20 << 20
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
    box: list[Size]  # positions along the batch and space

    @property
    def positions(self) -> list[Size]:
        return list(map(phases.merged_positions, self.work.problem.all_axes))

    @property
    def points(self) -> int:
        """With the peak and the floor, where the weight is applied."""
        return self.tilings.points + EXTRA_POINTS * self.work.apply

    @property
    def run(self) -> int:
        """The source channels that one tile sums where it applies the weight.

        Several slabs save stores. But the guard's estimate grows with the run, and only float64 has
        room for that, unless there is but one run.
        """
        work, depth = self.work, self.slab * self.tilings.pieces
        is_free = work.item == 8 or self.sources * self.tilings.pieces <= _LONG_RUN
        joins = is_free and (work.packed or not self.shares_tiles)
        return self.slab * (max(_LONG_RUN // depth, 1) if joins else 1)

    @property
    def additions(self) -> int:
        """Those to a large product that the guard counts: up to the end of two runs."""
        most = _LONG_RUN * (2 if self.work.item == 8 else 1)
        return min(self.work.problem.sources * self.tilings.pieces, most)

    @property
    def errors(self) -> tuple[float, float]:
        """The factors of a tile's largest point and of its peak in the guard's estimate.

        A large product that cancels later spoils each addition in between, hence the depth. On
        the circle a whole run of large cells can meet at one point. There the taps' peak covers
        their points too, so that the error is at most that of noise as loud as the two peaks.
        """
        root, is_long = sqrt(self.additions), self.tilings.is_long
        spike = prod(
            max(t.matrices.spike, is_long * t.matrices.growth * sqrt(t.taps)) for t in self.tilings
        )
        return max(13 * root, 32.0), (2 + 0.8 * root) * spike

    def blocked(self, targets: int, sources: int) -> Scheme:
        slab, strip = min(self.slab, sources), min(self.strip, targets)
        return self._replace(slab=slab, strip=strip, targets=targets, sources=sources)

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
        rows = self.points * self.tilings.pieces * sources
        return rows * self.panels_in(targets) * self.width * self.work.item

    @property
    def source_pitch(self) -> int:
        """The bytes of a slab at one point of one tile."""
        channels = self.tilings.pieces * round_up(self.slab, self.work.vector)
        return boxes.row_pitch(channels * self.work.item)

    @property
    def result_pitch(self) -> int:
        """The same for a strip."""
        return boxes.row_pitch(self.panels_in(self.strip) * self.width * self.work.item)

    @property
    def round_tile_bytes(self) -> int:
        """What a tile takes of shared scratch, if tiles are shared."""
        problem = self.work.problem
        size = pieces(problem.sources, self.slab) * self.source_pitch
        return int(problem.groups * self.points * size)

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
        size = self.points * (slabs * self.source_pitch + self.result_pitch)
        size += (
            work.apply
            * self.result_pitch
            // (work.vector * work.item)
            * Marks.size(tilings.results)
        )
        size *= tilings.tile_count(box)
        # Both sides pass through one box.
        source, target = (
            prod(getattr(t, side).extent(n) for t, n in zip(tilings, box, strict=True))
            * boxes.row_pitch(round_up(channels, work.vector) * work.item)
            for side, channels in (("source", self.slab), ("target", self.strip))
        )
        size += larger(source, target)
        staged = self.weight_bytes(self.width, self.slab) // tilings.phases // self.points
        size += staged * prod(t.taps for t in tilings) + 256 * tilings.points * (slabs + 2)
        if work.correlate:
            return size + self.weight_bytes(self.targets, self.sources)
        as_it_goes = self.shares_tiles and not work.packed
        return size + self.weight_bytes(self.strip, self.slab) * as_it_goes

    @property
    def fits(self) -> Size:
        shared = self.tilings.tile_count(self.box) * (self.round_tile_bytes * self.shares_tiles)
        return (self.thread_bytes(self.box) <= _THREAD_BYTES) & (shared <= _ROUND_BYTES)

    def _wanted_tiles(self) -> int:
        work, tilings = self.work, self.tilings
        if self.shares_tiles:
            a_tile = tilings.points * self.result_pitch
            wanted = clipped(work.machine.room * 5 // 8 // a_tile, 48, 144)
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
        while wanted > 1 and self.thread_bytes(wished) > 0.97 * _THREAD_BYTES:
            wanted = wanted * 7 // 8
            wished = rounded(boxes.ideal(halos, tile_count, wanted))
        totals = [1, *self.positions[1:]] if work.per_example else self.positions
        limit = clipped(most, 1, min(wanted, tile_count(wished) * 9 // 8))
        box = rounded(boxes.fit(totals, wished, tile_count, limit, units))
        if self.thread_bytes(wished) > 0.7 * _THREAD_BYTES:
            # Small images make boxes with more halo than the wished one, and so have fewer tiles.
            fixed = self.thread_bytes([0] * len(box))
            share = real(_THREAD_BYTES - fixed) / (self.thread_bytes(box) - fixed)
            limit = where(share < 1, larger(whole(tile_count(box) * share), 1), limit)
            box = rounded(boxes.fit(totals, wished, tile_count, limit, units))
        return self._replace(box=box)

    def __str__(self) -> str:
        results = "x".join(str(t.results) for t in self.tilings.changed)
        taps = "x".join(str(t.taps) for t in self.tilings.changed)
        return f"F({results}, {taps}), {'tiles' if self.shares_tiles else 'weights'} shared"
