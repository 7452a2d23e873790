"""Cutting a pooling into boxes, and choosing the lanes for each part of a box.

Passes that add into the input's gradient give each chunk whole channels, so no two threads meet
and sums keep their order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts.problem import DType, Operand
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.kernels import LOOKUPS, PLANES, Task
from convgrad.cpu.pooling.lanes import BATCH, CHANNEL, WIDTH, Lanes
from convgrad.cpu.pooling.walk import AXES, AXIS, CELL, DX, OUT, STREAMS, WALK, WINNERS, X
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step, argument
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    even,
    fixed,
    larger,
    pieces,
    real,
    smaller,
    where,
    whole,
)
from convgrad.jit.values import Type

_BOX_TAPS = 1 << 15  # elements read for one box
_WIDE_BYTES = 1 << 20
_CHANNEL_UNIT = 16  # keeps threads off each other's cache lines in channels-last arrays
_COPIES = (kernels.gather, kernels.im2col)

Region = list[tuple[Size, Size]]
"""The first and the end output along each axis."""


class Layer(NamedTuple):
    """All about a call that is not a size.

    The sizes are the input's shape, each array's strides, and a `Slide` for each spatial axis.
    """

    task: Task
    arrays: tuple[tuple[int, int, DType], ...]  # the stream, the argument's place and its type
    unrolled: tuple[int, ...]  # the window, or zeros
    channels_last: bool
    order: tuple[int, ...]  # of a gradient's axes in memory, outermost first
    wide: bool  # the gradient is summed in scratch of a wider type


class Slide(NamedTuple):
    """The windows along one axis."""

    outputs: Size
    taps: Size
    stride: Size
    dilation: Size
    before: Size
    real_end: Size
    padded_end: Size

    @classmethod
    def over(cls, size: Size) -> Slide:
        """Each cell by itself."""
        return cls(size, 1, 1, 1, 0, size, size)

    @property
    def interior(self) -> tuple[Size, Size]:
        """The outputs whose taps are all real cells."""
        low = clipped(pieces(self.before, self.stride), 0, self.outputs)
        room = self.real_end + self.before - 1 - (self.taps - 1) * self.dilation
        return low, clipped(room // self.stride + 1, low, self.outputs)


def write(program: Program, layer: Layer) -> None:
    """One stage, or one for each part of complex numbers."""
    shape, *rows = program.sizes
    if not shape[BATCH] * shape[CHANNEL]:
        return
    parts = {
        stream: Operand(argument(place), dtype, shape, strides).planes()
        for (stream, place, dtype), strides in zip(layer.arrays, rows, strict=False)
    }
    space = [Slide(*row) for row in rows[len(parts) :]]
    for part in range(max(map(len, parts.values()))):
        arrays = {stream: each[part % len(each)] for stream, each in parts.items()}
        _Tiling(program, layer, space, arrays).add_stage()


def _power_of_two(count: Size, most: int) -> Size:
    """The largest up to both, and at least 1."""
    return 1 if most == 1 else where(count >= most, most, _power_of_two(count, most // 2))


def _dense(sizes: Sequence[Size], order: Sequence[int], item: int) -> tuple[Size, ...]:
    inner = [order[order.index(a) + 1 :] for a in range(len(sizes))]
    return tuple(item * prod(sizes[a] for a in axes) for axes in inner)


class _Tiling:
    """The decisions for real arrays. Each has the input's shape for its own."""

    def __init__(
        self, program: Program, layer: Layer, space: list[Slide], arrays: dict[int, Operand]
    ) -> None:
        self.program, self.layer, self.arrays = program, layer, arrays
        self.lookup, self.shape = layer.task.operation in LOOKUPS, arrays[OUT].shape
        self.slides = [*map(Slide.over, self.shape[:2]), *space]
        self.inner = [(0, size) for size in self.shape[:2]] + [slide.interior for slide in space]
        self.cells, self.result = prod(self.shape[2:]), arrays.get(DX)
        self.taps = prod(larger(real(smaller(s.taps, s.real_end)), 1.0) for s in space)
        self.box = self._box()
        self.regions = [(self._lanes(each[0], a), each) for a, each in self._regions()]
        self.units = [
            max(lanes.along(a) for lanes, _ in self.regions) for a in range(len(self.box))
        ]
        self.counts = [
            larger((slide.outputs - unit) // box, 0) + 1
            for slide, unit, box in zip(self.slides, self.units, self.box, strict=True)
        ]
        self.last_block = [self.shape[a] - (self.counts[a] - 1) * self.box[a] for a in (0, 1)]
        if layer.wide:
            arrays[DX] = self._wide()
        self.task = layer.task._replace(forms=tuple(map(self._form, range(CELL))))
        self.streams = [self._stream(stream) for stream in STREAMS]

    def add_stage(self) -> None:
        program, adds = self.program, self.result is not None
        body = [
            program.step(kernels.slide, self._walk(region), task=self.task, lanes=lanes)
            for lanes, regions in self.regions
            for region in regions
        ]
        taps = prod(real(slide.outputs) for slide in self.slides) * self.taps
        bill = {"lookup" if self.lookup else "window tap": taps}
        bill["cleared byte"] = prod(self.shape) * (self.arrays[DX].dtype.itemsize if adds else 0)
        blocks = [Cut(count, odd_end=adds) for count in self.counts[:2]]
        boxes = [Cut(count) for count in self.counts[2:]]
        stage = Stage("pool", blocks, boxes, program.machine.cycles(bill), lambda *_: body)
        if adds:
            stage = stage._replace(before=self._clear, after=self._round, parts=1)
        program.add(stage)

    def _box(self) -> list[Size]:
        totals = [larger(slide.outputs, 1) for slide in self.slides]
        space, channels_last = list(range(2, len(totals))), self.layer.channels_last
        units: list[Size] = [1] * (len(totals) - 1) + [WIDTH]
        if channels_last:
            order, units[CHANNEL] = [BATCH, *space, CHANNEL], _CHANNEL_UNIT
        else:
            order, unit = [BATCH, CHANNEL, *space], where(totals[-1] < WIDTH, WIDTH, 1)
            units[:2] = where(totals[CHANNEL] > 1, 1, unit), unit
        box, room = list(totals), whole(_BOX_TAPS / self.taps)
        for a in reversed(order):
            box[a] = even(totals[a], room, units[a])
            room = where((box[a] == totals[a]) | (a == CHANNEL), room // box[a], 0)
        if self.layer.wide:
            planes = _WIDE_BYTES // self.layer.task.sums.size // larger(self.cells, 1)
            box[CHANNEL] = clipped(planes, 1, box[CHANNEL])
            box[BATCH] = clipped(planes // box[CHANNEL], 1, box[BATCH])
        if channels_last and self.result:
            # A small batch has too few examples to go round the threads.
            most = totals[CHANNEL] // pieces(self.program.threads, totals[BATCH])
            box[CHANNEL] = smaller(box[CHANNEL], even(totals[CHANNEL], most, _CHANNEL_UNIT))
        return box

    def _regions(self) -> Iterator[tuple[int, list[Region]]]:
        """Disjoint blocks of outputs, by the first axis from which they are interior."""
        every: Region = [(0, slide.outputs) for slide in self.slides]
        yield 0, [self.inner]
        for a, (low, high) in enumerate(self.inner):
            if a > CHANNEL and high - low < every[a][1]:
                edges = (0, low), (high, every[a][1])
                yield a + 1, [[*every[:a], edge, *self.inner[a + 1 :]] for edge in edges]

    def _lanes(self, region: Region, interior_from: int) -> Lanes:
        """Each choice leaves a guard, so it is made from as few of the sizes' ranges as may be."""
        layer, box, last = self.layer, self.box, len(region) - 1
        taps = [1, 1, *(0 if interior_from else count for count in layer.unrolled)]
        if self.lookup:
            return Lanes(tuple(taps), layer.channels_last)
        run, run_axis = 1, CHANNEL
        if layer.channels_last and box[CHANNEL] >= WIDTH // 2:
            run = fixed(_power_of_two(box[CHANNEL], WIDTH))
        elif interior_from <= last:
            run = fixed(_power_of_two(region[last][1] - region[last][0], WIDTH))
            run_axis = last if run > 1 else CHANNEL
        groups, group_axis = 1, BATCH
        for a in [BATCH] if run > 1 and run_axis == CHANNEL else [CHANNEL, BATCH]:
            if groups < (wanted := WIDTH // run):
                count = _power_of_two(box[a], wanted)
                # How many channels a box has depends on the image, which an edge should not.
                count = fixed(where(count < wanted, 1, wanted) if interior_from else count)
                groups, group_axis = (count, a) if count > groups else (groups, group_axis)
        dense, paired, slide = set(), run_axis == last, self.slides[run_axis]
        for stream, array in self.arrays.items() if run > 1 else ():
            step = array.strides[run_axis if run_axis == CHANNEL else -1]
            adjacent = step == array.dtype.itemsize
            if stream == DX and layer.wide:
                adjacent = layer.order[-1] == run_axis
            if stream in (X, DX) and run_axis == last:
                paired &= adjacent
                adjacent &= slide.stride == 1
            if adjacent:
                dense.add(stream)
        paired &= (slide.stride == 2) & (slide.dilation == 1)
        if paired := bool(paired & (slide.taps >= 2) & (slide.taps <= WIDTH)):
            taps[last] = fixed(slide.taps)
        shape = run, run_axis, groups, group_axis
        return Lanes(tuple(taps), layer.channels_last, *shape, frozenset(dense), paired)

    def _wide(self) -> Operand:
        """A block of the gradient in the thread's scratch, addressed as if it were all there."""
        sums = self.layer.task.sums
        sizes = [*map(larger, self.box, self.last_block), *self.shape[2:]]
        strides = _dense(sizes, self.layer.order, sums.size)
        ref = self._by_block(self.program.private("sums", prod(sizes) * sums.size), strides, -1)
        return Operand(ref, np.dtype(f"f{sums.size}"), self.shape, strides)

    def _by_block(self, ref: Ref, strides: Sequence[Size], sign: int) -> Ref:
        for a in (BATCH, CHANNEL):
            step = ref.steps[GROUP_BLOCK + a] + sign * self.box[a] * strides[a]
            ref = ref.stepping(GROUP_BLOCK + a, step)
        return ref

    def _form(self, stream: int) -> Format | None:
        if stream not in self.arrays:
            return None
        form, operation = self.arrays[stream].format, self.layer.task.operation
        copied = operation in _COPIES and stream != WINNERS
        compared = stream == X and operation is not kernels.average
        return form._replace(kind="u") if copied or (compared and form.kind == "b") else form

    def _stream(self, stream: int) -> tuple[Sequence[Size], Sequence[Size], Size]:
        """(pitches, steps, origin)."""
        count, array = len(self.slides), self.arrays.get(stream)
        strides = list(array.strides) if array else [0] * count
        if stream in (OUT, WINNERS):  # columns have their taps before their positions
            taps = strides[2 : len(strides) - count + 2] or [0] * (count - 2)
            return strides[:2] + strides[2 - count :], [0, 0, *taps], 0
        if self.lookup:
            strides = strides[:2] + [0] * (count - 2)
        elif stream == CELL:
            strides[2:] = _dense(self.shape, range(count), 1)[2:]
        axes = list(zip(self.slides, strides, strict=True))
        return (
            [slide.stride * stride for slide, stride in axes],
            [slide.dilation * stride for slide, stride in axes],
            -sum(slide.before * stride for slide, stride in axes),
        )

    def _walk(self, region: Region) -> list[Size]:
        pitches, steps, origins = zip(*self.streams, strict=True)
        axes = []
        for a, (slide, (low, high)) in enumerate(zip(self.slides, region, strict=True)):
            axes += AXIS.pack(
                **dict(zip(Slide._fields[1:], slide[1:], strict=True)),
                low=low,
                high=high,
                box=self.box[a],
                unit=self.units[a],
                pitches=[each[a] for each in pitches],
                steps=[each[a] for each in steps],
            )
        refs = [self.arrays[s].ref if s in self.arrays else Ref(0) for s in range(CELL)]
        unused = (0,) * (AXES - len(self.shape))
        return WALK.pack(
            arrays=[word for ref in refs for word in ref.words],
            origins=origins,
            cells=self.cells,
            sizes=self.shape[2:] + unused,
            strides=self.arrays[DX if self.result else X].strides[2:] + unused,
            axes=axes + [0] * (AXES * AXIS.words - len(axes)),
        )

    def _clear(self, blocks: Spans) -> list[Step]:
        """A chunk zeroes its own part of the gradient, which is then still in cache."""
        sums = self.arrays[DX]
        clear = self.program.link(copy.clear, scalar=Type(False, 8 * sums.dtype.itemsize))
        return [self._planes(clear, sums, blocks, [0] * BOX_AXES)._replace(name="clear")]

    def _round(self, blocks: Spans) -> list[Step]:
        if not (self.layer.wide and self.result):
            return []
        forms = {"read": self.arrays[DX].format, "write": self.result.format}
        mover = self.program.link(copy.copy, **forms, scalar=self.task.sums)
        last = ([0] * BOX_AXES + [count - 1 for count in self.counts[2:]])[-BOX_AXES:]
        return [self._planes(mover, self.result, blocks, last)._replace(name="round")]

    def _planes(self, mover: int, to: Operand, blocks: Spans, box: list[Size]) -> Step:
        sizes, source, lines = list(self.shape), self.arrays[DX], [(1, 0, 0)] * 5
        for a in (BATCH, CHANNEL):
            sizes[a] = where(blocks[a].start == self.counts[a] - 1, self.last_block[a], self.box[a])
        # Spatial axes that follow each other in memory make one line.
        for _, group in groupby(self.layer.order, lambda a: min(a, 2)):
            *_, inner = axes = list(group)
            lines.append((prod(sizes[a] for a in axes), to.strides[inner], source.strides[inner]))
        words = PLANES.pack(
            mover=mover,
            to=self._by_block(to.ref, to.strides, 1).words,
            source=self._by_block(source.ref, source.strides, 1).words,
            box=box,
            lines=list(chain(*lines[-5:])),
        )
        return self.program.step(kernels.planes, words)
