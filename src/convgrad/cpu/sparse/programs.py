"""The stages of each sparse program. Sizes are mostly the words of its kernels' records."""

from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cache import Cache
from convgrad.cpu.runtime.driver import GROUP_BLOCK, PART
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.plan import Plan, Write
from convgrad.cpu.runtime.program import Cut, Program, Ref, Stage, Step
from convgrad.cpu.runtime.sizes import Size, clipped, larger, pieces, smaller, where
from convgrad.cpu.sparse import products, sorting, tables
from convgrad.cpu.sparse.products import PRODUCTS, SHAPE, Form
from convgrad.geometry import Array
from convgrad.jit import Kernel
from convgrad.jit.values import Type

_ENTRIES_A_PART = 8192
_MOST_PARTS = 64
_PART_BYTES = 128 << 10

_plans: Cache[Plan] = Cache(max_entries=256, max_bytes=16 << 20)


def run(
    write: Write, layer: Hashable, sizes: tuple[tuple[int, ...], ...], *arrays: Array | None
) -> bool:
    """Whether a kernel gave up."""
    key = write, layer, sizes
    return (_plans.get(key) or _plans.add(key, Plan(*key, len(arrays)))).run(*arrays)


def _add(program: Program, step: Step, cycles: Size, *chunks: Size) -> None:
    program.add(Stage(step.name, [Cut(count) for count in chunks], [], cycles, lambda *_: [step]))


def sort(program: Program, layer: tuple[Type, Type, int]) -> None:
    """From a `RAW` to a `SORTED`. The sort is stable, so its parts do not affect it."""
    (index, real, axes), ((count, total),) = layer, program.sizes
    most = smaller(4 * program.threads, _MOST_PARTS)
    parts = clipped(count // larger(8 * total, _ENTRIES_A_PART), 1, most)
    cursors, ends = (
        program.shared(name, 8 * total * parts).stepping(GROUP_BLOCK, 8 * total).words
        for name in ("cursors", "ends")
    )
    job = sorting.SORT.pack(cursors=cursors, ends=ends, parts=parts, count=count, total=total)
    half = program.machine.cycles({"sorted entry": count / 2})
    _add(program, program.step(sorting.count, job, index=index), half, parts)
    _add(program, program.step(sorting.allot, job), total * parts)
    _add(program, program.step(sorting.place, job, index=index, real=real, axes=axes), half, parts)


def write_out(program: Program, layer: tuple[Kernel, tuple[tuple[str, Hashable], ...]]) -> None:
    """`spread` or `gather`, with its options. Parts have whole examples, so they affect no sum."""
    (kernel, options), ((most, size, count), job) = layer, program.sizes
    parts = clipped(size // _PART_BYTES, 1, smaller(most, 4 * program.threads))
    cycles = program.machine.cycles({"cleared byte": size, "written entry": count})
    _add(program, program.step(kernel, [parts, *job], **dict(options)), cycles, parts)


class Product(NamedTuple):
    """The layer of `multiply`."""

    form: Form
    blocks: int
    table_bytes: int
    strides: tuple[int, ...]  # of a weight, as (out, in, *kernel)


def multiply(program: Program, layer: Product) -> None:
    """The arguments are a `SORTED`, the other side (or its `SORTED`), the weights and the bias."""
    form, blocks, table_bytes, _ = layer
    shape, (examples, parts, count, weight_bytes, cycles, own_rows, after) = program.sizes
    bands, band_rows, tile_bytes, rows, size, before = (
        shape[SHAPE.fields[name][0]]
        for name in ("bands", "band_rows", "tile_bytes", "lengths", "sizes", "befores")
    )

    def sources(band: Size) -> list[Size]:
        low, high = band * band_rows, smaller((band + 1) * band_rows, rows)
        first, end, folds = _reaching(form, low, high, size, before, after)
        folds &= form.links[0].mode != "zeros"
        first, end = where(folds, 0, first), where(folds, own_rows, end)
        return [clipped(first, 0, own_rows), clipped(end, 0, own_rows)]

    sets = parts if form.correlate else 1
    room = program.shared("tables", sets * blocks * table_bytes)
    if not form.correlate:
        _move(program, layer, room, sets, count, weight_bytes)
    table = room.stepping(GROUP_BLOCK, table_bytes)
    job = PRODUCTS.pack(
        shape=shape,
        sources=program.tabulate(bands, sources, 2).address,
        table=table.stepping(PART, blocks * table_bytes * form.correlate).words,
        table_bytes=table_bytes,
        tile=program.private("band", larger(tile_bytes, LINE)).words,
        aside=program.private("sums", LINE + table_bytes * form.correlate).words,
    )
    body, first, last = [program.step(products.products, job, form=form)], [], []
    if form.correlate:
        first = [program.step(products.begin, job, real=form.real, clears=form.access == "entries")]
        last = [program.step(products.end, job, real=form.real)]
    cuts = [Cut(blocks)], [Cut(examples * bands)]
    program.add(
        Stage("products", *cuts, cycles, lambda *_: body, lambda _: first, lambda _: last, parts)
    )
    if form.correlate:
        _move(program, layer, room, sets, count, weight_bytes)


def _reaching(
    form: Form, low: Size, high: Size, size: Size, before: Size, after: Size
) -> tuple[Size, Size, Size]:
    """The first and the end row of entries that reach a band, and whether it touches padding."""
    taps, stride, dilation, spacing, _ = form.links[0]
    reach = (taps - 1) * dilation
    if form.from_input:
        first, last = low * stride - before, (high - 1) * stride + reach - before
        return pieces(first, spacing), last // spacing + 1, (first < 0) | (last >= size)
    border = larger(before, after) + 1
    first, last = low * spacing + before - reach, (high - 1) * spacing + before
    return pieces(first, stride), last // stride + 1, (low < border) | (high > size - border)


def _move(
    program: Program, layer: Product, room: Ref, sets: Size, count: Size, weight_bytes: Size
) -> None:
    """Copy between `sets` of tables and `count` weights, summing the tables that are surplus."""
    form, blocks, table_bytes, strides = layer
    own, other = strides[1::-1] if form.from_input else strides[:2]
    outputs = blocks * form.width if form.from_input else form.channels
    shape = (form.groups, form.channels, *(link.taps for link in form.links))
    steps = (strides[0] * outputs, own, *strides[2:])
    rows = np.tensordot(steps, np.indices(shape), 1).ravel()
    parts = smaller(1 + sets // count * table_bytes // _PART_BYTES, len(rows))
    job = tables.MOVE.pack(
        tables=room.words,
        table_bytes=table_bytes,
        terms=sets // count,
        blocks=blocks,
        rows=len(rows),
        parts=parts,
        weight_bytes=weight_bytes,
        offsets=program.constant(rows).address,
        step=other,
    )
    adjacent = bool((np.diff(rows) == form.real.size).all())
    options = {"real": form.real, "width": form.width, "inward": not form.correlate}
    step = program.step(tables.move, job, **options, adjacent_rows=adjacent)
    bill = {"table weight": count * blocks * form.width * prod(shape)}
    bill["copied byte"] = (sets - count) * blocks * table_bytes
    _add(program, step, program.machine.cycles(bill), count * blocks, parts)
