"""The last step of an FFT script: transforming back, judging the results, and storing them."""

from collections.abc import Callable, Iterator

from convgrad.cpu.conv.fft import steps
from convgrad.cpu.conv.fft.measures import Measures, peak_of
from convgrad.cpu.conv.fft.steps import DATA
from convgrad.cpu.guard.noise import Promise, Verdict
from convgrad.cpu.guard.witness import Reading, Witnesses
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.runtime.driver import (
    BOX_AXES,
    FRAME,
    INDICES,
    REF_WORDS,
    report_non_finite,
    resolve,
)
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, repeat, set_bits, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, I64, Pointer, Type, Value, Variable, minimum, select, stack

RESULTS = Record(
    f"data:{DATA.words} residual:2 bias:{REF_WORDS} scale:{REF_WORDS} witnesses* rescue* rescuer "
    f"positions:{BOX_AXES} periods:{BOX_AXES} sizes:{BOX_AXES} strides:{BOX_AXES}"
)
"""Along each axis, a box has results at so many `positions`, which are `strides` apart in it and
`periods` apart in a target of these `sizes`."""

_MOST_PRODUCTS = 512  # for one suspect


class Kept:
    """The results of one output that go to the target. The rest of its box is waste."""

    def __init__(
        self, arguments: Pointer, frame: Pointer, output: Value, scalar: Type, reading: Reading
    ) -> None:
        self.args, self._full = RESULTS.read(arguments), vector(scalar)
        args, self.data = self.args, DATA.read(self.args.data)
        self.factor = self._full(steps.shrinking(self.data, scalar))
        self._witnesses = Witnesses(args.witnesses, frame, reading)
        self._channel, self._phase = output // self.data.items[2], output % self.data.items[2]
        self._corner, self._counts = [], []
        for a in range(1 + reading.rank):
            back = a - 1 - reading.rank
            self._corner.append(FRAME.read(frame).index[INDICES + back] * args.positions[a])
            rest = args.sizes[a] - self.data.origins[(self._phase + 1) * BOX_AXES + back]
            there = (rest + args.periods[a] - 1) // args.periods[a]
            self._counts.append(minimum(args.positions[a], there - self._corner[a]))

    def vectors(
        self, goes_on: Callable[[], Value] = lambda: BOOL(1)
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Where each is in the box, its lanes that are kept, and its first example and position."""
        lanes, corner, counts = self._full.lanes, self._corner, self._counts

        def rows(at: Value, place: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
            if (a := len(place)) == len(counts) - 1:
                yield at, place
                return
            for i in loop(counts[a]):
                yield from rows(at + i * self.args.strides[a], [*place, corner[a] + i])

        for row, place in rows(I64(0), corner[:1]):
            i = Variable(0)
            for _ in repeat(lambda: (i < counts[-1]) & goes_on()):  # noqa: B023
                kept = ((I64(1) << minimum(counts[-1] - i, lanes)) - 1).as_lanes(lanes)
                yield row + i * (self._full.size // lanes), kept, [*place, corner[-1] + i]
                i.add(lanes)

    def is_witnessed(self, place: list[Value], lane: Value, need: Value, budget: Variable) -> Value:
        own = Variable(_MOST_PRODUCTS)
        place = [*place[:-1], place[-1] + lane]
        answer = self._witnesses.suffice(place, self._channel, self._phase, need, own)
        budget.add(own - (_MOST_PRODUCTS + 1))
        return answer


@kernel
def from_spectra(
    arguments: Pointer,
    frame: Pointer,
    *,
    scalar: Type,
    final: Epilogue,
    formats: tuple[Format, Format],
    rounded: Format | None,
    reading: Reading,
    promise: Promise,
) -> None:
    """The residual goes where the first spectrum was."""
    args, full = RESULTS.read(arguments), vector(scalar)
    data, size = DATA.read(args.data), stack(scalar, 1)
    box, residual = resolve(data.box, frame), resolve(data.spectra, frame)
    for spectrum, own, output in steps.boxes(data, frame):
        kept = Kept(arguments, frame, output, scalar, reading)
        measures = Measures.load(spectrum + data.bytes, scalar)
        steps.transform(data, box, spectrum)
        size[0] = measures.size(peak_of(box, data.bytes, full) * kept.factor[0])
        verdict = Verdict.on(full(size[0]), promise)
        report_non_finite(size[0] / select(measures.gaps > 0, 0, scalar(1)), frame, mended=True)
        budget = Variable(select(measures.gaps > 0, 0, data.bytes // (2 * scalar.size) + 256))
        for at, lanes, place in kept.vectors(lambda: budget > 0):  # noqa: B023
            for lane in set_bits(
                (verdict.suspects((box + at).load(full) * kept.factor) & lanes).bits()
            ):
                with when(budget > 0):
                    with when(~kept.is_witnessed(place, lane, verdict.need[0], budget)):
                        budget.set(0)
        is_final = budget <= 0
        with when(is_final):
            call(args.rescuer, arguments, frame, output, size)

        if final.residual:
            call(args.residual[0], args.residual[1], own)
        bias = formats[epilogue.BIAS].read(resolve(args.bias, own), scalar)
        scale = formats[epilogue.SCALE].read(resolve(args.scale, own), scalar)
        bias = rounded.decode(rounded.encode(bias), scalar) if rounded else bias
        rows = {epilogue.BIAS: [full(bias)], epilogue.SCALE: [full(scale)]}
        factor = select(is_final, 1, kept.factor)
        for at in loop(data.filled, step=full.size):
            value = (box + at).load(full) * factor
            total = Variable(select(is_final, value, verdict.result(value)))
            stored = [(residual + at).load(full)] if final.residual else [full(0)]
            epilogue.finish(final, [total], rows.__getitem__, stored.copy, BOOL(final.residual))
            (box + at).store(total)
        call(data.move[0], data.move[1], own)
