"""The kernel that multiplies entries, for all three passes.

The *other* side is the data across the convolution from the entries. For each entry and tap, with
vectors along the other side's channels:

    apply       other[cell, :]           += value * table[channel, tap, :]
    correlate   table[channel, tap, :]   += value * other[cell, :]

The other side is cut into *bands* of rows and *blocks* of channels. A chunk has one block and a
run of bands, and nothing that it writes is shared.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, INDICES, REF_WORDS, resolve
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.sparse import sorting
from convgrad.cpu.sparse.links import Extent, Link, inputs_of, outputs_of
from convgrad.cpu.sparse.sorting import AXES, SORTED, given, within
from convgrad.cpu.sparse.vectors import add, clear, exchange, pieces
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Type, Value, Variable, concatenate, minimum, select

SHAPE = Record(
    f"first bands band_rows strides:{AXES} tile_strides:{AXES} lengths:{AXES} sizes:{AXES} "
    f"befores:{AXES} padded:{AXES} row_cells tile_bytes longest_sum"
)
PRODUCTS = Record(
    f"shape:{SHAPE.words} sources* table:{REF_WORDS} table_bytes tile:{REF_WORDS} aside:{REF_WORDS}"
)
"""`sources` has, for each band, the first and the end row of the entries that may reach it.

A long running sum would lose accuracy, so now and then it is moved `aside`. That buffer's first
line holds how many entries the sum has, and how many times it was moved.
"""


class Form(NamedTuple):
    """All that is fixed when the kernel is compiled.

    `access` says how the other side is reached: "vectors" and "scalars" work in place, with its
    channels adjacent or not; "packed" transposes a band to or from scratch; "entries" writes the
    band into scratch from a second sparse operand.
    """

    real: Type
    links: tuple[Link, ...]
    from_input: bool
    correlate: bool
    access: str
    groups: int
    channels: int  # of the entries, in a group
    width: int  # of the other side, in a group and block


def _multiply(form: Form, value: Value, row: Pointer, cell: Pointer, step: Value) -> None:
    real = form.real
    for lane, kind in pieces(form.width, real):
        weights = row + lane * real.size
        if form.access == "scalars":
            places = [cell + (lane + n) * step for n in range(kind.lanes)]
            data = concatenate([place.load(real) for place in places])
        else:
            places = [cell + lane * real.size]
            data = places[0].load(kind)
        if form.correlate:
            weights.store(weights.load(kind) + data * value)
        else:
            total = data + weights.load(kind) * value
            for n, place in enumerate(places):
                place.store(total[n] if len(places) > 1 else total)


def _meet(
    form: Form,
    at: Sequence[Value],
    extents: Sequence[Extent],
    limits: Sequence[tuple[Value, Value]],
    strides: Sequence[Value],
    row: Pointer,
    cell: Pointer,
    axis: int = 0,
) -> Iterator[tuple[Pointer, Pointer]]:
    """The table's row and the other side's cell for each product of an entry at `at`."""
    if axis == len(at):
        yield row, cell
        return
    tap_bytes = prod(link.taps for link in form.links[axis + 1 :]) * form.width * form.real.size
    across = outputs_of if form.from_input else inputs_of
    for tap, index in across(form.links[axis], at[axis], extents[axis]):
        with when(within(index, *limits[axis])):
            moved = row + tap * tap_bytes, cell + index * strides[axis]
            yield from _meet(form, at, extents, limits, strides, *moved, axis + 1)


def _start_from_bias(form: Form, bias: Pointer, start: Pointer, pitch: Value, cells: Value) -> None:
    for cell in loop(cells):
        for lane, kind in pieces(form.groups * form.width, form.real):
            offset = lane * form.real.size
            (start + cell * pitch + offset).store((bias + offset).load(kind))


def _write_entries(
    form: Form,
    job: Fields,
    table: Fields,
    example: Value,
    rows: tuple[Value, Value],
    tile: Pointer,
    first: Value,
    erase: bool,
) -> None:
    """Write the second sparse operand's channels from `first` on into the tile, or erase them."""
    real = form.real
    strides = [job.tile_strides[axis] for axis in range(1, len(form.links) + 2)]
    origin = tile + first * -real.size
    for channel, cell, value in sorting.cells(table, example, rows, origin, strides, real):
        with when(within(channel, first, first + form.groups * form.width)):
            cell.store(real(0) if erase else cell.load(real) + value)


