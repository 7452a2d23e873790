"""The steps of an FFT script. Each goes through a block of terms, of outputs, or of both."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from convgrad.cpu.conv.fft import measures
from convgrad.cpu.conv.fft.butterflies import Pair
from convgrad.cpu.conv.fft.measures import Measures
from convgrad.cpu.guard.noise import Promise, higher, report_noise
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.runtime.driver import (
    BOX_AXES,
    FIRST_BOX_AXIS,
    FRAME,
    REF_WORDS,
    SOURCE_BLOCK,
    TARGET_BLOCK,
    copied,
    report_non_finite,
    resolve,
)
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import BOOL, F64, Pointer, Type, Value, Variable, minimum, select

RANK = BOX_AXES - 1
_ROUNDINGS = 4  # of the largest correlation at any lag, in a tap of the gradient
_TRANSFORMS = f"box:{REF_WORDS} spectra:{REF_WORDS} bytes pitch transform:2"

DATA = Record(
    f"{_TRANSFORMS} index items:3 origins* box_steps:{BOX_AXES} move:2 filled cut:{REF_WORDS}"
)
"""Items are counted as (in a block, in all, in a channel), and their blocks by the frame's `index`.
`move` is a transfer, whose frame has the channel at that index and the box's first cell for its
place. It concerns the box's first `filled` bytes. Cells that are measured are left out unless they
are below the number at `cut`."""

Measured = Literal["", "cells", "bins"]

TAPS = Record(
    f"{_TRANSFORMS} row outputs:3 terms:3 weight:{REF_WORDS} channel_strides:2 runs* "
    f"tap_strides:{RANK} cell_steps:{RANK} cell_strides:{RANK} idle* idle_count"
)
"""`idle` has the offsets of taps that meet only inserted zeros, and so are in no run."""
RUN = Record(f"offset cells:{RANK} counts:{RANK} leads")
"""The taps that join one phase to one piece: where they start in the weight and in the box.

One run `leads`, and sees to the idle taps."""

PRODUCTS = Record(
    f"by_term:{REF_WORDS} by_output:{REF_WORDS} by_both:{REF_WORDS} "
    "bytes pitch row outputs:3 terms:3"
)
"""From one output to the next, `by_both` moves by a `row`."""
REPEAT = Record("index times script* length")


class _Item(NamedTuple):
    slot: Value  # within the block
    channel: Value
    part: Value  # its piece or phase


def _count(items: Pointer, frame: Pointer, index: Value | int) -> Value:
    return minimum(items[0], items[1] - FRAME.read(frame).index[index] * items[0])


def _items(items: Pointer, frame: Pointer, index: Value | int) -> Iterator[_Item]:
    first = FRAME.read(frame).index[index] * items[0]
    for slot in loop(_count(items, frame, index)):
        yield _Item(slot, (first + slot) // items[2], (first + slot) % items[2])


def boxes(args: Fields, frame: Pointer) -> Iterator[tuple[Pointer, Pointer, Value]]:
    """Each item's spectrum, the frame for its transfers, and its number in the group."""
    own, spectra = copied(frame), resolve(args.spectra, frame)
    index, outer = FRAME.read(own).index, FRAME.read(frame).index
    for item in _items(args.items, frame, args.index):
        index[args.index] = item.channel
        for a in range(BOX_AXES):
            origin = args.origins[item.part * BOX_AXES + a]
            index[FIRST_BOX_AXIS + a] = outer[FIRST_BOX_AXIS + a] * args.box_steps[a] + origin
        yield spectra + item.slot * args.pitch, own, item.channel * args.items[2] + item.part


def clear(box: Pointer, start: Value | int, stop: Value, full: Type) -> None:
    for at in loop(stop, start=start, step=full.size):
        (box + at).store(full(0))


def transform(args: Fields, box: Pointer, spectrum: Pointer) -> None:
    call(args.transform[0], box, spectrum, args.transform[1])


def shrinking(args: Fields, scalar: Type) -> Value:
    """What undoes the growth in an inverse transform."""
    size: Value = args.bytes
    return scalar(2 * scalar.size) / size.to(scalar)


@kernel
def to_spectra(arguments: Pointer, frame: Pointer, *, scalar: Type, measured: Measured) -> None:
    args, full = DATA.read(arguments), vector(scalar)
    box = resolve(args.box, frame)
    for spectrum, own, _ in boxes(args, frame):
        clear(box, args.filled & -full.size, args.bytes, full)
        call(args.move[0], args.move[1], own)
        if measured:
            cut = resolve(args.cut, frame).load(scalar)
            cells, gaps = measures.of_cells(box, args.bytes, full, cut)
        is_silent = cells.equals(0) if measured else BOOL(0)  # as padding often is
        with when(is_silent):
            clear(spectrum, 0, args.bytes, full)
        with when(~is_silent):
            transform(args, box, spectrum)
        if measured:
            bins = _bins(args, spectrum, full, measured) * shrinking(args, scalar)
            Measures(cells, bins, gaps).store(spectrum + args.bytes)


def _bins(args: Fields, spectrum: Pointer, full: Type, measured: Measured) -> Value:
    """It matters only where the products of several terms may cancel."""
    return measures.peak_of(spectrum, args.bytes, full) if measured == "bins" else full.times(1)(0)


def kernels(args: Fields, frame: Pointer) -> Iterator[tuple[Pointer, Pointer, Fields]]:
    """For each output and term: its spectrum, its first tap and its run."""
    spectra, weight = resolve(args.spectra, frame), resolve(args.weight, frame)
    for output in _items(args.outputs, frame, TARGET_BLOCK):
        for term in _items(args.terms, frame, SOURCE_BLOCK):
            run = RUN.read(args.runs + (output.part * args.terms[2] + term.part) * (8 * RUN.words))
            at = output.channel * args.channel_strides[0] + term.channel * args.channel_strides[1]
            spectrum = spectra + output.slot * args.row + term.slot * args.pitch
            yield spectrum, weight + (at + run.offset), run


