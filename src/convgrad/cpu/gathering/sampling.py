"""The kernels of a deformable convolution, for one box of outputs and one block of channels.

`locate` turns offsets into four corners and their weights, with cells in the lanes. `sample` goes
through those with channels in the lanes. It writes the *columns* that `tile` multiplies, and takes
the columns' gradient back to the image, the offsets and the mask.

Scratch that has a number for each cell of a box is in *planes* of `Form.cells` numbers.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from convgrad.cpu.runtime.driver import (
    FRAME,
    GROUP_BLOCK,
    INDICES,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    resolve,
)
from convgrad.cpu.sparse.vectors import pieces
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    I32,
    I64,
    Pointer,
    Type,
    Value,
    concatenate,
    select,
    shuffle,
    stack,
    transpose,
)

EXAMPLE, ROW_BOX, COLUMN_BOX = range(INDICES - 3, INDICES)
OFFSET_GROUP = TARGET_BLOCK
"""The grid's indices. `visit` sets the last."""

SPOT_PLANES = 8
_PLACE, _FRACTION, _WEIGHT = 0, 2, 4
"""A tap's *spots*: the row and the column of the first corner, how far past that the sample lies
along each axis, and the four corners' weights, mask included."""

BORDER = 3, 2
"""A copy of an image has so many more rows and columns, all zeros, one of each before the image.
A sample outside the image is put on the last two rows, so no corner needs a test."""

MOVE = Record(f"to:{REF_WORDS} source:{REF_WORDS} shape:9 mover")
VISIT = Record("count per_group per_offset_group locating* sampling*")
AXIS = Record("size cells box taps stride dilation before")
LOCATE = Record(f"given:{REF_WORDS} spots:{REF_WORDS} axes:{2 * AXIS.words} row_bytes")
"""`given` has two planes of offsets for each tap, and then one of the mask for each."""
IMAGE = Record(f"ref:{REF_WORDS} strides:3")
SAMPLE = Record(
    f"given:{REF_WORDS} spots:{REF_WORDS} columns:{REF_WORDS} changes:{REF_WORDS} "
    f"slopes:{REF_WORDS} image:{IMAGE.words} gradient:{IMAGE.words} examples example_bytes "
    "sizes:2 count taps"
)
"""`changes` is the gradient of the `columns`, and `slopes` that of `given`. There are images
for so many `examples`, used in turn."""


class Form(NamedTuple):
    scalar: Type
    cells: int  # the most in a box, in whole vectors
    channels: int  # of a block
    masked: bool
    in_place: bool  # the image is read and its gradient written where they lie, not in copies
    columns: bool = True
    scatters: bool = False
    slopes: bool = False
    groups: int = 1  # in a block. A cell's columns are by group, then tap, then channel
    group_bytes: int = 0

    @property
    def plane_bytes(self) -> int:
        return self.cells * self.scalar.size


@kernel
def move(arguments: Pointer, frame: Pointer) -> None:
    """`copy` or `clear` as a step."""
    args = MOVE.read(arguments)
    call(args.mover, resolve(args.to, frame), resolve(args.source, frame), args.shape)


@kernel
def visit(arguments: Pointer, frame: Pointer) -> None:
    """Run two scripts for `count` blocks from the grid's. The first serves a whole offset group."""
    args, own = VISIT.read(arguments), copied(frame)
    index = FRAME.read(own).index

    def run(script: Pointer) -> None:
        for step in loop(script[0]):
            call(script[1 + 2 * step], script[2 + 2 * step], own)

    index[OFFSET_GROUP], first = -1, index[SOURCE_BLOCK]
    for block in loop(first + args.count, first):
        group = (index[GROUP_BLOCK] * args.per_group + block) // args.per_offset_group
        index[SOURCE_BLOCK] = block
        with when(group.differs(index[OFFSET_GROUP])):
            index[OFFSET_GROUP] = group
            run(args.locating)
        run(args.sampling)


def _planes(form: Form, start: Pointer, first: Value, count: int) -> list[Pointer]:
    return [start + (first + n) * form.plane_bytes for n in range(count)]


def _bilinear(down: Value, across: Value) -> list[Value]:
    return [a * b for a in (1 - down, down) for b in (1 - across, across)]


