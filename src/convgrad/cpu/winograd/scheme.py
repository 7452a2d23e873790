"""The transforms, blocks and boxes worth weighing for a Winograd convolution."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt
from typing import NamedTuple

from convgrad.cpu import costs, tiles
from convgrad.cpu.boxes import even, fit
from convgrad.cpu.memory import round_up
from convgrad.cpu.problem import Axis, Work
from convgrad.cpu.winograd import tiling
from convgrad.cpu.winograd.tiling import Tiling

DEPTH = 256
"""The most products that one register sums before it is added to memory."""

_PRODUCTS = (4, 6, 7, 8)  # the points of a transform along one axis
# The promised error over that of a direct sum, with a margin, by the bytes in a number.
_MOST_GROWTH = {4: 22.0, 8: 110.0}
_WEIGHTS_BYTES = 5 << 20
_TILES_BYTES = 320 << 10
_NEAR_TILES, _FAR_TILES, _SUMMED_TILES = 18, 42, 64
_MOST_BYTES = 12 << 20
_MOST_PIECES = 256


class Scheme(NamedTuple):
    axes: list[Tiling]  # the batch, then space
    columns: int
    targets: int  # channels in a block
    sources: int
    box: list[int]


def schemes(work: Work) -> list[Scheme] | str:
    problem = work.problem
    for axis in problem.axes:
        if reason := tiling.decline(axis):
            return reason
    if all(tiling.dense_taps(axis) == 1 for axis in problem.axes):
        return "no two windows overlap, so there is nothing to share"
    found = [
        scheme
        for axes in _tilings(work)
        if (scheme := _complete(work, [Tiling(Axis(problem.batch, problem.batch), 1, 1), *axes]))
    ]
    return found or "its transformed tiles or weights would not fit in bounded scratch"


def _tilings(work: Work) -> Iterator[list[Tiling]]:
    """Transforms of one size on the last few axes. Other axes split into single taps."""
    axes = work.problem.axes
    lengths = [tiling.dense_taps(axis) for axis in axes]
    long = [a for a, length in enumerate(lengths) if length > 1]
    for count in range(min(len(long), 2), min(len(long), 3) + 1):
        for products in _PRODUCTS:
            result = [Tiling(axis, 1, 1) for axis in axes]
            for a in long[-count:]:
                taps = min(
                    range(2, min(lengths[a], products - 1) + 1),
                    key=lambda r: -(-lengths[a] // r) / (products - r + 1),
                )
                result[a] = Tiling(axes[a], products - taps + 1, taps)
            if prod(t.matrices.growth for t in result) <= _MOST_GROWTH[work.dtype.itemsize]:
                yield result


def _complete(work: Work, axes: list[Tiling]) -> Scheme | None:
    problem, item, vector = work.problem, work.dtype.itemsize, tiles.lanes_of(work.dtype)
    points, halves = prod(t.products for t in axes), work.apply + work.correlate
    pieces, phases = prod(len(t.pieces) for t in axes), prod(t.axis.spacing for t in axes)
    if max(pieces, phases) > _MOST_PIECES:
        return None
    columns = tiles.best_columns(-(-problem.targets // vector))
    width = columns * vector
    totals, units = [t.positions for t in axes], [t.unit for t in axes]
    all_tiles = prod(t.tile_count(n) for t, n in zip(axes, totals, strict=True))

    # Blocks keep the transformed weights, or their gradient's sums, within reach of the cache.
    pair = points * pieces * phases * item * halves
    sources = problem.sources
    if not work.apply:
        sources = even(sources, int(sqrt(_WEIGHTS_BYTES / pair)), vector)
    most = _WEIGHTS_BYTES // (pair * sources)
    if all_tiles < 24 * costs.CORES:  # too few boxes for all cores
        most = min(most, problem.targets * problem.groups // costs.CORES)
    targets = even(problem.targets, most, width)
    panels = -(-targets // width) * phases
    source_vectors = pieces * -(-sources // vector)
    weights_bytes = pair * sources * round_up(targets, width)
    blocks = problem.blocks((1, targets, sources))

    def tile_count(box: list[int]) -> int:
        return prod(t.tile_count(n) for t, n in zip(axes, box, strict=True))

    # Weights from the outer cache need enough tiles to be worth the trip.
    tile_bytes = points * (source_vectors * vector + panels * width) * item
    far = _SUMMED_TILES if work.correlate else _FAR_TILES
    least = _NEAR_TILES if weights_bytes < costs.CORE_CACHE // 2 else far
    wanted = max(_TILES_BYTES // tile_bytes, least)
    wanted = min(wanted, DEPTH, max(all_tiles * blocks // costs.CORES, 6))
    source_spreads, target_spreads = [t.source for t in axes], [t.target for t in axes]
    halos = [s.reach / s.pace + 0.01 * a for a, s in enumerate(source_spreads)]
    halos[-1] += 2 if work.channels_last else 16
    box = [round_up(n, unit) for n, unit in zip(totals, units, strict=True)]
    box[0] = 1 if work.per_example else box[0]
    box = fit(box, halos, lambda box: tile_count(box) <= wanted, units)
    source_cells = prod(s.extent(n) for s, n in zip(source_spreads, box, strict=True))
    target_cells = prod(s.extent(n) for s, n in zip(target_spreads, box, strict=True))
    boxes_bytes = (
        source_cells * round_up(sources, vector) + target_cells * width * panels // phases
    ) * item
    scratch = tile_count(box) * tile_bytes + boxes_bytes
    fits = weights_bytes + scratch <= _MOST_BYTES
    return Scheme(axes, columns, targets, sources, box) if fits else None
