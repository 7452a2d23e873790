"""What the programs of a deformable convolution share: the cuts, a box's scratch, and its steps.

Channels are cut into *blocks* that each lie within one offset group, so that their samples lie in
the same places. A block is a part of one group, or a *bundle* of narrow ones. The grid's index of
groups counts bundles, and its index of sources the blocks in each.
"""

from collections.abc import Sequence
from math import gcd, pow, prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.gathering import sampling, spots
from convgrad.cpu.gathering.panels import Panels, offsets
from convgrad.cpu.gathering.spots import COLUMN_BOX, EXAMPLE, OFFSET_GROUP, ROW_BOX, SPOT_PLANES
from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.tile import Shape
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType, Operand, scalar_of
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SOURCE_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Step, argument
from convgrad.cpu.runtime.sizes import Size, clipped, even, larger, pieces, real, round_up, smaller

_MOST_CELLS, _FEWEST_CELLS, _BOX_BYTES = 512, 24, 256 << 10
_WIDEST = 32  # A squarer box has a smaller window, but moves shorter runs of its arrays.
_WINDOW_BYTES = 7 << 17  # Two of them and the box make a thread's 2 MiB.
_CELLS_A_SPOT = 32  # Copying more would take longer than going to the image.
_BLOCK = 16  # Wider ones are no quicker, and leave fewer chunks and less room in a window.
_DEPTHWISE_BYTES = 128  # With no products to hide behind, a spot must serve more channels.
_SAMPLE_CYCLES = 12  # for a spot, and again for each of its vectors


class Layer(NamedTuple):
    dtype: DType
    weight_shape: tuple[int, ...]
    groups: int
    offset_groups: int
    steps: tuple[tuple[int, int], ...]  # the stride and the dilation of each axis
    arrays: tuple[tuple[str, int], ...]
    """The role and the position of each argument that is present. A gradient's starts with d."""
    weight_strides: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def is_depthwise(self) -> bool:
        return self.weight_shape[:2] == (self.groups, 1)

    @property
    def block(self) -> int:
        """The best number of channels in a block."""
        return _DEPTHWISE_BYTES // self.dtype.itemsize if self.is_depthwise else _BLOCK


class Planes(NamedTuple):
    """A box in scratch, with so many bytes from one `cell` and one `channel` to the next."""

    ref: Ref
    cell: int
    channel: int


