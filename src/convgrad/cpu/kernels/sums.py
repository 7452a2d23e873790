"""Adding up the copies in which chunks leave their partial sums, always in one order."""

from collections.abc import Iterator
from typing import Literal

from convgrad.cpu.guard.noise import higher, highest, is_finite, nearest_whole
from convgrad.cpu.kernels.formats import MARK, Format
from convgrad.cpu.runtime.driver import REF_WORDS, resolve
from convgrad.jit import control, kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import F64, I64, Pointer, Type, Value, Variable, maximum, select, stack

SUM = Record(
    f"source:{REF_WORDS} out:{REF_WORDS} count parts team part_bytes term_bytes planes terms:4"
)
"""A *plane* is the real or the imaginary half of a result. `terms` has, for each plane, how many
terms are added and how many subtracted after those. They follow each other, `parts` copies each,
of which every `team` is added up first.
"""


Finish = Literal["", "round", "not finite", "gaps", "marks"]
"""Sums may be rounded to whole numbers, or be written only where they are not finite, or only into
the gaps where what is there is not. Sums of marks write NaN where they have counted one."""


def _put(cell: Pointer, value: Value, write: Format, finish: Finish) -> None:
    if finish == "round":
        value = nearest_whole(value)
    elif finish == "marks":
        value = select(value < MARK / 2, write.read(cell, value.type), float("nan"))
    elif finish:
        old = write.read(cell, value.type)
        value = select(is_finite(old if finish == "gaps" else value), old, value)
    write.write(cell, value)


def _totals(args: Fields, frame: Pointer, scalar: Type) -> Iterator[tuple[Value, Value, Value]]:
    """(plane, position, sums) for whole vectors, and then for the single numbers that are left."""
    source, first = resolve(args.source, frame), Variable(0)
    count, parts, team, part_bytes = args.count, args.parts, args.team, args.part_bytes
    whole = count - count % vector(scalar).lanes
    for plane in loop(args.planes):
        added, terms = args.terms[2 * plane], args.terms[2 * plane] + args.terms[2 * plane + 1]
        for kind, start, stop in ((vector(scalar), 0, whole), (scalar, whole, count)):
            for i in loop(stop, start, kind.lanes):
                total = Variable(select(terms > 0, kind(-0.0), 0))  # which changes no term's bits
                for term in loop(terms):
                    sign = select(term < added, scalar(1), -1)
                    copies = source + (first + term) * args.term_bytes + i * scalar.size
                    for lead in loop(parts, step=team):
                        joint = Variable((copies + lead * part_bytes).load(kind))
                        for part in loop(lead + team, start=lead + 1):
                            joint.add((copies + part * part_bytes).load(kind))
                        total.add(joint * sign)
                yield plane, i, total.get()
        first.add(terms)


@kernel
def add_up(
    arguments: Pointer, frame: Pointer, *, scalar: Type, write: Format, finish: Finish
) -> None:
    """Write the sums, with the planes interleaved. No terms give zeros."""
    args = SUM.read(arguments)
    out, step = resolve(args.out, frame), args.planes * write.size
    for plane, i, total in _totals(args, frame, scalar):
        cell = out + i * step + plane * write.size
        with when(args.planes.equals(1)):
            _put(cell, total, write, finish)
        with when(args.planes > 1):
            lanes = stack(scalar, total.type.lanes)
            lanes.store(total)
            for lane in loop(total.type.lanes):
                _put(cell + lane * step, lanes[lane], write, finish)


@kernel
def norm(
    arguments: Pointer, frame: Pointer, *, scalar: Type, write: Format, finish: Finish
) -> None:
    """Write the L2 norm of the sums. Their squares may lie far outside the range of the type."""
    args, lanes = SUM.read(arguments), vector(scalar).lanes
    unit = Variable(F64(1))
    if scalar == F64:
        tops = {n: Variable(F64.times(n)(0)) for n in (1, lanes)}
        for _, _, total in _totals(args, frame, scalar):
            top = tops[total.type.lanes]
            top.set(maximum(abs(total), top))
        largest = tops[1].get()
        for lane in range(lanes):
            largest = maximum(tops[lanes][lane], largest)
        # Powers of two, which change no digit.
        unit.set(select(largest > 2.0**400, 2.0**-600, select(largest < 2.0**-400, 2.0**600, unit)))
    squares = {n: Variable(F64.times(n)(0)) for n in (1, lanes)}
    for _, _, total in _totals(args, frame, scalar):
        scaled = total.to(F64) * unit
        squares[total.type.lanes].add(scaled * scaled)
    _put(resolve(args.out, frame), (squares[lanes].sum() + squares[1]).root() / unit, write, finish)


CLEAR = Record(f"out:{REF_WORDS} bytes")


@kernel
def sift(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    """End the script if two buffers, each given as for `clear`, hold only finite numbers."""
    full = vector(scalar)
    top = Variable(full(0))
    for buffer in (CLEAR.read(arguments + 8 * CLEAR.words * k) for k in (0, 1)):
        start = resolve(buffer.out, frame)
        for at in loop(buffer.bytes, step=full.size):
            top.set(higher(top, abs((start + at).load(full))))
    control.finish(is_finite(highest(top)).to(I64, signed=False))


@kernel
def clear(arguments: Pointer, frame: Pointer) -> None:
    """Zero whole vectors."""
    args, full = CLEAR.read(arguments), vector(F64)
    out = resolve(args.out, frame)
    for at in loop(args.bytes, step=full.size):
        (out + at).store(full(0))
