"""Finding out whether each group's kernel is a product of one line of taps for each axis.

The lines run through the largest tap. The first keeps its values, so that its products underflow no
sooner than those of the defining sum, unless its sums could overflow. Whole taps get whole lines,
but for powers of two.
"""

from collections.abc import Iterator, Sequence
from math import prod

from convgrad.cpu.guard.noise import roundoff
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts.problem import DType, Operand, scalar_of
from convgrad.cpu.runtime.driver import BOX_AXES, REF_WORDS, along_axes, report_doubt, resolve
from convgrad.cpu.runtime.entry import SEPARABLE
from convgrad.cpu.runtime.program import Program, Stage
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, repeat, when
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, F64, I64, Pointer, Type, Value, Variable, select

# A tap may be so many roundings from its lines' product, as the tails of exp(-r**2) are.
_ROUNDINGS = 48
_LARGEST_WHOLE, _MOST_SHIFT = 2.0**53, 2.0**16

FACTORS = Record(
    f"weight:{REF_WORDS} lines:{REF_WORDS} groups step counts:{BOX_AXES} strides:{BOX_AXES} reports"
)


def _places(counts: Sequence[Value]) -> Iterator[list[Value]]:
    for i in loop(counts[0]):
        for rest in _places(counts[1:]) if counts[1:] else [[]]:
            yield [i, *rest]


def _common_divisor(numbers: Iterator[Value]) -> Value:
    common = Variable(0)
    for number in numbers:
        other = Variable(abs(number).to(I64))
        for _ in repeat(lambda: other > 0):  # noqa: B023
            rest = common % other
            common.set(other.get())
            other.set(rest)
    return common.to(F64)


def _shift_gain(lines: list[Pointer], counts: list[Value]) -> None:
    """Move powers of two to the last line, until no sum before it can be larger than its cells."""
    gain, moved = Variable(F64(1)), Variable(F64(1))

    def scale(line: Pointer, count: Value, factor: Value) -> None:
        for i in loop(count):
            line[i] *= factor.to(line.element)

    for line, count in zip(lines[:-1], counts, strict=False):
        total, factor = Variable(F64(0)), Variable(F64(1))
        for i in loop(count):
            total.add(abs(line[i]).to(F64))
        gain.set(gain * total)
        for _ in repeat(lambda: (gain * factor > 0.75) & (moved <= _MOST_SHIFT)):  # noqa: B023
            factor.set(factor * 0.5)
            moved.set(moved * 2)
        gain.set(gain * factor)
        scale(line, count, factor)
    with when(moved > _MOST_SHIFT):  # tiny cells would lose too many digits
        finish()
    scale(lines[-1], counts[-1], moved)


@kernel
def factorise(arguments: Pointer, frame: Pointer, *, scalar: Type, read: Format, rank: int) -> None:
    """Write each group's lines one after another. It ends at the first tap that they miss."""
    args = FACTORS.read(arguments)
    counts, strides = ([words[a] for a in range(rank)] for words in (args.counts, args.strides))
    weight, out = resolve(args.weight, frame), resolve(args.lines, frame)

    def tap(group: Value, place: Sequence[Value]) -> Value:
        at = sum((i * stride for i, stride in zip(place, strides, strict=True)), group * args.step)
        return read.read(weight + at, F64)

    for group in loop(args.groups):
        top, whole, pivot = Variable(F64(0)), Variable(BOOL(1)), [Variable(0) for _ in counts]
        for place in _places(counts):
            size = abs(tap(group, place))
            with when(~(size < _LARGEST_WHOLE)):
                finish()
            whole.set(whole & size.to(I64).to(F64).equals(size))
            with when(size > top):
                top.set(size)
                for own, i in zip(pivot, place, strict=True):
                    own.set(i)
        centre, rest = tap(group, pivot), Variable(F64(1))
        lines: list[Pointer] = []
        for a in reversed(range(rank)):
            start = out + sum(counts[:a], group * sum(counts)) * scalar.size
            lines.insert(0, line := Pointer(start.name, scalar))

            def along(i: Value, a: int = a) -> Value:
                return tap(group, [*pivot[:a], i, *pivot[a + 1 :]])  # noqa: B023

            divisor = Variable(centre if a else rest.get())
            if a:
                with when(whole):
                    divisor.set(_common_divisor(map(along, loop(counts[a]))))
                rest.set(rest * (centre / divisor))
            for i in loop(counts[a]):
                line[i] = (along(i) / divisor).to(scalar)
        _shift_gain(lines, counts)
        slack = select(whole, F64(0), _ROUNDINGS * roundoff(scalar))
        for place in _places(counts):
            made, given = F64(1), tap(group, place)
            for line, i in zip(lines, place, strict=True):
                made *= line[i].to(F64)
            with when(~(abs(made - given) <= abs(given) * slack)):
                finish()
    with when(args.reports.differs(0)):
        report_doubt(frame, SEPARABLE)


def lines_of(program: Program, weight: Operand, dtype: DType, reports: bool = False) -> Operand:
    """Add a stage that finds the lines, as one weight with a single axis of taps.

    If it `reports`, it stops the run where they make up the weight.
    """
    long = [a for a in range(3, len(weight.shape)) if weight.shape[a] > 1]
    counts, strides = ([each[a] for a in long] for each in (weight.shape, weight.strides))
    groups, size = weight.shape[0], sum(counts) * dtype.itemsize
    lines = program.shared("lines", groups * size)
    words = FACTORS.pack(
        weight=weight.ref.words,
        lines=lines.words,
        groups=groups,
        step=weight.strides[0],
        counts=along_axes(counts),
        strides=along_axes(strides),
        reports=int(reports),
    )
    step = program.step(
        factorise, words, scalar=scalar_of(dtype), read=weight.format, rank=len(long)
    )
    cycles = program.machine.cycles({"factored tap": prod(counts) * (1 if reports else groups)})
    program.add(Stage("look for the weight's factors", [], [], cycles, lambda *_: [step]))
    return Operand(lines, dtype, (groups, 1, 1, sum(counts)), (size, 0, 0, dtype.itemsize))
