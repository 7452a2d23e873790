"""Prepared filters beside `cg.conv` at a batch of one, and streams beside SciPy's `lfilter`.

Run: python benchmarks/prepared.py [NAME ...]
"""

import numpy as np
from common import make_parser, turn
from scipy.signal import lfilter

import convgrad as cg
from convgrad.bench.table import draw, duration

IMAGES = {f"{c} on {n}": (c, n) for c, n in ((16, 112), (64, 56), (128, 28), (256, 14), (512, 7))}
STREAMS = {f"FIR {taps}": taps for taps in (8, 32, 128, 512, 2048)}
BLOCK = 256
rng = np.random.default_rng(0)


def images(name):
    channels, size = IMAGES[name]
    for layout in ("NCHW", "NHWC"):
        sizes = {"N": 1, "C": channels, "H": size, "W": size}
        x = rng.standard_normal([sizes[letter] for letter in layout], "float32")
        kernel = (3, 3, channels, channels) if layout == "NHWC" else (channels, channels, 3, 3)
        weight, options = rng.standard_normal(kernel, "float32"), {"padding": 1, "layout": layout}
        prepared = cg.prepare(weight, **options)
        yield layout, "cg.conv", lambda: prepared(x), lambda: cg.conv(x, weight, **options)  # noqa: B023


def streams(name):
    for dtype in ("float32", "float64"):
        taps, block = (rng.standard_normal(n, dtype) for n in (STREAMS[name], BLOCK))
        stream = cg.prepare(taps[None, None, ::-1], padding="causal").stream()
        state, one, signal = np.zeros(len(taps) - 1, dtype), np.ones(1, dtype), block[None, None]

        def scipys():
            nonlocal state
            y, state = lfilter(taps, one, block, zi=state)  # noqa: B023
            return y

        yield dtype, "lfilter", lambda: stream(signal), scipys  # noqa: B023


def main():
    args = make_parser(__doc__, IMAGES | STREAMS, rounds=5, seconds=0.05).parse_args()
    rows = []
    for name in args.names:
        for form, rival, ours, theirs in (images if name in IMAGES else streams)(name):
            for _ in range(3):
                result, expected = ours().ravel(), theirs().ravel()
                assert np.linalg.norm(result - expected) < 2e-5 * np.linalg.norm(expected)
            turns = [[turn(f, args.seconds) for f in (ours, theirs)] for _ in range(args.rounds)]
            mine, other = np.min(turns, axis=0)
            row = {"filter": name, "form": form, "prepared": duration(mine), "rival": rival}
            rows.append(row | {"its time": duration(other), "ratio": f"{other / mine:.2f}"})
    print(draw(rows))


if __name__ == "__main__":
    main()
