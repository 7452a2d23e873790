"""Sampling a box's spots for one block of channels, and the way back.

`sample` writes the *columns* that `tile` multiplies, and takes their gradient back to the image,
the offsets and the mask. It works on a copy of the window, with channels in the lanes. If the
samples lie too far apart for that, it goes to the image itself, a channel at a time.

A depthwise layer has one product for each sample, so `sample` takes that too, with no columns.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import groupby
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
from convgrad.cpu.sparse.vectors import add, clear
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import add_product_now, rounded_product, vector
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
    f"weights:{REF_WORDS} sums:{REF_WORDS} grad:{REF_WORDS} sizes:2 count taps copy clear"
)
"""`changes` is the gradient of the `columns`, and `slopes` that of `given`.

In place of the first two, a depthwise layer has the block's `weights` for each tap and the output's
`grad` for each cell. It adds to the `sums` of each cell, or in the backward pass of each tap."""


class Form(NamedTuple):
    """A block has `width` channels of each of some `groups`. A cell's columns are by group, then
    tap, then channel. A cell of the window takes `cell_bytes`, and so may end in spare lanes.
    The last three flags say what is written."""

    box: Box
    groups: int
    width: int
    group_bytes: int
    cell_bytes: int
    depthwise: bool
    backward: bool = False
    columns: bool = True
    scatters: bool = False
    slopes: bool = False

    @property
    def channels(self) -> int:
        return self.groups * self.width


def _exchange(form: Form, args: Fields, image: Fields, frame: Pointer, out: bool) -> None:
    """Copy the window from an image and put zeros around that, or copy it back `out`."""
    window, shape = WINDOW.read(resolve(args.window, frame)), stack(I64, 9)
    size, cell, corner = form.box.scalar.size, form.cell_bytes, resolve(image.copy, frame)
    rows, columns = (window.sizes[a] for a in range(2))
    steps = columns * cell, I64(cell)

    def move(mover: Value, to: Pointer, source: Pointer, *lines: tuple[Value | int, ...]) -> None:
        for at, word in enumerate(word for line in lines for word in line):
            shape[at] = word
        call(mover, to, source, shape)

    def wipe(first: Pointer, down: Value | int, across: Value | int) -> None:
        numbers = across * (cell // size)
        move(args.clear, first, first, (1, 0, 0), (down, steps[0], steps[0]), (numbers, size, size))

    if cell > form.channels * size and not out:
        wipe(corner, rows, columns)
    here, there, lines = corner, resolve(image.ref, frame), []
    for a in range(2):
        start, end = window.starts[a], window.starts[a] + window.sizes[a]
        low, high = maximum(start, 0), minimum(end, args.sizes[a])
        here, there = here + (low - start) * steps[a], there + low * image.strides[a]
        lines.append((high - low, steps[a], image.strides[a]))
        for first, last in () if out else ((start, low), (high, end)):
            with when(first < last):
                extents = (rows, last - first) if a else (last - first, columns)
                wipe(corner + (first - start) * steps[a], *extents)
    lines.append((I64(form.channels), I64(size), image.step))
    with when((lines[0][0] > 0) & (lines[1][0] > 0)):
        if out:
            move(args.copy, there, here, *((count, far, near) for count, near, far in lines))
        else:
            move(args.copy, here, there, *lines)
    if not out:
        wipe(corner + rows * steps[0], 2, 2)


class _Spot(NamedTuple):
    """One sample: its planes at its cell, its four weights, and where its columns begin.

    With `factors` it is depthwise. Then its `columns` add up its products with the first of
    those, and its changes are the products of both."""

    whole: Callable[[int], Value]
    weights: list[Value]
    columns: Pointer
    changes: Pointer
    factors: list[Pointer]


class _Lanes(NamedTuple):
    """A vector of channels. Each of its `runs` is some bytes into a spot's columns, and a count."""

    kind: Type
    runs: list[tuple[Value | int, int]]

    def load(self, start: Pointer) -> Value:
        """Spare lanes are zeros."""
        parts = [(start + at).load(self.kind.times(count)) for at, count in self.runs]
        if any(count * len(parts) != self.kind.lanes for _, count in self.runs):
            parts = [part[lane] for part in parts for lane in range(part.type.lanes)]
            parts += [self.kind.times(1)(0)] * (self.kind.lanes - len(parts))
        return concatenate(parts)

    def store(self, start: Pointer, value: Value) -> None:
        first = 0
        for at, count in self.runs:
            picks = range(first, first := first + count)
            (start + at).store(shuffle(value, value, picks) if count > 1 else value[picks[0]])


