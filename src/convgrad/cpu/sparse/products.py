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
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Type, Value, Variable, concatenate, minimum, shuffle

PRODUCTS = Record(
    f"entries* first examples parts blocks bands band_rows sources* other* strides:{AXES} "
    f"tile_strides:{AXES} lengths:{AXES} sizes:{AXES} befores:{AXES} padded:{AXES} "
    "row_cells tile_bytes table* table_bytes bias* longest_sum"
)
"""`sources` has, for each band, the first and the end row of the entries that may reach it."""

_UNROLLED_VECTORS = 16
_PREFETCH_BYTES = 128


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


def _pieces(width: int, real: Type) -> Iterator[tuple[Value, Type]]:
    """The first lane and the type of each vector in a run of `width` numbers."""
    wide = vector(real)
    whole = width - width % wide.lanes
    if whole > _UNROLLED_VECTORS * wide.lanes:
        for lane in loop(whole, step=wide.lanes):
            yield lane, wide
    else:
        yield from ((I64(lane), wide) for lane in range(0, whole, wide.lanes))
    for bit in reversed(range(wide.lanes.bit_length() - 1)):
        if width & (1 << bit):
            yield I64(whole), real.times(1 << bit)
            whole += 1 << bit


def _multiply(form: Form, value: Value, row: Pointer, cell: Pointer, step: Value) -> None:
    real = form.real
    for lane, kind in _pieces(form.width, real):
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


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, transposed by swapping ever larger corners."""
    lanes, size = len(rows), 1
    while size < lanes:
        low = [n + (lanes - size if n & size else 0) for n in range(lanes)]
        high = [n + (lanes if n & size else size) for n in range(lanes)]
        rows = [
            shuffle(rows[n & ~size], rows[n | size], high if n & size else low)
            for n in range(lanes)
        ]
        size *= 2
    return rows


def _exchange(form: Form, planes: Pointer, step: Value, tile: Pointer, cells: Value) -> None:
    """Copy between channels `step` bytes apart and a channels-last tile."""
    real, channels = form.real, form.groups * form.width
    wide = vector(real)
    lanes, pitch = wide.lanes, channels * real.size
    squares, whole = channels - channels % lanes, cells - cells % lanes

    def ends(channel: Value, cell: Value) -> tuple[Pointer, Pointer]:
        return planes + (channel * step + cell * real.size), tile + (
            cell * pitch + channel * real.size
        )

    def singly(channel: Value, start: Value | int) -> None:
        for cell in loop(cells, start):
            source, target = ends(channel, cell)[:: 1 if form.correlate else -1]
            target.store(source.load(real))

    for channel in loop(squares, step=lanes):
        for cell in loop(whole, step=lanes):
            outer, inner = ends(channel, cell)
            sides = (
                [outer + n * step for n in range(lanes)],
                [inner + n * pitch for n in range(lanes)],
            )
            for line in sides[0]:
                prefetch(line + _PREFETCH_BYTES)
            sources, targets = sides if form.correlate else sides[::-1]
            for target, line in zip(
                targets, _transposed([s.load(wide) for s in sources]), strict=True
            ):
                target.store(line)
    for channel in loop(squares):
        singly(channel, whole)
    for channel in loop(channels, squares):
        singly(channel, 0)


def _start_from_bias(form: Form, bias: Pointer, start: Pointer, pitch: Value, cells: Value) -> None:
    for cell in loop(cells):
        for lane, kind in _pieces(form.groups * form.width, form.real):
            offset = lane * form.real.size
            (start + cell * pitch + offset).store((bias + offset).load(kind))


def _flush(form: Form, sums: Pointer, totals: Pointer, size: Value) -> None:
    """Move running sums to the totals, so that no sum is long. Tables are whole vectors."""
    wide = vector(form.real)
    for offset in loop(size, step=wide.size):
        (totals + offset).store((totals + offset).load(wide) + (sums + offset).load(wide))
        (sums + offset).store(wide(0))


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
    lanes, in_place = vector(real).lanes, form.access in ("vectors", "scalars")
    block = chunk % job.blocks
    first_channel = block * form.width
    own = job.strides if in_place else job.tile_strides
    step, *strides = (own[axis] for axis in range(1, rank + 2))
    extents = [Extent(job.sizes[a], job.befores[a], job.padded[a]) for a in range(rank)]
    inner_limits = [(I64(0), job.lengths[axis]) for axis in range(1, rank)]
    channel_bytes = prod(link.taps for link in form.links) * form.width * real.size
    totals = job.table + (chunk if form.correlate else block) * job.table_bytes
    table = scratch + job.tile_bytes if form.correlate else totals
    summed, longest_sum = Variable(0), job.longest_sum
    if form.correlate:
        for sums in (table, totals):
            sorting.clear(sums, job.table_bytes, real, lanes)
    if form.access == "entries":
        sorting.clear(scratch, job.tile_bytes, real, lanes)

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
                _exchange(form, home, job.strides[1], tile, cells)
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
                        _flush(form, table, totals, job.table_bytes)
                        summed.set(0)
            if form.access == "entries":
                _write_entries(form, job, example, rows, tile, first_channel, erase=True)
        if form.access == "packed" and not form.correlate:
            _exchange(form, home, job.strides[1], tile, cells)
    if form.correlate:
        _flush(form, table, totals, job.table_bytes)
