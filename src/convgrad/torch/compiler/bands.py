"""Light convolutions in a row, taken a piece at a time so that their results stay on one core.

The block of a MobileNet widens its input, filters each channel and narrows it again. That is little
arithmetic for the wide results, whose trips between the cores' caches would take as long. A piece is
a *band* of rows, with the few around it that it needs, or else a *slice* of the channels. Its sums
are those of the whole in the same order, so the way of cutting may follow the number of threads.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from convgrad.cpu.model.machine import spill
from convgrad.cpu.pointwise.borders import bordered
from convgrad.cpu.pointwise.sweep import channels_last, inverse
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.pieces import run_pieces
from convgrad.cpu.runtime.sizes import pieces
from convgrad.cpu.runtime.tapes import Host, Tape
from convgrad.geometry import Array, Epilogue, Kind, Op
from convgrad.geometry.options import STEADY
from convgrad.geometry.window import Window
from convgrad.jit import get_num_threads
from convgrad.ops.dense import plan
from convgrad.torch.compiler.products import NARROW, Conv
from convgrad.torch.compiler.weights import Layer

_LONGEST_KERNEL, _FEW_CHANNELS, _MOST_LINKS, _MOST_BANDS = 7, 4, 6, 256
_SLICE_UNIT = 32
# Costs, in products of a dense layer: a depthwise product, a weight read by one more piece, a cell
# that outgrows its core's cache, one that goes to the others, and starting a program.
_DEPTHWISE, _WEIGHT, _SPILLED, _SHARED, _PROGRAM = 2, 8, 16, 30, 25_000

Rows = tuple[int, int]


class Link(NamedTuple):
    """A step of a chain, and its op on the whole input. Arrays have their channels last."""

    step: Conv
    layer: Layer
    op: Op

    @property
    def is_depthwise(self) -> bool:
        conv = self.op.geometry
        return bool(conv.in_channels == conv.groups == conv.out_channels > 1)

    @property
    def is_pointwise(self) -> bool:
        plain = all(w.kernel == w.stride == 1 and not w.before and not w.after for w in self.windows)
        return plain and self.op.geometry.groups == 1

    @property
    def is_light(self) -> bool:
        """Whether it would take direct sums anyway, whose order no size changes."""
        conv = self.op.geometry
        is_plain = self.op.kind is Kind.CONV and self.op.algorithm in ("auto", "direct")
        is_narrow = self.is_depthwise or (conv.groups == 1 and conv.in_channels <= _FEW_CHANNELS)
        return (is_plain and min(self.shape) > 0 and all(map(_is_usual, self.windows))) and (
            is_narrow or self.is_pointwise
        )

    @property
    def windows(self) -> Sequence[Window]:
        return self.op.geometry.windows  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.op.shapes[0] or ()

    def needs(self, rows: Rows) -> Rows:
        """The rows of the input that these results read, the padding's included."""
        w = self.windows[0]
        return rows[0] * w.stride - w.before, (rows[1] - 1) * w.stride - w.before + w.extent


def link_for(step: Conv, layer: Layer, shape: Sequence[int], has_residual: bool) -> Link | None:
    """The step on an input of this shape, which has its channels last, if it can be in a chain."""
    if type(step) is not Conv or step.axes != tuple(range(len(shape))):
        return None
    ending = Epilogue(layer.bias is not None, layer.scale is not None, has_residual, step.activation)
    weight = layer.weight.transpose(channels_last(len(shape))).shape
    link = Link(step, layer, step.op(tuple(shape), weight, ending))
    return link if link.is_light and len(layer.weight) >= NARROW else None


def _is_usual(w: Window) -> bool:
    """Each of its windows meets the input."""
    is_padded = 0 <= min(w.before, w.after) <= max(w.before, w.after) < w.extent
    return is_padded and w.mode == "zeros" and w.input_dilation == 1 and w.kernel <= _LONGEST_KERNEL


def _rows_of(links: Sequence[Link], band: Rows) -> list[Rows]:
    """The rows of each link's result that a band of the last one takes."""
    rows = [band]
    for link in links[:0:-1]:
        first, stop = link.needs(rows[0])
        rows.insert(0, (max(first, 0), min(stop, link.windows[0].size)))
    return rows


def _piece(
    links: Sequence[Link], band: Rows, channels: slice, host: Host, x: Array, y: Array, *rest: Array
) -> None:
    """Each link but the first finds its padding as zeros around the result of the one before."""
    residuals, all_rows = iter(rest), _rows_of(links, band)
    first, stop = links[0].needs(all_rows[0])
    source = x[:, max(first, 0) : stop]
    padding = [(w.before, w.after) for w in links[0].windows]
    padding[0] = max(-first, 0), max(stop - x.shape[1], 0)
    for number, (link, rows) in enumerate(zip(links, all_rows, strict=True)):
        place: Any = slice(None), slice(*rows), ..., channels
        whole = target = y[place]
        if number + 1 < len(links):
            first, stop = links[number + 1].needs(all_rows[number + 1])
            margins = [(w.before, w.after) for w in links[number + 1].windows]
            margins[0] = rows[0] - first, stop - rows[1]
            shape = len(x), rows[1] - rows[0], *link.shape[2:-1], len(range(link.shape[-1])[channels])
            whole, target = bordered(host, shape, x.dtype, [(0, 0), *margins, (0, 0)])
        residual = next(residuals)[place] if link.op.epilogue.residual else None
        _convolve(host, link, channels, padding, source, residual, target)
        source, padding = whole, [(0, 0)] * len(padding)


