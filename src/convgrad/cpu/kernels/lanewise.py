"""The multiply-adds of a depthwise layer whose channels lie side by side.

    out[rows[row] + c]  (+)=  sum over d of  x[rows[row] + depth[d] + c] * y[depth[d] + c]

It takes the arguments of `tile`, whose `inner` repeat counts vectors of channels c. A tile is a few
cells by several of those, so it stays full on the few cells of a border, and it reads whole cache
lines in the order in which they lie. The last vector has only `lanes[1]` channels.
"""

from collections.abc import Iterator

from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.tile import TILE, Shape, addend_distance
from convgrad.cpu.runtime.driver import resolve
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import add_product_now, vector
from convgrad.jit.values import I64, Pointer, Value, Variable, minimum, select

HEIGHTS, WIDTH = (3, 1), 4


@kernel
def lanewise(arguments: Pointer, frame: Pointer, *, shape: Shape) -> None:
    args, full, applies = TILE.read(arguments), vector(shape.scalar), shape.y_packed
    x, y, out = (resolve(ref, frame) for ref in (args.x, args.y, args.out))
    # The weight's side is in panels, each a vector wide, and the other two are the data's.
    y_step, out_step = (args.inner[2], full.size) if applies else (full.size, args.inner[3])
    units, last_lanes, depth = args.inner[0], args.lanes[1], args.depth
    wide = (units - select(last_lanes < full.lanes, 1, 0)) & -WIDTH
    distance = addend_distance(args, frame)

    def block(rows: Pointer, height: int, unit: Value, width: int, mask: Value | None) -> None:
        y_mask, out_mask = (None, mask) if applies else (mask, None)
        xs = [x + (rows[2 * r] + unit * full.size) for r in range(height)]
        ys = [y + (unit + j) * y_step for j in range(width)]
        sums = [[Variable(full(0)) for _ in ys] for _ in xs]
        for entry in map(Pointer.at, loop(stop, first, 16)):
            x_at, y_at = entry[0], entry[1]
            for j, column in enumerate(ys):
                factor = (column + y_at).load(full, y_mask)
                for cell, row in zip(xs, sums, strict=True):
                    add_product_now(row[j], (cell + x_at + j * full.size).load(full, mask), factor)
        totals = [total for row in sums for total in row]
        starts = [out + (rows[2 * r + 1] + unit * out_step) for r in range(height)]
        cells = [start + j * out_step for start in starts for j in range(width)]
        epilogue.finish(
            shape.epilogue,
            totals,
            lambda row: (
                [(each + (args.channels + row * full.size)).load(full) for each in ys] * height
            ),
            lambda: [(cell + apart).load(full, out_mask) for cell in cells],
            adds,
            biased,
            complete,
        )
        if out_mask is None:
            for cell, total in zip(cells, totals, strict=True):
                cell.store(total)
            return
        # A masked store is slow on some processors, even with every lane in it.
        is_short = out_mask.bits() < (1 << full.lanes) - 1
        for condition, each in ((is_short, out_mask), (~is_short, None)):
            with when(condition):
                for cell, total in zip(cells, totals, strict=True):
                    cell.store(total, each)

    def tiles() -> Iterator[tuple[Pointer, int]]:
        rows = Variable(args.rows.address)
        for kind, height in enumerate(HEIGHTS):
            for _ in loop(args.tiles[kind]):
                yield Pointer.at(rows), height
                rows.add(16 * height)

    def strips() -> Iterator[tuple[Value, int, Value | None]]:
        for unit in loop(wide, step=WIDTH):
            yield unit, WIDTH, None
        for unit in loop(units, start=wide):
            lanes = select(unit + 1 < units, full.lanes, last_lanes)
            yield unit, 1, ((I64(1) << lanes) - 1).as_lanes(full.lanes)

    for number in loop(args.runs):
        done = minimum((number + 1) * args.run, args.depth_count)
        first, stop = (depth.address + 16 * n for n in (number * args.run, done))
        adds, complete = (number | args.adds).differs(0), done.equals(args.depth_count)
        biased, apart = number.equals(0) & args.biased.differs(0), select(number > 0, 0, distance)
        # Results go out in the order in which they lie. A gradient's taps share a strip's cells.
        if applies:
            for rows, height in tiles():
                for strip in strips():
                    block(rows, height, *strip)
        else:
            for strip in strips():
                for rows, height in tiles():
                    block(rows, height, *strip)
