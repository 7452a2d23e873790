"""The multiply-add tile that does the arithmetic of every algorithm and pass.

    out[row, column]  (+)=  sum over d of  x[rows[row] + depth[d]] * y[d, column]

Addresses come from tables, so the tile knows nothing of images, taps or strides. In a forward pass
the rows are cells and the depth is (channel, tap); in a weight gradient they change places. Each of
x and y is either loaded as vectors or one number at a time and broadcast, which is what lets the
lanes run along channels, groups or the width.

With one column, each product would have a broadcast of its own. So x can be taken as *twins*: two
adjacent numbers that fill a vector together, and meet two vectors in which y's lanes are zipped.
"""

from collections.abc import Callable
from typing import NamedTuple

from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.ahead import OVERRUN
from convgrad.cpu.runtime.driver import FRAME, REF_WORDS, resolve
from convgrad.cpu.runtime.memory import LINE
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import add_product_now, claim, prefetch, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    BOOL,
    I32,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
    shuffle,
    unzipped,
    zipped,
)

MOST_ROWS = 9  # each row takes a general register for its address
_UNROLL = 4
_ENTRY = 8 // _UNROLL  # the bytes of the list of lines that go with one product
MOST_FETCHING = _UNROLL * OVERRUN
"""The products in a run, as far as the list of lines is concerned."""

TILE = Record(
    f"x:{REF_WORDS} y:{REF_WORDS} out:{REF_WORDS} rows* tiles:2 depth* depth_count run runs "
    "outer:4 inner:4 y_column out_column adds addend:2 biased channels lanes:2 beyond"
)
"""`rows` has (x, out) offsets, and runs on for one tile past the last, for prefetching. `tiles`
counts the tiles of each height. The depth is summed in `runs` of `run` products, and each is added
to the one before in memory; so is the first if it `adds`. That one can instead be added to an
`addend` laid out like `out`, given by its slot and by how much greater its offset is. `outer` and
`inner` repeat the work outside and inside the loop over rows, as (count, step of x, of y, of out).
`channels` is how far from a packed y the epilogue's rows are, and `beyond` how far the y that
is likely to be wanted next.
"""


class Shape(NamedTuple):
    """What is fixed when a tile is compiled."""

    scalar: Type
    heights: tuple[int, ...]
    columns: int
    x_vector: bool
    y_vector: bool
    y_packed: bool = True  # y's rows follow each other; else `depth` has (x, y) offset pairs
    y_listed: bool = False  # it has such pairs even so, as some of the rows are left out
    streams: bool = False  # y comes from far away, so each `outer` turn fetches the next one's
    passes: bool = False  # it is soon done with, and should not fill the last cache
    awaits: bool = False  # `out` and the addend are in arrays, so each tile asks for its cells
    spare: int = 0  # further columns of a packed y, which are left out
    masked: bool = False  # only the lanes in range(*lanes) count
    twins: bool = False  # two of the depth if y is packed, and else two rows for each in `rows`
    epilogue: Epilogue = Epilogue()  # without the bias and the residual, which are arguments

    @property
    def sums(self) -> int:
        """The registers that each row takes."""
        return 2 if self.twins else self.columns

    @property
    def fetches(self) -> bool:
        """Whether it has slots for loads to spare, in which to work through the frame's list."""
        return not self.x_vector or self.columns > 1


