"""Sparse operands against our own dense path, and against `toarray()` followed by it."""

import argparse
import time
from collections.abc import Callable

import numpy as np
from common import make_parser, report, shrunk
from scipy.sparse import coo_array

import convgrad as cg
from convgrad.bench.table import duration, times

# name: batch, input channels, output channels, side, kernel, stride
LAYERS = {
    "resnet-56": (16, 64, 64, 56, 3, 1),
    "resnet-28": (16, 128, 128, 28, 3, 1),
    "resnet-14": (16, 256, 256, 14, 3, 1),
    "cifar-32": (64, 32, 64, 32, 3, 1),
    "resnet-down": (16, 64, 128, 56, 3, 2),
    "squeeze-56": (8, 256, 64, 56, 1, 1),
    "events": (16, 2, 32, 128, 5, 1),
    "mnist-1": (64, 1, 32, 28, 3, 1),
}
DENSITIES = (0.001, 0.01, 0.03, 0.1, 0.3)


def best_times(contestants: list[Callable[[], np.ndarray]], rounds: int) -> list[float]:
    expected, *others = (run() for run in contestants)
    for result in others:
        if not np.linalg.norm(result - expected) <= 2e-5 * np.linalg.norm(expected):
            raise SystemExit("the sparse and dense results differ")
    # On one thread, processor time leaves out whatever else the machine is doing.
    clock = time.process_time if cg.get_num_threads() == 1 else time.perf_counter
    best = [np.inf] * len(contestants)
    for _ in range(rounds):
        for number, run in enumerate(contestants):
            start = clock()
            run()
            best[number] = min(best[number], clock() - start)
    return best


def measure(name: str, density: float, args: argparse.Namespace) -> list[float]:
    """Seconds for the dense path, for conversion and the dense path, and for the sparse path."""
    batch, inputs, outputs, side, kernel, stride = LAYERS[name]
    batch, layout = shrunk(batch, args.shrink), args.layout
    rng = np.random.default_rng(0)
    sizes = {"N": batch, "C": inputs, "H": side, "W": side}
    options = {"stride": stride, "padding": kernel // 2, "layout": layout, "weight_layout": "OIHW"}
    x = rng.standard_normal([sizes[letter] for letter in layout], np.float32)
    weight = rng.standard_normal((outputs, inputs, kernel, kernel), np.float32)
    grad = cg.conv(x, weight, **options)
    dense, run = {
        "weight": (x, lambda data: cg.conv_grad_weight(grad, data, weight.shape, **options)),
        "forward": (x, lambda data: cg.conv(data, weight, **options)),
        "input": (grad, lambda data: cg.conv_grad_input(data, weight, x.shape, **options)),
    }[args.which]
    dense *= rng.random(dense.shape, np.float32) < density
    sparse = coo_array(dense)
    contestants = [lambda: run(dense), lambda: run(sparse.toarray()), lambda: run(sparse)]
    return best_times(contestants, args.rounds)


def main() -> None:
    parser = make_parser(__doc__, LAYERS, rounds=7)
    passes = ("weight", "forward", "input")
    parser.add_argument("--pass", dest="which", choices=passes, default="weight")
    parser.add_argument("--layout", choices=("NCHW", "NHWC"), default="NCHW")
    parser.add_argument("--threads", type=int, default=cg.get_num_threads())
    arguments = parser.parse_args()
    cg.set_num_threads(arguments.threads)
    rows = []
    for name in arguments.names:
        found = {density: measure(name, density, arguments) for density in DENSITIES}
        row = {"layer": name, "dense": duration(min(dense for dense, _, _ in found.values()))}
        for density, (dense, both, ours) in found.items():
            row[f"ratio at {100 * density:g}%"] = f"{times(dense / ours)} ({times(both / ours)})"
        rows.append(row)
    legend = "Speed-up over the dense path (and over converting to dense first), by density"
    report(arguments, rows, f"{legend}: {arguments.which} pass, {arguments.layout}, float32.")


if __name__ == "__main__":
    main()
