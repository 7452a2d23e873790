"""What the benchmarks share: flags, a turn at the clock, a contest with rivals, and the report.

convgrad is imported late, since one benchmark weighs the memory of a process that has only PyTorch.
"""

import argparse
import importlib
import json
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

PAUSE_SECONDS = 0.03  # lets the other side's threads stop spinning
HOPELESS = 3  # a rival this many times slower than the best one is not timed again
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}
RIVALS: dict[str, str | None] = {}  # the version of each that was asked for, if it is installed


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
    add_save(parser)
    return parser


def add_save(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the report as JSON")


def shrunk(size: int, factor: int) -> int:
    return max(size // factor, 1)


def settle() -> None:
    """Wait, up to a second, until this process's thread pools have stopped spinning."""
    for _ in range(round(1 / PAUSE_SECONDS)):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 2:
            return


def turn(
    function: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The median time of the calls that fit in `seconds`, and of at least two."""
    settle()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = clock()
        function()
        times.append(clock() - start)
    return statistics.median(times)


def report(args: argparse.Namespace, *parts: str | list[dict[str, str]]) -> None:
    """Print sentences and tables (rows of cells by title), and save them if --save asks."""
    from convgrad.bench.table import render
    from convgrad.cli.info import describe

    if missing := [name for name, version in RIVALS.items() if not version]:
        parts += (f"Not installed, so skipped: {', '.join(missing)}.",)
    print(render(list(parts), markdown=True), end="")
    if args.save:
        machine = describe() | {name: version for name, version in RIVALS.items() if version}
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps({"machine": machine, "report": parts}, indent=1) + "\n")


def rival(name: str):
    """The module, or None if it is not installed. The report then names it."""
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        module = None
    RIVALS[name] = module and module.__version__
    return module


class Contest(NamedTuple):
    """One job, and the ways to do it. Each way is a function that returns the same array."""

    name: str
    ours: dict[str, Callable]
    rivals: dict[str, Callable]
    flops: float  # with `traffic`, in bytes, what the floor counts
    traffic: float
    others: Mapping[str, Callable] = {}  # timed and shown, but neither compared nor in the ratio


class Step(tuple):
    """A step's result and gradients. In a comparison each counts the same, whatever its size."""

    def __array__(self, dtype=None, copy=None):
        parts = [np.asarray(part).ravel() for part in self]
        norms = [np.linalg.norm(part.astype(float)) for part in parts]
        scaled = [np.append(part / n, np.log(n) / 10) for part, n in zip(parts, norms, strict=True)]
        return np.concatenate(scaled).astype(parts[0].dtype)


def check(contest: Contest) -> str:
    """Compare all the results, and return their type."""
    ways = [*contest.ours.items(), *contest.rivals.items()]
    for _ in range(2):  # the second call meets whatever the first one kept
        expected, *others = (np.array(function()) for _, function in ways)
        limit = TOLERANCE[expected.dtype.name] * np.linalg.norm(expected)
        for (name, _), result in zip(ways[1:], others, strict=True):
            if result.shape != expected.shape or not np.linalg.norm(result - expected) <= limit:
                raise SystemExit(f"{contest.name}: {name} and {ways[0][0]} give different results")
    return expected.dtype.name


def race(contest: Contest, args: argparse.Namespace) -> dict[str, float]:
    """The best turn of each way."""
    ways = {**contest.ours, **contest.rivals, **contest.others}
    best = dict.fromkeys(ways, math.inf)
    for _ in range(args.rounds):
        limit = HOPELESS * min((best[name] for name in contest.rivals), default=math.inf)
        for name, function in ways.items():
            if name not in contest.rivals or best[name] <= limit:
                best[name] = min(best[name], turn(function, args.seconds))
    return best


def compete(args: argparse.Namespace, contests: Iterable[Contest]) -> None:
    """Check, race and report. A ratio is the best rival's time over our best."""
    import convgrad as cg
    from convgrad.bench.floor import least_time
    from convgrad.bench.report import standing
    from convgrad.bench.table import duration, times

    rows, ratios = [], []
    for contest in contests:
        dtype = check(contest)
        found = race(contest, args)
        least, limit = least_time(contest.flops, contest.traffic, dtype, cg.get_num_threads())
        best, ratio = min(found[name] for name in contest.ours), None
        if contest.rivals:
            ratio = min(found[name] for name in contest.rivals) / best
            ratios.append((contest.name, ratio))
        rows.append(
            {"job": contest.name}
            | {name: duration(seconds) for name, seconds in found.items()}
            | {"ratio": times(ratio), "share of floor": f"{least / best:.0%}", "floor": limit}
        )
    # Not every rival can do every job.
    titles = dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)
    table = [{title: row.get(title, "-") for title in titles} for row in rows]
    report(args, table, standing(ratios) if ratios else "No rival ran, so there are no ratios.")
