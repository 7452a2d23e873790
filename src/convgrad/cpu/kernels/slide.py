"""The multiply-adds of a layer whose results share no cell but along an axis, such as depthwise.

    out[line, i]  (+)=  sum over windows, k of  x[line + window + i * a + k * b] * y[window + k]

`tile` would load a cell for every product. Here a window of y stays in registers, and each cell of
x is loaded once for all the sums that want it. In a forward pass i counts results and k taps; in a
weight gradient they change places.
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.ahead import OVERRUN
from convgrad.cpu.runtime.driver import FRAME, REF_WORDS, resolve
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop, switch, when
from convgrad.jit.machine import add_product_now, prefetch, vector
from convgrad.jit.record import Record
from convgrad.jit.values import I64, Pointer, Type, Value, Variable, minimum, select

SLIDE = Record(
    f"x:{REF_WORDS} y:{REF_WORDS} out:{REF_WORDS} pitches:3 starts* tiles height runs "
    "windows:3 singles:3 outer:4 inner:4 adds biased channels lanes:2"
)
"""`pitches` are those of x, y and out along the axis. `starts` has the (x, out) offsets of each
tile's lines, and `height` picks one of the shape's. `windows` and `singles`, which are windows of
one, are each a table of (x, y) offsets, its length, and how much of it one run takes. The rest is
as for `tile`, but only a single run may have an epilogue."""


class Sliding(NamedTuple):
    """What is fixed when it is compiled."""

    scalar: Type
    lines: int
    heights: tuple[int, ...]
    window: int
    paces: tuple[int, int]  # a and b
    has_singles: bool
    y_vector: bool = True
    masked: bool = False
    epilogue: Epilogue = Epilogue()


def _along(start: Pointer, pitch: Value, count: int) -> list[Pointer]:
    cells = [start]
    while len(cells) < count:
        cells.append(cells[-1] + pitch)
    return cells


@kernel
def slide(arguments: Pointer, frame: Pointer, *, shape: Sliding) -> None:
    args, full, listed = SLIDE.read(arguments), vector(shape.scalar), FRAME.read(frame).ahead
    y_type, (a, b) = full if shape.y_vector else shape.scalar, shape.paces
    x_pitch, y_pitch, out_pitch = (args.pitches[k] for k in range(3))
    outer, inner = ([level[k] for k in range(4)] for level in (args.outer, args.inner))
    cursor, end = Variable(listed[0]), listed[1]

    def multiply(xs: list[Pointer], y: Pointer, sums: list[list[Variable]], window: int) -> None:
        height, users = len(sums[0]), defaultdict(list)
        count = min(len(xs) * height * window // 8, OVERRUN)
        with when(cursor < end):
            for k in range(count):
                prefetch(Pointer.at(Pointer.at(cursor)[k]))
            cursor.add(8 * count)
        factors = [full(cell.load(y_type)) for cell in _along(y, y_pitch, window)]
        for i, k in product(range(height), range(window)):
            users[i * a + k * b].append((i, k))
        lines = [_along(x, x_pitch, max(users) + 1) for x in xs]
        for place in sorted(users):
            for cells, totals in zip(lines, sums, strict=True):
                value = cells[place].load(full)
                for i, k in users[place]:
                    add_product_now(totals[i], value, factors[k])

    def one_tile(height: int, lines: Pointer, starts: list[Pointer]) -> None:
        x, y, out = starts
        xs = [x + lines[2 * r] for r in range(shape.lines)]
        sums = [[Variable(full(0)) for _ in range(height)] for _ in xs]
        for (first, stop), window in zip(spans, (shape.window, 1), strict=False):
            for entry in map(Pointer.at, loop(stop, first, 16)):
                multiply([x + entry[0] for x in xs], y + entry[1], sums, window)
        totals = [total for line in sums for total in line]
        cells = [
            c for r in range(len(xs)) for c in _along(out + lines[2 * r + 1], out_pitch, height)
        ]
        for total in totals if shape.masked else ():
            total.set(select(counts, total, 0))
        epilogue.finish(
            shape.epilogue,
            totals,
            lambda row: [full((y + args.channels + row * y_type.size).load(y_type))] * len(cells),
            lambda: [cell.load(full) for cell in cells],
            adds,
            biased,
        )
        for cell, total in zip(cells, totals, strict=True):
            cell.store(total)

    counts = ((I64(1) << args.lanes[1]) - (I64(1) << args.lanes[0])).as_lanes(full.lanes)
    adds, biased = args.adds.differs(0), args.biased.differs(0)
    bases = [resolve(ref, frame) for ref in (args.x, args.y, args.out)]
    for run in loop(args.runs):
        spans = [
            [table[0] + 16 * minimum((run + k) * table[2], table[1]) for k in (0, 1)]
            for table in [args.windows, args.singles][: 1 + shape.has_singles]
        ]
        for kind in switch(args.height, len(shape.heights)):
            for turn in loop(outer[0]):
                for number in loop(args.tiles):
                    lines = args.starts + number * (16 * shape.lines)
                    for i in loop(inner[0]):
                        steps = zip(bases, outer[1:], inner[1:], strict=True)
                        starts = [base + (turn * far + i * near) for base, far, near in steps]
                        one_tile(shape.heights[kind], lines, starts)
    listed[0] = cursor
