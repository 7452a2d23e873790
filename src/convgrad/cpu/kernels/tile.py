"""The multiply-add tile that does the arithmetic of every algorithm and pass.

    out[row, column]  (+)=  sum over d of  x[rows[row] + depth[d]] * y[d, column]

Addresses come from tables, so the tile knows nothing of images, taps or strides. In a forward pass
the rows are cells and the depth is (channel, tap); in a weight gradient they change places. Each of
x and y is either loaded as vectors or one number at a time and broadcast, which is what lets the
lanes run along channels, groups or the width.
"""

from typing import NamedTuple

from convgrad.cpu.kernels import epilogue
from convgrad.cpu.runtime.driver import REF_WORDS, resolve
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    BOOL,
    I32,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    minimum,
    select,
)

_UNROLL = 4

TILE = Record(
    f"x:{REF_WORDS} y:{REF_WORDS} out:{REF_WORDS} rows* tiles:2 depth* depth_count run runs "
    "outer:4 inner:4 y_column out_column adds biased channels lanes:2"
)
"""`rows` has (x, out) offsets, and runs on for one tile past the last, for prefetching. `tiles`
counts the tiles of each height. The depth is summed in `runs` of `run` products, and each is added
to the one before in memory; so is the first if it `adds`. `outer` and `inner` repeat the work
outside and inside the loop over rows, as (count, step of x, of y, of out). `channels` is how far
from a packed y the epilogue's rows are.
"""


class Shape(NamedTuple):
    """What is fixed when a tile is compiled."""

    scalar: Type
    heights: tuple[int, ...]
    columns: int
    x_vector: bool
    y_vector: bool
    y_packed: bool = True  # y's rows follow each other; else `depth` has (x, y) offset pairs
    masked: bool = False  # only the lanes in range(*lanes) count
    epilogue: Epilogue = (
        Epilogue()
    )  # but for the bias and the residual, which need no code of their own


class _Run(NamedTuple):
    first: Value
    end: Value


def _multiply(
    args: Fields, shape: Shape, run: _Run, xs: list[Pointer], y: Pointer, sums: list[list[Variable]]
) -> None:
    full = vector(shape.scalar)
    x_type, y_type = (full if wide else shape.scalar for wide in (shape.x_vector, shape.y_vector))
    adjacent = shape.y_packed or not shape.x_vector
    ys = [y + j * (y_type.size if adjacent else args.y_column) for j in range(shape.columns)]
    depth = args.depth

    def step(d: Value) -> None:
        if shape.y_packed:
            x_at, y_at = depth[d], d * (shape.columns * y_type.size)
        else:
            x_at, y_at = depth[2 * d], depth[2 * d + 1]
        factors = [full((column + y_at).load(y_type)) for column in ys]
        for x, row in zip(xs, sums, strict=True):
            value = full((x + x_at).load(x_type))
            for factor, total in zip(factors, row, strict=True):
                total.add(value * factor)

    # Unrolling spares the instructions that count when another thread shares the core.
    unrolled = run.first if shape.x_vector else run.first + ((run.end - run.first) & -_UNROLL)
    for d in () if shape.x_vector else loop(unrolled, start=run.first, step=_UNROLL):
        for k in range(_UNROLL):
            step(d + k)
    for d in loop(run.end, start=unrolled):
        step(d)


def _finish(
    args: Fields,
    shape: Shape,
    run: _Run,
    y: Pointer,
    outs: list[Pointer],
    sums: list[list[Variable]],
) -> None:
    full = vector(shape.scalar)
    step = args.out_column if shape.x_vector else full.size
    cells = [
        (out + j * step, j, total)
        for out, row in zip(outs, sums, strict=True)
        for j, total in enumerate(row)
    ]
    if shape.masked:
        lane = concatenate([I32(i) for i in range(full.lanes)])
        counts = (lane >= args.lanes[0].to(I32)) & (lane < args.lanes[1].to(I32))
        for _, _, total in cells:
            total.set(select(counts, total, 0))
    kind, first = full if shape.y_vector else shape.scalar, run.first.equals(0)

    def channels(row: int) -> list[Value]:
        start = y + args.channels + row * shape.columns * kind.size
        values = [full((start + j * kind.size).load(kind)) for j in range(shape.columns)]
        return [values[j] for _, j, _ in cells]

    # All loads come before any store, so a table may repeat its last row to fill a tile.
    epilogue.finish(
        shape.epilogue,
        [total for _, _, total in cells],
        channels,
        lambda: [cell.load(full) for cell, _, _ in cells],
        adds=~first | args.adds.differs(0),
        biased=first & args.biased.differs(0) if shape.y_packed else BOOL(0),
        complete=run.end.equals(args.depth_count),
    )
    for cell, _, total in cells:
        cell.store(total)


@kernel
def tile(arguments: Pointer, frame: Pointer, *, shape: Shape) -> None:
    args = TILE.read(arguments)
    full = vector(shape.scalar)

    def stepped(bases: list[Pointer], level: Pointer, i: Value) -> list[Pointer]:
        return [base + i * level[1 + k] for k, base in enumerate(bases)]

    def one_tile(
        run: _Run, height: int, rows: Pointer, x: Pointer, y: Pointer, out: Pointer
    ) -> None:
        for i in range(height):
            if not shape.x_vector:
                prefetch(out + rows[2 * i + 1] + (shape.columns * full.size - 1))
            elif shape.y_vector and shape.y_packed:  # too brief to wait for its own
                prefetch(out + rows[2 * (i + height) + 1])
        sums = [[Variable(full(0)) for _ in range(shape.columns)] for _ in range(height)]
        _multiply(args, shape, run, [x + rows[2 * i] for i in range(height)], y, sums)
        _finish(args, shape, run, y, [out + rows[2 * i + 1] for i in range(height)], sums)

    bases = [resolve(ref, frame) for ref in (args.x, args.y, args.out)]
    for number in loop(args.runs):
        run = _Run(number * args.run, minimum((number + 1) * args.run, args.depth_count))
        for outer in loop(args.outer[0]):
            starts, row = stepped(bases, args.outer, outer), Variable(0)
            for kind, height in enumerate(shape.heights):
                for _ in loop(args.tiles[kind]):
                    for inner in loop(args.inner[0]):
                        one_tile(
                            run, height, args.rows + row * 16, *stepped(starts, args.inner, inner)
                        )
                    row.add(height)
