"""Where the samples of a deformable convolution lie, for one box of outputs.

Scratch that has a number for each cell of a box is in *planes*. A tap's *spots* are some planes:
the row and the column of each sample's first corner, that corner's place in the window, how far
past it the sample lies along each axis, and the four corners' weights, mask included.

The *window* is the least part of the image, and of the zeros around it, that holds all corners.
Samples outside the image are put on two further rows of zeros, so no corner needs a test.
"""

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
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import (
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
    stack,
)

EXAMPLE, ROW_BOX, COLUMN_BOX = range(INDICES - 3, INDICES)
OFFSET_GROUP = TARGET_BLOCK
"""The grid's indices. `visit` sets the last."""

CORNER, PLACE, FRACTION, WEIGHT, SPOT_PLANES = 0, 2, 3, 5, 9
SPARE_ROWS = 2

WINDOW = Record("starts:2 sizes:2 fits")
"""A window that `fits` has no more cells than there is room for, its spare rows included."""
MOVE = Record(f"to:{REF_WORDS} source:{REF_WORDS} shape:9 mover")
VISIT = Record("count per_group per_offset_group locating* sampling*")
AXIS = Record("size cells box taps stride dilation before")
LOCATE = Record(
    f"given:{REF_WORDS} spots:{REF_WORDS} window:{REF_WORDS} axes:{2 * AXIS.words} room cell_bytes"
)
"""`given` has two planes of offsets for each tap, and then one of the mask for each."""


class Box(NamedTuple):
    scalar: Type
    cells: int  # the most, in whole vectors
    masked: bool

    @property
    def plane_bytes(self) -> int:
        return self.cells * self.scalar.size

    def planes(self, start: Pointer, first: Value, count: int) -> list[Pointer]:
        return [start + (first + n) * self.plane_bytes for n in range(count)]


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


def _split(positions: list[Value], sizes: list[Value]) -> tuple[Value, list[Value], list[Value]]:
    """Whether samples are inside the image, their first corners, and the fractions past those."""
    (down, across), full = positions, positions[0].type
    inside = (down >= -1) & (down < 2.0**30) & (across >= -1) & (across < 2.0**30)
    floors = []
    for position, size in zip(positions, sizes, strict=True):
        position = select(inside, position, 0)
        cut = position.to(I32)
        floors.append(cut - select(position < cut.to(full), cut.type(1), 0))
        inside &= floors[-1] < size
    unknown = select(down.differs(down) | across.differs(across), full(float("nan")), 0)
    pairs = zip(positions, floors, strict=True)
    return inside, floors, [select(inside, p - floor.to(full), unknown) for p, floor in pairs]


@kernel
def locate(arguments: Pointer, frame: Pointer, *, box: Box) -> None:
    """Whatever the offsets hold, a first corner lies from -1 to the last cell, or else at the
    image's size, and its place is within the window."""
    args, index, full = LOCATE.read(arguments), FRAME.read(frame).index, vector(box.scalar)
    axes = [AXIS.read(args.axes + 8 * AXIS.words * a) for a in range(2)]
    given, spots = resolve(args.given, frame), resolve(args.spots, frame)
    count, taps = axes[0].cells * axes[1].cells, axes[0].taps * axes[1].taps
    whole, origins = I32.times(full.lanes), [stack(I32, box.cells) for _ in axes]
    for origin in origins:
        (origin + ((count - 1) & -full.lanes) * I32.size).store(whole(0))
    for row in loop(axes[0].cells):
        for column in loop(axes[1].cells):
            for a, at in enumerate((row, column)):
                first = (index[ROW_BOX + a] * axes[a].box + at) * axes[a].stride - axes[a].before
                origins[a][row * axes[1].cells + column] = first.to(I32)

    sizes = [whole(axis.size.to(I32)) for axis in axes]
    lows, highs = [Variable(size) for size in sizes], [Variable(whole(-1)) for _ in sizes]
    for tap in loop(taps):
        along = tap // axes[1].taps, tap % axes[1].taps
        moves = [whole((k * axis.dilation).to(I32)) for k, axis in zip(along, axes, strict=True)]
        offsets, (mask,) = box.planes(given, 2 * tap, 2), box.planes(given, 2 * taps + tap, 1)
        out = box.planes(spots, SPOT_PLANES * tap, SPOT_PLANES)
        for cell in loop(count, step=full.lanes):
            at, narrow = cell * box.scalar.size, cell * I32.size
            positions = [
                ((origin + narrow).load(whole) + by).to(full) + (offset + at).load(full)
                for origin, by, offset in zip(origins, moves, offsets, strict=True)
            ]
            inside, floors, (down, across) = _split(positions, sizes)
            inside &= concatenate([I32(n) for n in range(full.lanes)]) < (count - cell).to(I32)
            for a, floor in enumerate(floors):
                (out[CORNER + a] + narrow).store(corner := select(inside, floor, sizes[a]))
                lows[a].set(minimum(lows[a], corner))
                highs[a].set(maximum(highs[a], select(inside, floor, -1)))
            weights = [a * b for a in (1 - down, down) for b in (1 - across, across)]
            if box.masked:
                weights = [weight * (mask + at).load(full) for weight in weights]
            for plane, value in zip(out[FRACTION:], (down, across, *weights), strict=True):
                (plane + at).store(value)

    window = WINDOW.read(record := resolve(args.window, frame))
    for a in range(2):
        window.starts[a] = low = lows[a].get().folded(minimum).to(I64)
        window.sizes[a] = maximum(highs[a].get().folded(maximum).to(I64) - low, 0) + 2
    rows, columns = window.sizes[0], window.sizes[1]
    WINDOW.write(record, fits=select((rows + SPARE_ROWS) * columns <= args.room, 1, 0))
    top, left, height, width, cell_bytes = (
        whole(n.to(I32))
        for n in (window.starts[0], window.starts[1], rows, columns, args.cell_bytes)
    )
    for tap in loop(taps):
        out = box.planes(spots, SPOT_PLANES * tap, SPOT_PLANES)
        for at in loop(count * I32.size, step=whole.size):
            row, column = ((plane + at).load(whole) for plane in out[CORNER : CORNER + 2])
            cell = select(row < sizes[0], (row - top) * width + (column - left), height * width)
            (out[PLACE] + at).store(cell * cell_bytes)
