"""Time pooling, forward plus gradient, against PyTorch in both layouts."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from common import make_parser, shrunk, turn

import convgrad as cg

Step = Callable[[], tuple[np.ndarray, np.ndarray]]


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    window: int
    stride: int
    padding: int = 0


CASES = [
    Case("2x2 stride 2", (32, 64, 32, 32), 2, 2),
    Case("3x3 stride 2", (8, 64, 112, 112), 3, 2, 1),
    Case("1-D, 4 stride 4", (16, 64, 2048), 4, 4),
    Case("3-D, 2x2x2 stride 2", (4, 32, 16, 32, 32), 2, 2),
]
SMALL_IMAGES = [
    Case("2x2 stride 2", (64, 128, 8, 8), 2, 2),
    Case("2x2 stride 2", (64, 256, 4, 4), 2, 2),
]


def last(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def ours(kind: str, case: Case, x: np.ndarray, grad: np.ndarray, channels_last: bool) -> Step:
    options = {"stride": case.stride, "padding": case.padding}
    if channels_last:
        x, grad = last(x), last(grad)
        options["layout"] = "N" + "DHW"[2 - x.ndim :] + "C"

    def step() -> tuple[np.ndarray, np.ndarray]:
        if kind == "max":
            y, indices = cg.max_pool(x, case.window, return_indices=True, **options)
            dx = cg.max_pool_grad(grad, x, case.window, indices=indices, **options)
        else:
            y = cg.avg_pool(x, case.window, **options)
            dx = cg.avg_pool_grad(grad, x.shape, case.window, **options)
        return (np.moveaxis(y, -1, 1), np.moveaxis(dx, -1, 1)) if channels_last else (y, dx)

    return step


def pytorch(kind: str, case: Case, x: np.ndarray, grad: np.ndarray, channels_last: bool) -> Step:
    shapes, rank = (grad.shape, x.shape), x.ndim - 2
    sizes = [(value,) * rank for value in (case.window, case.stride, case.padding)]
    if rank == 1:  # PyTorch has channels last only for images
        x, grad, rank = x[:, :, None], grad[:, :, None], 2
        sizes = [(first, *size) for first, size in zip((1, 1, 0), sizes, strict=True)]
    source, seed = (
        torch.from_numpy(last(a)).movedim(-1, 1) if channels_last else torch.from_numpy(a)
        for a in (x, grad)
    )
    source.requires_grad_()
    pool = getattr(torch.nn.functional, f"{kind}_pool{rank}d")
    options = {} if kind == "max" else {"count_include_pad": False}

    def step() -> tuple[np.ndarray, np.ndarray]:
        y = pool(source, *sizes, **options)
        (dx,) = torch.autograd.grad(y, source, seed)
        return y.detach().numpy().reshape(shapes[0]), dx.numpy().reshape(shapes[1])

    return step


def measure(kind: str, case: Case, args: argparse.Namespace) -> list[float]:
    """Seconds for a step: ours with channels first and last, then PyTorch's."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(case.shape, np.float32)
    y = cg.avg_pool(x, case.window, stride=case.stride, padding=case.padding)
    grad = rng.standard_normal(y.shape, np.float32)
    steps = [make(kind, case, x, grad, on) for make in (ours, pytorch) for on in (False, True)]
    expected = steps[-1]()
    for step in steps:
        for found, wanted in zip(step(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    clock = time.process_time if args.cpu_time else time.perf_counter
    rounds = [[turn(step, args.seconds, clock) for step in steps] for _ in range(args.rounds)]
    return np.min(rounds, axis=0).tolist()


def main() -> None:
    parser = make_parser(__doc__, [case.name for case in CASES], rounds=5, seconds=0.05)
    parser.add_argument("--threads", type=int, default=cg.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    cg.set_num_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)

    print(f"float32, forward plus gradient, in ms. Threads: {arguments.threads}.\n")
    print("| Pooling | Input | Ours, first | Ours, last | PyTorch, first | PyTorch, last | Ratio |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    ratios = []
    for case in (case for case in CASES + SMALL_IMAGES if case.name in arguments.names):
        shape = (shrunk(case.shape[0], arguments.shrink), *case.shape[1:])
        for kind in ("max", "avg"):
            times = measure(kind, case._replace(shape=shape), arguments)
            ratio = min(times[2:]) / min(times[:2])
            if case in CASES:
                ratios.append(ratio)
            cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in times)
            print(f"| {kind} {case.name} | {shape} | {cells} | {ratio:.2f} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean of the first {len(ratios)} ratios (better layouts): {mean:.2f}")


if __name__ == "__main__":
    main()
