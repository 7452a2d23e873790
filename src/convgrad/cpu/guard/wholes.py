"""Finding out whether both operands hold whole numbers. Real ones show it within a few elements.

NaN and infinity pass for whole, so that bad data does not change the way of the rest.
"""

from collections.abc import Sequence
from math import prod

from convgrad.cpu.guard.noise import higher, highest, is_finite, roundoff
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.parts.problem import Operand
from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, REF_WORDS, report_doubt, resolve
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import Size, pieces, real, where
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import F32, F64, Pointer, Value, Variable, maximum, minimum, select

_AXES, _PIECE = 7, 4096
_FRACTIONAL = -1

ARRAY = Record(f"start:{REF_WORDS} pieces length step lengths:{_AXES} strides:{_AXES}")
"""Rows of `length` elements, each cut into pieces. The other axes come innermost first."""
SEARCH = Record(f"arrays:{2 * ARRAY.words} peaks:{REF_WORDS} chunks bound")
"""Each chunk leaves the largest magnitude of its share of each array, or `_FRACTIONAL`."""


def _piece_peak(record: Pointer, frame: Pointer, number: Value, read: Format) -> Value:
    array = ARRAY.read(record)
    in_row, step = (array.length + (_PIECE - 1)) // _PIECE, array.step
    first, rest = number % in_row * _PIECE, Variable(number // in_row)
    start = Variable(resolve(array.start, frame).address + first * step)
    for a in loop(_AXES):
        with when(array.lengths[a] > 1):
            start.add(rest % array.lengths[a] * array.strides[a])
            rest.set(rest // array.lengths[a])
    scalar = F32 if read.size < 4 or read[:2] == ("f", 4) else F64
    full, count = vector(scalar), minimum(array.length - first, _PIECE)
    split = select(step.equals(read.size), count & -full.lanes, 0)
    tops = []
    for kind, begin, end in ((full, 0, split), (scalar, split, count)):
        tops.append(top := Variable(kind(0)))
        for i in loop(end, begin, kind.lanes):
            size = abs(read.read(Pointer.at(start + i * step), kind))
            top.set(higher(top, select(is_finite(size), size, 0)))
            shift = 0.5 / roundoff(scalar)  # from here on, every number is whole
            with when(((size < shift) & ((size + shift) - shift).differs(size)).bits().differs(0)):
                finish()
    return higher(highest(tops[0]), tops[1]).to(F64)


@kernel
def find_fractions(arguments: Pointer, frame: Pointer, *, formats: tuple[Format, Format]) -> None:
    """The arrays take turns, so that one of whole numbers does not delay the other's answer."""
    args, chunk = SEARCH.read(arguments), FRAME.read(frame).index[GROUP_BLOCK]
    peaks = Pointer((resolve(args.peaks, frame) + 16 * chunk).name, F64)
    peaks[0] = peaks[1] = _FRACTIONAL
    arrays = [args.arrays + 8 * ARRAY.words * k for k in (0, 1)]
    shares = [(ARRAY.read(array).pieces + args.chunks - 1) // args.chunks for array in arrays]
    tops = [Variable(F64(0)) for _ in arrays]
    for i in loop(maximum(*shares)):
        for array, share, top, read in zip(arrays, shares, tops, formats, strict=True):
            with when((i < share) & (chunk * share + i < ARRAY.read(array).pieces)):
                top.set(maximum(_piece_peak(array, frame, chunk * share + i, read), top))
    peaks[0], peaks[1] = tops


@kernel
def doubt_wholes(arguments: Pointer, frame: Pointer) -> None:
    args = SEARCH.read(arguments)
    peaks, tops = Pointer(resolve(args.peaks, frame).name, F64), [Variable(F64(0)) for _ in "ab"]
    for chunk in loop(args.chunks):
        with when(peaks[2 * chunk] < 0):
            finish()
        for k, top in enumerate(tops):
            top.set(maximum(peaks[2 * chunk + k], top))
    with when(tops[0] * tops[1] > args.bound.view(F64)):
        report_doubt(frame)


def _array(operand: Operand, order: Sequence[int]) -> list[Size]:
    """With as long rows as its strides allow, taking its axes in `order` from the innermost."""
    if operand.dtype.kind == "c":  # its two planes, as one more axis
        plane = operand.planes()[0]
        axes = [(2, plane.dtype.itemsize)]
    else:
        axes = []
    axes += [(operand.shape[a], operand.strides[a]) for a in order]
    length, step, lengths = 1, 0, []
    for size, stride in axes:
        size = where(stride == 0, 1, size)
        step = where(length == 1, stride, step)
        joins = stride == length * step
        length = length * where(joins, size, 1)
        lengths.append(where(joins, 1, size))
    return ARRAY.pack(
        start=operand.ref.words,
        pieces=prod(lengths) * pieces(length, _PIECE),
        length=length,
        step=step,
        lengths=[*lengths[1:], *[1] * _AXES][:_AXES],
        strides=[*(stride for _, stride in axes[1:]), *[0] * _AXES][:_AXES],
    )


def watch(
    program: Program, operands: Sequence[tuple[Operand, Sequence[int]]], bound: Size = 0
) -> None:
    """Add stages that stop the run in doubt if both operands are whole numbers, and the product of
    their largest is over `bound`. Each comes with the order of its axes, innermost first."""
    size = sum(real(prod(each.shape)) * each.dtype.itemsize for each, _ in operands)
    cycles = program.machine.cycles({"byte": size})
    chunks = program.threads_for(cycles / 8)
    words = SEARCH.pack(
        arrays=[word for each in operands for word in _array(*each)],
        peaks=program.shared("peaks", 16 * chunks).words,
        chunks=chunks,
        bound=program.tape.symbol(real(bound)),
    )
    formats = tuple(each.planes()[0].format for each, _ in operands)
    find = program.step(find_fractions, words, formats=formats)
    judge = find._replace(name=doubt_wholes.name, kernel=program.link(doubt_wholes))
    program.add(Stage("look for fractions", [Cut(chunks)], [], cycles, lambda *_: [find]))
    program.add(Stage("stop if there are none", [], [], 0.0, lambda *_: [judge]))
