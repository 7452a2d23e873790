"""Running a tile over a box without the products that would meet zero padding.

Along an axis, position i and tap k meet at cell `origin + i * a + k * b`. One of the two is *cut*
into runs in which the same range of the other is *kept* inside the array. Each choice of a run for
every axis is a *region*, for which the tile's two tables are written here.
"""

from collections.abc import Iterator

from convgrad.cpu.kernels.tile import MOST_ROWS, TILE
from convgrad.cpu.runtime.driver import BOX_AXES, FIRST_BOX_AXIS, FRAME, REF_WORDS, resolve
from convgrad.cpu.runtime.sizes import Size
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, repeat, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Value, Variable, select, stack

AXES = BOX_AXES + 1
"""A box's axes and the channels, in the order of the tables."""
_PAIR = I64.times(2)
_SPARE = 2 * MOST_ROWS  # to fill the last tile, and for the one that it looks ahead to

AXIS = Record("tables:2 counts:2 steps:2 origin box_step index size")
"""The first of each two is for what is cut. A table has a pair of offsets for each index."""
CLIP = Record(
    f"arguments:{TILE.words} tile axes:{AXES * AXIS.words} rooms:{2 * REF_WORDS} rows_side "
    "covers* tall most_run fewest_runs"
)
"""The tile's `arguments` lack the tables, which go into the two `rooms`. Its rows are what is cut,
or if `rows_side` is 1 what is kept. `covers` has the tiles of each height for up to twice `tall`
rows."""


def room_for(entries: Size) -> Size:
    return _PAIR.size * (entries + _SPARE)


def _runs(axis: Fields, frame: Pointer, ranges: Pointer) -> Iterator[None]:
    """Leave (first, stop) of each run in `ranges`, and then the same for what it keeps."""
    start = axis.origin + axis.box_step * FRAME.read(frame).index[FIRST_BOX_AXIS + axis.index]
    count, a, b, size = axis.counts[0], axis.steps[0], axis.steps[1], axis.size
    i, low, high = Variable(0), Variable(axis.counts[1]), Variable(axis.counts[1])

    def falls(bound: Variable, edge: Value | int) -> Value:
        """Cells rise with i, so the bounds only fall."""
        cell: Value = start + i * a + (bound - 1) * b
        return (bound > 0) & (cell >= edge)

    for _ in repeat(lambda: i < count):
        for bound, edge in ((low, 0), (high, size)):
            for _ in repeat(lambda: falls(bound, edge)):  # noqa: B023
                bound.add(-1)
        ranges[0], ranges[2], ranges[3] = i, low, high
        for _ in repeat(lambda: (i < count) & ~(falls(low, 0) | falls(high, size))):
            i.add(1)
        ranges[1] = i
        yield


def _tabulate(axes: Pointer, ranges: Pointer, side: Value, room: Pointer) -> Value:
    """Write every sum of one entry from each axis's range, and return how many there are."""
    length = Variable(1)
    for a in loop(AXES):  # were one empty, the others' entries could outgrow the room
        first, stop = (ranges[4 * a + 2 * side + k] for k in (0, 1))
        length.set(select(stop > first, length, 0))
    room.store(_PAIR(0))
    for back in loop(AXES):
        a = AXES - 1 - back
        entries = Pointer.at(AXIS.read(axes + a * (8 * AXIS.words)).tables[side])
        first, stop = (ranges[4 * a + 2 * side + k] for k in (0, 1))
        for step in loop(stop - first):  # backwards, as the first copy overwrites the original
            j = stop - 1 - step
            entry, copy = (entries + 16 * j).load(_PAIR), room + 16 * (j - first) * length
            for at in loop(16 * length, step=16):
                (copy + at).store((room + at).load(_PAIR) + entry)
        length.set(length * (stop - first))
    return length.get()


@kernel
def clip(arguments: Pointer, frame: Pointer) -> None:
    args, own, ranges = CLIP.read(arguments), stack(I64, TILE.words), stack(I64, 4 * AXES)
    for word in loop(TILE.words):
        own[word] = args.arguments[word]
    rows, depth = (resolve(args.rooms + 8 * REF_WORDS * k, frame) for k in (0, 1))

    def region() -> None:
        count = _tabulate(args.axes, ranges, args.rows_side, rows)
        length = _tabulate(args.axes, ranges, 1 - args.rows_side, depth)
        tall, talls, runs, run = args.tall, Variable(0), Variable(1), Variable(length)
        with when(count >= 2 * tall):
            talls.set(count // tall - 1)
        with when(length > args.most_run):
            runs.set((length + args.most_run - 1) // args.most_run)
            run.set((length + runs - 1) // runs)
        with when(count > 0):
            for spare in loop(_SPARE):
                (rows + 16 * (count + spare)).store((rows + 16 * (count - 1)).load(_PAIR))
            cover, tiles = args.covers + 16 * (count - talls * tall), TILE.read(own).tiles
            tiles[0], tiles[1] = cover[0] + talls, cover[1]
            TILE.write(own, rows=rows.address, depth=depth.address, depth_count=length, run=run)
            TILE.write(own, runs=select(length > 0, runs, args.fewest_runs))
            call(args.tile, own, frame)

    def descend(a: int) -> None:
        for _ in _runs(AXIS.read(args.axes + 8 * AXIS.words * a), frame, ranges + 32 * a):
            descend(a + 1) if a + 1 < AXES else region()

    descend(0)
