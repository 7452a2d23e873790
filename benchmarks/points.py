"""A step of point convolution on voxelised surfaces, against spconv and plain PyTorch.

The points come in random order, unless --sorted. A step has its pairs already, as most layers of a
network do, and the search for them is a row of its own. With --growth, ten times the points.
"""

import argparse
import importlib
import math
import tracemalloc
from collections.abc import Callable
from itertools import product

import numpy as np
from common import Contest, Step, compete, make_parser, report, rival, shrunk, turn

import convgrad as cg
from convgrad import points
from convgrad.bench.table import duration, mebibytes, times

POINTS = 100_000
SAME, DOWN = {"submanifold": True}, {"stride": 2}
# name: input channels, output channels, kernel, options. Without channels it is the search.
LAYERS = {
    "16 channels": (16, 16, 3, SAME),
    "32 channels": (32, 32, 3, SAME),
    "64 channels": (64, 64, 3, SAME),
    "128 channels": (128, 128, 3, SAME),
    "first, 4 to 32": (4, 32, 5, SAME),
    "down 2, 32 to 64": (32, 64, 2, DOWN),
    "down 3, 32 to 64": (32, 64, 3, DOWN | {"padding": 1}),
    "search": (0, 0, 3, SAME),
    "search, down 3": (0, 0, 3, DOWN | {"padding": 1}),
}


def surface(count: int, in_order: bool) -> tuple[np.ndarray, tuple[int, ...]]:
    """The voxels that a bumpy sphere passes through, and their grid."""
    rng, radius = np.random.default_rng(0), math.sqrt(count / 17)
    heights, turns = np.linspace(-1, 1, 12 * count), np.arange(12 * count) * 2.399963
    rings = np.sqrt(1 - heights**2)
    rays = np.stack([heights, rings * np.cos(turns), rings * np.sin(turns)], 1)
    spots = rays * (radius * (1 + 0.1 * np.sin(5 * rays).prod(1, keepdims=True)))
    shape = (1, *[2 * math.ceil(1.2 * radius) + 2] * 3)
    cells = np.ravel_multi_index((0, *(spots + shape[1] / 2).astype(int).T), shape)
    cells = np.unique(cells)[:count]
    cells = cells if in_order else rng.permutation(cells)
    return np.stack(np.unravel_index(cells, shape), 1), shape[1:]