def _taps(
    args: Fields, run: Fields, tap: Pointer, cell: Pointer, a: int = 0
) -> Iterator[tuple[Pointer, Pointer]]:
    if a == RANK:
        yield tap, cell
        return
    first = cell + run.cells[a] * args.cell_strides[a]
    tap_step, cell_step = args.tap_strides[a], args.cell_steps[a] * args.cell_strides[a]
    for i in loop(run.counts[a]):
        yield from _taps(args, run, tap + i * tap_step, first + i * cell_step, a + 1)


@kernel
def taps_to_spectra(
    arguments: Pointer, frame: Pointer, *, scalar: Type, read: Format, measured: Measured
) -> None:
    args, full = TAPS.read(arguments), vector(scalar)
    box = resolve(args.box, frame)
    for spectrum, first, run in kernels(args, frame):
        clear(box, 0, args.bytes, vector(scalar))
        for tap, cell in _taps(args, run, first, box):
            cell.store(read.read(tap, scalar))
        norm = measures.of_taps(box, args.bytes, full)
        transform(args, box, spectrum)
        Measures(norm, _bins(args, spectrum, full, measured), scalar(0)).store(
            spectrum + args.bytes
        )


@kernel
def taps_from_spectra(
    arguments: Pointer, frame: Pointer, *, scalar: Type, promise: Promise
) -> None:
    args, largest, size = TAPS.read(arguments), Variable(scalar(0)), Variable(scalar(0))
    box, adds = resolve(args.box, frame), FRAME.read(frame).again.equals(1)
    seen, factor = Variable(scalar(0)), shrinking(args, scalar)
    for spectrum, first, run in kernels(args, frame):
        transform(args, box, spectrum)
        largest.set(higher(largest, measures.peak_of(box, args.bytes, vector(scalar)) * factor))
        for tap, cell in _taps(args, run, first, box):
            total = Variable(cell.load(scalar) * factor)
            size.set(higher(size, abs(total)))
            seen.add(total)
            with when(adds):
                total.add(tap.load(scalar))
            tap.store(total)
        with when(run.leads.equals(1)):
            for i in loop(args.idle_count):
                (first + (args.idle[i] - run.offset)).store(scalar(0))
    report_non_finite(seen, frame)
    if not promise.exact_below:
        report_noise(frame, largest.to(F64) * _ROUNDINGS, size, promise)


def add_product(total: Pair, a: Pair, b: Pair) -> Pair:
    """With the conjugate of `b`, which makes it a correlation."""
    real = total.real + a.real * b.real + a.imag * b.imag
    return Pair(real, total.imag + a.imag * b.real - a.real * b.imag)


@kernel
def multiply_spectra(arguments: Pointer, frame: Pointer, *, scalar: Type, correlate: bool) -> None:
    """Sum over the terms into `by_output`, or with `correlate` add each product to `by_both`."""
    args, full = PRODUCTS.read(arguments), vector(scalar)
    cells, by_output, by_both = (
        resolve(ref, frame) for ref in (args.by_term, args.by_output, args.by_both)
    )
    outputs, terms = (
        _count(args.outputs, frame, TARGET_BLOCK),
        _count(args.terms, frame, SOURCE_BLOCK),
    )
    places, pitch = range(0, 8 * full.size, 2 * full.size), args.pitch
    adds = FRAME.read(frame).index[SOURCE_BLOCK] > 0

    def load(at: Pointer) -> list[Pair]:
        return [Pair.load(at + place, full) for place in places]

    def store(at: Pointer, pairs: list[Pair]) -> None:
        for place, pair in zip(places, pairs, strict=True):
            pair.store(at + place)

    def replace(totals: list[tuple[Variable, Variable]], pairs: Iterator[Pair]) -> None:
        for (real, imag), pair in zip(totals, pairs, strict=True):
            real.set(pair.real)
            imag.set(pair.imag)

    for at in loop(args.bytes, step=places.stop):
        for t in loop(outputs):
            own, row = by_output + (at + t * pitch), by_both + (at + t * args.row)
            if correlate:
                paired = load(own)
                for k in loop(terms):
                    sums, source = row + k * pitch, cells + (at + k * pitch)
                    store(sums, list(map(add_product, load(sums), load(source), paired)))
                continue
            totals = [(Variable(full(0)), Variable(full(0))) for _ in places]
            pairs = [Pair(*total) for total in totals]
            for k in loop(terms):
                factors = load(cells + (at + k * pitch)), load(row + k * pitch)
                replace(totals, map(add_product, pairs, *factors))
            with when(adds):
                replace(totals, map(Pair.plus, pairs, load(own)))
            store(own, pairs)
    for t in () if correlate else loop(outputs):
        end = by_output + (args.bytes + t * pitch)
        sums = [Variable(select(adds, each, 0)) for each in Measures.load(end, scalar)]
        for k in loop(terms):
            term = Measures.load(cells + (args.bytes + k * pitch), scalar)
            taps = Measures.load(by_both + (args.bytes + t * args.row + k * pitch), scalar)
            term.add_to(sums, taps)
        Measures(*sums).store(end)


@kernel
def repeat(arguments: Pointer, frame: Pointer) -> None:
    """Run some steps for each value of an index that the stage's grid does not use."""
    args = REPEAT.read(arguments)
    for turn in loop(args.times):
        FRAME.read(frame).index[args.index] = turn
        for step in loop(args.length):
            call(args.script[2 * step], args.script[2 * step + 1], frame)