@kernel
def begin(arguments: Pointer, frame: Pointer, *, real: Type, clears: bool) -> None:
    """Start a chunk's share of a weight gradient, or go on with it. It `clears` the tile too."""
    buffers, again = PRODUCTS.read(arguments), FRAME.read(frame).again.equals(1)
    job, state = SHAPE.read(buffers.shape), resolve(buffers.aside, frame)
    state[0], state[1] = select(again, job.longest_sum, 0), 0
    with when(~again):
        clear(resolve(buffers.table, frame), buffers.table_bytes, real)
        if clears:
            clear(resolve(buffers.tile, frame), job.tile_bytes, real)


@kernel
def end(arguments: Pointer, frame: Pointer, *, real: Type) -> None:
    buffers = PRODUCTS.read(arguments)
    state = resolve(buffers.aside, frame)
    with when(state[1] > 0):
        add(resolve(buffers.table, frame), state + LINE, buffers.table_bytes, real)


@kernel
def products(arguments: Pointer, frame: Pointer, *, form: Form) -> None:
    """One band of one block."""
    buffers, index = PRODUCTS.read(arguments), FRAME.read(frame).index
    job, entries, other = SHAPE.read(buffers.shape), SORTED.read(given(frame, 0)), given(frame, 1)
    real, rank, channels = form.real, len(form.links), form.groups * form.width
    in_place, first_channel = form.access in ("vectors", "scalars"), index[GROUP_BLOCK] * form.width
    own = job.strides if in_place else job.tile_strides
    step, *strides = (own[axis] for axis in range(1, rank + 2))
    local, band = index[INDICES - 1] // job.bands, index[INDICES - 1] % job.bands
    example, low = job.first + local, band * job.band_rows
    rows = low, minimum(low + job.band_rows, job.lengths[0])
    cells = (rows[1] - low) * job.row_cells
    run = sorting.span(entries, example, buffers.sources[2 * band], buffers.sources[2 * band + 1])
    home = other + (local * job.strides[0] + first_channel * job.strides[1] + low * job.strides[2])
    tile = home if in_place else resolve(buffers.tile, frame)
    if not form.correlate and form.access != "scalars":
        bias = given(frame, 3) + first_channel * real.size
        _start_from_bias(form, bias, tile, strides[-1], cells)
    with when(run[0] > run[1]):
        second = form, job, SORTED.read(other), example, rows, tile, first_channel
        if form.access == "entries":
            _write_entries(*second, erase=False)
        elif form.access == "packed" and form.correlate:
            exchange(home, job.strides[1], tile, cells, real, channels, inward=True)
        extents = [Extent(job.sizes[a], job.befores[a], job.padded[a]) for a in range(rank)]
        limits = [rows, *((I64(0), job.lengths[axis]) for axis in range(1, rank))]
        channel_bytes = prod(link.taps for link in form.links) * form.width * real.size
        table, state = resolve(buffers.table, frame), resolve(buffers.aside, frame)
        origin, summed, longest = tile + (0 - low * strides[0]), Variable(state[0]), job.longest_sum
        for (channel, *at), value in sorting.read(entries, run, real, rank):
            corner = origin
            if form.groups > 1:
                corner += channel // form.channels * form.width * step
            start = table + channel * channel_bytes
            for row, cell in _meet(form, at, extents, limits, strides, start, corner):
                _multiply(form, value, row, cell, step)
            if form.correlate:
                summed.add(1)
                with when(summed >= longest):
                    with when(state[1].equals(0)):
                        clear(state + LINE, buffers.table_bytes, real)
                    add(state + LINE, table, buffers.table_bytes, real)
                    clear(table, buffers.table_bytes, real)
                    state[1] += 1
                    summed.set(0)
        state[0] = summed
        if form.access == "entries":
            _write_entries(*second, erase=True)
    if form.access == "packed" and not form.correlate:
        exchange(home, job.strides[1], tile, cells, real, channels, inward=False)
