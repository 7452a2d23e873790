"""The light convolutions that can form a chain, and the best way to cut a chain into pieces.

A piece is a *band* of rows, with the few around it that it needs, or a *slice* of the channels.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from convgrad.cpu.model.machine import spill
from convgrad.cpu.pointwise.sweep import channels_last
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.sizes import pieces, round_up
from convgrad.geometry import Array, Epilogue
from convgrad.geometry.window import Window
from convgrad.jit import get_num_threads
from convgrad.torch.compiler.finishes import Affine, Finish
from convgrad.torch.compiler.products import NARROW, Conv, is_grouped, is_light, is_pointwise
from convgrad.torch.compiler.weights import Layer

_MOST_LINKS, _MOST_BANDS = 6, 256
_WIDTHS = 1, 2, 4, 8  # of groups. No slice cuts these, and wider ones gain more from Winograd
_SLICE_UNIT, _WIDEST_SLICE, _BOX_CELLS, _LAST_CACHE_BYTES = 16, 192, 160, 4 << 20
# Costs, in products of a dense layer: a grouped product, a weight read by one more piece, a cell
# that outgrows its core's cache, one that goes to the others or to memory, and starting a program.
_GROUPED, _WEIGHT, _SPILLED, _SHARED, _PROGRAM = 2, 8, 16, 60, 25_000

Rows = tuple[int, int]
Piece = tuple[Rows, range]
"""Of the chain's result: rows, and channels."""


class Link(NamedTuple):
    """A step, and its result's shape, which has the channels last. A gate has no layer."""

    step: Any
    layer: Layer | None
    ending: Epilogue
    weights: int
    shape: tuple[int, ...]
    windows: Sequence[Window]
    is_grouped: bool
    is_pointwise: bool

    def needs(self, rows: Rows) -> Rows:
        """The rows of the input that these results read, the padding's included."""
        w = self.windows[0]
        return rows[0] * w.stride - w.before, (rows[1] - 1) * w.stride - w.before + w.extent


def _is_usual(w: Window) -> bool:
    """Whether it meets the input wherever it stands."""
    is_padded = 0 <= min(w.before, w.after) <= max(w.before, w.after) < w.extent
    return is_padded and w.mode == "zeros" and w.input_dilation == 1


def link_for(step: Conv, layer: Layer, shape: tuple[int, ...], has_residual: bool) -> Link | None:
    """The step on an input of this shape, if it is of a kind that direct sums suit."""
    if step.axes != tuple(range(len(shape))) or len(layer.weight) < NARROW:
        return None
    given = layer.bias is not None, layer.scale is not None, has_residual
    weight = layer.weight.transpose(channels_last(len(shape))).shape
    op = step.op(shape, weight, Epilogue(*given, step.activation))
    conv, result = op.geometry, op.shapes[0] or (0,)
    if not is_light(op, _WIDTHS) or 0 in result + shape or not all(map(_is_usual, conv.windows)):
        return None
    kinds = is_grouped(conv, _WIDTHS), is_pointwise(conv)
    return Link(step, layer, op.epilogue, layer.weight.size, result, conv.windows, *kinds)


def gate_for(step: Finish, x: Array, residual: Any, *lines: Any) -> Link | None:
    """The step as a link, if it only scales each example's channels, as after a squeeze."""
    is_bare = all(each is None for each in (residual, *lines[1:]))
    if step.affine != Affine(False, 1) or step.is_kept or not is_bare:
        return None
    if x.ndim < 3 or lines[0].shape != (*x.shape[:2], *[1] * (x.ndim - 2)):
        return None
    x = x.transpose(channels_last(x.ndim))
    windows = [Window(size, 1) for size in x.shape[1:-1]]
    link = Link(step, None, Epilogue(), x.shape[-1], x.shape, windows, False, False)
    return link if x.size and x.flags.c_contiguous else None


