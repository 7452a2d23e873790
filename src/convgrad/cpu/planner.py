"""The list of algorithms, and the choice among them.

To add an algorithm, write a function that takes a `Work` and returns its offers or the reason
why it cannot serve, and give it a line in `ALGORITHMS`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from convgrad.cpu import direct, fft, winograd
from convgrad.cpu.problem import Offer, Work
from convgrad.jit import Target, host


class Algorithm(NamedTuple):
    name: str
    local: bool
    """Whether each result is its defining sum, untouched by any other cell."""
    offers: Callable[[Work], list[Offer] | str]


# The earlier one wins a tie.
ALGORITHMS = (
    Algorithm("dense", True, functools.partial(direct.offers, lanes="channels")),
    Algorithm("depthwise", True, functools.partial(direct.offers, lanes="groups")),
    Algorithm("rows", True, functools.partial(direct.offers, lanes="width")),
    Algorithm("winograd", False, winograd.offers),
    Algorithm("fft", False, fft.offers),
)
ALGORITHM_NAMES = ("direct", *(algorithm.name for algorithm in ALGORITHMS))

# An algorithm that is not local has to be clearly faster to be worth its looser error.
_HANDICAP = 1.08


class Choice(NamedTuple):
    work: Work
    algorithm: Algorithm
    offer: Offer
    declined: dict[str, str]

    @property
    def score(self) -> float:
        return self.offer.seconds * (1 if self.algorithm.local else _HANDICAP)


def check_name(request: str) -> None:
    if request != "auto" and request not in ALGORITHM_NAMES:
        names = ", ".join(map(repr, ("auto", *ALGORITHM_NAMES)))
        raise ValueError(f"algorithm must be one of {names}, not {request!r}")


def choose(works: tuple[Work, ...], request: str) -> Choice | str:
    """The cheapest way to do any one of `works`, which are alternatives, or why there is none."""
    return _choose(works, request, host())


@functools.lru_cache(maxsize=64)
def _choose(works: tuple[Work, ...], request: str, target: Target) -> Choice | str:
    declined: dict[str, str] = {}
    choices: list[Choice] = []
    for algorithm in ALGORITHMS:
        if request not in ("auto", algorithm.name) and not (
            request == "direct" and algorithm.local
        ):
            declined[algorithm.name] = f"algorithm={request!r} was asked for"
            continue
        answers = [(work, algorithm.offers(work)) for work in works]
        offers = [
            Choice(work, algorithm, offer, declined)
            for work, answer in answers
            if not isinstance(answer, str)
            for offer in answer
        ]
        if offers:
            choices.append(min(offers, key=lambda choice: choice.score))
        else:
            declined[algorithm.name] = str(answers[0][1])
    if not choices:
        return declined.get(request, "no algorithm can serve")
    best = min(choices, key=lambda choice: choice.score)
    for other in choices:
        if other is not best:
            ratio = other.offer.seconds / best.offer.seconds
            declined[other.algorithm.name] = f"estimated to take {ratio:.2f} times as long"
    return best


def require(works: tuple[Work, ...], request: str) -> Choice:
    choice = choose(works, request)
    if isinstance(choice, str):
        raise ValueError(f"algorithm {request!r} cannot serve this convolution: {choice}")
    return choice
