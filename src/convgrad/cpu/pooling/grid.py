"""What a pooling's stage has, whichever its kernel: blocks, boxes, and a gradient's running sums.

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
from convgrad.cpu.model.machine import Bill
from convgrad.cpu.parts.problem import DType, Operand
from convgrad.cpu.pooling import kernels
from convgrad.cpu.pooling.kernels import PLANES, Task
from convgrad.cpu.pooling.lanes import BATCH, CHANNEL
from convgrad.cpu.pooling.walk import AXES, CELL, DX, OUT, WINNERS, X
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step, argument
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    larger,
    pieces,
    where,
)
from convgrad.jit.values import Type

_WIDE_BYTES = 1 << 20
_COPIES = (kernels.gather, kernels.im2col)


class Layer(NamedTuple):
    """All about a call that is not a size.

    The sizes are the input's shape, each array's strides, and a `Slide` for each spatial axis.
    """

    task: Task
    arrays: tuple[tuple[int, int, DType], ...]  # the stream, the argument's place and its type
    unrolled: tuple[int, ...]  # the window, or zeros
    channels_last: bool
    order: tuple[int, ...]  # of a gradient's axes in memory, outermost first
    adds: bool  # kernels add to the gradient, instead of writing each cell once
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

    def tiles(self, size: int) -> bool:
        """Whether each of so many cells is in exactly one window."""
        whole = self.outputs * self.taps == self.real_end == size and not self.before
        return bool(whole and self.stride == self.taps and self.dilation == 1)

    @property
    def words(self) -> dict[str, Size]:
        """Its fields in an `AXIS`."""
        return dict(zip(self._fields[1:], self[1:], strict=True))

    @property
    def interior(self) -> tuple[Size, Size]:
        """The outputs whose taps are all real cells."""
        low = clipped(pieces(self.before, self.stride), 0, self.outputs)
        room = self.real_end + self.before - 1 - (self.taps - 1) * self.dilation
        return low, clipped(room // self.stride + 1, low, self.outputs)


def each_part(program: Program, layer: Layer) -> Iterator[tuple[list[Slide], dict[int, Operand]]]:
    """All axes, and real arrays with the input's shape for their own. Complex ones come twice."""
    shape, *rows = program.sizes
    if not shape[BATCH] * shape[CHANNEL]:
        return
    parts = {
        stream: Operand(argument(place), dtype, shape, strides).planes()
        for (stream, place, dtype), strides in zip(layer.arrays, rows, strict=False)
    }
    slides = [*map(Slide.over, shape[:2]), *(Slide(*row) for row in rows[len(parts) :])]
    for part in range(max(map(len, parts.values()))):
        yield slides, {stream: each[part % len(each)] for stream, each in parts.items()}


def dense_strides(sizes: Sequence[Size], order: Sequence[int], item: int) -> tuple[Size, ...]:
    inner = [order[order.index(a) + 1 :] for a in range(len(sizes))]
    return tuple(item * prod(sizes[a] for a in axes) for axes in inner)


def within_scratch(layer: Layer, shape: Sequence[Size], box: list[Size]) -> list[Size]:
    """The box, with no more channels than their wide sums have room for."""
    if not layer.wide:
        return box
    planes = _WIDE_BYTES // layer.task.sums.size // larger(prod(shape[2:]), 1)
    channels = clipped(planes, 1, box[CHANNEL])
    return [clipped(planes // channels, 1, box[BATCH]), channels, *box[2:]]


class Grid:
    """Boxes over `totals`. Fewer than a unit that are left over go with the box before them.

    `result` is the gradient, if kernels add to it. `arrays` then has its running sums in its place.
    """

    def __init__(
        self,
        program: Program,
        layer: Layer,
        arrays: dict[int, Operand],
        totals: list[Size],
        box: list[Size],
        units: Sequence[Size] = (1,) * AXES,
    ) -> None:
        self.program, self.layer, self.arrays, self.box = program, layer, dict(arrays), box
        self.shape, self.result = arrays[OUT].shape, arrays.get(DX) if layer.adds else None
        self.counts = [larger((totals[a] - units[a]) // n, 0) + 1 for a, n in enumerate(box)]
        self.last_block = [self.shape[a] - (self.counts[a] - 1) * box[a] for a in (0, 1)]
        if layer.wide:
            self.arrays[DX] = self._wide()
        self.task = layer.task._replace(forms=tuple(map(self._form, range(CELL))))
        refs = [self.arrays[s].ref if s in arrays else Ref(0) for s in range(CELL)]
        self.refs = [word for ref in refs for word in ref.words]

    def add_stage(self, body: list[Step], bill: Bill) -> None:
        program, adds = self.program, self.layer.adds
        bill["cleared byte"] = prod(self.shape) * (self.arrays[DX].dtype.itemsize if adds else 0)
        blocks = [Cut(count, odd_end=adds) for count in self.counts[:2]]
        boxes = [Cut(count) for count in self.counts[2:]]
        stage = Stage("pool", blocks, boxes, program.machine.cycles(bill), lambda *_: body)
        if adds:
            stage = stage._replace(before=self._clear, after=self._round, parts=1)
        program.add(stage)

    def _wide(self) -> Operand:
        """A block of the gradient in the thread's scratch, addressed as if it were all there."""
        sums = self.layer.task.sums
        sizes = [*map(larger, self.box, self.last_block), *self.shape[2:]]
        strides = dense_strides(sizes, self.layer.order, sums.size)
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
