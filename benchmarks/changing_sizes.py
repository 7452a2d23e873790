"""Loop over inputs whose size changes on every call, beside PyTorch.

Each size is new to both. "Added" is how much longer its first call takes than its next ones: the
median and the ninth decile. Run: python benchmarks/changing_sizes.py [NAME ...]
"""

import time
from functools import partial

import numpy as np
import torch
from common import PAUSE_SECONDS, make_parser, report, shrunk

import convgrad as cg
from convgrad import autograd, nn
from convgrad.bench.report import standing
from convgrad.bench.table import duration, times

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
POOLS = {"adaptive average": "AdaptiveAvgPool2d", "adaptive max": "AdaptiveMaxPool2d"}


def our_conv(weight, options, backward, x):
    y = cg.conv(x, weight, **options)
    return cg.conv_backward(y, x, weight, wrt=("input", "weight"), **options) if backward else y


def their_conv(weight, options, backward, x):
    x, weight = (torch.from_numpy(array).requires_grad_(backward) for array in (x, weight))
    y = (torch.conv1d if x.ndim == 3 else torch.conv2d)(x, weight, **options)
    return torch.autograd.grad(y, (x, weight), y.detach()) if backward else y


def pool(layer, tensor, backward, x):
    source = tensor(x)
    source.requires_grad = backward
    y = layer(source)
    return y.sum().backward() if backward else y


def contestants(name, backward, rng):
    """Ours and PyTorch's, then the input's channels, its rank and the range of its lengths."""
    if name in POOLS:
        sides = (nn, autograd.Tensor), (torch.nn, torch.from_numpy)
        pair = [partial(pool, getattr(m, POOLS[name])(7), tensor, backward) for m, tensor in sides]
        return *pair, 64, 2, (24, 128)
    shape, lengths, options = LAYERS[name]
    weight = rng.standard_normal(shape, "float32")
    pair = [partial(conv, weight, options, backward) for conv in (our_conv, their_conv)]
    return *pair, shape[1] * options.get("groups", 1), len(shape) - 2, lengths


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(name, backward, rounds, shrink):
    rng = np.random.default_rng(backward)
    ours, theirs, channels, rank, (low, high) = contestants(name, backward, rng)
    cells = rng.standard_normal(channels * high**rank, "float32")
    drawn = rng.integers(low, high, (8 * SIZES * (rounds + 1), rank))
    sizes = iter(dict.fromkeys(map(tuple, drawn.tolist())))

    def inputs():
        for size, _ in zip(sizes, range(shrunk(SIZES, shrink)), strict=False):
            yield cells[: channels * np.prod(size)].reshape(1, channels, *size)

    totals = {ours: 0.0, theirs: 0.0}
    for number in range(1 + rounds):  # the first loop compiles
        arrays = list(inputs())
        for function in totals:
            time.sleep(PAUSE_SECONDS)
            totals[function] += sum(seconds(function, x) for x in arrays) * bool(number)
    time.sleep(PAUSE_SECONDS)
    thrice = [[seconds(ours, x) for _ in range(3)] for x in inputs()]
    added = [(first - min(later)) / (1 + backward) for first, *later in thrice]
    median, high = (duration(max(x, 1e-6)) for x in np.quantile(added, [0.5, 0.9]))
    row = {"layer": name, "pass": "step" if backward else "forward"}
    row |= {"added to a call": median, "ninth decile": high}
    ratio = totals[theirs] / totals[ours]
    return row | {"loop's ratio": times(ratio)}, (f"{name}, {row['pass']}", ratio)


def main():
    args = make_parser(__doc__, LAYERS | POOLS, rounds=2).parse_args()
    torch.set_num_threads(cg.get_num_threads())
    cases = [(name, backward) for name in args.names for backward in (False, True)]
    rows, ratios = zip(*(measure(*case, args.rounds, args.shrink) for case in cases), strict=True)
    report(args, list(rows), standing(list(ratios)))


if __name__ == "__main__":
    main()
