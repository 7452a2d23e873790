"""The programs of a deformable convolution.

Channels are cut into *blocks* that each lie within one group and one offset group. The forward
pass takes a box of outputs through all of a group's blocks. The gradients scatter, so there a chunk
owns one block of one example, and the blocks' shares of the offsets' gradient are added afterwards.

A sample may lie anywhere in its image. If that is small enough, it is copied with a block's
channels adjacent. A larger one is read where it lies, a channel at a time.
"""

from collections.abc import Sequence
from math import gcd, pow, prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.gathering import sampling
from convgrad.cpu.gathering.panels import COPIES_BYTES, Panels, add_up_step, offsets
from convgrad.cpu.gathering.sampling import BORDER, COLUMN_BOX, EXAMPLE, OFFSET_GROUP, ROW_BOX
from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.tile import MOST_FETCHING, Shape
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType, Operand, scalar_of
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.runtime.driver import GROUP_BLOCK, LONGEST_SUM, SEAT, SOURCE_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step, argument
from convgrad.cpu.runtime.sizes import Size, clipped, even, larger, pieces, real, round_up, smaller
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.deformable import Deformable

_MOST_CELLS, _BOX_BYTES = 128, 256 << 10
_OWN_IMAGES_BYTES = 7 << 18  # with the box, a thread's 2 MiB
_SHARED_BYTES, _ROUND_BYTES = 20 << 20, 4 << 20
_MOST_PARTS = 64
_BLOCK = 16  # Wider ones are no quicker, and leave fewer chunks and larger copies.
_SAMPLE_CYCLES = 12  # for a spot, and again for each of its vectors
_ONCE = (1, 0, 0, 0)


class _Layer(NamedTuple):
    dtype: DType
    weight_shape: tuple[int, ...]
    groups: int
    offset_groups: int
    steps: tuple[tuple[int, int], ...]  # the stride and the dilation of each axis
    arrays: tuple[tuple[str, int], ...]
    """The role and the position of each argument that is present. A result's role starts with d."""
    weight_strides: tuple[tuple[str, tuple[int, ...]], ...]


def plan(op: Op, arrays: Sequence[Array | None], dtype: DType) -> Plan:
    geometry: Deformable = op.geometry
    conv, is_forward = geometry.conv, op.kind is Kind.DEFORM
    roles = (*op.kind.roles, *("d" * (not is_forward) + role for role in op.kind.results))
    present = {role: a for role, a in zip(roles, arrays, strict=True) if a is not None}
    layer = _Layer(
        dtype,
        conv.weight_shape,
        conv.groups,
        geometry.offset_groups,
        tuple((window.stride, window.dilation) for window in conv.windows),
        tuple((role, roles.index(role)) for role in present),
        tuple((role, a.strides) for role, a in present.items() if role.endswith("weight")),
    )
    lengths = [(window.size, window.output_size, window.before) for window in conv.windows]
    sizes = (conv.batch,), *zip(*lengths, strict=True), *(a.strides for a in present.values())
    return Plan(_forward if is_forward else _backward, layer, sizes, len(arrays))


def _block(run: int, lanes: int) -> int:
    """The divisor of a run of channels whose spots cost least for each."""

    def cost(size: int) -> float:
        vectors = size // lanes + (size % lanes).bit_count()
        return (vectors + 2 * pow(max(size / _BLOCK, 1), 1.25)) / size

    return min((size for size in range(1, 8 * lanes + 1) if run % size == 0), key=cost)


