"""A SIMULATION of the suite's large layers on 4 to 64 cores. Nothing here runs on that many.

Each step is cut as it would be for so many threads, and its chunks are timed one by one on this
core. Those times are then replayed by the pool's rule, with a cost for starting and ending each
loop. The speed-up is over the step as it is cut for one thread. It leaves out what cores take from
each other (the bandwidth of memory and of the last cache, and clock speed), and the Python before
each program starts.
Run: python benchmarks/many_cores.py [LAYER ...]
"""

import ctypes
import heapq
import math
import statistics
import time
from dataclasses import replace

import numpy as np
from common import make_parser, report, shrunk

from convgrad.bench.operands import make_operands
from convgrad.bench.ours import Ours
from convgrad.bench.reader import suite
from convgrad.cpu.runtime.hosts import Runtime
from convgrad.cpu.runtime.memory import Block
from convgrad.cpu.runtime.native import runner
from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.pool import address_of
from convgrad.jit.record import Record
from convgrad.jit.threads import borrowing
from convgrad.jit.values import I32, I64, Pointer, Value, stack

CORES = (4, 8, 16, 32, 64)
LARGE_FLOPS, LARGE_BYTES = 4e9, 1e8  # a step with either
HOP_SECONDS = 1e-6  # for a loop to reach twice as many spinning threads, and to hear back from them
LOG = Record("run clock words* length")  # its first word is the loop, as a pool's is
MOST_WORDS = 1 << 20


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


@kernel
def timed_loop(pool: Pointer, threads: Value, work: Value, job: Value, count: Value):
    """Runs the chunks on this thread. It logs the threads, the count, and the time around each."""
    log, now = LOG.read(pool), stack(I64, 2)

    def write(word):
        with when(log.length < MOST_WORDS):
            log.words[log.length] = word
        LOG.write(pool, length=log.length + 1)

    def mark():
        call(log.clock, I32(time.CLOCK_MONOTONIC), now)
        write(now[0] * 10**9 + now[1])

    write(threads)
    write(count)
    mark()
    for chunk in loop(count):
        call(work, job, chunk, I64(0))
        mark()


class Recorder(Runtime):
    """The process's runtime, with that loop in place of the pool's."""

    def __init__(self):
        super().__init__()
        self.scratch = Block(0)
        self.words, self.log = np.ones(MOST_WORDS, np.int64), np.zeros(LOG.words, np.int64)

    def run(self, program, arrays):
        if self.scratch.size < program.scratch_bytes:
            self.scratch = Block(program.scratch_bytes)
        run, scratch, pool = runner(False), self.scratch, self.log.ctypes.data
        start = time.perf_counter()
        status = run(program.address, arrays, pool, program.threads, scratch.address, scratch.size)
        self.seconds += time.perf_counter() - start
        return status

    def step(self, ours):
        """The programs' time outside loops, and each loop's threads and chunk times."""
        clock = address_of(ctypes.CDLL(None).clock_gettime)
        self.log[:] = LOG.pack(run=timed_loop.address(), clock=clock, words=self.words.ctypes.data)
        self.seconds, loops, at = 0.0, [], 0
        with self.hosting():
            ours.step()
        while at < self.log[-1]:
            threads, count = self.words[at : at + 2].tolist()
            loops.append((threads, np.diff(self.words[at + 2 : at + 3 + count]) / 1e9))
            at += 3 + count
        return self.seconds - sum(times.sum() for _, times in loops), loops


def simulate(ours, cores, rounds):
    """The step's seconds, and its scratch."""
    recorder = Recorder()
    with borrowing(cores):
        serial, loops = zip(*[recorder.step(ours) for _ in range(1 + rounds)], strict=True)
    total = min(serial)
    for runs in zip(*loops, strict=True):
        total += replay(np.min([times for _, times in runs], axis=0), runs[0][0])
    return total, recorder.scratch.size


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
    means = (statistics.geometric_mean(float(row[f"{n} cores"]) for row in rows) for n in CORES)
    listed = ", ".join(f"{n} cores {mean:.1f}" for n, mean in zip(CORES, means, strict=True))
    report(args, rows, f"Simulated speed-up, geometric mean: {listed}.")


if __name__ == "__main__":
    main()