def numbers(coordinates: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The row of each wanted point, or -1."""
    keys, sought = ((rows + 8) @ (2 ** np.array([45, 30, 15, 0])) for rows in (coordinates, wanted))
    order = keys.argsort()
    found = order[np.searchsorted(keys, sought, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[found] == sought, found, -1)


def by_hand(torch, coordinates, outputs, options, *arrays) -> Callable:
    """For each tap: gather, multiply and scatter. The gradients are written out too, which is
    quicker than autograd, and a submanifold's centre needs no indices."""
    x, weight, grad = map(torch.from_numpy, arrays)
    kernel, links = weight.shape[2], []
    before = kernel // 2 if options is SAME else options.get("padding", 0)
    for tap in product(range(kernel), repeat=3):
        wanted = outputs * [1, *[options.get("stride", 1)] * 3] + [0, *np.subtract(tap, before)]
        sources = numbers(coordinates, wanted)
        targets = np.flatnonzero(sources >= 0)
        is_centre = options is SAME and set(tap) == {before}
        links.append(
            None if is_centre else list(map(torch.from_numpy, (sources[targets], targets)))
        )

    def step():
        matrices = weight.flatten(2).permute(2, 0, 1).contiguous()
        y, dx, dw = torch.zeros_like(grad), torch.zeros_like(x), torch.empty_like(matrices)
        for link, matrix in zip(links, matrices, strict=True):
            if link is None:
                y.addmm_(x, matrix.T)
            else:
                y.index_add_(0, link[1], x.index_select(0, link[0]) @ matrix.T)
        for link, matrix, total in zip(links, matrices, dw, strict=True):
            if link is None:
                dx.addmm_(grad, matrix)
                torch.mm(grad.T, x, out=total)
            else:
                rows = grad.index_select(0, link[1])
                dx.index_add_(0, link[0], rows @ matrix)
                torch.mm(rows.T, x.index_select(0, link[0]), out=total)
        return Step((y, dx, dw.permute(1, 2, 0)))

    return step


def spconv_ways(torch, coordinates, shape, outputs, kernel, options) -> tuple[Callable, Callable]:
    """Its search, and a function that makes its step. Both go below its layers."""
    ops = importlib.import_module("spconv.pytorch.ops")
    ops.get_current_stream = lambda: 0  # Its backward pass asks for a CUDA stream even on a CPU.
    indices, same = torch.from_numpy(coordinates.astype("int32")), options is SAME
    sizes = [[n] * 3 for n in (kernel, options.get("stride", 1), options.get("padding", 0), 1, 0)]

    def search():
        return ops.get_indice_pairs(indices, 1, list(shape), ops.ConvAlgo.Native, *sizes, same)

    def make_step(x, weight, grad):
        found, *pairs = search()
        theirs = numbers(outputs, found.numpy())  # Its outputs have an order of their own.
        x, grad = torch.from_numpy(x), torch.from_numpy(grad[theirs])
        weight, back = torch.from_numpy(np.moveaxis(weight, 1, -1).copy()), theirs.argsort()

        def passes():
            y = ops.indice_conv(x, weight, *pairs, len(found), False, same)
            return y, *ops.indice_conv_backward(x, weight, grad, *pairs, False, same)

        class Timed:
            """Its threads race in their scatter, so what is compared is a run on one thread."""

            def __init__(self):
                passes()

            def __array__(self, dtype=None, copy=None):
                torch.set_num_threads(1)
                y, dx, dw = passes()
                torch.set_num_threads(cg.get_num_threads())
                return np.array(Step((y[back], dx, dw.movedim(-1, 1))))

        return Timed

    return search, make_step


def our_ways(name: str, coordinates: np.ndarray, shape: tuple[int, ...]):
    """The search, its result, the step and its operands."""
    inputs, outputs, kernel, options = LAYERS[name]

    def search():
        return points.neighbours(coordinates, kernel, spatial_shape=shape, **options)

    rng, pairs = np.random.default_rng(0), search()
    shapes = (len(coordinates), inputs), (outputs, inputs, *[kernel] * 3)
    x, weight = (rng.standard_normal(each, np.float32) for each in shapes)
    grad = rng.standard_normal((len(pairs.coordinates), outputs), np.float32)

    def step():
        y = points.conv(x, weight, pairs)
        return Step((y, *points.conv_backward(grad, x, weight, pairs, wrt=("input", "weight"))[:2]))

    return search, pairs, step, (x, weight, grad)


def contest(name: str, args: argparse.Namespace) -> Contest:
    inputs, outputs, kernel, options = LAYERS[name]
    coordinates, shape = surface(shrunk(POINTS, args.shrink), args.sorted)
    search, pairs, step, arrays = our_ways(name, coordinates, shape)
    torch, rivals = rival("torch"), {}
    if torch:
        torch.set_num_threads(cg.get_num_threads())
    if torch and inputs:
        rivals["PyTorch"] = by_hand(torch, coordinates, pairs.coordinates, options, *arrays)
    if torch and rival("spconv"):
        ways = spconv_ways(torch, coordinates, shape, pairs.coordinates, kernel, options)
        rivals["spconv"] = ways[1](*arrays) if inputs else lambda: np.float32(len(ways[0]()[0]))
    if not inputs:
        ours = {"convgrad": lambda: np.float32(len(search().coordinates))}
        return Contest(name, ours, rivals, 0, coordinates.nbytes + 8 * len(pairs))
    traffic = 3 * (arrays[0].nbytes + arrays[2].nbytes) + 16 * len(pairs)
    return Contest(name, {"convgrad": step}, rivals, 6 * len(pairs) * inputs * outputs, traffic)


def growth(name: str, args: argparse.Namespace) -> dict[str, str]:
    """The time and the peak memory of a search, with a step if the row has one."""
    jobs, peaks = [], []
    for count in (POINTS, 10 * POINTS):
        search, _, step, _ = our_ways(name, *surface(shrunk(count, args.shrink), args.sorted))
        jobs.append(job := (lambda s=search, t=step: (s(), t())) if LAYERS[name][0] else search)
        importlib.import_module("convgrad.cpu.runtime.memory").release()
        tracemalloc.start()
        job()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    turns = [[turn(job, args.seconds) for job in jobs] for _ in range(args.rounds)]
    few, many = np.min(turns, 0)
    return {
        "job": name,
        "time": duration(few),
        "time for 10x the points": times(many / few),
        "memory, MiB": mebibytes(peaks[0]),
        "memory for 10x the points": times(peaks[1] / peaks[0]),
    }


def main() -> None:
    parser = make_parser(__doc__, LAYERS, rounds=3, seconds=0.3)
    parser.add_argument("--sorted", action="store_true", help="sort the points by coordinates")
    parser.add_argument("--growth", action="store_true", help="compare with ten times the points")
    args = parser.parse_args()
    if args.growth:
        report(args, [growth(name, args) for name in args.names])
    else:
        compete(args, (contest(name, args) for name in args.names))


if __name__ == "__main__":
    main()
