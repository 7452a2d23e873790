"""Time pooling, forward plus gradient, against PyTorch, and wide windows against image filters."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from common import make_parser, report, shrunk, turn
from scipy import ndimage

import convgrad as cg
from convgrad.bench.report import standing
from convgrad.bench.table import duration, times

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
WIDE = [
    Case("13x13 stride 1", (1, 1, 1024, 1024), 13, 1, 6),
    Case("101x101 stride 1", (1, 1, 1024, 1024), 101, 1, 50),
    Case("301x301 stride 1", (1, 1, 1024, 1024), 301, 1, 150),
    Case("1-D, 1001 stride 1", (1, 1, 1 << 20), 1001, 1, 500),
    Case("3-D, 15x15x15 stride 1", (1, 1, 100, 100, 100), 15, 1, 7),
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
    return race(steps, args)


def filters(kind: str, case: Case, args: argparse.Namespace) -> list[float]:
    """Seconds for a forward pass: ours, SciPy's, and OpenCV's if it is there and takes the rank."""
    shape = (shrunk(case.shape[2], args.shrink), *case.shape[3:])
    x, size = np.random.default_rng(0).random(shape, np.float32), case.window
    pool = cg.max_pool if kind == "max" else partial(cg.avg_pool, count_padding=True)
    rival = ndimage.maximum_filter if kind == "max" else ndimage.uniform_filter
    steps = [
        lambda: pool(x[None, None], size, stride=1, padding=case.padding)[0],
        lambda: [rival(x, size, mode="constant")],
    ]
    if x.ndim <= 2 and importlib.util.find_spec("cv2"):
        cv2 = importlib.import_module("cv2")
        cv2.setNumThreads(args.threads)
        image, ones = np.atleast_2d(x), np.ones((size if x.ndim == 2 else 1, size), np.uint8)
        blur = partial(cv2.blur, image, ones.shape[::-1], borderType=cv2.BORDER_CONSTANT)
        apply = partial(cv2.dilate, image, ones) if kind == "max" else blur
        steps.append(lambda: [apply().reshape(shape)])
    return race(steps, args)


def race(steps: list[Callable], args: argparse.Namespace) -> list[float]:
    """Check that the steps' results agree, and time them in turn."""
    expected = steps[-1]()
    for step in steps:
        for found, wanted in zip(step(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    clock = time.process_time if args.cpu_time else time.perf_counter
    rounds = [[turn(step, args.seconds, clock) for step in steps] for _ in range(args.rounds)]
    return np.min(rounds, axis=0).tolist()


def cells(titles: list[str], seconds: list[float]) -> dict[str, str]:
    return dict(zip(titles, [*map(duration, seconds), "skipped"], strict=False))


def beside_filters(cases: list[Case], arguments: argparse.Namespace) -> list:
    rows = []
    for case, kind in product(cases, ("max", "avg")):
        seconds = filters(kind, case, arguments)
        row = {"pooling": f"{kind} {case.name}", "input": str(case.shape)}
        row |= cells(["ours", "SciPy", "OpenCV"], seconds)
        rows.append(row | {"ratio": times(min(seconds[1:]) / seconds[0])})
    return ["Forward only, beside image filters:", rows]


def beside_pytorch(cases: list[Case], arguments: argparse.Namespace) -> list:
    rows, ratios = [], []
    for case, kind in product(cases, ("max", "avg")):
        shape = (shrunk(case.shape[0], arguments.shrink), *case.shape[1:])
        seconds = measure(kind, case._replace(shape=shape), arguments)
        row = {"pooling": f"{kind} {case.name}", "input": str(shape)}
        row |= cells(["ours, first", "ours, last", "PyTorch, first", "PyTorch, last"], seconds)
        ratios.append((f"{row['pooling']} on {shape}", min(seconds[2:]) / min(seconds[:2])))
        rows.append(row | {"ratio": times(ratios[-1][1])})
    return [rows, standing(ratios)]


def main() -> None:
    parser = make_parser(__doc__, [case.name for case in CASES + WIDE], rounds=5, seconds=0.05)
    parser.add_argument("--threads", type=int, default=cg.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    cg.set_num_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)

    parts = []
    for table, cases in ((beside_pytorch, CASES + SMALL_IMAGES), (beside_filters, WIDE)):
        if chosen := [case for case in cases if case.name in arguments.names]:
            parts += table(chosen, arguments)
    report(arguments, *parts)


if __name__ == "__main__":
    main()