def _convolve(
    host: Host, link: Link, channels: slice, padding: Any, x: Array, residual: Any, y: Array
) -> None:
    weight, bias, scale, packed = link.layer.part(channels_last(x.ndim), channels)
    groups = len(weight) if link.is_depthwise else 1
    options = {"padding": tuple(padding), "groups": groups, "algorithm": STEADY}
    op = link.step.op(x.shape, weight.shape, link.op.epilogue, **options)
    arrays = [x, weight, bias, *(a for a in (scale, residual) if a is not None), y]
    host.run(plan(op, *arrays, kept=packed), *arrays)


def _cost(links: Sequence[Link], band: Rows, share: float, item: int) -> float:
    """Of one piece, which has this `share` of the channels."""
    work, sizes = 0.0, []
    for link, (first, stop) in zip(links, _rows_of(links, band), strict=True):
        cells, weights = (stop - first) * prod(link.shape[2:-1]), link.layer.weight.size
        work += weights * (cells * (_DEPTHWISE if link.is_depthwise else 1) + _WEIGHT) * share
        sizes.append(cells * link.shape[-1] * share)
    room = hosts.current.get().machine.room
    moves = sum(size * spill(size * item, room) for size in sizes[:-1])
    return work + _SPILLED * float(moves) + _SHARED * sizes[-1] + _PROGRAM * len(links)


def _cuts(links: Sequence[Link]) -> Iterator[list[tuple[Rows, slice]]]:
    """Ways to cut one example."""
    _, rows, *_, channels = links[-1].shape
    threads = get_num_threads()
    counts = sorted({m << n for m in (1, threads, 3 * threads) for n in range(9)})
    for count in (n for n in counts if n <= min(rows, _MOST_BANDS)):
        yield [(band, slice(None)) for band in pairwise(rows * n // count for n in range(count + 1))]
    if len(links) == 2 and links[0].is_pointwise and links[1].is_depthwise:
        units = pieces(channels, _SLICE_UNIT // 2)
        for count in (n for n in counts if n * _SLICE_UNIT <= channels):
            edges = (units * n // count * (_SLICE_UNIT // 2) for n in range(count + 1))
            yield [((0, rows), slice(*pair)) for pair in pairwise(edges)]


def _best_cut(links: Sequence[Link], item: int) -> tuple[float, list[tuple[Rows, slice]]]:
    """With its time. One link alone is not cut, as its own program does that."""
    batch, rows, *_, channels = links[-1].shape
    threads = get_num_threads()

    def time(cut: list[tuple[Rows, slice]]) -> float:
        samples = cut[0], cut[len(cut) // 2], cut[-1]
        costs = (_cost(links, band, len(range(channels)[c]) / channels, item) for band, c in samples)
        return float(pieces(batch * len(cut), threads) * max(costs))

    if len(links) == 1:
        return _cost(links, (0, rows), 1, item) * batch / threads, []
    return min(((time(cut), cut) for cut in _cuts(links)), key=lambda pair: pair[0])


def run(host: Tape, links: Sequence[Link], x: Array, residuals: Sequence[Array | None]) -> Array:
    """The result of the last link. Each has a residual or None. Arrays have PyTorch's axes."""
    x = x.transpose(order := channels_last(x.ndim))
    residuals = [None if each is None else each.transpose(order) for each in residuals]

    @functools.cache
    def best(first: int) -> tuple[float, int, Any]:
        """The time from this link on, and the end and the cut of the chain that begins there."""
        options = []
        for end in range(first + 1, min(first + _MOST_LINKS, len(links)) + 1):
            time, cut = _best_cut(links[first:end], x.itemsize)
            options.append((time + (best(end)[0] if end < len(links) else 0), -end, cut))
        time, end, cut = min(options, key=lambda option: option[:2])
        return time, -end, cut

    first = 0
    while first < len(links):
        _, end, cut = best(first)
        chain, y = links[first:end], host.new(links[end - 1].shape, x.dtype)
        arrays = x, y, *(each for each in residuals[first:end] if each is not None)
        if os.environ.get("SHOW"): print([l.shape for l in chain], len(cut), cut[:1])
        if cut:
            run_pieces(host, [functools.partial(_piece, chain, *piece) for piece in cut], arrays)
        else:
            _piece(chain, (0, y.shape[1]), slice(None), host, *arrays)
        first, x = end, y
    return x.transpose(inverse(order))
