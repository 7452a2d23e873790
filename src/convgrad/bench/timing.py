"""The race: contestants take turns over several rounds, with a pause before each turn."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convgrad.bench.operands import Arrays

LONG_STEP = 1.0  # Seconds. A step this long is timed only once.
HOPELESS = 3.0  # A peer this many times slower than the best one is not timed again.


@dataclass(frozen=True)
class Pace:
    rounds: int = 3
    turn: float = 0.1  # Seconds of repeated steps in one turn.
    pause: float = 0.03  # Seconds for the previous contestant's spinning threads to fall asleep.


class NoResultError(Exception):
    """A peer was cut off or cannot run the layer. The message goes in the table."""


def time_turn(step: Callable[[], object], seconds: float) -> float:
    """The median time of a step, after those that wake the threads and fill the caches."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        step()
        now = time.perf_counter()
        times.append(now - start)
        # Beside a step far longer than the turn, warming up is too small to matter.
        if times[-1] > 3 * seconds or (now > end and len(times) >= 2):
            return statistics.median_low(times[len(times) // 4 :])


class Contestant:
    """One library in one layout."""

    def __init__(self, library: str, layout: str) -> None:
        self.name = f"{library}/{layout}"
        self.layout = layout
        self.seconds = math.inf  # The best turn so far: interference only ever adds time.
        self.note = ""

    def step(self) -> object:
        raise NotImplementedError

    def results(self) -> Arrays:
        """Run one step, compiling if need be, and return channels-first results."""
        raise NotImplementedError

    def turn(self, seconds: float, best_peer: float) -> float:
        return time_turn(self.step, seconds)


def race(ours: Sequence[Contestant], peers: Sequence[Contestant], pace: Pace) -> None:
    """Set `seconds` on each contestant, or `note` on a peer that gave no time."""
    for round_ in range(pace.rounds):
        for contestant in (*peers, *ours):
            best_peer = min((peer.seconds for peer in peers), default=math.inf)
            hopeless = contestant in peers and contestant.seconds > HOPELESS * best_peer
            if contestant.note or (round_ > 0 and hopeless):
                continue
            if LONG_STEP < contestant.seconds < math.inf:
                continue
            time.sleep(pace.pause)
            try:
                contestant.seconds = min(contestant.seconds, contestant.turn(pace.turn, best_peer))
            except NoResultError as error:
                contestant.note = str(error)