@kernel
def locate(arguments: Pointer, frame: Pointer, *, form: Form) -> None:
    """Whatever an offset holds, its first corner lies from -1 to the image's size."""
    args, index, full = LOCATE.read(arguments), FRAME.read(frame).index, vector(form.scalar)
    axes = [AXIS.read(args.axes + 8 * AXIS.words * a) for a in range(2)]
    given, spots, whole = (
        resolve(args.given, frame),
        resolve(args.spots, frame),
        I32.times(full.lanes),
    )
    count, taps = axes[0].cells * axes[1].cells, axes[0].taps * axes[1].taps
    origins = [stack(I32, form.cells) for _ in axes]
    for origin in origins:
        (origin + ((count - 1) & -full.lanes) * I32.size).store(whole(0))
    for row in loop(axes[0].cells):
        for column in loop(axes[1].cells):
            for origin, axis, at, box in zip(
                origins, axes, (row, column), (ROW_BOX, COLUMN_BOX), strict=True
            ):
                first = (index[box] * axis.box + at) * axis.stride - axis.before
                origin[row * axes[1].cells + column] = first.to(I32)
    sizes = [whole(axis.size.to(I32)) for axis in axes]
    for tap in loop(taps):
        along = tap // axes[1].taps, tap % axes[1].taps
        moves = [whole((k * axis.dilation).to(I32)) for k, axis in zip(along, axes, strict=True)]
        offsets, out = (
            _planes(form, given, 2 * tap, 2),
            _planes(form, spots, SPOT_PLANES * tap, SPOT_PLANES),
        )
        (mask,) = _planes(form, given, 2 * taps + tap, 1)
        for cell in loop(count, step=full.lanes):
            at, narrow = cell * form.scalar.size, cell * I32.size
            down, across = positions = [
                ((origin + narrow).load(whole) + by).to(form.scalar) + (offset + at).load(full)
                for origin, by, offset in zip(origins, moves, offsets, strict=True)
            ]
            inside = (down >= -1) & (down < 2.0**30) & (across >= -1) & (across < 2.0**30)
            floors = []
            for position, size in zip(positions, sizes, strict=True):
                position = select(inside, position, 0)
                cut = position.to(I32)
                floors.append(cut - select(position < cut.to(form.scalar), whole(1), 0))
                inside &= floors[-1] < size
            unknown = select(down.differs(down) | across.differs(across), full(float("nan")), 0)
            fractions = [
                select(inside, position - floor.to(form.scalar), unknown)
                for position, floor in zip(positions, floors, strict=True)
            ]
            row, column = select(inside, floors[0], sizes[0]), select(inside, floors[1], -1)
            if form.in_place:
                (out[_PLACE + 1] + narrow).store(column)
            else:
                row = row * args.row_bytes.to(I32) + column * (form.channels * form.scalar.size)
            (out[_PLACE] + narrow).store(row)
            weights = _bilinear(*fractions)
            if form.masked:
                weights = [weight * (mask + at).load(full) for weight in weights]
            for plane, value in zip(out[_FRACTION:], (*fractions, *weights), strict=True):
                (plane + at).store(value)


class _Corner(NamedTuple):
    """A block's channels at one cell. Those of a cell that is not `real` are zeros."""

    start: Pointer
    step: Value | None  # unless they are adjacent
    real: Value | None

    def _cells(self, lane: Value, kind: Type) -> list[Pointer]:
        assert self.step is not None
        return [self.start + (lane + n) * self.step for n in range(kind.lanes)]

    def load(self, lane: Value, kind: Type) -> Value:
        scalar = kind.times(1)
        if self.real is None:
            return (self.start + lane * scalar.size).load(kind)
        return select(self.real, concatenate([c.load(scalar) for c in self._cells(lane, kind)]), 0)

    def add(self, lane: Value, term: Value) -> None:
        scalar = term.type.times(1)
        if self.real is None:
            (self.start + lane * scalar.size).store(self.load(lane, term.type) + term)
            return
        with when(self.real):
            for n, cell in enumerate(self._cells(lane, term.type)):
                cell.store(cell.load(scalar) + term[n])


def _corners(
    form: Form, args: Fields, image: Fields, frame: Pointer
) -> Callable[[list[Value]], list[_Corner]]:
    """A function from a spot's place to its four corners in an image."""
    example = FRAME.read(frame).index[EXAMPLE] % args.examples
    start = resolve(image.ref, frame) + example * args.example_bytes
    step, *strides = (image.strides[axis] for axis in range(3))
    sizes = args.sizes[0], args.sizes[1]

    def in_copy(place: list[Value]) -> list[_Corner]:
        rows = start + place[0], start + place[0] + strides[0]
        cell_bytes = form.channels * form.scalar.size
        return [_Corner(row + n * cell_bytes, None, None) for row in rows for n in (0, 1)]

    def in_place(place: list[Value]) -> list[_Corner]:
        rows, columns = (
            [(select(at.below(size), at, 0) * stride, at.below(size)) for at in (first, first + 1)]
            for first, size, stride in zip(place, sizes, strides, strict=True)
        )
        return [_Corner(start + (a + b), step, p & q) for a, p in rows for b, q in columns]

    return in_place if form.in_place else in_copy


