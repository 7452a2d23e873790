"""The programs of a deformable convolution.

The forward pass takes a box of outputs through all of a group's blocks. The gradients scatter, so
there a chunk owns one block of one example, and the blocks' shares of the offsets' gradient are
added afterwards.

A sample may lie anywhere in its image. If that is small enough, it is copied with a block's
channels adjacent. A larger one is read where it lies, a channel at a time.
"""

from collections.abc import Sequence
from typing import Any

from convgrad.cpu.gathering import sampling
from convgrad.cpu.gathering.boxes import BLOCK, Boxes, Layer, Planes
from convgrad.cpu.gathering.panels import COPIES_BYTES, add_up_step
from convgrad.cpu.gathering.sampling import BORDER
from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.tile import MOST_FETCHING
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.runtime.driver import GROUP_BLOCK, LONGEST_SUM, SEAT
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, even, pieces, real, round_up, smaller
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.deformable import Deformable

_OWN_IMAGES_BYTES = 7 << 18  # with the box, a thread's 2 MiB
_SHARED_BYTES, _ROUND_BYTES = 20 << 20, 4 << 20
_MOST_PARTS = 64


def plan(op: Op, arrays: Sequence[Array | None], dtype: DType) -> Plan:
    geometry: Deformable = op.geometry
    conv, is_forward = geometry.conv, op.kind is Kind.DEFORM
    roles = (*op.kind.roles, *(["result"] if is_forward else [f"d{r}" for r in op.kind.results]))
    present = {role: a for role, a in zip(roles, arrays, strict=True) if a is not None}
    layer = Layer(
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


def _copy_images(b: Boxes) -> tuple[Ref, Size, Size]:
    """Add the stage that copies a round's examples. Return the first, their number and size."""
    program, size = b.program, b.image_bytes * b.block_count
    examples = even(b.batch, _ROUND_BYTES // size)
    images = b.by_block(program.shared("images", examples * size), b.image_bytes)
    steps = b.move_image("input", images.stepping(SEAT, size))
    cycles = program.machine.cycles({"transposed byte": real(b.batch) * size * 2})
    program.add(Stage("copy images", b.blocks, b.examples, cycles, lambda *_: steps, span=examples))
    return images, examples, size


def _forward(program: Program, layer: Layer) -> None:
    b = Boxes(program, layer, BLOCK, program.threads)
    panels, depth = b.panels("weight", False), b.taps * b.width
    weights = panels.packed()
    if real(b.image_bytes) * b.block_count > _SHARED_BYTES:
        b.form, span = b.form._replace(in_place=True), None
        images, examples, example_bytes = Ref(0), 1, 0
    else:
        images, examples, example_bytes = _copy_images(b)
        span = examples * b.per_example
    # A cell's columns, and its sums, are one group's after another's.
    group_bytes, sum_bytes = depth * b.item, panels.count * panels.row_bytes
    pitch, sum_pitch = b.bundle * group_bytes, b.bundle * sum_bytes
    columns = program.private("columns", b.form.cells * pitch)
    totals = program.private("sums", b.form.cells * sum_pitch)
    parts = 1 if sum_bytes == b.targets * b.item else b.bundle
    outputs = [Planes(totals.plus(n * sum_bytes), sum_pitch, b.item) for n in range(parts)]
    factors: Any = columns, b.bundled(weights), totals, program.progression(depth, b.item)
    repeats: Any = {
        "outer": (panels.count, 0, panels.panel_bytes, panels.row_bytes),
        "inner": (b.bundle, group_bytes, weights.steps[GROUP_BLOCK], sum_bytes),
    }
    image = {"image": b.image("input", images), "example_bytes": example_bytes}

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count, channels = box[1].size * box[2].size, b.bundle * b.targets
        steps = [clear_step(program, totals, count * sum_pitch)]
        if bias := b.arrays.get("bias"):
            (step,) = bias.strides
            lines = (b.bundle, sum_bytes, b.targets * step), (count, sum_pitch, 0)
            first = bias.ref.stepping(GROUP_BLOCK, channels * step)
            steps.append(b.move(totals, first, *lines, (b.targets, b.item, step)))
        rows = tiles.Rows(program, b.shape(panels), [program.progression(count, pitch, sum_pitch)])
        sample = b.sample(box, group_bytes, examples, columns=columns.words, **image)
        multiply = rows.multiply(*factors, MOST_FETCHING, True, **repeats)
        steps.append(b.visit(box, b.per_group, [sample, multiply]))
        return steps + b.move_box("result", GROUP_BLOCK, channels, box, *outputs)

    cycles = b.cycles(panels, depth)
    program.add(Stage("sample and multiply", b.blocks[:1], b.boxes, cycles, body, span=span))


def _rounds(b: Boxes, copy_bytes: int) -> tuple[bool, Size, Size]:
    """Whether the gradients work in place, and a round's examples and boxes.

    Which gradients are wanted has no say in these, so it changes no bits.
    """
    box_bytes = b.block_count * b.given_bytes
    if real(b.per_example) * box_bytes > _SHARED_BYTES:
        return True, 1, max(_ROUND_BYTES // box_bytes, 1)
    most = min(COPIES_BYTES // copy_bytes, _MOST_PARTS)
    examples = even(b.batch, smaller(_SHARED_BYTES // (b.per_example * box_bytes), most))
    # Past the longest sum a chunk begins again, which would lose its copy of the gradient.
    is_large = (2 * real(b.image_bytes) > _OWN_IMAGES_BYTES) | (b.per_example > LONGEST_SUM)
    return bool(is_large), examples, examples * b.per_example


def _backward(program: Program, layer: Layer) -> None:
    (batch,), (height, width), *_ = program.sizes
    channels, cell_bytes = layer.weight_shape[1] * layer.groups, BLOCK * layer.dtype.itemsize
    cells = real(height + BORDER[0]) * (width + BORDER[1])
    # Narrower blocks give a second thread some work, or copies that fit.
    is_narrow = (batch * channels < 2 * BLOCK) | (2 * cell_bytes * cells > _OWN_IMAGES_BYTES)
    b = Boxes(program, layer, BLOCK // 2 if is_narrow else BLOCK)
    panels = b.panels("weight", True)
    in_place, parts, span = _rounds(b, panels.nbytes)
    b.form = form = b.form._replace(
        in_place=in_place,
        columns="dweight" in b.arrays,
        scatters="dinput" in b.arrays,
        slopes="doffset" in b.arrays or "dmask" in b.arrays,
    )
    returns, shape = form.scatters or form.slopes, b.shape(panels)
    group_bytes = panels.count * panels.row_bytes
    pitch = b.bundle * group_bytes
    grad_pitch = (pieces(form.plane_bytes, LINE) | 1) * LINE  # an odd one uses all the cache's sets
    grad_bytes, columns_bytes = b.targets * grad_pitch, round_up(form.cells * pitch, LINE)
    grad = program.private("output gradient", b.bundle * grad_bytes)
    columns, changes = (program.private(name, columns_bytes) for name in ("columns", "changes"))
    image = gradient = slopes = Ref(0)
    if not in_place:
        image, gradient = (program.private(n, b.image_bytes) for n in ("image", "its gradient"))
    elif form.scatters:
        _clear_input_gradient(b)
    if form.slopes:
        seats, size = smaller(span, b.batch * b.per_example), b.block_count * b.given_bytes
        slopes = program.shared("slopes", seats * size).stepping(SEAT, size)
    if returns:
        weights, down = panels.packed(), program.progression(b.targets, grad_pitch)
    if form.columns:
        summed = (result := b.panels("dweight", True)).cleared(parts)
        outputs = program.progression(b.targets, grad_pitch, panels.row_bytes)
        by_output = tiles.Rows(program, shape._replace(y_packed=False), [outputs])
    places = {
        "columns": columns.words,
        "changes": changes.words,
        "slopes": b.by_block(slopes, b.given_bytes).words,
        "image": b.image("input", image),
        "gradient": b.image("dinput", gradient),
    }

    def before(blocks: Spans) -> list[Step]:
        steps = [clear_step(program, columns, columns_bytes)]
        if not in_place:
            steps += b.move_image("input", image)
            steps += [clear_step(program, gradient, b.image_bytes)] * form.scatters
        return steps

    def body(blocks: Spans, box: Spans) -> list[Step]:
        planes = Planes(grad, b.item, grad_pitch)
        steps = b.move_box("output", GROUP_BLOCK, b.bundle * b.targets, box, planes)
        cells = program.progression(box[1].size * box[2].size, b.item, pitch)
        if returns:
            factors: Any = grad, b.bundled(weights), changes, down
            repeats: Any = {
                "outer": (panels.count, 0, panels.panel_bytes, panels.row_bytes),
                "inner": (b.bundle, grad_bytes, weights.steps[GROUP_BLOCK], group_bytes),
            }
            by_cell = tiles.Rows(program, shape, [cells])
            steps.append(by_cell.multiply(*factors, MOST_FETCHING, False, **repeats))
        steps.append(b.sample(box, group_bytes, **places))
        if form.columns:
            factors = grad, columns, b.bundled(summed), cells
            repeats = {
                "outer": (panels.count, 0, panels.row_bytes, panels.panel_bytes),
                "inner": (b.bundle, grad_bytes, group_bytes, summed.steps[GROUP_BLOCK]),
            }
            steps.append(by_output.multiply(*factors, MOST_FETCHING, True, **repeats))
        return [b.visit(box, 1, steps)]

    def after(blocks: Spans) -> list[Step]:
        return b.move_image("dinput", gradient) if form.scatters and not in_place else []

    name, cycles = "sample and scatter", b.cycles(panels, b.targets) * (returns + form.columns)
    program.add(Stage(name, b.blocks, b.boxes, cycles, body, before, after, parts, span))
    if form.slopes:
        _add_slopes(b, slopes, span)
    if form.columns:
        result.add_up(parts)


def _clear_input_gradient(b: Boxes) -> None:
    program, strides = b.program, b.arrays["dinput"].strides
    mover = program.link(copy.clear, scalar=b.form.scalar)
    lines = zip((*b.sizes, b.block), (*strides[2:], strides[1]), strict=True)
    shape = [word for count, step in lines for word in (count, step, step)]
    words = sampling.MOVE.pack(to=b.block_of("dinput").words, shape=shape, mover=mover)
    step = program.step(sampling.move, words)
    cycles = program.machine.cycles({"cleared byte": real(b.batch) * strides[0]})
    program.add(Stage("clear", b.blocks, b.examples, cycles, lambda *_: [step]))


def _add_slopes(b: Boxes, slopes: Ref, span: Size) -> None:
    """Add the stage that sums a round's slopes over the blocks of each offset group."""
    program, dtype, groups = b.program, b.layer.dtype, b.layer.offset_groups
    first = slopes.stepping(GROUP_BLOCK, b.per_offset_group * b.given_bytes)
    count = (2 + b.form.masked) * b.taps * b.form.cells
    total = add_up_step(program, dtype, first, count, b.per_offset_group, b.given_bytes)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        moves = b.move_given(("doffset", "dmask"), GROUP_BLOCK, first, box)
        return [total] * (b.per_offset_group > 1) + moves

    copied = b.cells * (3 * b.taps * b.item * (b.block_count + groups))
    cycles = program.machine.cycles({"copied byte": copied})
    program.add(Stage("add up slopes", [Cut(groups)], b.boxes, cycles, body, span=span))
