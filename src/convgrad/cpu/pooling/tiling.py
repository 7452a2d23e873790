"""Cutting a pooling into boxes, and choosing the lanes for each part of a box."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from convgrad.cpu.parts.problem import Operand
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.grid import Grid, Layer, Slide, dense_strides, each_part, within_scratch
from convgrad.cpu.pooling.kernels import LOOKUPS
from convgrad.cpu.pooling.lanes import BATCH, CHANNEL, Lanes
from convgrad.cpu.pooling.walk import AXES, AXIS, CELL, DX, OUT, STREAMS, WALK, WINNERS, X
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import (
    Size,
    even,
    fixed,
    larger,
    pieces,
    real,
    smaller,
    where,
    whole,
)

_WIDTH = 8  # lanes, unless a run can fill a wider vector
_BOX_TAPS = 1 << 15  # elements read for one box
_CHANNEL_UNIT = 16  # keeps threads off each other's cache lines in channels-last arrays

Region = list[tuple[Size, Size]]
"""The first and the end output along each axis."""


def write(program: Program, layer: Layer) -> None:
    for slides, arrays in each_part(program, layer):
        _Tiling(program, layer, slides, arrays).add_stage()


def _power_of_two(count: Size, most: int) -> Size:
    """The largest up to both, and at least 1."""
    return 1 if most == 1 else where(count >= most, most, _power_of_two(count, most // 2))


class _Tiling:
    """The decisions for real arrays. Each has the input's shape for its own."""

    def __init__(
        self, program: Program, layer: Layer, slides: list[Slide], arrays: dict[int, Operand]
    ) -> None:
        self.program, self.layer, self.arrays = program, layer, arrays
        self.lookup, self.shape = layer.task.operation in LOOKUPS, arrays[OUT].shape
        self.slides, space = slides, slides[2:]
        self.inner = [(0, size) for size in self.shape[:2]] + [slide.interior for slide in space]
        self.cells, self.result = prod(self.shape[2:]), arrays.get(DX)
        self.taps = prod(larger(real(smaller(s.taps, s.real_end)), 1.0) for s in space)
        self.widest = max(_WIDTH, program.machine.target.vector_bytes // 4)
        self.box = self._box()
        self.regions = [(self._lanes(each[0], a), each) for a, each in self._regions()]
        self.units = [
            max(lanes.along(a) for lanes, _ in self.regions) for a in range(len(self.box))
        ]
        totals = [slide.outputs for slide in self.slides]
        self.grid = Grid(program, layer, arrays, totals, self.box, self.units)
        self.arrays = self.grid.arrays
        self.streams = [self._stream(stream) for stream in STREAMS]

    def add_stage(self) -> None:
        body = [
            self.program.step(kernels.slide, self._walk(region), task=self.grid.task, lanes=lanes)
            for lanes, regions in self.regions
            for region in regions
        ]
        taps = prod(real(slide.outputs) for slide in self.slides) * self.taps
        self.grid.add_stage(body, {"lookup" if self.lookup else "window tap": taps})

    def _box(self) -> list[Size]:
        totals = [larger(slide.outputs, 1) for slide in self.slides]
        space, channels_last = list(range(2, len(totals))), self.layer.channels_last
        units: list[Size] = [1] * (len(totals) - 1) + [self.widest]
        if channels_last:
            order, units[CHANNEL] = [BATCH, *space, CHANNEL], _CHANNEL_UNIT
        else:
            order, unit = [BATCH, CHANNEL, *space], where(totals[-1] < _WIDTH, _WIDTH, 1)
            units[:2] = where(totals[CHANNEL] > 1, 1, unit), unit
        box, room = list(totals), whole(_BOX_TAPS / self.taps)
        for a in reversed(order):
            box[a] = even(totals[a], room, units[a])
            room = where((box[a] == totals[a]) | (a == CHANNEL), room // box[a], 0)
        box = within_scratch(self.layer, self.shape, box)
        if channels_last and self.layer.adds:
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
        if layer.channels_last and box[CHANNEL] >= _WIDTH // 2:
            run = fixed(_power_of_two(box[CHANNEL], self.widest))
        elif interior_from <= last:
            run = fixed(_power_of_two(region[last][1] - region[last][0], self.widest))
            run_axis = last if run > 1 else CHANNEL
        groups, group_axis = 1, BATCH
        for a in [BATCH] if run > 1 and run_axis == CHANNEL else [CHANNEL, BATCH]:
            if groups < (wanted := _WIDTH // run):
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
        if paired := bool(paired & (slide.taps >= 2) & (slide.taps <= _WIDTH)):
            taps[last] = fixed(slide.taps)
        shape = run, run_axis, groups, group_axis
        return Lanes(tuple(taps), layer.channels_last, *shape, frozenset(dense), paired, layer.adds)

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
            strides[2:] = dense_strides(self.shape, range(count), 1)[2:]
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
                **slide.words,
                low=low,
                high=high,
                box=self.box[a],
                unit=self.units[a],
                pitches=[each[a] for each in pitches],
                steps=[each[a] for each in steps],
            )
        unused = (0,) * (AXES - len(self.shape))
        return WALK.pack(
            arrays=self.grid.refs,
            origins=origins,
            cells=self.cells,
            sizes=self.shape[2:] + unused,
            strides=self.arrays[DX if self.result else X].strides[2:] + unused,
            axes=axes + [0] * (AXES * AXIS.words - len(axes)),
        )
