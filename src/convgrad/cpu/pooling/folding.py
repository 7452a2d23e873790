"""When windows are folded instead of being read tap by tap, and in which boxes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convgrad.cpu.parts.problem import Operand
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.fold import FOLD, LONG_ROW, REACH, ROW_UNIT, SLACK, fold
from convgrad.cpu.pooling.grid import Grid, Layer, Slide, dense_strides, each_part, within_scratch
from convgrad.cpu.pooling.kernels import Operation, Order
from convgrad.cpu.pooling.lanes import BATCH, CHANNEL
from convgrad.cpu.pooling.walk import AXES, AXIS, CELL, DX, STREAMS, WINNERS, X
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    even,
    larger,
    pieces,
    real,
    round_up,
    smaller,
    where,
    whole,
)

_LEAST_OVERLAP = 3  # taps read for each cell that would be folded
_MOST_BYTES = 1 << 20  # unless the smallest box needs more
_NEAR_BYTES = 24 << 10  # small boxes grow to this
_SHORTEST_ROW = 256
_CHANNEL_BYTES = 64


class _Reach(NamedTuple):
    """One axis of a fold, as in `REACH`. Windows start `step` apart, and cover `extent`."""

    targets: Size
    step: Size
    extent: Size
    taps: Size
    origin: Size
    sources: Size

    @classmethod
    def of(cls, slide: Slide, size: Size, back: bool) -> _Reach:
        # Taps that are padding in every window are left out.
        outputs, taps, stride, dilation, before, real_end, _ = slide
        first = pieces(larger(before - (outputs - 1) * stride, 0), dilation)
        taps = larger(smaller(taps, pieces(real_end + before, dilation)) - first, 1)
        first = smaller(first, slide.taps - 1)
        start, extent = first * dilation - before, (taps - 1) * dilation + 1
        if back:
            return cls(size, 1, extent, taps, 1 - start - extent, outputs)
        return cls(outputs, stride, extent, taps, start, larger(real_end, 0))

    def length(self, targets: Size) -> Size:
        return (targets - 1) * self.step + self.extent


def pays(
    operation: Operation, slides: Sequence[Slide], sizes: Sequence[int], last: bool, unrolled: bool
) -> bool:
    """This decides the order of sums, so the batch, strides and threads have no say.

    Taps are quicker to read in whole vectors of channels, and quicker still when unrolled.
    """
    quick = unrolled and (last or operation is kernels.average)
    least = _LEAST_OVERLAP * (4 if quick else 2 if last else 1)
    if operation not in kernels.FOLDABLE or prod(slide.taps for slide in slides) <= least:
        return False
    back = operation is kernels.average_grad
    reaches = [_Reach.of(slide, n, back) for slide, n in zip(slides, sizes, strict=True)]
    cells = prod(reach.length(reach.targets) for reach in reaches)
    taps = prod(s.outputs * clipped(pieces(s.real_end, s.dilation), 0, s.taps) for s in slides)
    # The smallest box is half margin along each axis. If even that is large, it must save much.
    if 8 * prod(min(2 * r.extent - 1, r.length(r.targets)) for r in reaches) > _MOST_BYTES:
        least <<= 1 + len(reaches)
    # Scratch stays in proportion to the arrays, however large the padding and the steps are.
    most = prod(2 * (n + slide.outputs) for slide, n in zip(slides, sizes, strict=True))
    return bool(taps > 0 and least * cells < taps and cells <= most)


def write(program: Program, layer: Layer) -> None:
    for slides, arrays in each_part(program, layer):
        _add_stage(program, layer, slides, arrays)


def _add_stage(
    program: Program, layer: Layer, slides: list[Slide], arrays: dict[int, Operand]
) -> None:
    task, rank = layer.task, len(slides)
    back, shape = task.operation is kernels.average_grad, next(iter(arrays.values())).shape
    # The stride of a lone window could be large enough to overflow.
    slides = [s._replace(stride=where(s.outputs > 1, s.stride, 1)) for s in slides]
    reaches = [_Reach.of(slide, n, back) for slide, n in zip(slides, shape, strict=True)]
    items = [task.sums.size] * 2
    if task.operation not in kernels.AVERAGES:
        compared = Order.of(arrays[X].format, task.largest).scalar
        items = [compared.size, task.position.size * (DX in arrays or WINNERS in arrays)]
    inner = layer.channels_last and bool(within_scratch(layer, shape, list(shape))[CHANNEL] >= 4)
    order = (BATCH, *range(2, rank), CHANNEL) if inner else tuple(range(rank))
    box = within_scratch(layer, shape, _box(reaches, order, items))
    grid = Grid(program, layer, arrays, [reach.targets for reach in reaches], box)

    cells = prod(_lengths(reaches, order, box))
    # The halves start at different places in a page, or loads would wait for unrelated stores.
    half = round_up((cells + SLACK) * items[0], 4096) + 2048
    scratch = program.private("folds", half + (cells + SLACK) * items[1])
    strides = [grid.arrays[s].strides if s in arrays else (0,) * rank for s in STREAMS]
    strides[CELL] = (0, 0, *dense_strides(shape, range(rank), 1)[2:])
    if grid.result:
        strides[CELL] = (0, 0, *strides[DX][2:])
        strides[DX] = (*strides[DX][:2], *[0] * (rank - 2))
    axes = []
    for a, (slide, reach) in enumerate(zip(slides, reaches, strict=True)):
        pitches = [each[a] for each in strides]
        axis = AXIS.pack(**slide.words, high=reach.targets, box=box[a], pitches=pitches, unit=1)
        axes += REACH.pack(axis=axis, taps=reach.taps, origin=reach.origin, sources=reach.sources)
    axes += [0] * (AXES * REACH.words - len(axes))
    words = FOLD.pack(arrays=grid.refs, scratch=scratch.words, half=half, axes=axes)
    bill = {"folded byte": prod(map(real, grid.counts)) * cells * sum(items)}
    bill["lookup"] = prod(real(slide.outputs) for slide in slides) if grid.result else 0
    grid.add_stage([program.step(fold, words, task=grid.task, order=order)], bill)


def _lengths(reaches: list[_Reach], order: Sequence[int], box: list[Size]) -> list[Size]:
    """The shape of a box's scratch."""
    lengths = [reach.length(n) for reach, n in zip(reaches, box, strict=True)]
    row = lengths[order[-1]]
    lengths[order[-1]] = where(row > LONG_ROW, round_up(row, ROW_UNIT), row)
    return lengths