def _blocking(sources: int, groups: int, moved: int, lanes: int, best: int) -> tuple[int, int]:
    """How many groups a block has, and how many channels of each. So many are `moved` together."""
    if sources < best and moved % sources == 0:
        most, run = min(2 * best // sources, best), gcd(groups, moved // sources)
        return max(count for count in range(1, most + 1) if run % count == 0), sources

    def cost(size: int) -> float:
        vectors: int = pieces(size, lanes)
        return (vectors + 2 * pow(max(size / best, 1), 1.25)) / size

    run = gcd(sources, moved)
    return 1, min((size for size in range(1, 8 * lanes + 1) if run % size == 0), key=cost)


class Boxes:
    """Blocks have about `block` channels. With `threads`, there are boxes enough for so many."""

    def __init__(self, program: Program, layer: Layer, block: int, threads: Size = None) -> None:
        self.program, self.layer, self.item = program, layer, layer.dtype.itemsize
        (self.batch,), self.sizes, outputs, self._befores, *strides = program.sizes
        self.arrays = {
            role: Operand(argument(place), layer.dtype, (), each)
            for (role, place), each in zip(layer.arrays, strides, strict=True)
        }
        targets, sources, *self._kernel = layer.weight_shape
        self.targets, self.taps = targets // layer.groups, prod(self._kernel)
        lanes = program.machine.lanes(layer.dtype)
        moved = sources * layer.groups // layer.offset_groups
        self.bundle, self.width = _blocking(sources, layer.groups, moved, lanes, block)
        self.block = self.bundle * self.width
        rest = (self.block - 1) % lanes  # The last vector is filled up to a power of two.
        self._cell_bytes = (self.block - 1 - rest + (1 << rest.bit_length())) * self.item
        self.per_group, self.per_offset_group = sources // self.width, moved // self.block
        self.blocks = [Cut(layer.groups // self.bundle), Cut(), Cut(self.per_group)]
        self.block_count = layer.offset_groups * self.per_offset_group

        tiled = 2 * round_up(self.taps * self.width, lanes) + round_up(self.targets, lanes)
        numbers = self.taps * (3 + SPOT_PLANES) + self.bundle * (1 if layer.is_depthwise else tiled)
        cells = clipped(_BOX_BYTES // (numbers * self.item) // lanes * lanes, lanes, _MOST_CELLS)
        self.box = spots.Box(scalar_of(layer.dtype), cells, "mask" in self.arrays)
        self.cells = real(self.batch) * outputs[0] * outputs[1]
        if threads is not None:
            share = pieces(self.batch * outputs[0] * outputs[1], 2 * threads)
            cells = smaller(larger(share, _FEWEST_CELLS), cells)
        widest = larger(smaller(cells, _WIDEST), cells // outputs[0])
        columns = Cut(outputs[1], even(outputs[1], widest))
        rows = Cut(outputs[0], even(outputs[0], cells // columns.size))
        self.boxes = [Cut(self.batch), rows, columns]
        self.per_example = rows.pieces * columns.pieces

        self.given_bytes = round_up(3 * self.taps * self.box.plane_bytes, LINE)
        self._located = {
            "given": program.private("offsets", self.given_bytes),
            "spots": program.private("spots", SPOT_PLANES * self.taps * self.box.plane_bytes),
            "window": program.private("window's place", 8 * spots.WINDOW.words),
        }
        whole = (self.sizes[0] + 2 + spots.SPARE_ROWS) * (self.sizes[1] + 2)
        most = min(_WINDOW_BYTES // self._cell_bytes, _CELLS_A_SPOT * self.taps * self.box.cells)
        self._room = smaller(whole, most)
        self._windows: dict[str, Ref] = {
            role: program.private(f"window of {role}", self._room * self._cell_bytes)
            for role in ("input", "dinput")
            if role in self.arrays
        }
        form = Format.of(layer.dtype)
        self._copy = program.link(copy.copy, read=form, write=form, scalar=self.box.scalar)
        self.clear = program.link(copy.clear, scalar=self.box.scalar)

    def panels(self, role: str, transposed: bool) -> Panels:
        """For each group of a block: from its taps and channels to its outputs, or back.

        A depthwise block has one row instead, by tap and then by channel."""
        layer, strides = self.layer, dict(self.layer.weight_strides)[role]
        if layer.is_depthwise:
            row = offsets((*self._kernel, self.block), (*strides[2:], strides[0]))
            bundles = self.block_count, self.block * strides[0]
            return Panels(self.program, layer.dtype, self.arrays[role], row[:1], row, bundles)
        inner = offsets((*self._kernel, self.width), (*strides[2:], strides[1]))
        rows, columns = (inner, np.arange(self.targets) * strides[0])[:: -1 if transposed else 1]
        groups = layer.groups, self.targets * strides[0]
        blocks = self.per_group, self.width * strides[1]
        return Panels(self.program, layer.dtype, self.arrays[role], rows, columns, groups, blocks)

    def bundled(self, matrix: Ref) -> Ref:
        """The first of the matrices of the grid's block."""
        return matrix.stepping(GROUP_BLOCK, matrix.steps[GROUP_BLOCK] * self.bundle)

    def by_block(self, ref: Ref, size: Size) -> Ref:
        """The grid's own of so many bytes for each block."""
        return ref.stepping(GROUP_BLOCK, self.per_group * size).stepping(SOURCE_BLOCK, size)

    def shape(self, panels: Panels) -> Shape:
        heights = tiles.heights(self.program.machine, panels.vectors)
        return Shape(self.box.scalar, heights, panels.vectors, False, True)

    def cycles(self, panels: Panels, depth: int) -> Size:
        """Of sampling and one product, for the whole call."""
        if self.layer.is_depthwise:
            each = self.taps * _SAMPLE_CYCLES * (1 + pieces(self.block, 8))
            return self.cells * (each * self.block_count)
        products = tiles.cycles(self.program.machine, _MOST_CELLS, panels.vectors, depth)
        products *= self.bundle * panels.count / _MOST_CELLS
        vectors = pieces(self.block, 8)
        each = products + self.taps * _SAMPLE_CYCLES * (1 + vectors)
        return self.cells * (each * self.block_count)

    def form(self, group_bytes: int, *flags: bool) -> sampling.Form:
        groups = self.bundle, self.width, group_bytes
        if depthwise := self.layer.is_depthwise:  # They lie side by side, like one's channels.
            groups = 1, self.block, self.block * self.item
        return sampling.Form(self.box, *groups, self._cell_bytes, depthwise, *flags)

    def move(self, to: Ref, source: Ref, *lines: tuple[Size, Size, Size]) -> Step:
        """Copy rows, columns and channels, each given as (count, step to, step from)."""
        shape = [word for line in lines for word in line]
        words = spots.MOVE.pack(to=to.words, source=source.words, shape=shape, mover=self._copy)
        return self.program.step(spots.move, words)

    def _exchange(self, role: str, ref: Ref, scratch: Ref, *lines: tuple[Size, Size]) -> Step:
        """Move rows, columns and channels, each given as (count, step in scratch). They come from
        an operand, or go to a result."""
        strides = [self.arrays[role].strides[axis] for axis in (2, 3, 1)]
        counts, steps = zip(*lines, strict=True)
        if role.startswith("d") or role == "result":
            return self.move(ref, scratch, *zip(counts, strides, steps, strict=True))
        return self.move(scratch, ref, *zip(counts, steps, strides, strict=True))

    def move_box(
        self, role: str, index: int, channels: int, box: Spans, *parts: Planes
    ) -> list[Step]:
        """Exchange a box of the run of `channels` that the grid's `index` picks, in equal parts."""
        strides, count = self.arrays[role].strides, channels // len(parts)
        ref = self.arrays[role].ref.stepping(index, channels * strides[1])
        for at, cut, a in zip((EXAMPLE, ROW_BOX, COLUMN_BOX), self.boxes, (0, 2, 3), strict=True):
            ref = ref.stepping(at, cut.size * strides[a])
        steps, rows, columns = [], box[1].size, box[2].size
        for n, (scratch, cell, channel) in enumerate(parts):
            lines = (rows, columns * cell), (columns, cell), (count, channel)
            steps.append(self._exchange(role, ref.plus(n * count * strides[1]), scratch, *lines))
        return steps

    def move_given(self, roles: Sequence[str], index: int, scratch: Ref, box: Spans) -> list[Step]:
        """Exchange a box of the offsets and of the mask, or of their gradients."""
        plane, steps = self.box.plane_bytes, []
        for role, first, count in zip(roles, (0, 2), (2, 1), strict=True):
            planes = Planes(scratch.plus(first * self.taps * plane), self.item, plane)
            if role in self.arrays:
                steps += self.move_box(role, index, count * self.taps, box, planes)
        return steps

    def block_of(self, role: str) -> Ref:
        """The grid's block and example in the input or its gradient."""
        array = self.arrays[role]
        ref = self.by_block(array.ref, self.block * array.strides[1])
        return ref.stepping(EXAMPLE, array.strides[0])

    def sample(self, box: Spans, form: sampling.Form, **refs: Ref) -> Step:
        program, images = self.program, {}
        for field, role in (("image", "input"), ("gradient", "dinput")):
            if role in self.arrays:
                _, step, *strides = self.arrays[role].strides
                window = self._windows[role]
                images[field] = sampling.IMAGE.pack(
                    ref=self.block_of(role).words, copy=window.words, strides=strides, step=step
                )
        words = sampling.SAMPLE.pack(
            sizes=self.sizes,
            count=box[1].size * box[2].size,
            taps=self.taps,
            copy=self._copy,
            clear=self.clear,
            **images,
            **{name: ref.words for name, ref in (self._located | refs).items()},
        )
        return program.step(sampling.sample, words, form=form)

    def visit(self, box: Spans, count: int, steps: list[Step]) -> Step:
        """Run the steps for so many blocks, each with its spots."""
        program, axes = self.program, []
        for a, (stride, dilation) in enumerate(self.layer.steps):
            axes += spots.AXIS.pack(
                size=self.sizes[a],
                cells=box[1 + a].size,
                box=self.boxes[1 + a].size,
                taps=self._kernel[a],
                stride=stride,
                dilation=dilation,
                before=self._befores[a],
            )
        located = {name: ref.words for name, ref in self._located.items()}
        words = spots.LOCATE.pack(
            axes=axes, room=self._room, cell_bytes=self._cell_bytes, **located
        )
        locating = self.move_given(("offset", "mask"), OFFSET_GROUP, self._located["given"], box)
        locating.append(program.step(spots.locate, words, box=self.box))
        first, second = (
            program.record([len(script), *(word for step in script for word in step[1:])])
            for script in (locating, steps)
        )
        words = spots.VISIT.pack(
            count=count,
            per_group=self.per_group,
            per_offset_group=self.per_offset_group,
            locating=first,
            sampling=second,
        )
        return program.step(spots.visit, words)
