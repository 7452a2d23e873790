"""Loop over inputs whose size changes on every call, beside PyTorch.

Each size is new to both. "Added" is how much longer its first call takes than its next ones: the
median and the ninth decile. Run: python benchmarks/changing_sizes.py [NAME ...]
"""

import statistics
import time

import numpy as np
import torch
from common import PAUSE_SECONDS, make_parser, shrunk

import convgrad as cg
from convgrad.bench.table import draw, duration

SIZES = 100

# The weight's shape, the range of each length, and the options.
LAYERS = {
    "3x3": ((64, 64, 3, 3), (24, 128), {"padding": 1}),
    "stem": ((32, 3, 7, 7), (128, 400), {"padding": 3, "stride": 2}),
    "1x1": ((128, 64, 1, 1), (24, 128), {}),
    "depthwise": ((96, 1, 5, 5), (24, 128), {"padding": 2, "groups": 96}),
    "speech": ((128, 80, 3), (200, 3000), {"padding": 1}),
    "FIR": ((1, 1, 63), (8000, 160000), {"padding": 31}),
    "filter bank": ((64, 1, 400), (16000, 160000), {"stride": 160}),
}


def ours(x, weight, options, backward):
    y = cg.conv(x, weight, **options)
    return cg.conv_backward(y, x, weight, wrt=("input", "weight"), **options) if backward else y


def theirs(x, weight, options, backward):
    x, weight = (torch.from_numpy(array).requires_grad_(backward) for array in (x, weight))
    y = (torch.conv1d if x.ndim == 3 else torch.conv2d)(x, weight, **options)
    return torch.autograd.grad(y, (x, weight), y.detach()) if backward else y


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(name, backward, rounds, shrink):
    shape, (low, high), options = LAYERS[name]
    rng = np.random.default_rng(backward)
    weight, channels = rng.standard_normal(shape, "float32"), shape[1] * options.get("groups", 1)
    cells = rng.standard_normal(channels * high ** (len(shape) - 2), "float32")
    drawn = rng.integers(low, high, (8 * SIZES * (rounds + 1), len(shape) - 2))
    sizes = iter(dict.fromkeys(map(tuple, drawn.tolist())))

    def inputs():
        for size, _ in zip(sizes, range(shrunk(SIZES, shrink)), strict=False):
            yield (
                cells[: channels * np.prod(size)].reshape(1, channels, *size),
                weight,
                options,
                backward,
            )

    totals = {ours: 0.0, theirs: 0.0}
    for number in range(1 + rounds):  # the first loop compiles
        calls = list(inputs())
        for function in totals:
            time.sleep(PAUSE_SECONDS)
            totals[function] += sum(seconds(function, *call) for call in calls) * bool(number)
    time.sleep(PAUSE_SECONDS)
    times = [[seconds(ours, *call) for _ in range(3)] for call in inputs()]
    added = [(first - min(later)) / (1 + backward) for first, *later in times]
    median, high = (duration(max(x, 1e-6)) for x in np.quantile(added, [0.5, 0.9]))
    row = {"layer": name, "pass": "step" if backward else "forward"}
    row |= {"added to a call": median, "ninth decile": high}
    return row | {"loop, over PyTorch": f"{totals[theirs] / totals[ours]:.2f}"}


def main():
    args = make_parser(__doc__, LAYERS, rounds=2).parse_args()
    torch.set_num_threads(cg.get_num_threads())
    rows = [
        measure(name, b, args.rounds, args.shrink) for name in args.names for b in (False, True)
    ]
    print(draw(rows))
    mean = statistics.geometric_mean(max(float(row["loop, over PyTorch"]), 0.01) for row in rows)
    print(f"\nGeometric mean over PyTorch: {mean:.2f}")


if __name__ == "__main__":
    main()
