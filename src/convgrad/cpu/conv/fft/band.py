"""The sums along a volume's first axis, over the spectra of a run of slices.

Output t is the sum over k of term t + k times tap k, and takes the place of term t. A chunk has
some bins of every spectrum, so each spectrum comes from memory once.
"""

from convgrad.cpu.conv.fft.butterflies import Pair
from convgrad.cpu.conv.fft.measures import Measures
from convgrad.cpu.conv.fft.steps import add_product
from convgrad.cpu.runtime.driver import FRAME, REF_WORDS, TARGET_BLOCK, resolve
from convgrad.cpu.runtime.memory import LINE
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, when
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.record import Record
from convgrad.jit.values import I64, Pointer, Type, Value, Variable, maximum, minimum

HEIGHT = 5
"""The outputs that are summed at once: enough to hide a product's latency, in 16 registers."""

LIVE = Record("index count axis step first stop")
"""Of a run's `count` terms or outputs, which the frame's `index` numbers, those from `first` to
`stop` meet the array. Both fall by a `step` for each box along the frame's `axis`."""

BAND = Record(
    f"slices:{REF_WORDS} kernels:{REF_WORDS} column:{REF_WORDS} terms* outputs* "
    "taps bytes pitch share"
)
"""A chunk takes a `share` of each spectrum's bytes. `column` has room for one pair of each tap,
each term, and `HEIGHT` more."""


def _live(words: Pointer, frame: Pointer) -> tuple[Value, Value]:
    args = LIVE.read(words)
    passed = FRAME.read(frame).index[args.axis] * args.step
    return maximum(args.first - passed, 0), minimum(args.stop - passed, args.count)


@kernel
def skip_padding(arguments: Pointer, frame: Pointer) -> None:
    """End the script of a slice that lies outside the array."""
    first, stop = _live(arguments, frame)
    number = FRAME.read(frame).index[LIVE.read(arguments).index]
    with when((number < first) | (number >= stop)):
        finish(1)


@kernel
def sum_band(arguments: Pointer, frame: Pointer, *, scalar: Type) -> None:
    args, full = BAND.read(arguments), vector(scalar)
    slices, kernels, factors = (resolve(r, frame) for r in (args.slices, args.kernels, args.column))
    (first, stop), (_, outputs) = _live(args.terms, frame), _live(args.outputs, frame)
    size, pitch, taps = 2 * full.size, args.pitch, args.taps
    cells, start = factors + taps * size, FRAME.read(frame).index[TARGET_BLOCK] * args.share
    spectra = (slices, cells, first, stop), (kernels, factors, I64(0), taps)
    tiles = maximum((outputs + HEIGHT - 1) // HEIGHT, 1)
    fetches = [(high - low + tiles - 1) // tiles for _, _, low, high in spectra]

    for j in loop(LIVE.read(args.terms).count + HEIGHT):
        Pair(full(0), full(0)).store(cells + j * size)
    for at in loop(start + args.share, start=start, step=size):
        for source, to, low, high in spectra:
            for j in loop(high, start=low):
                Pair.load(source + (at + j * pitch), full).store(to + j * size)
        for t in loop(outputs, step=HEIGHT):
            # The spectra are too many streams for the processor's own prefetcher.
            for (source, _, low, _), count in zip(spectra, fetches, strict=True):
                begin = low + t // HEIGHT * count
                for j in loop(begin + count, start=begin):
                    for line in range(0, size, LINE):
                        prefetch(source + (at + j * pitch + (size + line)))
            totals = [(Variable(full(0)), Variable(full(0))) for _ in range(HEIGHT)]
            for k in loop(minimum(stop - t, taps), start=maximum(first - t - (HEIGHT - 1), 0)):
                factor, window = Pair.load(factors + k * size, full), cells + (t + k) * size
                for i, (real, imag) in enumerate(totals):
                    new = add_product(Pair(real, imag), Pair.load(window + i * size, full), factor)
                    real.set(new.real)
                    imag.set(new.imag)
            for i, total in enumerate(totals):
                with when(t + i < outputs):
                    Pair(*total).store(slices + (at + (t + i) * pitch))

    with when(start.equals(0)):
        for t in loop(outputs):
            sums = [Variable(scalar(0)) for _ in Measures._fields]
            for j in loop(minimum(stop, t + taps), start=maximum(first, t)):
                term = Measures.load(slices + (args.bytes + j * pitch), scalar)
                term.add_to(sums, Measures.load(kernels + (args.bytes + (j - t) * pitch), scalar))
            Measures(*sums).store(slices + (args.bytes + t * pitch))
