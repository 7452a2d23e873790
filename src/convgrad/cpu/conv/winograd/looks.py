"""The guard's two looks at the weight's side: for repeated taps, and at a gradient's sums."""

from functools import reduce
from operator import or_

from convgrad.cpu.guard.noise import Promise, higher, highest, peak, report_noise
from convgrad.cpu.kernels.panels import ABSENT, PANELS, columns_of
from convgrad.cpu.runtime.driver import REF_WORDS, resolve
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.record import Record
from convgrad.jit.values import F64, I64, Pointer, Type, Variable, maximum, select

REPEATS = Record(f"point:{REF_WORDS} peaks:{REF_WORDS} count row_bytes pieces depth")
"""One point of a panel, which tells its `count` rows apart, and their peaks."""

SUMS = Record(f"staging:{PANELS.words} sums:{REF_WORDS} point_bytes factors* points count")
"""`count` rows at each point. The transform back multiplies by at most that point's factor."""

_ROUNDINGS = 8  # of the largest weighted sum, in a result


@kernel
def weigh_repeats(arguments: Pointer, frame: Pointer, *, full: Type) -> None:
    """Raise the peaks of targets whose taps repeat from one source channel to the next.

    Equal products round alike, so their errors grow with their number and not with its root.
    """
    args = REPEATS.read(arguments)
    point, peaks, pitch = resolve(args.point, frame), resolve(args.peaks, frame), args.row_bytes
    each = full((args.depth.to(F64) / args.count.to(F64)).to(full.times(1)))
    for column in loop(pitch, step=full.size):
        repeats = Variable(full(-1))  # one may be chance
        for row in loop(args.count, start=1):
            own, *others = (
                (point + (maximum(row - lag, 0) * pitch + column)).load(full)
                for lag in (0, 1, 2, 3, 4, args.pieces)
            )
            is_repeat = reduce(or_, map(own.equals, others)) & own.differs(0)
            repeats.add(select(is_repeat, full(1), 0))
        with when((repeats > 0).bits().differs(0)):
            factor = (maximum(repeats, 0) * each + 1).root()
            for row in loop(args.count):
                cell = peaks + (row * pitch + column)
                cell.store(cell.load(full) * factor)


@kernel
def weigh_sums(arguments: Pointer, frame: Pointer, *, full: Type, promise: Promise) -> None:
    """Report the rounding error of a panel of the gradient, and its largest staged tap."""
    args, scalar = SUMS.read(arguments), full.times(1)
    staging, sums = PANELS.read(args.staging), resolve(args.sums, frame)
    staged, pitch = resolve(staging.panels, frame), staging.row_bytes
    for strip in loop(pitch // full.size):
        largest, signal = Variable(full(0)), Variable(full(0))
        for point in loop(args.points):
            top, first = Variable(full(0)), sums + (point * args.point_bytes + strip * full.size)
            for row in loop(args.count):
                top.set(higher(top, peak([(first + row * pitch).load(full)])))
            largest.set(higher(largest, top * full(args.factors[point].view(F64).to(scalar))))
        for row in loop(staging.row_count):
            with when(staging.rows[row].differs(ABSENT)):
                taps = (staged + (row * pitch + strip * full.size)).load(full)
                signal.set(higher(signal, abs(taps)))
        # Columns that do not exist hold whatever was in scratch.
        columns = columns_of(staging, frame, strip, full.lanes).load(I64.times(full.lanes))
        error, size = (highest(select(columns.differs(ABSENT), v, 0)) for v in (largest, signal))
        report_noise(frame, error.to(F64) * _ROUNDINGS, size, promise)