def _vectors(form: Form) -> Iterator[tuple[int, _Lanes]]:
    """Each vector of a window's cell, after its offset. Narrow groups share one."""
    scalar, full = form.box.scalar, vector(form.box.scalar)
    for at in range(0, form.cell_bytes, full.size):
        kind = scalar.times(min(full.size, form.cell_bytes - at) // scalar.size)
        channels = range(form.channels)[at // scalar.size :][: kind.lanes]
        runs: list[tuple[Value | int, int]] = []
        for group, members in groupby(channels, lambda channel: channel // form.width):
            lanes = [channel % form.width for channel in members]
            runs.append((group * form.group_bytes + lanes[0] * scalar.size, len(lanes)))
        yield at, _Lanes(kind, runs)


def _meet(
    form: Form, spot: _Spot, lanes: _Lanes, sources: list[Pointer], targets: list[Pointer]
) -> list[Value]:
    """Some channels of a sample. Return each corner's products with the columns' gradient."""
    kind = lanes.kind
    values = [corner.load(kind) for corner in sources]
    weights = [kind(weight) for weight in spot.weights]
    factors = [lanes.load(factor) for factor in spot.factors]
    if form.columns:
        total = Variable(values[0] * weights[0])
        for value, weight in zip(values[1:], weights[1:], strict=True):
            add_product_now(total, value, weight)  # which rounds alike for any `kind`
        if factors:
            value, total = total.get(), Variable(lanes.load(spot.columns))
            add_product_now(total, value, factors[0])
        lanes.store(spot.columns, total.get())
    if not (form.scatters or form.slopes):
        return values
    change = rounded_product(*factors) if factors else lanes.load(spot.changes)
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
    cell = form.cell_bytes
    row = WINDOW.read(resolve(args.window, frame)).sizes[1] * cell
    copies = [resolve(IMAGE.read(image).copy, frame) for image in (args.image, args.gradient)]

    def meet(spot: _Spot) -> Value:
        top = spot.whole(PLACE)
        sums: dict[Type, list[Value]] = {}
        for at, lanes in _vectors(form):
            sources, targets = (
                [copy + (top + down) + (at + across) for down in (0, row) for across in (0, cell)]
                for copy in copies
            )
            terms, kind = _meet(form, spot, lanes, sources, targets), lanes.kind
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
                terms = _meet(form, spot, _Lanes(scalar, [(at, 1)]), sources, targets)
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


def _places(
    form: Form, args: Fields, frame: Pointer, tap: Value
) -> Iterator[tuple[Value, Pointer, Pointer, list[Pointer]]]:
    """Each cell, with its spot's columns, changes and factors."""
    scalar, pitch = form.box.scalar, form.groups * form.group_bytes
    first = tap * (form.width * scalar.size)
    if not form.depthwise:
        columns, changes = (resolve(ref, frame) + first for ref in (args.columns, args.changes))
        for cell in loop(args.count):
            yield cell, columns + cell * pitch, changes + cell * pitch, []
        return
    weights, sums, grad = (resolve(ref, frame) for ref in (args.weights, args.sums, args.grad))
    if not form.backward:
        for cell in loop(args.count):
            yield cell, sums + cell * pitch, grad, [weights + first]
        return
    own = stack(scalar, form.width)  # One running sum over all the boxes would lose accuracy.
    clear(own, I64(pitch), scalar)
    for cell in loop(args.count):
        factors = [grad + cell * pitch, weights + first]
        yield cell, own, grad, factors[: 1 + (form.scatters or form.slopes)]
    if form.columns:
        add(sums + first, own, I64(pitch), scalar)


def _spots(form: Form, args: Fields, frame: Pointer, tap: Value) -> Iterator[tuple[Value, _Spot]]:
    scalar = form.box.scalar
    planes = form.box.planes(resolve(args.spots, frame), SPOT_PLANES * tap, SPOT_PLANES)
    for cell, columns, changes, factors in _places(form, args, frame, tap):

        def whole(plane: int, cell: Value = cell) -> Value:
            return (planes[plane] + cell * I32.size).load(I32).to(I64)

        weights = [(plane + cell * scalar.size).load(scalar) for plane in planes[WEIGHT:]]
        yield cell, _Spot(whole, weights, columns, changes, factors)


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
