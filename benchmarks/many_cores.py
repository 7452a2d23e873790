"""A SIMULATION of the suite's large layers on 4 to 64 cores. Nothing here runs on that many.

Each step is cut as it would be for so many threads, and its chunks are timed one by one on this
core. Those times are then replayed by the pool's rule, with a cost for starting and ending each
loop. The speed-up is over the step as it is cut for one thread. It leaves out what cores take from
each other: the bandwidth of memory and of the last cache, and clock speed.
Run: python benchmarks/many_cores.py [LAYER ...]
"""

import ctypes
import heapq
import math
import statistics
import time
from dataclasses import replace

import numpy as np
from common import make_parser, shrunk

from convgrad.bench.operands import make_operands
from convgrad.bench.ours import Ours
from convgrad.bench.reader import suite
from convgrad.bench.table import draw
from convgrad.cpu.runtime.hosts import Runtime
from convgrad.jit.pool import POOL, address_of
from convgrad.jit.threads import borrowing

CORES = (4, 8, 16, 32, 64)
LARGE_FLOPS, LARGE_BYTES = 4e9, 1e8  # a step with either
HOP_SECONDS = 1e-6  # for a loop to reach twice as many spinning threads, and to hear back from them
WORK, LOOP = (ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + n)) for n in (3, 5))
clock = time.perf_counter


def replay(times, threads):
    """When a loop would end. A thread does its own share, then those that its tickets name."""
    bounds = [len(times) * n // threads for n in range(threads + 1)]
    following, tickets, end = bounds[:-1], 0, 0.0
    free = [(HOP_SECONDS * math.log2(n + 1), n) for n in range(threads)]
    while free:
        now, share = heapq.heappop(free)
        end = max(end, now)
        if following[share] < bounds[share + 1]:
            heapq.heappush(free, (now + times[following[share]], share))
            following[share] += 1
        elif tickets < 2 * threads:
            heapq.heappush(free, (now, threads - 1 - tickets % threads))
            tickets += 1
    return end + HOP_SECONDS * math.log2(threads)


class Recorder(Runtime):
    """The process's runtime, but for a parallel loop that times its chunks on this thread."""

    def __init__(self):
        super().__init__()
        self.callback = LOOP(self.parallel_for)
        self.pool = np.array(POOL.pack(parallel_for=address_of(self.callback)), np.int64)

    def team(self, threads):
        return self.pool.ctypes.data, threads

    def parallel_for(self, _pool, threads, address, job, count):
        start, work = clock(), WORK(address)
        marks = [clock()]
        for chunk in range(count):
            work(job, chunk, 0)
            marks.append(clock())
        self.loops.append((threads, np.diff(marks)))
        self.looped += clock() - start
        return 0

    def step(self, ours):
        """The time outside the loops, Python's included, and each loop's threads and chunk times."""
        self.loops, self.looped = [], 0.0
        with self.hosting():
            start = clock()
            ours.step()
            return clock() - start - self.looped, self.loops


def simulate(ours, cores, rounds):
    """The step's seconds, and its scratch."""
    recorder = Recorder()
    with borrowing(cores):
        serial, loops = zip(*[recorder.step(ours) for _ in range(1 + rounds)], strict=True)
    total = min(serial)
    for runs in zip(*loops, strict=True):
        total += replay(np.min([times for _, times in runs], axis=0), runs[0][0])
    return total, max(ready.scratch_bytes for ready in recorder.ready.values())


def main():
    layers = {
        layer.name: layer
        for layer in suite()
        if layer.step_flops >= LARGE_FLOPS or layer.step_bytes >= LARGE_BYTES
    }
    parser = make_parser(__doc__, layers, rounds=3)
    parser.add_argument("--layout", choices=("first", "last"), default="last")
    args = parser.parse_args()
    rows = []
    for name in args.names:
        layer = replace(layers[name], batch=shrunk(layers[name].batch, args.shrink))
        ours = Ours(layer, make_operands(layer), args.layout, "auto")
        alone, _ = simulate(ours, 1, args.rounds)
        row = {"layer": name}
        for cores in CORES:
            seconds, scratch = simulate(ours, cores, args.rounds)
            row[f"{cores} cores"] = f"{alone / seconds:.1f}"
        rows.append(row | {"scratch a thread": f"{scratch / cores / 2**20:.2f} MiB"})
    print(draw(rows))
    means = (statistics.geometric_mean(float(row[f"{n} cores"]) for row in rows) for n in CORES)
    listed = ", ".join(f"{n} cores {mean:.1f}" for n, mean in zip(CORES, means, strict=True))
    print(f"\nSimulated speed-up, geometric mean: {listed}")


if __name__ == "__main__":
    main()