class _Writer:
    """What the two programs share: the cuts, the scratch of a box, and steps on those."""

    def __init__(self, program: Program, layer: _Layer, threads: Size = None) -> None:
        """If `threads` is given, there are boxes enough for so many."""
        self.program, self.layer, self.item = program, layer, layer.dtype.itemsize
        (self.batch,), self.sizes, self.outputs, self.befores, *strides = program.sizes
        self.arrays = {
            role: Operand(argument(place), layer.dtype, (), each)
            for (role, place), each in zip(layer.arrays, strides, strict=True)
        }
        outputs, self.sources, *self.kernel = layer.weight_shape
        self.targets, self.taps = outputs // layer.groups, prod(self.kernel)
        lanes, moved = (
            program.machine.lanes(layer.dtype),
            self.sources * layer.groups // layer.offset_groups,
        )
        self.block = _block(gcd(self.sources, moved), lanes)
        self.per_group, self.per_offset_group = self.sources // self.block, moved // self.block
        self.blocks = [Cut(layer.groups), Cut(), Cut(self.per_group)]
        numbers = self.taps * (2 * self.block + 3 + sampling.SPOT_PLANES) + self.targets
        cells = clipped(_BOX_BYTES // (numbers * self.item) // lanes * lanes, lanes, _MOST_CELLS)
        self.form = sampling.Form(
            scalar_of(layer.dtype), cells, self.block, "mask" in self.arrays, False
        )
        self.cells = real(self.batch) * self.outputs[0] * self.outputs[1]
        if threads is not None:
            share = pieces(self.batch * self.outputs[0] * self.outputs[1], 2 * threads)
            cells = smaller(larger(share, 24), cells)
        columns = even(self.outputs[1], cells)
        rows = even(self.outputs[0], cells // columns)
        self.boxes = [Cut(self.batch), Cut(self.outputs[0], rows), Cut(self.outputs[1], columns)]
        self.per_example = self.boxes[1].pieces * self.boxes[2].pieces
        self.examples = [Cut(self.batch), Cut(), Cut()]
        self.cell_bytes = self.block * self.item
        self.row_bytes = (self.sizes[1] + BORDER[1]) * self.cell_bytes
        self.image_bytes = round_up((self.sizes[0] + BORDER[0]) * self.row_bytes, LINE)
        self.given_bytes = round_up(3 * self.taps * self.form.plane_bytes, LINE)
        self.given = program.private("offsets", self.given_bytes)
        self.spots = program.private(
            "spots", sampling.SPOT_PLANES * self.taps * self.form.plane_bytes
        )

    def panels(self, role: str, transposed: bool) -> Panels:
        """Of a block: from its taps and channels to its group's outputs, or the other way."""
        strides = dict(self.layer.weight_strides)[role]
        inner = offsets((*self.kernel, self.block), (*strides[2:], strides[1]))
        rows, columns = (inner, np.arange(self.targets) * strides[0])[:: -1 if transposed else 1]
        groups = self.layer.groups, self.targets * strides[0]
        blocks = self.per_group, self.block * strides[1]
        return Panels(
            self.program, self.layer.dtype, self.arrays[role], rows, columns, groups, blocks
        )

    def shape(self, panels: Panels) -> Shape:
        heights = tiles.heights(self.program.machine, panels.vectors)
        return Shape(self.form.scalar, heights, panels.vectors, False, True)

    def cycles(self, panels: Panels, depth: int) -> Size:
        """Of sampling and one product, for the whole call."""
        products = tiles.cycles(self.program.machine, _MOST_CELLS, panels.vectors, depth)
        vectors = self.block if self.form.in_place else pieces(self.cell_bytes, 32)
        each = products * panels.count / _MOST_CELLS + self.taps * _SAMPLE_CYCLES * (1 + vectors)
        return self.cells * (each * self.layer.groups * self.per_group)

    def move(self, to: Ref, source: Ref, *lines: tuple[Size, Size, Size]) -> Step:
        """Copy rows, columns and channels, each given as (count, step to, step from)."""
        form = Format.of(self.layer.dtype)
        mover = self.program.link(copy.copy, read=form, write=form, scalar=self.form.scalar)
        shape = [word for line in lines for word in line]
        words = sampling.MOVE.pack(to=to.words, source=source.words, shape=shape, mover=mover)
        return self.program.step(sampling.move, words)

    def exchange(
        self,
        role: str,
        ref: Ref,
        scratch: Ref,
        counts: Sequence[Size],
        steps: Sequence[Size],
        out: bool,
    ) -> Step:
        """Move rows, columns and channels from an array at `ref` to scratch, or `out` to it."""
        strides = [self.arrays[role].strides[axis] for axis in (2, 3, 1)]
        if out:
            return self.move(ref, scratch, *zip(counts, strides, steps, strict=True))
        return self.move(scratch, ref, *zip(counts, steps, strides, strict=True))

    def move_box(
        self,
        role: str,
        index: int,
        channels: int,
        scratch: Ref,
        box: Spans,
        cell: int,
        channel: int,
        out: bool = False,
    ) -> Step:
        """Exchange a box of the run of `channels` that the grid's `index` picks. In scratch, a
        `cell` and a `channel` are so many bytes from the next."""
        array = self.arrays[role]
        ref = array.ref.stepping(index, channels * array.strides[1])
        for at, cut, axis in zip(
            (EXAMPLE, ROW_BOX, COLUMN_BOX), self.boxes, (0, 2, 3), strict=True
        ):
            ref = ref.stepping(at, cut.size * array.strides[axis])
        counts, steps = (box[1].size, box[2].size, channels), (box[2].size * cell, cell, channel)
        return self.exchange(role, ref, scratch, counts, steps, out)

    def move_given(self, prefix: str, index: int, scratch: Ref, box: Spans) -> list[Step]:
        """Bring in a box of offsets and mask, or with the prefix "d" write out their gradients."""
        plane = self.form.plane_bytes
        parts = (prefix + "offset", 0, 2 * self.taps), (prefix + "mask", 2 * self.taps, self.taps)
        return [
            self.move_box(
                role, index, count, scratch.plus(first * plane), box, self.item, plane, bool(prefix)
            )
            for role, first, count in parts
            if role in self.arrays
        ]

    def block_of(self, role: str) -> Ref:
        """The grid's block and example in the input or its gradient."""
        array = self.arrays[role]
        ref = array.ref.stepping(GROUP_BLOCK, self.sources * array.strides[1])
        return ref.stepping(SOURCE_BLOCK, self.block * array.strides[1]).stepping(
            EXAMPLE, array.strides[0]
        )

    def inside(self, image: Ref) -> Ref:
        return image.plus(self.row_bytes + self.cell_bytes)

    def move_image(self, role: str, image: Ref) -> list[Step]:
        """Make the copy of a block of the input, or write out that of its gradient."""
        out, steps = role == "dinput", (self.row_bytes, self.cell_bytes, self.item)
        counts = (*self.sizes, self.block)
        step = self.exchange(role, self.block_of(role), self.inside(image), counts, steps, out)
        return [step] if out else [clear_step(self.program, image, self.image_bytes), step]

    def image(self, role: str, copy: Ref) -> list[Size]:
        if self.form.in_place and role in self.arrays:
            return sampling.IMAGE.pack(
                ref=self.block_of(role).words, strides=self.arrays[role].strides[1:]
            )
        return sampling.IMAGE.pack(ref=self.inside(copy).words, strides=(0, self.row_bytes, 0))

    def sample(self, box: Spans, examples: Size = 1, **fields: Any) -> Step:
        words = sampling.SAMPLE.pack(
            given=self.given.words,
            spots=self.spots.words,
            examples=examples,
            sizes=self.sizes,
            count=box[1].size * box[2].size,
            taps=self.taps,
            **fields,
        )
        return self.program.step(sampling.sample, words, form=self.form)

    def visit(self, box: Spans, count: int, steps: list[Step]) -> Step:
        """Run the steps for so many blocks, each with its spots."""
        program, axes = self.program, []
        for a, (stride, dilation) in enumerate(self.layer.steps):
            axes += sampling.AXIS.pack(
                size=self.sizes[a],
                cells=box[1 + a].size,
                box=self.boxes[1 + a].size,
                taps=self.kernel[a],
                stride=stride,
                dilation=dilation,
                before=self.befores[a],
            )
        words = sampling.LOCATE.pack(
            given=self.given.words, spots=self.spots.words, axes=axes, row_bytes=self.row_bytes
        )
        plain = sampling.Form(*self.form[:5])
        locating = self.move_given("", OFFSET_GROUP, self.given, box)
        locating.append(program.step(sampling.locate, words, form=plain))
        first, second = (
            program.record([len(script), *(word for step in script for word in step[1:])])
            for script in (locating, steps)
        )
        words = sampling.VISIT.pack(
            count=count,
            per_group=self.per_group,
            per_offset_group=self.per_offset_group,
            locating=first,
            sampling=second,
        )
        return program.step(sampling.visit, words)

    def by_block(self, ref: Ref, size: Size) -> Ref:
        return ref.stepping(GROUP_BLOCK, self.per_group * size).stepping(SOURCE_BLOCK, size)


def _forward(program: Program, layer: _Layer) -> None:
    w = _Writer(program, layer, program.threads)
    panels, depth = w.panels("weight", False), w.taps * w.block
    weights, example_bytes = panels.packed(), w.image_bytes * (layer.groups * w.per_group)
    images, examples, span = Ref(0), 1, None
    if real(w.image_bytes) * (layer.groups * w.per_group) > _SHARED_BYTES:
        w.form, example_bytes = w.form._replace(in_place=True), 0
    else:
        examples = even(w.batch, _ROUND_BYTES // example_bytes)
        images = w.by_block(program.shared("images", examples * example_bytes), w.image_bytes)
        span, copies = (
            examples * w.per_example,
            w.move_image("input", images.stepping(SEAT, example_bytes)),
        )
        cycles = program.machine.cycles({"transposed byte": real(w.batch) * example_bytes * 2})
        program.add(
            Stage("copy images", w.blocks, w.examples, cycles, lambda *_: copies, span=examples)
        )
    pitch, sum_pitch = depth * w.item, panels.count * panels.row_bytes
    columns = program.private("columns", w.form.cells * pitch)
    totals = program.private("sums", w.form.cells * sum_pitch)
    down = program.progression(depth, w.item)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count = box[1].size * box[2].size
        steps = [clear_step(program, totals, count * sum_pitch)]
        if bias := w.arrays.get("bias"):
            ref, step = bias.ref.stepping(GROUP_BLOCK, w.targets * bias.strides[0]), bias.strides[0]
            steps.append(
                w.move(totals, ref, (1, 0, 0), (count, sum_pitch, 0), (w.targets, w.item, step))
            )
        rows = tiles.Rows(program, w.shape(panels), [program.progression(count, pitch, sum_pitch)])
        across = panels.count, 0, panels.panel_bytes, panels.row_bytes
        image = {"image": w.image("input", images), "example_bytes": example_bytes}
        each = [
            w.sample(box, examples, columns=columns.words, pitch=pitch, **image),
            rows.multiply(
                columns, weights, totals, down, MOST_FETCHING, True, outer=across, inner=_ONCE
            ),
        ]
        store = w.move_box("output", GROUP_BLOCK, w.targets, totals, box, sum_pitch, w.item, True)
        return [*steps, w.visit(box, w.per_group, each), store]

    cycles = w.cycles(panels, depth)
    program.add(Stage("sample and multiply", w.blocks[:1], w.boxes, cycles, body, span=span))


def _backward(program: Program, layer: _Layer) -> None:
    w = _Writer(program, layer)
    wanted = {role for role in w.arrays if role.startswith("d")}
    form = w.form._replace(
        columns="dweight" in wanted,
        scatters="dinput" in wanted,
        slopes=bool(wanted & {"doffset", "dmask"}),
    )
    panels, returns = w.panels("weight", True), form.scatters or form.slopes
    # What is wanted has no say in the cuts, so it changes no bits.
    box_bytes = layer.groups * w.per_group * w.given_bytes
    is_large = (2 * real(w.image_bytes) > _OWN_IMAGES_BYTES) | (w.per_example > LONGEST_SUM)
    if is_large | (real(w.per_example) * box_bytes > _SHARED_BYTES):
        form, parts, span = form._replace(in_place=True), 1, max(_ROUND_BYTES // box_bytes, 1)
        image = gradient = Ref(0)
    else:
        most = min(COPIES_BYTES // panels.nbytes, _MOST_PARTS)
        parts = even(w.batch, smaller(_SHARED_BYTES // (w.per_example * box_bytes), most))
        span = parts * w.per_example
        image, gradient = (
            program.private(name, w.image_bytes) for name in ("image", "its gradient")
        )
    w.form, pitch = form, panels.count * panels.row_bytes
    grad_pitch = (pieces(form.plane_bytes, LINE) | 1) * LINE  # an odd one uses all the cache's sets
    grad = program.private("output gradient", w.targets * grad_pitch)
    columns_bytes = round_up(form.cells * pitch, LINE)
    columns, changes = (
        program.private(name, columns_bytes) for name in ("columns", "their gradient")
    )
    slopes, shape = Ref(0), w.shape(panels)
    if form.slopes:
        seats = smaller(span, w.batch * w.per_example)
        slopes = program.shared("slopes", seats * box_bytes).stepping(SEAT, box_bytes)
    if returns:
        weights, down = panels.packed(), program.progression(w.targets, grad_pitch)
    if form.columns:
        summed = (result := w.panels("dweight", True)).cleared(parts)
        outputs = program.progression(w.targets, grad_pitch, panels.row_bytes)
        by_output = tiles.Rows(program, shape._replace(y_packed=False), [outputs])
    if form.scatters and form.in_place:
        _clear_input_gradient(w)

    def before(blocks: Spans) -> list[Step]:
        steps = [clear_step(program, columns, columns_bytes)]
        if not form.in_place:
            steps += w.move_image("input", image)
            steps += [clear_step(program, gradient, w.image_bytes)] * form.scatters
        return steps

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count = box[1].size * box[2].size
        steps = [w.move_box("output", GROUP_BLOCK, w.targets, grad, box, w.item, grad_pitch)]
        if returns:
            by_cell = tiles.Rows(program, shape, [program.progression(count, w.item, pitch)])
            across = {
                "outer": (panels.count, 0, panels.panel_bytes, panels.row_bytes),
                "inner": _ONCE,
            }
            steps.append(
                by_cell.multiply(grad, weights, changes, down, MOST_FETCHING, False, **across)
            )
        steps.append(
            w.sample(
                box,
                columns=columns.words,
                changes=changes.words,
                slopes=w.by_block(slopes, w.given_bytes).words,
                image=w.image("input", image),
                gradient=w.image("dinput", gradient),
                pitch=pitch,
            )
        )
        if form.columns:
            cells = program.progression(count, w.item, pitch)
            across = {
                "outer": (panels.count, 0, panels.row_bytes, panels.panel_bytes),
                "inner": _ONCE,
            }
            steps.append(
                by_output.multiply(grad, columns, summed, cells, MOST_FETCHING, True, **across)
            )
        return [w.visit(box, 1, steps)]

    def after(blocks: Spans) -> list[Step]:
        return w.move_image("dinput", gradient) if form.scatters and not form.in_place else []

    cycles = w.cycles(panels, w.targets) * (returns + form.columns)
    program.add(
        Stage("sample and scatter", w.blocks, w.boxes, cycles, body, before, after, parts, span)
    )
    if form.slopes:
        _add_slopes(w, slopes, span)
    if form.columns:
        result.add_up(parts)


def _clear_input_gradient(w: _Writer) -> None:
    program, strides = w.program, w.arrays["dinput"].strides
    mover = program.link(copy.clear, scalar=w.form.scalar)
    lines = zip((*w.sizes, w.block), (*strides[2:], strides[1]), strict=True)
    shape = [word for count, step in lines for word in (count, step, step)]
    step = program.step(
        sampling.move, sampling.MOVE.pack(to=w.block_of("dinput").words, shape=shape, mover=mover)
    )
    cycles = program.machine.cycles({"cleared byte": real(w.batch) * strides[0]})
    program.add(Stage("clear", w.blocks, w.examples, cycles, lambda *_: [step]))


def _add_slopes(w: _Writer, slopes: Ref, span: Size) -> None:
    """Add the stage that sums a round's slopes over the blocks of each offset group."""
    program, dtype = w.program, w.layer.dtype
    first = slopes.stepping(GROUP_BLOCK, w.per_offset_group * w.given_bytes)
    count = (2 + w.form.masked) * w.taps * w.form.cells
    total = add_up_step(program, dtype, first, count, w.per_offset_group, w.given_bytes)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        return [total] * (w.per_offset_group > 1) + w.move_given("d", GROUP_BLOCK, first, box)

    blocks = w.layer.groups * w.per_group + w.layer.offset_groups
    cycles = program.machine.cycles({"copied byte": w.cells * (3 * w.taps * w.item * blocks)})
    program.add(
        Stage("add up slopes", [Cut(w.layer.offset_groups)], w.boxes, cycles, body, span=span)
    )
