"""The programs of a deformable convolution.

The forward pass takes a box of outputs through all of a group's blocks. The gradients scatter, so
there a chunk owns one block of one example, and the blocks' shares of the offsets' gradient are
added afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any

from convgrad.cpu.gathering import spots
from convgrad.cpu.gathering.boxes import Boxes, Layer, Planes
from convgrad.cpu.gathering.panels import COPIES_BYTES, Panels, add_up_step
from convgrad.cpu.gathering.sampling import Form
from convgrad.cpu.gathering.spots import OFFSET_GROUP
from convgrad.cpu.kernels.tile import MOST_FETCHING
from convgrad.cpu.parts import tiles
from convgrad.cpu.parts.problem import DType
from convgrad.cpu.parts.sums import clear_step
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SEAT
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, even, pieces, real, round_up, smaller, where
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.deformable import Deformable

_SLOPES_BYTES, _ROUND_BYTES = 20 << 20, 4 << 20
_MOST_PARTS = 64
_SLOPES = "doffset", "dmask"

_Sweep = tuple[list[Step], Planes, Callable[[Spans], list[Step]]]
"""A chunk's first steps, where a box of the output's gradient goes, and the steps that use it."""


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
    forward = _forward_depthwise if layer.is_depthwise else _forward
    return Plan(forward if is_forward else _backward, layer, sizes, len(arrays))


def _repeats(panels: Sequence[Size], groups: Sequence[Size]) -> dict[str, Any]:
    """The tile's fields to go through panels and a block's groups, each as a count and steps."""
    return {"most": MOST_FETCHING, "outer": panels, "inner": groups}


def _forward(program: Program, layer: Layer) -> None:
    b = Boxes(program, layer, layer.block, program.threads)
    panels, depth = b.panels("weight", False), b.taps * b.width
    weights = panels.packed()
    # A cell's columns, and its sums, are one group's after another's.
    group_bytes, sum_bytes = depth * b.item, panels.count * panels.row_bytes
    pitch, sum_pitch = b.bundle * group_bytes, b.bundle * sum_bytes
    columns = program.private("columns", b.box.cells * pitch)
    totals = program.private("sums", b.box.cells * sum_pitch)
    parts = 1 if sum_bytes == b.targets * b.item else b.bundle
    outputs = [Planes(totals.plus(n * sum_bytes), sum_pitch, b.item) for n in range(parts)]
    down = program.progression(depth, b.item)
    repeats = _repeats(
        (panels.count, 0, panels.panel_bytes, panels.row_bytes),
        (b.bundle, group_bytes, weights.steps[GROUP_BLOCK], sum_bytes),
    )
    form = b.form(group_bytes)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count, channels = box[1].size * box[2].size, b.bundle * b.targets
        steps = [clear_step(program, totals, count * sum_pitch)]
        if bias := b.arrays.get("bias"):
            (step,) = bias.strides
            lines = (b.bundle, sum_bytes, b.targets * step), (count, sum_pitch, 0)
            first = bias.ref.stepping(GROUP_BLOCK, channels * step)
            steps.append(b.move(totals, first, *lines, (b.targets, b.item, step)))
        rows = tiles.Rows(program, b.shape(panels), [program.progression(count, pitch, sum_pitch)])
        sample = b.sample(box, form, columns=columns)
        multiply = rows.multiply(columns, b.bundled(weights), totals, down, adds=True, **repeats)
        steps.append(b.visit(box, b.per_group, [sample, multiply]))
        return steps + b.move_box("result", GROUP_BLOCK, channels, box, *outputs)

    cycles = b.cycles(panels, depth)
    program.add(Stage("sample and multiply", b.blocks[:1], b.boxes, cycles, body))


def _forward_depthwise(program: Program, layer: Layer) -> None:
    b = Boxes(program, layer, layer.block, program.threads)
    panels, pitch = b.panels("weight", False), b.block * b.item
    weights, totals = panels.packed(), program.private("sums", round_up(b.box.cells * pitch, LINE))

    def body(blocks: Spans, box: Spans) -> list[Step]:
        count = box[1].size * box[2].size
        if bias := b.arrays.get("bias"):
            (step,) = bias.strides
            first = bias.ref.stepping(GROUP_BLOCK, b.block * step)
            start = b.move(totals, first, (1, 0, 0), (count, pitch, 0), (b.block, b.item, step))
        else:
            start = clear_step(program, totals, round_up(count * pitch, LINE))
        sample = b.sample(box, b.form(pitch), weights=weights, sums=totals)
        store = b.move_box("result", GROUP_BLOCK, b.block, box, Planes(totals, pitch, b.item))
        return [start, b.visit(box, 1, [sample]), *store]

    program.add(Stage("sample and multiply", b.blocks[:1], b.boxes, b.cycles(panels, 1), body))


def _rounds(b: Boxes, copy_bytes: int) -> tuple[Size, Size]:
    """The parts and the boxes of a round: some examples, or else some of one example's boxes.

    Which gradients are wanted has no say in these, so it changes no bits.
    """
    box_bytes = b.block_count * b.given_bytes
    fitting = _SLOPES_BYTES // box_bytes // b.per_example if b.per_offset_group > 1 else b.batch
    examples = even(b.batch, smaller(fitting, min(COPIES_BYTES // copy_bytes, _MOST_PARTS)))
    return examples, where(fitting > 0, examples * b.per_example, max(_ROUND_BYTES // box_bytes, 1))


def _backward(program: Program, layer: Layer) -> None:
    is_lone = program.sizes[0][0] * layer.weight_shape[1] * layer.groups < 2 * layer.block
    b = Boxes(program, layer, layer.block // (2 if is_lone else 1))  # so that two threads have work
    panels, wanted = b.panels("weight", True), b.arrays.keys()
    parts, span = _rounds(b, panels.nbytes)
    writes = "dweight" in wanted, "dinput" in wanted, "doffset" in wanted or "dmask" in wanted
    form = b.form(panels.count * panels.row_bytes, True, *writes)
    returns = form.scatters or form.slopes
    refs = {"slopes": (slopes := program.private("own slopes", b.given_bytes))}
    if form.scatters:
        _clear_input_gradient(b)
    is_shared = form.slopes and b.per_offset_group > 1
    if is_shared:
        seats, size = smaller(span, b.batch * b.per_example), b.block_count * b.given_bytes
        slopes = program.shared("slopes", seats * size).stepping(SEAT, size)
        refs["slopes"] = b.by_block(slopes, b.given_bytes)
    if returns:
        refs["weights"] = panels.packed()
    if form.columns:
        refs["sums"] = (result := b.panels("dweight", True)).cleared(parts)
    first, planes, sweep = (_untiled if layer.is_depthwise else _tiled)(b, form, panels, refs)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        steps = b.move_box("output", GROUP_BLOCK, b.bundle * b.targets, box, planes) + sweep(box)
        if not is_shared:
            steps += b.move_given(_SLOPES, OFFSET_GROUP, slopes, box)
        return [b.visit(box, 1, steps)]

    name, cycles = "sample and scatter", b.cycles(panels, b.targets) * (returns + form.columns)
    program.add(
        Stage(name, b.blocks, b.boxes, cycles, body, lambda _: first, parts=parts, span=span)
    )
    if is_shared:
        _add_slopes(b, slopes, span)
    if form.columns:
        result.add_up(parts)


def _untiled(b: Boxes, form: Form, panels: Panels, refs: dict[str, Ref]) -> _Sweep:
    grad = b.program.private("output gradient", b.box.cells * form.group_bytes)
    planes = Planes(grad, form.group_bytes, b.item)
    return [], planes, lambda box: [b.sample(box, form, grad=grad, **refs)]


def _tiled(b: Boxes, form: Form, panels: Panels, refs: dict[str, Ref]) -> _Sweep:
    program, shape, group_bytes = b.program, b.shape(panels), form.group_bytes
    pitch = b.bundle * group_bytes
    grad_pitch = (pieces(b.box.plane_bytes, LINE) | 1) * LINE  # Odd uses all the cache's sets.
    grad_bytes, columns_bytes = b.targets * grad_pitch, round_up(b.box.cells * pitch, LINE)
    grad = program.private("output gradient", b.bundle * grad_bytes)
    columns, changes = (program.private(name, columns_bytes) for name in ("columns", "changes"))
    if weights := refs.get("weights"):
        down = program.progression(b.targets, grad_pitch)
    if summed := refs.get("sums"):
        outputs = program.progression(b.targets, grad_pitch, panels.row_bytes)
        by_output = tiles.Rows(program, shape._replace(y_packed=False), [outputs])

    def sweep(box: Spans) -> list[Step]:
        cells, steps = program.progression(box[1].size * box[2].size, b.item, pitch), []
        if weights:
            multiply = tiles.Rows(program, shape, [cells]).multiply
            repeats = _repeats(
                (panels.count, 0, panels.panel_bytes, panels.row_bytes),
                (b.bundle, grad_bytes, weights.steps[GROUP_BLOCK], group_bytes),
            )
            steps.append(multiply(grad, b.bundled(weights), changes, down, adds=False, **repeats))
        steps.append(b.sample(box, form, columns=columns, changes=changes, slopes=refs["slopes"]))
        if summed:
            multiply = by_output.multiply
            repeats = _repeats(
                (panels.count, 0, panels.row_bytes, panels.panel_bytes),
                (b.bundle, grad_bytes, group_bytes, summed.steps[GROUP_BLOCK]),
            )
            steps.append(multiply(grad, columns, b.bundled(summed), cells, adds=True, **repeats))
        return steps

    first = [clear_step(program, columns, columns_bytes)]  # for the lanes that no sample fills
    return first, Planes(grad, b.item, grad_pitch), sweep


def _clear_input_gradient(b: Boxes) -> None:
    program, strides = b.program, b.arrays["dinput"].strides
    lines = zip((*b.sizes, b.block), (*strides[2:], strides[1]), strict=True)
    shape = [word for count, step in lines for word in (count, step, step)]
    words = spots.MOVE.pack(to=b.block_of("dinput").words, shape=shape, mover=b.clear)
    step = program.step(spots.move, words)
    cycles = program.machine.cycles({"cleared byte": real(b.batch) * strides[0]})
    program.add(Stage("clear", b.blocks, [b.boxes[0], Cut(), Cut()], cycles, lambda *_: [step]))


def _add_slopes(b: Boxes, slopes: Ref, span: Size) -> None:
    """Add the stage that sums a round's slopes over the blocks of each offset group."""
    program, dtype, groups = b.program, b.layer.dtype, b.layer.offset_groups
    first = slopes.stepping(GROUP_BLOCK, b.per_offset_group * b.given_bytes)
    count = (2 + b.box.masked) * b.taps * b.box.cells
    total = add_up_step(program, dtype, first, count, b.per_offset_group, b.given_bytes)

    def body(blocks: Spans, box: Spans) -> list[Step]:
        return [total, *b.move_given(_SLOPES, GROUP_BLOCK, first, box)]

    copied = b.cells * (3 * b.taps * b.item * (b.block_count + groups))
    cycles = program.machine.cycles({"copied byte": copied})
    program.add(Stage("add up slopes", [Cut(groups)], b.boxes, cycles, body, span=span))