def _totals(vectors: list[Value]) -> Value:
    """The sum of the lanes of each of four vectors, as one vector."""
    lanes = vectors[0].type.lanes
    if lanes < 4:
        return concatenate([each.sum() for each in vectors])
    if lanes > 4:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        return _totals([shuffle(v, v, halves[0]) + shuffle(v, v, halves[1]) for v in vectors])
    a, b, c, d = transpose(vectors)
    return (a + b) + (c + d)


def _write_slopes(form: Form, args: Fields, frame: Pointer, tap: Value, dots: Pointer) -> None:
    """From each corner's product with the columns' gradient, the gradients of offsets and mask."""
    full, slopes = vector(form.scalar), resolve(args.slopes, frame)
    fractions = _planes(form, resolve(args.spots, frame), SPOT_PLANES * tap + _FRACTION, 2)
    (mask,) = _planes(form, resolve(args.given, frame), 2 * args.taps + tap, 1)
    out = *_planes(form, slopes, 2 * tap, 2), *_planes(form, slopes, 2 * args.taps + tap, 1)
    for at in loop(args.count * form.scalar.size, step=full.size):
        mixed = (dots + 4 * at).load(full.times(4 * full.lanes))
        a, b, c, d = (shuffle(mixed, mixed, range(n, 4 * full.lanes, 4)) for n in range(4))
        down, across = ((plane + at).load(full) for plane in fractions)
        top, bottom = a * (1 - across) + b * across, c * (1 - across) + d * across
        found = [bottom - top, (b - a) * (1 - down) + (d - c) * down]
        if form.masked:
            found = [slope * (mask + at).load(full) for slope in found]
            found.append(top * (1 - down) + bottom * down)
        for plane, value in zip(out, found, strict=False):
            (plane + at).store(value)


def _samples(
    form: Form, args: Fields, frame: Pointer, tap: Value
) -> Iterator[tuple[Value, list[Value], list[Value]]]:
    """Each cell's number, its spot's place and its weights."""
    planes = _planes(form, resolve(args.spots, frame), SPOT_PLANES * tap, SPOT_PLANES)
    for cell in loop(args.count):
        place = [(p + cell * I32.size).load(I32).to(I64) for p in planes[: 1 + form.in_place]]
        yield (
            cell,
            place,
            [(p + cell * form.scalar.size).load(form.scalar) for p in planes[_WEIGHT:]],
        )


def _vectors(form: Form, tap: Value) -> Iterator[tuple[Value, Type, Value]]:
    """The first channel and the type of each of a block's vectors, and its place in the columns."""
    width, size = form.channels // form.groups, form.scalar.size
    for group in range(form.groups):
        for lane, kind in pieces(width, form.scalar):
            yield lane + group * width, kind, (tap * width + lane) * size + group * form.group_bytes


@kernel
def sample(arguments: Pointer, frame: Pointer, *, form: Form) -> None:
    args, scalar = SAMPLE.read(arguments), form.scalar
    in_image, in_gradient = (
        _corners(form, args, IMAGE.read(image), frame) for image in (args.image, args.gradient)
    )
    columns, changes = resolve(args.columns, frame), resolve(args.changes, frame)
    dots = stack(scalar, 4 * form.cells)
    for at in loop(4 * form.plane_bytes * form.slopes, step=vector(scalar).size):
        (dots + at).store(vector(scalar)(0))  # Spare lanes could hold denormals, which are slow.
    for tap in loop(args.taps):
        for cell, place, weights in _samples(form, args, frame, tap):
            sources, targets = in_image(place), in_gradient(place)
            sums: dict[Type, list[Value]] = {}
            for lane, kind, at in _vectors(form, tap):
                at += cell * (form.groups * form.group_bytes)
                values = [corner.load(lane, kind) for corner in sources]
                if form.columns:
                    first, *terms = map(operator.mul, values, weights)
                    (columns + at).store(sum(terms, first))
                if form.scatters or form.slopes:
                    change = (changes + at).load(kind)
                if form.slopes:
                    terms = [value * change for value in values]
                    sums[kind] = [*map(operator.add, sums[kind], terms)] if kind in sums else terms
                for corner, weight in zip(targets, weights, strict=True) if form.scatters else ():
                    corner.add(lane, change * weight)
            if form.slopes:
                first, *terms = map(_totals, sums.values())
                (dots + cell * (4 * scalar.size)).store(sum(terms, first))
        if form.slopes:
            _write_slopes(form, args, frame, tap, dots)
