"""Cutting a pooling into boxes, and choosing the lanes for each part of a box.

Arrays here are (N, C, *space), and columns are (N, C, *taps, *positions). Passes that add into
the input's gradient give each chunk whole channels, so no two threads meet and sums keep their
order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts.boxes import even
from convgrad.cpu.parts.problem import Array
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.kernels import CLEAR, Task
from convgrad.cpu.pooling.lanes import BATCH, CHANNEL, WIDTH, Lanes
from convgrad.cpu.pooling.walk import AXES, AXIS, CELL, DX, OUT, STREAMS, WALK, WINNERS, X
from convgrad.cpu.runtime.program import Cut, Op, Program, Ref, Spans, Stage
from convgrad.geometry.pooling import PoolWindow
from convgrad.jit.values import I32, I64, Type

_BOX_TAPS = 1 << 15  # elements read for one box
_CYCLES_A_TAP = 0.7
_MOST_UNROLLED = 32
_CHANNEL_UNIT = 16  # keeps threads off each other's cache lines in channels-last arrays
_LOOKUPS = (kernels.gather, kernels.scatter)
_COPIES = (kernels.gather, kernels.im2col)


def flat_stride(array: Array) -> int | None:
    """The step from one cell to the next in row-major order, if it is always the same."""
    axes = [(n, s) for n, s in zip(array.shape[2:], array.strides[2:], strict=True) if n != 1]
    for a in range(len(axes) - 1):
        if axes[a][1] != prod(axes[a + 1]):
            return None
    return axes[-1][1] if axes else array.itemsize


def _row_major(sizes: Sequence[int]) -> list[int]:
    return [prod(sizes[a + 1 :]) for a in range(len(sizes))]


def _wrapped(number: int) -> int:
    """A huge step leads only to padding. Offsets of real cells come out right modulo 2**64."""
    return (number + 2**63) % 2**64 - 2**63


def _interior(window: PoolWindow) -> range:
    """The outputs whose taps are all real cells."""
    low = min(max(-(-window.before // window.stride), 0), window.output_size)
    high = (window.real_end + window.before - window.extent) // window.stride + 1
    return range(low, max(min(high, window.output_size), low))


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1


class Tiling:
    """One program's worth of decisions, for arrays of these shapes and strides."""

    def __init__(
        self, task: Task, space: Sequence[PoolWindow], arrays: Mapping[int, Array]
    ) -> None:
        self.arrays, self.lookup = arrays, task.operation in _LOOKUPS
        self.image = arrays[X if X in arrays else DX]
        self.windows = [*(PoolWindow(size, 1) for size in self.image.shape[:2]), *space]
        self.taps = prod(window.kernel for window in space)
        self.cells = prod(self.image.shape[2:])
        steps = [abs(s) for n, s in zip(self.image.shape, self.image.strides, strict=True) if n > 1]
        self.channels_last = self.image.shape[1] > 1 and abs(self.image.strides[1]) == min(steps)
        flat = flat_stride(self.image)
        self.lookup_sizes = self.image.shape[2:] if flat is None else (self.cells,)
        self.lookup_strides = self.image.strides[2:] if flat is None else (flat,)
        self.task = task._replace(
            forms=tuple(self._form(task, slot) for slot in range(CELL)),
            position=I64 if self.cells >= 2**31 or self.image.itemsize == 8 else I32,
            lookup_rank=len(self.lookup_sizes) if self.lookup else 1,
        )
        self.pitches, self.steps, self.origins = zip(*map(self._stream, STREAMS), strict=True)
        self.box = self._box()
        self.program = Program(np.dtype(np.float32), dry=False)

    def build(self) -> Program:
        cuts = [Cut(w.output_size, size) for w, size in zip(self.windows, self.box, strict=True)]
        work = prod(cut.total for cut in cuts) * self.taps * (4 if self.lookup else 1)
        if DX in self.arrays:
            work += self.arrays[DX].size // 4
        seconds = work * _CYCLES_A_TAP * costs.CYCLE
        parts = int(DX in self.arrays)
        self.program.add(Stage(cuts[:2], cuts[2:], seconds, self._body, parts=parts))
        return self.program.finish()

    def _form(self, task: Task, slot: int) -> Format | None:
        if slot not in self.arrays:
            return None
        form = Format.of(self.arrays[slot].dtype)
        copied = task.operation in _COPIES and slot != WINNERS
        compared = slot == X and task.operation is not kernels.average
        return form._replace(kind="u") if copied or (compared and form.kind == "b") else form

    def _stream(self, stream: int) -> tuple[list[int], list[int], int]:
        """(pitches, steps, origin)."""
        count, array = len(self.windows), self.arrays.get(stream)
        if stream == CELL:
            strides = [0, 0, *_row_major(self.image.shape[2:])]
        else:
            strides = [0] * count if array is None else list(array.strides)
        if stream in (OUT, WINNERS):
            taps = strides[2 : len(strides) - count + 2] or [0] * (count - 2)
            return strides[:2] + strides[2 - count :], [0, 0, *taps], 0
        if self.lookup:
            strides = strides[:2] + [0] * (count - 2)
        axes = list(zip(self.windows, strides, strict=True))
        return (
            [_wrapped(window.stride * stride) for window, stride in axes],
            [_wrapped(window.dilation * stride) for window, stride in axes],
            _wrapped(-sum(window.before * stride for window, stride in axes)),
        )

    def _box(self) -> list[int]:
        totals = [window.output_size for window in self.windows]
        space = list(range(2, len(totals)))
        units = [1] * len(totals)
        if self.channels_last:
            order, units[CHANNEL] = [BATCH, *space, CHANNEL], _CHANNEL_UNIT
        else:
            order = [BATCH, CHANNEL, *space]
            if totals[-1] < WIDTH:
                units[CHANNEL if totals[CHANNEL] > 1 else BATCH] = WIDTH
        units[-1] = WIDTH
        box, room = list(totals), _BOX_TAPS // self.taps
        for a in reversed(order):
            most = room
            if a == CHANNEL and self.channels_last and DX in self.arrays:
                # A small batch has too few examples to go round the cores.
                most = min(room, totals[a] // -(-costs.CORES // totals[BATCH]))
            box[a] = even(totals[a], most, units[a])
            room = room // box[a] if box[a] == totals[a] or a == CHANNEL else 0
        return box

    def _regions(self) -> Iterator[tuple[list[range], int]]:
        """Disjoint blocks of outputs, each with the first axis from which it is interior."""
        whole = [range(window.output_size) for window in self.windows]
        inner = [_interior(window) for window in self.windows]
        yield inner, 0
        for a in range(2, len(whole)):
            for edge in (range(inner[a].start), range(inner[a].stop, whole[a].stop)):
                yield [*whole[:a], edge, *inner[a + 1 :]], a + 1

    def _body(self, blocks: Spans, box: Spans) -> list[Op]:
        link, spans = self.program.link, [*blocks[:2], *box]
        ops = [self._clear(blocks)] if self.clears else []
        for region, interior_from in self._regions():
            if all(region):
                extents = [min(len(r), len(s)) for r, s in zip(region, spans, strict=True)]
                lanes = self._lanes(extents, interior_from)
                plain = Lanes((1, 1) + (0,) * len(box), self.channels_last)
                # Only a box that ends within a vector of the region's edge can be too narrow.
                cut = (
                    lanes.along(len(region) - 1) > 1 and self.box[-1] < self.windows[-1].output_size
                )
                fallback = link(kernels.slide, task=self.task, lanes=plain) if cut else 0
                address = link(kernels.slide, task=self.task, lanes=lanes)
                ops.append(self.program.op(address, self._arguments(region, fallback)))
        return ops

    def _lanes(self, extents: list[int], interior_from: int) -> Lanes:
        last, kernel = len(extents) - 1, [window.kernel for window in self.windows]
        unrolled = interior_from == 0 and self.taps <= _MOST_UNROLLED
        taps = kernel if unrolled else [1, 1] + [0] * (last - 1)
        if self.lookup:
            return Lanes(tuple(taps), self.channels_last)
        run, run_axis = 1, CHANNEL
        if self.channels_last and extents[CHANNEL] >= WIDTH // 2:
            run = _power_of_two(min(extents[CHANNEL], WIDTH))
        elif interior_from <= last and extents[last] > 1:
            run, run_axis = _power_of_two(min(extents[last], WIDTH)), last
        free = [BATCH] if run > 1 and run_axis == CHANNEL else [CHANNEL, BATCH]
        options = [(_power_of_two(min(extents[a], WIDTH // run)), a) for a in free]
        groups, group_axis = max(options)
        sizes = {slot: array.itemsize for slot, array in self.arrays.items()}
        dense = [s for s, size in sizes.items() if run > 1 and self.pitches[s][run_axis] == size]
        paired = run_axis == last and 2 <= kernel[last] <= WIDTH
        for slot in sizes.keys() & {X, DX}:
            paired &= self.pitches[slot][last] == 2 * self.steps[slot][last] == 2 * sizes[slot]
        if paired:
            taps = [*taps[:last], kernel[last]]
        shape = run, run_axis, groups, group_axis if groups > 1 else BATCH
        return Lanes(tuple(taps), self.channels_last, *shape, frozenset(dense), paired)

    def _arguments(self, region: list[range], fallback: int) -> list[int]:
        axes = []
        for a, window in enumerate(self.windows):
            axes += AXIS.pack(
                low=region[a].start,
                high=region[a].stop,
                box=self.box[a],
                taps=window.kernel,
                stride=window.stride,
                dilation=window.dilation,
                before=window.before,
                real_end=window.real_end,
                padded_end=window.size + window.after,
                pitches=[pitches[a] for pitches in self.pitches],
                steps=[steps[a] for steps in self.steps],
            )
        unused = (0,) * (4 - len(self.lookup_sizes))
        return WALK.pack(
            fallback=fallback,
            origins=self.origins,
            cells=self.cells,
            sizes=self.lookup_sizes + unused,
            strides=self.lookup_strides + unused,
            axes=axes + [0] * (AXES * AXIS.words - len(axes)),
        )

    @property
    def clears(self) -> bool:
        """Whether each chunk zeroes its own part of the gradient, which is then still in cache."""
        return DX in self.arrays and flat_stride(self.arrays[DX]) is not None

    def _clear(self, blocks: Spans) -> Op:
        dx, planes = self.arrays[DX], Ref(DX)
        lines = [(flat_stride(dx) or 0, self.cells)]
        for a in (BATCH, CHANNEL):
            planes = planes.stepping(1 + a, self.box[a] * dx.strides[a])
            lines.append((dx.strides[a], len(blocks[a])))
        lines.sort(key=lambda line: (line[1] > 1, -line[0]))
        arguments = CLEAR.pack(
            clear=self.program.link(copy.clear, scalar=Type(False, 8 * dx.itemsize)),
            planes=planes.words,
            lines=[word for stride, length in lines for word in (length, stride, stride)],
        )
        return self.program.op(self.program.link(kernels.clear_planes), arguments)
