"""The long memory-safety run behind `make test-safety`.

Cases run in a child process, so that one that touches a protected page is named and the rest go on.
"""

import argparse
import faulthandler
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from cpu.trials import ALGORITHMS, FAMILIES, run_trial

from convgrad.jit import host

# The other families compile new kernels most often, so they have fewer turns.
_TURNS = (*ALGORITHMS * 7, "pooling", "pooling", "pooling", "layers", "sparse")
_TURNS += ("points", "points", "deformable", "deformable")
_MOST_FAILURES = 20


def locate(case):
    """A case's family, and its seed within the family."""
    lap, turn = divmod(case, len(_TURNS))
    family = _TURNS[turn]
    return family, lap * _TURNS.count(family) + _TURNS[:turn].count(family)


def work(cases, lanes, current, description, failures):
    def announce(text):
        description.value = text.encode()[: len(description) - 1]

    faulthandler.enable()
    for case in cases:
        current.value = case
        try:
            run_trial(*locate(case), announce, lanes)
        except Exception:
            traceback.print_exc()
            report(case, description, failures)
        if failures.value >= _MOST_FAILURES:
            return
        if (case + 1) % 1000 == 0:
            print(f"case {case} done", flush=True)


def report(case, description, failures):
    failures.value += 1
    print(f"FAILED case {case}, {description.value.decode()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    parser.add_argument("--lanes", type=int, choices=(4, 8, 16), default=host().vector_bytes // 4)
    arguments = parser.parse_args()
    if arguments.cases < 1 or arguments.seed < 0:
        parser.error("--cases must be positive, and --seed cannot be negative")

    context = multiprocessing.get_context("spawn")
    current, failures = context.RawValue("q"), context.RawValue("q")
    description = context.RawArray("c", 2000)
    started, first, end = time.monotonic(), arguments.seed, arguments.seed + arguments.cases
    while first < end and failures.value < _MOST_FAILURES:
        current.value, description.value = first, b"before it began"
        shared = current, description, failures
        child = context.Process(target=work, args=(range(first, end), arguments.lanes, *shared))
        child.start()
        child.join()
        if child.exitcode:
            print(f"the process ended with status {child.exitcode}")
            report(current.value, description, failures)
        first = current.value + 1

    counts = Counter(locate(case)[0] for case in range(arguments.seed, first))
    print(", ".join(f"{family} {counts[family]}" for family in FAMILIES))
    seconds = time.monotonic() - started
    print(f"{counts.total()} cases ran in {seconds:.0f} s, and {failures.value} failed")
    if failures.value:
        print(f"repeat one with: make test-safety CASES=1 SEED=<case> LANES={arguments.lanes}")
    return bool(failures.value)


if __name__ == "__main__":
    sys.exit(main())