def _box(reaches: list[_Reach], order: Sequence[int], items: list[int]) -> list[Size]:
    """Targets for several times a window's extent, so that few cells are folded twice."""

    def nbytes(box: list[Size]) -> Size:
        return prod(map(real, _lengths(reaches, order, box))) * sum(items)

    def scaled(times: int, row: int, channels: int) -> list[Size]:
        wanted = [pieces(times * (r.extent - 1), r.step) for r in reaches]
        wanted[-1] = larger(wanted[-1], row // reaches[-1].step)
        wanted[CHANNEL] = channels
        return [even(r.targets, n) for r, n in zip(reaches, wanted, strict=True)]

    channels = _CHANNEL_BYTES // items[0] if order[-1] == CHANNEL else 1
    box = scaled(1, 1, min(channels, 4))
    for times in (1, 2, 3, 4, 8, 16):
        wider = scaled(times, _SHORTEST_ROW // channels * (times > 2), channels)
        # Only a box that would be mostly margin is worth filling the core's cache for.
        fits = nbytes(wider) <= _MOST_BYTES // (1 if times <= 3 else 3)
        box = [where(fits, n, m) for m, n in zip(box, wider, strict=True)]
    if order[-1] == CHANNEL:
        box[CHANNEL] = even(reaches[CHANNEL].targets, box[CHANNEL], 4)
    for a in reversed(order):
        room = whole(_NEAR_BYTES / nbytes(box))
        box[a] = smaller(box[a] * larger(room, 1), reaches[a].targets)
    return box
