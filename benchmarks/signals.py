"""One signal at a time: FIR filters on short blocks, and resampling, beside SciPy and NumPy.

A stream's call is one block of 256 samples. A resampler's call has a length that it has not met.
Run: python benchmarks/signals.py [NAME ...]
"""

import itertools
from functools import partial

import numpy as np
from common import Contest, compete, make_parser, shrunk
from scipy import signal

import convgrad as cg

BLOCK, SAMPLES = 256, 44100


def stream(count, name, dtype, shrink):
    rng = np.random.default_rng(0)
    taps, block = (rng.standard_normal(n, dtype) for n in (count, BLOCK))
    ours = cg.prepare(taps[None, None, ::-1], padding="causal").stream()
    state = history = np.zeros(count - 1, dtype)
    one, batch, reverse = np.ones(1, dtype), block[None, None], taps[::-1].copy()

    def scipys():
        nonlocal state
        y, state = signal.lfilter(taps, one, block, zi=state)
        return y

    def numpys():
        nonlocal history
        joined = np.concatenate((history, block))
        history = joined[BLOCK:]
        return np.correlate(joined, reverse)

    rivals = {"SciPy": scipys, "NumPy": numpys}
    traffic = taps.nbytes + 2 * block.nbytes
    return Contest(name, {"ours": lambda: ours(batch)[0, 0]}, rivals, 2 * count * BLOCK, traffic)


def resampling(up, down, name, dtype, shrink):
    """With the filter that `resample_poly` designs, here made once."""
    longer, length = max(up, down), shrunk(SAMPLES, shrink)
    taps = (up * signal.firwin(20 * longer + 1, 1 / longer, window=("kaiser", 5.0))).astype(dtype)
    samples = np.random.default_rng(0).standard_normal(2 * length, dtype)
    weight = taps[None, None, ::-1].copy()

    def ours(x):
        return cg.conv(x[None, None], weight, input_dilation=up, stride=down, padding="full")[0, 0]

    def on_new_lengths(function):
        # Steps of a large prime spread evenly between half and one and a half times the length.
        lengths = (length // 2 + 7919 * n % length for n in itertools.count())
        return lambda: function(samples[: next(lengths)])

    rivals = {"SciPy": on_new_lengths(partial(signal.upfirdn, taps, up=up, down=down))}
    flops, traffic = 2 * length * len(taps) / down, length * (1 + up / down) * samples.itemsize
    return Contest(name, {"ours": on_new_lengths(ours)}, rivals, flops, traffic)


JOBS = {
    **{f"FIR {taps}": partial(stream, taps) for taps in (8, 32, 128, 512, 2048)},
    **{f"resample {up}/{down}": partial(resampling, up, down) for up, down in ((160, 147), (1, 3))},
}


def main():
    args = make_parser(__doc__, JOBS, rounds=4, seconds=0.05).parse_args()
    cases = itertools.product(("float64", "float32"), args.names)
    compete(args, (JOBS[name](f"{name}, {dtype}", dtype, args.shrink) for dtype, name in cases))


if __name__ == "__main__":
    main()