class _Run:
    """One run of the depth. What its tiles need is worked out once, as a tile may be brief."""

    def __init__(self, args: Fields, shape: Shape, number: Value, apart: Value) -> None:
        self.shape, self.full = shape, vector(shape.scalar)
        self.x_type, self.y_type = (
            self.full if wide else shape.scalar for wide in (shape.x_vector, shape.y_vector)
        )
        self.pace = 2 if shape.twins and shape.y_packed else 1
        run = (args.run + (self.pace - 1)) & -self.pace
        first = number * run
        self.count = minimum(run, args.depth_count - first)
        self.unrolled = self.count & -_UNROLL
        self.in_turn = shape.y_packed and not shape.y_listed
        self.depth = args.depth + first * (8 if self.in_turn else 16)
        self.row_bytes = (shape.columns + shape.spare) * self.y_type.size
        self.skip = first * (self.row_bytes * self.in_turn)
        # The tiles of a turn share the fetching evenly. There are hints enough for two to do it.
        self.hints = -(-self.row_bytes * _UNROLL // (2 * LINE)) * shape.streams
        in_all = maximum(args.tiles[0] + args.tiles[1], 2) * max(self.hints, 1)
        self.gap = (in_all + (self.row_bytes * _UNROLL - 1)) // in_all if shape.streams else 0
        self.channels = args.channels - self.skip
        adjacent = shape.y_packed or not shape.x_vector
        self.y_column = self.y_type.size if adjacent else args.y_column
        self.out_column = args.out_column if shape.x_vector else self.full.size
        self.adds = (first | args.adds).differs(0)
        self.apart = select(first.equals(0), apart, 0)
        self.biased = first.equals(0) & args.biased.differs(0) if shape.y_packed else BOOL(0)
        self.complete = (first + self.count).equals(args.depth_count)
        lane = concatenate([I32(i) for i in range(self.full.lanes)])
        self.counts = (lane >= args.lanes[0].to(I32)) & (lane < args.lanes[1].to(I32))

    def fetch(self, outs: list[Pointer]) -> None:
        """Ask for the cells that `finish` will want."""
        size = self.shape.columns * self.full.size
        lines = [out + line for out in outs for line in range(0, size, LINE)]
        for line in lines:
            claim(line)
        with when(self.apart.differs(0)):
            for line in lines:
                prefetch(line + self.apart)

    def _of_x(self, cell: Pointer) -> Value:
        if not self.shape.twins:
            return self.full(cell.load(self.x_type))
        twins = cell.load(self.shape.scalar.times(2))
        return shuffle(twins, twins, [0, 1] * (self.full.lanes // 2))

    def multiply(
        self, xs: list[Pointer], y: Pointer, ahead: tuple[Variable, Value] | None, far: Value
    ) -> list[list[Variable]]:
        """If y streams, this tile's share of the next one begins `far` from this one."""
        shape, full, depth = self.shape, self.full, self.depth
        sums = [[Variable(full(0)) for _ in range(shape.sums)] for _ in xs]
        ys = [y + j * self.y_column for j in range(shape.columns)]

        def step(d: Value) -> None:
            if self.in_turn:
                x_at, y_at = depth[d], d * self.row_bytes
            else:
                x_at, y_at = depth[2 * d], depth[2 * d + 1]
            factors = [full((column + y_at).load(self.y_type)) for column in ys]
            if shape.twins:
                second = (y + y_at + self.row_bytes).load(full) if shape.y_packed else factors[0]
                factors = zipped(factors[0], second)
            for x, row in zip(xs, sums, strict=True):
                value = self._of_x(x + x_at)
                for factor, total in zip(factors, row, strict=True):
                    add_product_now(total, value, factor)

        def unrolled(hint: Callable[[Value], None]) -> None:
            for d in loop(self.unrolled, done.get(), _UNROLL):
                hint(d)
                for k in range(_UNROLL):
                    for _ in range((self.hints + k) // _UNROLL):
                        prefetch(Pointer.at(coming), shape.passes)
                        coming.add(self.gap)
                    if k % self.pace == 0:
                        step(d + k)
            done.set(self.unrolled)

        done, coming = Variable(0), Variable((y + far).address)
        if ahead:  # slots for loads are scarce, so a tile with nothing to fetch has its own loop
            cursor, end = ahead
            with when(cursor < end):
                unrolled(lambda d: prefetch(Pointer.at((Pointer.at(cursor) + d * _ENTRY)[0])))
                cursor.add(self.unrolled * _ENTRY)
        if not shape.x_vector:  # it spares instructions, which count when threads share a core
            unrolled(lambda d: None)
        for d in loop(self.count, done.get(), self.pace):
            step(d)
        for row in sums if shape.twins else ():
            first, second = unzipped(*(total.get() for total in row))
            row[:] = map(Variable, [first + second] if shape.y_packed else [first, second])
        return sums

    def finish(self, y: Pointer, outs: list[Pointer], sums: list[list[Variable]]) -> None:
        shape, full = self.shape, self.full
        cells = [
            (out + j * self.out_column, j, total)
            for out, row in zip(outs, sums, strict=True)
            for j, total in enumerate(row)
        ]
        for _, _, total in cells if shape.masked else ():
            total.set(select(self.counts, total, 0))

        def channels(row: int) -> list[Value]:
            start, kind = y + self.channels + row * self.row_bytes, self.y_type
            values = [full((start + j * kind.size).load(kind)) for j in range(len(sums[0]))]
            return [values[j] for _, j, _ in cells]

        def addends() -> list[Pointer]:
            return [cell + self.apart if shape.y_packed else cell for cell, _, _ in cells]

        # All loads come before any store, so a table may repeat its last row to fill a tile.
        epilogue.finish(
            shape.epilogue,
            [total for _, _, total in cells],
            channels,
            lambda: [cell.load(full) for cell in addends()],
            self.adds,
            self.biased,
            self.complete,
        )
        for cell, _, total in cells:
            cell.store(total)


def addend_distance(args: Fields, frame: Pointer) -> Value:
    buffers, slot = FRAME.read(frame).buffers, args.addend[0]
    return select(slot > 0, buffers[slot] - buffers[args.out[0]] + args.addend[1], 0)


@kernel
def tile(arguments: Pointer, frame: Pointer, *, shape: Shape) -> None:
    args = TILE.read(arguments)
    outer, inner = ([level[k] for k in range(4)] for level in (args.outer, args.inner))

    listed = FRAME.read(frame).ahead
    ahead = Variable(listed[0]), listed[1]

    def row_of_tiles(
        run: _Run, height: int, rows: Pointer, starts: list[Pointer], far: Value
    ) -> None:
        xs = [Variable((starts[0] + rows[2 * i]).address) for i in range(height)]
        y, out = (Variable(start.address) for start in starts[1:])
        for _ in loop(inner[0]):
            if shape.y_vector and shape.y_packed and not shape.fetches:  # too brief to wait
                for i in range(height):
                    claim(Pointer.at(out) + rows[2 * (i + height) + 1])
            if shape.awaits:
                run.fetch([Pointer.at(out) + rows[2 * i + 1] for i in range(height)])
            fetches = shape.fetches and height == shape.heights[0]
            sums = run.multiply(
                list(map(Pointer.at, xs)), Pointer.at(y), ahead if fetches else None, far
            )
            outs = [Pointer.at(out) + rows[2 * i + 1] for i in range(height)]
            run.finish(Pointer.at(y), outs, sums)
            for x in xs:
                x.add(inner[1])
            y.add(inner[2])
            out.add(inner[3])

    x, y, out = (resolve(ref, frame) for ref in (args.x, args.y, args.out))
    apart = addend_distance(args, frame)
    for number in loop(args.runs):
        run = _Run(args, shape, number, apart)
        after = select(run.complete, args.beyond - run.skip, run.count * run.row_bytes)
        for turn in loop(outer[0]):
            starts = [
                base + turn * step
                for base, step in zip((x, y + run.skip, out), outer[1:], strict=True)
            ]
            rows = Variable(args.rows.address)
            far = Variable(select(turn + 1 < outer[0], outer[2], after - turn * outer[2]))
            for kind, height in enumerate(shape.heights):
                for _ in loop(args.tiles[kind]):
                    row_of_tiles(run, height, Pointer.at(rows), starts, far)
                    far.add(run.unrolled // _UNROLL * run.hints * run.gap)
                    rows.add(16 * height)
    listed[0] = ahead[0]
