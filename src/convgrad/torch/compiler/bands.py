"""Light convolutions in a row, taken a piece at a time so that their results stay on one core.

The block of a MobileNet widens its input, filters each channel and narrows it again. That is little
arithmetic for the wide results, whose trips between the cores' caches would take as long. A piece's
sums are those of the whole in the same order, so the way of cutting may follow the thread count.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from convgrad.cpu.pointwise.borders import bordered
from convgrad.cpu.pointwise.passes import scaled
from convgrad.cpu.pointwise.sweep import Order, channels_last, inverse
from convgrad.cpu.runtime.pieces import run_pieces
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.tapes import Host, Tape
from convgrad.geometry import Array
from convgrad.geometry.options import STEADY
from convgrad.ops.dense import plan
from convgrad.torch.compiler.links import Link, Piece, cut_up, rows_of


class _Chain:
    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._plans: dict[Hashable, Plan] = {}  # most bands are alike

    def work(self, piece: Piece, host: Host, x: Array, y: Array, *others: Array) -> None:
        """Each link but the first finds its padding as zeros around the result before it."""
        links, all_rows, added = self._links, rows_of(self._links, piece[0]), iter(others)
        is_sliced = len(piece[1]) < y.shape[-1]
        channels = slice(piece[1].start, piece[1].stop) if is_sliced else slice(None)
        first, stop = links[0].needs(all_rows[0])
        source, padding = x[:, max(first, 0) : stop], _margins(links[0])
        padding[0] = max(-first, 0), max(stop - x.shape[1], 0)
        for number, (link, rows) in enumerate(zip(links, all_rows, strict=True), 1):
            if not link.layer:
                source = _gated(host, link, source, next(added))
                continue
            place: Any = slice(None), slice(*rows), ..., channels
            whole = target = y[place]
            if number < len(links):
                first, stop = links[number].needs(all_rows[number])
                margins = (0, 0), (rows[0] - first, stop - rows[1]), *_margins(links[number])[1:]
                width = len(piece[1]) if is_sliced else link.shape[-1]
                shape = len(x), rows[1] - rows[0], *link.shape[2:-1], width
                whole, target = bordered(host, shape, x.dtype, [*margins, (0, 0)])
            residual = next(added)[place] if link.ending.residual else None
            self._convolve(host, link, channels, tuple(padding), source, residual, target)
            source, padding = whole, [(0, 0)] * len(padding)

    def _convolve(
        self, host: Host, link: Link, channels: slice, padding: Any, x: Array, added: Any, y: Array
    ) -> None:
        assert link.layer
        weight, bias, scale, packed = link.layer.part(channels_last(x.ndim), channels)
        arrays = [x, weight, bias, *(a for a in (scale, added) if a is not None), y]
        key = packed, padding, x.shape, x.strides, y.strides
        if key not in self._plans:
            groups = len(weight) // weight.shape[-1] if link.is_grouped else 1
            options = {"padding": padding, "groups": groups, "algorithm": STEADY}
            op = link.step.op(x.shape, weight.shape, link.ending, **options)
            self._plans[key] = plan(op, *arrays, kept=packed)
        host.run(self._plans[key], *arrays)


def _gated(host: Host, link: Link, x: Array, gate: Array) -> Array:
    order = channels_last(x.ndim)
    factors = gate.squeeze(tuple(range(1, x.ndim - 1)))
    result: Array = scaled(x.transpose(inverse(order)), factors, link.step.activation, host)
    return result.transpose(order)


def _margins(link: Link) -> list[tuple[int, int]]:
    return [(window.before, window.after) for window in link.windows]


def run(
    host: Tape,
    links: Sequence[Link],
    x: Array,
    others: Sequence[Array | None],
    place: Callable[[Order], Array] | None,
) -> Array:
    """The result of the last link, with PyTorch's axes. Each has a residual, a gate or None.

    `place` gives the memory for a result of a shape.
    """
    x, first = x.transpose(order := channels_last(x.ndim)), 0
    for length, cut in cut_up(links, x.itemsize):
        end = first + length
        given = [a.transpose(order) for a in others[first:end] if a is not None]
        if not links[end - 1].layer:
            x, first = _gated(host, links[first], x, *given), end
            continue
        chain, shape = _Chain(links[first:end]), links[end - 1].shape
        if place and end == len(links):
            y = place(tuple(shape[axis] for axis in inverse(order))).transpose(order)
        else:
            y = host.new(shape, x.dtype)
        arrays = x, y, *given
        if cut:
            run_pieces(host, [partial(chain.work, piece) for piece in cut], arrays)
        else:
            chain.work(((0, y.shape[1]), range(y.shape[-1])), host, *arrays)
        x, first = y, end
    return x.transpose(inverse(order))
