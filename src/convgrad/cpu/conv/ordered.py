"""Filters summed as `scipy.ndimage` sums them: in its order, and with no product fused.

An integer result is a truncated sum, and in a flat region the last bit decides between 100 and 99.
So only the same roundings give the same image. Tap by tap, those of zero are left out, and
with them any NaN that they would meet.
"""

from math import prod

import numpy as np

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts import boxes
from convgrad.cpu.parts.boxes import InPlace, Packed, Side, Spread
from convgrad.cpu.parts.problem import DType, Operand, Work, scalar_of
from convgrad.cpu.parts.weights import outer_sum
from convgrad.cpu.runtime.driver import GROUP_BLOCK, REF_WORDS, resolve
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import Size, larger, real, round_up, smaller, whole
from convgrad.geometry.options import AS_MEAN, BY_TAP, ORDERS
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, repeat, when
from convgrad.jit.machine import rounded_product, vector
from convgrad.jit.record import Record
from convgrad.jit.values import (
    F64,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    minimum,
    select,
    stack,
)

_VECTORS = 8  # of running sums
_HEAD, _TERM = 32, 24  # bytes
_EPSILON = 2.0**-52  # within which SciPy takes a line to be symmetric
_NEAR = 1e-12  # but tiny taps are not all alike

TERMS = Record(f"weight:{REF_WORDS} terms:{REF_WORDS} taps* cells* count order")
"""`taps` and `cells` are each tap's offset in the weight and in the box. The list of terms starts
with the number of single ones, the number of all, the sign of the second cell in a pair, and a
divisor. Each term is its factor, and the offsets of its one or two cells."""
SUMS = Record(f"box:{REF_WORDS} out:{REF_WORDS} terms:{REF_WORDS} rows* row_count width pitch")


@kernel
def list_terms(arguments: Pointer, frame: Pointer, *, read: Format) -> None:
    args, count = TERMS.read(arguments), Variable(0)
    weight, terms = resolve(args.weight, frame), resolve(args.terms, frame)
    last, middle = args.count - 1, args.count // 2
    by_line = args.order.differs(ORDERS.index(BY_TAP))

    def tap(i: Value) -> Value:
        return read.read(weight + args.taps[i], F64)

    # A mean is divided once, and so is exact where it can be. Its cells are first scaled by a power
    # of two, so that their sum cannot overflow.
    is_mean, scale = Variable(args.order.equals(ORDERS.index(AS_MEAN))), Variable(F64(1))
    cells = args.count.to(F64)
    for i in loop(select(is_mean, args.count, 0)):
        is_mean.set(is_mean & tap(i).equals((F64(1) / cells).to(read.type).to(F64)))
    for _ in repeat(lambda: is_mean & (cells * scale > 1)):
        scale.set(scale * 0.5)
    terms[3] = select(is_mean, cells * scale, 1).view(I64)

    def add(i: Value) -> None:
        with when(tap(i).differs(0) | by_line):
            term = terms + (_HEAD + count * _TERM)
            term[0] = select(is_mean, scale, tap(i)).view(I64)
            term[1], term[2] = args.cells[i], args.cells[last - i]
            count.add(1)

    for sign in (1, -1):
        mirrors = Variable(by_line & (args.count % 2).equals(1))
        for i in loop(select(mirrors, middle, 0)):
            gap = abs(tap(last - i) - tap(i) * sign)
            mirrors.set(mirrors & (gap <= _EPSILON) & (gap <= abs(tap(i)) * _NEAR))
        with when(mirrors):
            add(middle)
            terms[0] = count
            for i in loop(middle):
                add(i)
            terms[1], terms[2] = count, F64(sign).view(I64)
            finish()
    for i in loop(args.count):
        add((i + select(by_line, last, 0)) % args.count)  # a line starts with its last tap
    terms[0], terms[1], terms[2] = count, count, 0


def _stored(total: Value, write: Format) -> Value:
    """An integer is truncated, and wraps around or overflows as C's does on x86."""
    if write.kind not in "iu":
        return write.encode(total)
    if write[:2] == ("u", 8):
        total = select(total < 2.0**63, total, select(total < 2.0**64, total - 2.0**64, 0))
    word = I64 if write.size == 8 or write[:2] == ("u", 4) else I32
    limit = 2.0 ** (word.bits - 1)  # past which LLVM's conversion is undefined
    return select(abs(total) < limit, total, -limit).to(word).to(Type(False, 8 * write.size))


