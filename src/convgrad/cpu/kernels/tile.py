"""The multiply-add tile that does the arithmetic of every algorithm and pass.

    out[row, column]  (+)=  sum over d of  x[rows[row] + depth[d]] * y[d, column]

Addresses come from tables, so the tile knows nothing of images, taps or strides. In a forward pass
the rows are cells and the depth is (channel, tap); in a weight gradient they change places. Each of
x and y is either loaded as vectors or one number at a time and broadcast, which is what lets the
lanes run along channels, groups or the width.
"""

from __future__ import annotations

from typing import NamedTuple

from convgrad.cpu.kernels.driver import REF_WORDS, resolve
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I32, I64, Pointer, Type, Value, Variable, concatenate, select

STORE, ADD, ADD_BIAS = range(3)
_UNROLL = 4

TILE = Record(
    f"x:{REF_WORDS} y:{REF_WORDS} out:{REF_WORDS} rows* out_rows* tiles:2 depth* depth_count "
    "outer:4 inner:4 y_column out_column ending bias lanes:2"
)
"""`tiles` counts the tiles of each height. `outer` and `inner` repeat the work outside and inside
the loop over rows, as (count, step of x, of y, of out). `bias` is how far from y a row to add is.
`out_rows` runs on for one tile past the last, for prefetching.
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


def _multiply(
    args: Fields, shape: Shape, xs: list[Pointer], y: Pointer, sums: list[list[Variable]]
) -> None:
    full = vector(shape.scalar)
    x_type, y_type = (full if wide else shape.scalar for wide in (shape.x_vector, shape.y_vector))
    adjacent = shape.y_packed or not shape.x_vector
    ys = [y + j * (y_type.size if adjacent else args.y_column) for j in range(shape.columns)]
    depth = args.depth
    count = args.depth_count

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
    unrolled = I64(0) if shape.x_vector else count & -_UNROLL
    for d in () if shape.x_vector else loop(unrolled, step=_UNROLL):
        for k in range(_UNROLL):
            step(d + k)
    for d in loop(count, start=unrolled):
        step(d)


def _finish(
    args: Fields, shape: Shape, y: Pointer, outs: list[Pointer], sums: list[list[Variable]]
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
    # All loads come before any store, so a table may repeat its last row to fill a tile.
    with when(args.ending.equals(ADD)):
        for cell, _, total in cells:
            total.add(cell.load(full))
    if shape.y_packed:
        with when(args.ending.equals(ADD_BIAS)):
            kind = full if shape.y_vector else shape.scalar
            bias = [(y + args.bias + j * kind.size).load(kind) for j in range(shape.columns)]
            for _, j, total in cells:
                total.add(bias[j])
    for cell, _, total in cells:
        cell.store(total)


@kernel
def tile(arguments: Pointer, frame: Pointer, *, shape: Shape) -> None:
    args = TILE.read(arguments)
    full = vector(shape.scalar)

    def stepped(bases: list[Pointer], level: Pointer, i: Value) -> list[Pointer]:
        return [base + i * level[1 + k] for k, base in enumerate(bases)]

    bases = [resolve(ref, frame) for ref in (args.x, args.y, args.out)]
    for outer in loop(args.outer[0]):
        starts = stepped(bases, args.outer, outer)
        row = Variable(0)
        for kind, height in enumerate(shape.heights):
            for _ in loop(args.tiles[kind]):
                for inner in loop(args.inner[0]):
                    x, y, out = stepped(starts, args.inner, inner)
                    rows, out_rows = args.rows + row * 8, args.out_rows + row * 8
                    for i in range(height):
                        if not shape.x_vector:
                            prefetch(out + out_rows[i] + (shape.columns * full.size - 1))
                        elif shape.y_vector and shape.y_packed:  # too brief to wait for its own
                            prefetch(out + out_rows[i + height])
                    sums = [
                        [Variable(full(0)) for _ in range(shape.columns)] for _ in range(height)
                    ]
                    _multiply(args, shape, [x + rows[i] for i in range(height)], y, sums)
                    _finish(args, shape, y, [out + out_rows[i] for i in range(height)], sums)
                row.add(height)