def rows_of(chain: Sequence[Link], band: Rows) -> list[Rows]:
    """The rows of each link's result that a band of the last one takes."""
    rows = [band]
    for link in chain[:0:-1]:
        first, stop = link.needs(rows[0])
        rows.insert(0, (max(first, 0), min(stop, link.windows[0].size)))
    return rows


def _cost(chain: Sequence[Link], piece: Piece, rooms: tuple[float, float]) -> float:
    """For one example. A core's cache and its part of the last have `rooms` for so many cells."""
    work, size, share = 0.0, 0.0, len(piece[1]) / chain[-1].shape[-1]
    for link, (first, stop) in zip(chain, rows_of(chain, piece[0]), strict=True):
        cells = (stop - first) * prod(link.shape[2:-1])
        each = cells * (_GROUPED if link.is_grouped else 1) + _WEIGHT
        work += link.weights * share * each
        work += size * (_SPILLED * spill(size, rooms[0]) + _SHARED * spill(size, rooms[1]))
        size = cells * link.shape[-1] * share
    return work + _SHARED * size + _PROGRAM * len(chain)


def _alone(link: Link) -> float:
    """The same for a whole layer, which its own program cuts up."""
    cells = prod(link.shape[:-1])
    each = cells * (_GROUPED if link.is_grouped else 1) + _WEIGHT * pieces(cells, _BOX_CELLS)
    return float(link.weights * each + _SHARED * prod(link.shape))


def _piece(shape: Sequence[int], sliced: bool, count: int, number: int) -> Piece:
    _, rows, *_, channels = shape
    if not sliced:
        return (rows * number // count, rows * (number + 1) // count), range(channels)
    units = pieces(channels, _SLICE_UNIT)
    first, stop = (units * n // count * _SLICE_UNIT for n in (number, number + 1))
    return (0, rows), range(first, min(stop, channels))


def _cuts(chain: Sequence[Link], threads: int) -> Iterator[tuple[bool, int]]:
    """Whether an example is sliced, and into how many pieces it goes."""
    _, rows, *_, channels = chain[-1].shape
    counts = sorted({m << n for m in (1, threads, 3 * threads) for n in range(9)})
    yield from ((False, n) for n in counts if n <= min(rows, _MOST_BANDS))
    # Each slice keeps its own packed weights, so all sizes of image get the same ones.
    slices = round_up(pieces(channels, _WIDEST_SLICE), threads)
    is_pair = len(chain) == 2 and chain[0].is_pointwise and chain[1].is_grouped
    # A slice of only one vector would be summed as twins, and so in another order than the whole.
    if is_pair and 2 * _SLICE_UNIT * slices <= channels:
        yield True, slices


def cut_up(links: Sequence[Link], item: int) -> Iterator[tuple[int, list[Piece]]]:
    """The length of each chain that the links form, and its pieces. A link alone has none."""
    threads, room = get_num_threads(), hosts.current.get().machine.room / item
    rooms = room, max(room, _LAST_CACHE_BYTES / item)

    def time(chain: Sequence[Link], sliced: bool, count: int) -> float:
        shape = chain[-1].shape
        samples = (_piece(shape, sliced, count, n) for n in {count // 2, count - 1})
        longest = max(_cost(chain, piece, rooms) for piece in samples)
        return float(pieces(shape[0] * count, threads) * longest)

    # From each link on: the least time, and the length and the cut of the chain that begins there.
    best: dict[int, tuple[float, int, bool, int]] = {len(links): (0, 0, False, 0)}
    for first in reversed(range(len(links))):
        options = [(_alone(links[first]) / threads + _PROGRAM + best[first + 1][0], 1, False, 0)]
        for end in range(first + 2, min(first + _MOST_LINKS, len(links)) + 1):
            chain = links[first:end]
            options += [
                (time(chain, *cut) + best[end][0], len(chain), *cut)
                for cut in _cuts(chain, threads)
            ]
        best[first] = min(options)
    first = 0
    while first < len(links):
        _, length, sliced, count = best[first]
        first += length
        yield length, [_piece(links[first - 1].shape, sliced, count, n) for n in range(count)]
