"""Sampling a box's spots for one block of channels, and the way back.

`sample` writes the *columns* that `tile` multiplies, and takes their gradient back to the image,
the offsets and the mask. It works on a copy of the window, with channels in the lanes. If the
samples lie too far apart for that, it goes to the image itself, a channel at a time.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from convgrad.cpu.gathering.spots import (
    CORNER,
    FRACTION,
    PLACE,
    SPOT_PLANES,
    WEIGHT,
    WINDOW,
    Box,
)
from convgrad.cpu.runtime.driver import REF_WORDS, resolve
from convgrad.cpu.sparse.vectors import pieces
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import add_product_now, vector
from convgrad.jit.record import Fields, Record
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
    shuffle,
    stack,
    transpose,
)

IMAGE = Record(f"ref:{REF_WORDS} copy:{REF_WORDS} strides:2 step")
"""A block of the input or of its gradient, whose channels are `step` apart, and its window."""
SAMPLE = Record(
    f"given:{REF_WORDS} spots:{REF_WORDS} window:{REF_WORDS} columns:{REF_WORDS} "
    f"changes:{REF_WORDS} slopes:{REF_WORDS} image:{IMAGE.words} gradient:{IMAGE.words} "
    "sizes:2 count taps copy clear"
)
"""`changes` is the gradient of the `columns`, and `slopes` that of `given`."""


class Form(NamedTuple):
    """A block has `width` channels of each of some `groups`. A cell's columns are by group, then
    tap, then channel. The flags say what is written."""

    box: Box
    groups: int
    width: int
    group_bytes: int
    columns: bool = True
    scatters: bool = False
    slopes: bool = False

    @property
    def cell_bytes(self) -> int:
        return self.groups * self.width * self.box.scalar.size


def _exchange(form: Form, args: Fields, image: Fields, frame: Pointer, out: bool) -> None:
    """Copy the window from an image and put zeros around that, or copy it back `out`."""
    window, shape = WINDOW.read(resolve(args.window, frame)), stack(I64, 9)
    size, cell, corner = form.box.scalar.size, form.cell_bytes, resolve(image.copy, frame)
    (rows, columns), channels = (window.sizes[a] for a in range(2)), cell // size
    steps = columns * cell, I64(cell)

    def move(mover: Value, to: Pointer, source: Pointer, *lines: tuple[Value | int, ...]) -> None:
        for at, word in enumerate(word for line in lines for word in line):
            shape[at] = word
        call(mover, to, source, shape)

    def clear(first: Pointer, down: Value | int, across: Value | int) -> None:
        numbers = across * channels
        move(args.clear, first, first, (1, 0, 0), (down, steps[0], steps[0]), (numbers, size, size))

    here, there, lines = corner, resolve(image.ref, frame), []
    for a in range(2):
        start, end = window.starts[a], window.starts[a] + window.sizes[a]
        low, high = maximum(start, 0), minimum(end, args.sizes[a])
        here, there = here + (low - start) * steps[a], there + low * image.strides[a]
        lines.append((high - low, steps[a], image.strides[a]))
        for first, last in () if out else ((start, low), (high, end)):
            with when(first < last):
                extents = (rows, last - first) if a else (last - first, columns)
                clear(corner + (first - start) * steps[a], *extents)
    lines.append((I64(channels), I64(size), image.step))
    with when((lines[0][0] > 0) & (lines[1][0] > 0)):
        if out:
            move(args.copy, there, here, *((count, far, near) for count, near, far in lines))
        else:
            move(args.copy, here, there, *lines)
    if not out:
        clear(corner + rows * steps[0], 2, 2)


class _Spot(NamedTuple):
    """One sample: its planes at its cell, its four weights, and where its columns begin."""

    whole: Callable[[int], Value]
    weights: list[Value]
    columns: Pointer
    changes: Pointer


def _meet(
    form: Form, spot: _Spot, at: Value, kind: Type, sources: list[Pointer], targets: list[Pointer]
) -> list[Value]:
    """Some channels of a sample, which lie `at` so many bytes into its columns.

    Return each corner's products with the columns' gradient.
    """
    values = [corner.load(kind) for corner in sources]
    weights = [kind(weight) for weight in spot.weights]
    if form.columns:
        total = Variable(values[0] * weights[0])
        for value, weight in zip(values[1:], weights[1:], strict=True):
            add_product_now(total, value, weight)  # which rounds alike for any `kind`
        (spot.columns + at).store(total)
    change = (spot.changes + at).load(kind) if form.scatters or form.slopes else kind(0)
    for corner, weight in zip(targets, weights, strict=True) if form.scatters else ():
        corner.store(corner.load(kind) + change * weight)
    return [value * change for value in values]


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


def _in_window(form: Form, args: Fields, frame: Pointer) -> Callable[[_Spot], Value]:
    scalar, cell = form.box.scalar, form.cell_bytes
    row = WINDOW.read(resolve(args.window, frame)).sizes[1] * cell
    copies = [resolve(IMAGE.read(image).copy, frame) for image in (args.image, args.gradient)]

    def meet(spot: _Spot) -> Value:
        top = spot.whole(PLACE)
        sums: dict[Type, list[Value]] = {}
        for group in range(form.groups):
            for lane, kind in pieces(form.width, scalar):
                first = top + (lane + group * form.width) * scalar.size
                sources, targets = (
                    [copy + (first + down) + across for down in (0, row) for across in (0, cell)]
                    for copy in copies
                )
                at = lane * scalar.size + group * form.group_bytes
                terms = _meet(form, spot, at, kind, sources, targets)
                sums[kind] = [*map(operator.add, sums[kind], terms)] if kind in sums else terms
        total, *others = map(_totals, sums.values())
        return sum(others, total)

    return meet


def _in_image(form: Form, args: Fields, frame: Pointer) -> Callable[[_Spot], Value]:
    scalar, images = form.box.scalar, [IMAGE.read(image) for image in (args.image, args.gradient)]
    starts, spares = [resolve(image.ref, frame) for image in images], stack(scalar, 2)
    spares[0] = spares[1] = 0  # for the corners outside the image, to read and to add to

    def corners(spot: _Spot, which: int) -> list[tuple[Pointer, Value]]:
        """Each one's first channel, and the step to the next."""
        image, found = images[which], []
        top, left = spot.whole(CORNER), spot.whole(CORNER + 1)
        for row, column in ((top + down, left + across) for down in (0, 1) for across in (0, 1)):
            real = row.below(args.sizes[0]) & column.below(args.sizes[1])
            cell = starts[which].address + row * image.strides[0] + column * image.strides[1]
            first = select(real, cell, spares.address + which * scalar.size)
            found.append((Pointer.at(first), select(real, image.step, 0)))
        return found

    def meet(spot: _Spot) -> Value:
        both, sums = [corners(spot, which) for which in (0, 1)], Variable(scalar.times(4)(0))
        for group in loop(form.groups):
            for lane in loop(form.width):
                channel = group * form.width + lane
                sources, targets = ([first + channel * step for first, step in c] for c in both)
                at = lane * scalar.size + group * form.group_bytes
                terms = _meet(form, spot, at, scalar, sources, targets)
                if form.slopes:
                    sums.add(concatenate(terms))
        return sums.get()

    return meet


