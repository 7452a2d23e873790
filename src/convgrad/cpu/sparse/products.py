"""The kernel that multiplies entries, for all three passes.

The *other* side is the data across the convolution from the entries. For each entry and tap, with
vectors along the other side's channels:

    apply       other[cell, :]           += value * table[channel, tap, :]
    correlate   table[channel, tap, :]   += value * other[cell, :]

The other side is cut into *bands* of rows and *blocks* of channels. A chunk has one block and a
run of bands, and nothing that it writes is shared.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from convgrad.cpu.sparse import sorting
from convgrad.cpu.sparse.links import Extent, Link, inputs_of, outputs_of
from convgrad.cpu.sparse.sorting import AXES, SORTED, within
from convgrad.cpu.sparse.vectors import add, clear, exchange, pieces
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Type, Value, Variable, concatenate, minimum

PRODUCTS = Record(
    f"entries* first examples parts blocks bands band_rows sources* other* strides:{AXES} "
    f"tile_strides:{AXES} lengths:{AXES} sizes:{AXES} befores:{AXES} padded:{AXES} "
    "row_cells tile_bytes table* table_bytes bias* longest_sum"
)
"""`sources` has, for each band, the first and the end row of the entries that may reach it."""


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
    for channel, cell, value in sorting.cells(
        SORTED.read(job.other), example, rows, origin, strides, real
    ):
        with when(within(channel, first, first + form.groups * form.width)):
            cell.store(real(0) if erase else cell.load(real) + value)


@kernel
def products(
    parameters: Pointer, buffers: Pointer, chunk: Value, scratch: Pointer, *, form: Form
) -> None:
    job = PRODUCTS.read(parameters)
    entries, real, rank = SORTED.read(job.entries), form.real, len(form.links)
    in_place = form.access in ("vectors", "scalars")
    block = chunk % job.blocks
    first_channel = block * form.width
    own = job.strides if in_place else job.tile_strides
    step, *strides = (own[axis] for axis in range(1, rank + 2))
    extents = [Extent(job.sizes[a], job.befores[a], job.padded[a]) for a in range(rank)]
    inner_limits = [(I64(0), job.lengths[axis]) for axis in range(1, rank)]
    channel_bytes = prod(link.taps for link in form.links) * form.width * real.size
    table = job.table + (chunk if form.correlate else block) * job.table_bytes
    # A long running sum would lose accuracy, so now and then it is moved aside.
    aside, summed, moves = scratch + job.tile_bytes, Variable(0), Variable(0)
    longest_sum, channels = job.longest_sum, form.groups * form.width
    if form.correlate:
        clear(table, job.table_bytes, real)
    if form.access == "entries":
        clear(scratch, job.tile_bytes, real)

    for number in loop(*sorting.share(job.examples * job.bands, job.parts, chunk // job.blocks)):
        local, band = number // job.bands, number % job.bands
        example, low = job.first + local, band * job.band_rows
        rows = low, minimum(low + job.band_rows, job.lengths[0])
        cells = (rows[1] - low) * job.row_cells
        run = sorting.span(entries, example, job.sources[2 * band], job.sources[2 * band + 1])
        home = job.other + (
            local * job.strides[0] + first_channel * job.strides[1] + low * job.strides[2]
        )
        tile = home if in_place else scratch
        if not form.correlate and form.access != "scalars":
            _start_from_bias(form, job.bias + first_channel * real.size, tile, strides[-1], cells)
        with when(run[0] > run[1]):
            if form.access == "entries":
                _write_entries(form, job, example, rows, tile, first_channel, erase=False)
            elif form.access == "packed" and form.correlate:
                exchange(home, job.strides[1], tile, cells, real, channels, inward=form.correlate)
            origin = tile + (0 - low * strides[0])
            for (channel, *at), value in sorting.read(entries, run, real, rank):
                corner = origin
                if form.groups > 1:
                    corner += channel // form.channels * form.width * step
                start = table + channel * channel_bytes
                limits = [rows, *inner_limits]
                for row, cell in _meet(form, at, extents, limits, strides, start, corner):
                    _multiply(form, value, row, cell, step)
                if form.correlate:
                    summed.add(1)
                    with when(summed >= longest_sum):
                        with when(moves.equals(0)):
                            clear(aside, job.table_bytes, real)
                        add(aside, table, job.table_bytes, real)
                        clear(table, job.table_bytes, real)
                        moves.add(1)
                        summed.set(0)
            if form.access == "entries":
                _write_entries(form, job, example, rows, tile, first_channel, erase=True)
        if form.access == "packed" and not form.correlate:
            exchange(home, job.strides[1], tile, cells, real, channels, inward=form.correlate)
    if form.correlate:
        with when(moves > 0):
            add(table, aside, job.table_bytes, real)
