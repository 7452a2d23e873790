"""The transforms and blocks worth weighing for a Winograd convolution."""

from collections.abc import Iterator
from math import prod, sqrt

from convgrad.cpu.conv.winograd import tiling
from convgrad.cpu.conv.winograd.scheme import Scheme
from convgrad.cpu.conv.winograd.settle import MOST_RESULTS
from convgrad.cpu.conv.winograd.tiling import Tiling, Tilings
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import Axis, Work
from convgrad.cpu.runtime.sizes import even, pieces

_CELLS = (4, 6, 7, 8)  # of a tile along one axis
_LONG_CELLS = (14, 18, 26, 34, 50)  # with points on the circle
_USUAL_TAPS, _NARROW = 16, 8
# The promised error over that of a direct sum, with a margin, by the bytes in a number.
_MOST_GROWTH = {4: 22.0, 8: 110.0}
_MOST_PIECES = 256
_MOST_CELLS = 1 << 20  # in the smallest box. More never fit, and their bytes could overflow
_BLOCK_BYTES, _JOINT_SUMS_BYTES, _WEIGHTS_BYTES = 640 << 10, 960 << 10, 16 << 20


def schemes(work: Work) -> list[Scheme] | str:
    axes = work.problem.axes
    for axis in axes:
        if reason := tiling.decline(axis):
            return reason
    if all(tiling.dense_taps(axis) == 1 for axis in axes):
        return "no two windows overlap, so there is nothing to share"
    plain = [_plain(work, tilings) for tilings in _tilings(work)]
    found = (way(scheme) for scheme in plain for way in (_sharing_weights, _sharing_tiles))
    return [scheme.boxed() for scheme in found if scheme]


def _sizes(axes: list[Axis]) -> Iterator[tuple[int, ...]]:
    """The cells of a tile along these axes."""
    count, taps = len(axes), min(map(tiling.dense_taps, axes))
    dilation = max(axis.dilation for axis in axes)
    is_usual = all(axis.stride == axis.spacing == 1 for axis in axes) and dilation <= _NARROW
    if count == 1 and is_usual and taps <= _USUAL_TAPS:
        # The rest would hardly ever win here. Elsewhere they may be the only ones that fit.
        yield from ((cells,) for cells in (6, 8) if cells >= taps + 3)
    else:
        yield from ((cells,) * count for cells in _CELLS)
        if dilation > 1:  # which leaves few cells between a tile's first and the image's end
            yield (5,) * count
    if count == 1 and taps >= 5:
        yield from [(cells,) for cells in _LONG_CELLS if cells < 4 * taps][-3:]
    if count == 2 and taps >= 5:
        yield from [(8, 14)] if taps < 7 else [(7, 14), (14, 14)]
    if count == 3:  # the errors of three large transforms would keep the guard busy
        yield 4, 6, 6


def _tilings(work: Work) -> Iterator[Tilings]:
    """Transforms on the last few axes. Other axes split into single taps."""
    axes = [axis._replace(source=1, target=1, before=0) for axis in work.problem.all_axes]
    lengths = [tiling.dense_taps(axis) for axis in axes]
    long = [a for a, length in enumerate(lengths) if length > 1]
    for count in range(min(len(long), 2), min(len(long), 3) + 1):
        for sizes in _sizes([axes[a] for a in long[-count:]]):
            result = [Tiling(axis) for axis in axes]
            for a, cells in zip(long[-count:], sizes, strict=True):
                taps = min(
                    range(2, min(lengths[a], cells - 1) + 1),
                    key=lambda r: -(-lengths[a] // r) / (cells - r + 1),
                )
                result[a] = Tiling(axes[a], cells - taps + 1, taps)
            tilings = Tilings(result)
            is_accurate = prod(t.matrices.growth for t in result) <= _MOST_GROWTH[work.item]
            is_small = prod(t.source.extent(t.unit) for t in result) <= _MOST_CELLS
            is_small &= tilings.results <= MOST_RESULTS
            if is_accurate and is_small and max(tilings.pieces, tilings.phases) <= _MOST_PIECES:
                yield tilings


def _plain(work: Work, tilings: Tilings) -> Scheme:
    """A scheme that shares its weights, with one block for each group."""
    problem, vector = work.problem, work.vector
    width = tiles.best_columns(work.machine, pieces(problem.targets, vector)) * vector
    # A dilation makes the smallest box large, so its channels come in thinner slices.
    channels = 256 // work.item // (1 + any(t.gap > 1 for t in tilings))
    slab = problem.sources
    if slab * tilings.pieces > channels * 3 // 2:
        slab = even(slab, max(channels // tilings.pieces, 128 // work.item), vector)
    strip = even(problem.targets, channels // tilings.phases, width)
    return Scheme(work, tilings, False, width, slab, strip, problem.targets, problem.sources, [])


def _sharing_weights(scheme: Scheme) -> Scheme | None:
    work, width, vector = scheme.work, scheme.width, scheme.work.vector
    weights = scheme.weight_bytes(scheme.targets, scheme.sources)
    if work.apply and work.problem.groups * weights > _WEIGHTS_BYTES and not work.packed:
        return None
    most = _JOINT_SUMS_BYTES if work.apply else _BLOCK_BYTES
    if not work.correlate or weights <= most:
        return scheme
    # The sums are too many for one block. Square ones repeat the fewest transforms, but a block
    # that also applies the weight needs all the sources.
    pairs, sources = most * width / scheme.weight_bytes(width, 1), scheme.sources
    if not work.apply:
        side = sqrt(pairs * scheme.tilings.phases / scheme.tilings.pieces)
        sources = even(sources, int(side) // vector * vector, vector)
    targets = even(scheme.targets, int(pairs / sources) // width * width, width)
    return None if work.apply and targets * sources > pairs else scheme.blocked(targets, sources)


def _sharing_tiles(scheme: Scheme) -> Scheme | None:
    """A block is one narrow strip, so that a box has room for many tiles.

    A gradient is better off transforming its tiles again than fetching them from another core.
    """
    work, targets, width, strip = scheme.work, scheme.targets, scheme.width, scheme.strip
    if work.correlate or scheme.weight_bytes(targets, scheme.sources) < work.machine.room:
        return None
    if not work.packed:  # each box transforms the weights again
        width = min(width, 128 // work.item)
    while strip > width and scheme.weight_bytes(strip, scheme.slab) > _BLOCK_BYTES:
        strip = even(targets, strip // 2, width)
    strip = even(targets, min(strip, 128 // work.item), width)
    return scheme._replace(shares_tiles=True, width=width).blocked(strip, scheme.sources)
