"""What the benchmarks share: flags that choose how much to run, and a turn at the clock."""

import argparse
import statistics
import time
from collections.abc import Callable, Collection

PAUSE_SECONDS = 0.03  # lets the other side's threads stop spinning


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(
    description: str, names: Collection[str], rounds: int, seconds: float | None = None
) -> argparse.ArgumentParser:
    def name(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(map(repr, names))}")
        return text

    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("names", nargs="*", type=name, default=list(names), metavar="NAME", help="only these rows")
    add("--shrink", type=count, default=1, metavar="N", help="use N times less data")
    add("--rounds", type=count, default=rounds, metavar="N", help=f"default {rounds}")
    if seconds is not None:
        add("--seconds", type=float, default=seconds, help=f"for each turn (default {seconds})")
    return parser


def shrunk(size: int, factor: int) -> int:
    return max(size // factor, 1)


def turn(
    function: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The median time of the calls that fit in `seconds`, and of at least two."""
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = clock()
        function()
        times.append(clock() - start)
    return statistics.median(times)