@kernel
def sum_in_order(arguments: Pointer, frame: Pointer, *, scalar: Type, write: Format) -> None:
    args, full = SUMS.read(arguments), vector(scalar)
    box, out, terms = (resolve(ref, frame) for ref in (args.box, args.out, args.terms))
    cell, step = Type(False, 8 * write.size), _VECTORS * full.lanes
    singles, end = ((terms + (_HEAD + terms[k] * _TERM)).address for k in (0, 1))
    sign, divisor = (terms[k].view(F64).to(scalar) for k in (2, 3))
    spare = stack(cell, step)
    for row in loop(args.row_count):
        for i in loop(args.width, step=step):
            x, to = box + (args.rows[2 * row] + i * scalar.size), out + args.rows[2 * row + 1]
            totals = [Variable(full(0)) for _ in range(_VECTORS)]
            for paired, span in enumerate(((singles, (terms + _HEAD).address), (end, singles))):
                for term in map(Pointer.at, loop(*span, _TERM)):
                    factor, first = full(term[0].view(F64).to(scalar)), x + term[1]
                    second = x + term[2]
                    for k, total in enumerate(totals):
                        value = (first + k * full.size).load(full)
                        if paired:
                            value += (second + k * full.size).load(full) * sign
                        total.add(rounded_product(value, factor))
            with when(divisor.differs(1)):
                for total in totals:
                    total.set(total / divisor)
            to, left = to + i * args.pitch, args.width - i
            fits = (left >= step) & args.pitch.equals(cell.size)
            first = Pointer.at(select(fits, to.address, spare.address))
            for k, total in enumerate(totals):
                (first + k * full.lanes * cell.size).store(_stored(total.get(), write))
            for j in loop(select(fits, 0, minimum(left, step))):
                (to + j * args.pitch).store(spare[j])


def arithmetic_type(weight: DType, result: DType) -> DType:
    is_narrow = max(weight.itemsize, result.itemsize) < 8
    return np.dtype(np.float32 if is_narrow else np.float64)


def _list_terms(program: Program, weight: Operand, box: Packed, order: str) -> Ref:
    groups, _, _, *counts = weight.shape
    size = _HEAD + prod(counts) * _TERM
    terms = program.shared("terms", groups * size).stepping(GROUP_BLOCK, size)
    offsets = map(np.multiply, map(np.arange, counts), weight.strides[3:])
    words = TERMS.pack(
        weight=weight.ref.stepping(GROUP_BLOCK, weight.strides[0]).words,
        terms=terms.words,
        taps=program.constant(outer_sum(*offsets)).address,
        cells=program.outer(*map(program.progression, counts, box.strides[1:])).address,
        count=prod(counts),
        order=ORDERS.index(order),
    )
    step = program.step(list_terms, words, read=weight.format)
    cycles = program.machine.cycles({"element": 4 * groups * prod(counts)})
    program.add(Stage("list the terms", [Cut(groups, 1)], [], cycles, lambda *_: [step]))
    return terms


def write(
    program: Program, work: Work, order: str, source: Operand, weight: Operand, target: Operand
) -> None:
    """Add the stages for a problem with one channel in a group, and no stride or dilation."""
    problem, axes, step = work.problem, work.problem.all_axes, _VECTORS * work.vector
    spreads = [Spread((0,), 1, 1, axis.reach) for axis in axes]
    ones, totals = [1] * len(axes), [axis.target for axis in axes]

    def size(box: list[Size]) -> Size:
        return prod(map(Spread.extent, spreads, box)) * work.item

    products = problem.target_cells * (problem.groups * (problem.taps + 8) / work.vector)
    cycles = program.machine.cycles({"width": products})
    budget = max(work.machine.room // 2, 2 * size([*ones[1:], step]))
    wished = boxes.ideal([axis.reach + 1 for axis in axes[:-1]] + [8 * step], size, budget)
    # No sum crosses a box, so their size may follow the threads.
    share = real(size(totals)) / (4 * program.threads_for(cycles))
    budget = smaller(budget, larger(whole(share), budget // 8))
    box = boxes.fit(totals, wished, size, budget, [*ones[1:], step])
    origins = [-axis.before for axis in axes]
    side = Side.source(work, source, (1, 1, 1), box, ones, origins)
    overrun = round_up(box[-1], step) - box[-1]
    cells = Packed(program, "source box", work.dtype, side, spreads, "planes", (1, 1), overrun)
    out = InPlace(Side.target(work, target, (1, 1, 1), box, ones, [0] * len(axes)))
    terms = _list_terms(program, weight, cells, order)

    def body(blocks: Spans, spans: Spans) -> list[Step]:
        sizes = [span.size for span in spans]
        rows = program.outer(*map(program.progression, sizes[:-1], cells.pitches, out.pitches))
        words = SUMS.pack(
            box=cells.ref.words,
            out=out.ref.words,
            terms=terms.words,
            rows=rows.address,
            row_count=rows.length,
            width=sizes[-1],
            pitch=out.pitches[-1],
        )
        sums = program.step(sum_in_order, words, scalar=scalar_of(work.dtype), write=target.format)
        return [*cells.gather(sizes, 1, 1), sums]

    cuts = list(map(Cut, totals, box))
    program.add(Stage("sum in order", [Cut(problem.groups, 1)], cuts, cycles, body))
