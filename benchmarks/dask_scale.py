"""Dask arrays: a weight gradient beyond memory, the cost within memory, and the graph's size."""

import math
import resource
import sys
import time
from functools import partial

import dask.array as da
import numpy as np
from common import count, make_parser, report, shrunk
from distributed import Client, LocalCluster

import convgrad as cg
from convgrad.bench.table import duration

WEIGHT = (4, 4, 3, 3)
CHUNK = (1, 4, 1024, 1024)  # 16 MiB
IMAGE = (4, 2048, 2048)  # 64 MiB, so that halos cross both spatial axes

# name: input, weight, chunks
IN_MEMORY = {
    "64 channels, by batch": ((128, 64, 56, 56), (64, 64, 3, 3), (16, -1, -1, -1)),
    "32 channels, by space": ((1, 32, 1024, 1024), (32, 32, 5, 5), (1, -1, 128, -1)),
    "one volume, by space": ((1, 1, 512, 256, 256), (1, 1, 5, 5, 5), (1, 1, 64, -1, -1)),
}


def generate(block_id=None):
    """Make a chunk on its worker: random, and scaled by its example's number."""
    block = np.random.default_rng(block_id[2:]).random(CHUNK, np.float32)
    block -= 0.5
    block *= block_id[0] + 1
    return block


def generated(examples):
    chunks = da.core.normalize_chunks(CHUNK, (examples, *IMAGE))
    return da.map_blocks(generate, chunks=chunks, meta=np.empty((0,) * 4, np.float32))


def check(result, expected):
    assert np.linalg.norm(result - expected) < 2e-5 * np.linalg.norm(expected)


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def beyond_memory(gib, workers):
    examples = max(round(gib * 2**30 / (4 * math.prod(IMAGE))), 1)
    x = generated(examples)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=workers, memory_limit="1GiB", **local) as cluster:
        with Client(cluster) as client:
            before = set(client.nthreads())
            start = time.perf_counter()
            result = cg.conv_grad_weight(x / 2, x, WEIGHT, padding=1).compute()
            seconds = time.perf_counter() - start
            peaks = client.run(peak_memory)
    assert set(peaks) == before, "a worker was restarted"
    # The examples differ only in scale, so one of them gives the exact answer.
    one = generated(1).compute().astype(np.float64)
    scale = sum(n**2 for n in range(1, examples + 1))
    check(result, scale * cg.conv_grad_weight(one / 2, one, WEIGHT, padding=1))
    row = {"input, GiB": f"{x.nbytes / 2**30:g}", "chunks": str(x.npartitions)}
    row |= {"workers of 1 GiB": str(workers), "time": duration(seconds)}
    return [row | {"peak worker memory, MiB": str(max(peaks.values()) >> 20)}]


def timed(function):
    time.sleep(0.03)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def evaluated(method, function, *args):
    """Build the graph and run it, on as many threads as the direct call has."""
    return method(function(*args), scheduler="threads", num_workers=cg.get_num_threads())


def within_memory(names, shrink, rounds):
    rng, rows = np.random.default_rng(0), []
    for name in names:
        shape, weight_shape, chunks = IN_MEMORY[name]
        # The axes that are cut shrink, along with their chunks.
        cut = [chunk not in (-1, size) for size, chunk in zip(shape, chunks, strict=True)]
        shape, chunks = (
            tuple(shrunk(n, shrink) if is_cut else n for n, is_cut in zip(each, cut, strict=True))
            for each in (shape, chunks)
        )
        x, grad, weight = (rng.random(s, np.float32) - 0.5 for s in (shape, shape, weight_shape))
        lazy_x, lazy_grad = (da.from_array(a, chunks, name=False).persist() for a in (x, grad))
        passes = {
            "weight gradient": (cg.conv_grad_weight, (grad, x), (lazy_grad, lazy_x), weight_shape),
            "forward": (cg.conv, (x,), (lazy_x,), weight),
        }
        for title, (function, plain, lazy, last) in passes.items():
            function = partial(function, padding="same")
            direct = partial(function, *plain, last)
            # The two differ by Dask's final copy of the chunks into one array.
            joined, chunked = (
                partial(evaluated, method, function, *lazy, last)
                for method in (da.Array.compute, da.Array.persist)
            )
            check(joined(), direct())
            times = [list(map(timed, (direct, joined, chunked))) for _ in range(rounds)]
            base, computed, persisted = np.min(times, axis=0)
            rows.append(
                {"layer and chunks": name, "pass": title, "direct": duration(base)}
                | {"compute() / direct": f"{computed / base:.2f}"}
                | {"persist() / direct": f"{persisted / base:.2f}"}
            )
    return rows


def graph_size(shrink):
    rows = []
    for side in (shrunk(side, shrink) for side in (8, 16, 32, 64)):
        x = da.zeros((1, 4, 1024 * side, 1024 * side), dtype=np.float32, chunks=CHUNK)
        start = time.perf_counter()
        tasks = len(cg.conv_grad_weight(x, x, WEIGHT, padding=1).dask) - len(x.dask)
        build = duration(time.perf_counter() - start)
        row = {"chunks": str(x.npartitions), "tasks": str(tasks)}
        rows.append(row | {"tasks per chunk": f"{tasks / x.npartitions:.1f}", "to build": build})
    return rows


def main():
    parser = make_parser(__doc__, IN_MEMORY, rounds=3)
    parser.add_argument("--gib", type=float, default=8, help="the size of the large input")
    parser.add_argument("--workers", type=count, default=2)
    args = parser.parse_args()
    report(
        args,
        "A weight gradient over more than the workers can hold:",
        beyond_memory(args.gib / args.shrink, args.workers),
        "On data in memory, with the threaded scheduler:",
        within_memory(args.names, args.shrink, args.rounds),
        "The size of the graph:",
        graph_size(args.shrink),
    )


if __name__ == "__main__":
    main()