def _write_slopes(box: Box, args: Fields, frame: Pointer, tap: Value, dots: Pointer) -> None:
    """From each corner's product with the columns' gradient, the gradients of offsets and mask."""
    full, slopes = vector(box.scalar), resolve(args.slopes, frame)
    fractions = box.planes(resolve(args.spots, frame), SPOT_PLANES * tap + FRACTION, 2)
    (mask,) = box.planes(resolve(args.given, frame), 2 * args.taps + tap, 1)
    out = *box.planes(slopes, 2 * tap, 2), *box.planes(slopes, 2 * args.taps + tap, 1)
    for at in loop(args.count * box.scalar.size, step=full.size):
        mixed = (dots + 4 * at).load(full.times(4 * full.lanes))
        a, b, c, d = (shuffle(mixed, mixed, range(n, 4 * full.lanes, 4)) for n in range(4))
        down, across = ((plane + at).load(full) for plane in fractions)
        top, bottom = a * (1 - across) + b * across, c * (1 - across) + d * across
        found = [bottom - top, (b - a) * (1 - down) + (d - c) * down]
        if box.masked:
            found = [slope * (mask + at).load(full) for slope in found]
            found.append(top * (1 - down) + bottom * down)
        for plane, value in zip(out, found, strict=False):
            (plane + at).store(value)


def _spots(form: Form, args: Fields, frame: Pointer, tap: Value) -> Iterator[tuple[Value, _Spot]]:
    scalar, pitch = form.box.scalar, form.groups * form.group_bytes
    planes = form.box.planes(resolve(args.spots, frame), SPOT_PLANES * tap, SPOT_PLANES)
    columns, changes = (
        resolve(ref, frame) + tap * (form.width * scalar.size)
        for ref in (args.columns, args.changes)
    )
    for cell in loop(args.count):

        def whole(plane: int, cell: Value = cell) -> Value:
            return (planes[plane] + cell * I32.size).load(I32).to(I64)

        weights = [(plane + cell * scalar.size).load(scalar) for plane in planes[WEIGHT:]]
        yield cell, _Spot(whole, weights, columns + cell * pitch, changes + cell * pitch)


@kernel
def sample(arguments: Pointer, frame: Pointer, *, form: Form) -> None:
    args, box = SAMPLE.read(arguments), form.box
    image, gradient = IMAGE.read(args.image), IMAGE.read(args.gradient)
    dots, full = stack(box.scalar, 4 * box.cells), vector(box.scalar)
    for at in loop(4 * box.plane_bytes * form.slopes, step=full.size):
        (dots + at).store(full(0))  # Spare lanes could hold denormals, which are slow.

    def sweep(meet: Callable[[_Spot], Value]) -> None:
        for tap in loop(args.taps):
            for cell, spot in _spots(form, args, frame, tap):
                products = meet(spot)
                if form.slopes:
                    (dots + cell * products.type.size).store(products)
            if form.slopes:
                _write_slopes(box, args, frame, tap, dots)

    fits = WINDOW.read(resolve(args.window, frame)).fits.differs(0)
    with when(fits):
        if form.columns or form.slopes:
            _exchange(form, args, image, frame, out=False)
        if form.scatters:
            _exchange(form, args, gradient, frame, out=False)
        sweep(_in_window(form, args, frame))
        if form.scatters:
            _exchange(form, args, gradient, frame, out=True)
    with when(~fits):
        sweep(_in_image(form, args, frame))
