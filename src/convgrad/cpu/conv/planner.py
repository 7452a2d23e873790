"""The list of algorithms, and the choice among them.

To add an algorithm, write a function that takes a `Work` and returns its offers or the reason
why it cannot serve, and give it a line in `ALGORITHMS`. The estimates are symbols, so every size
gets the choice that is its own, and pays microseconds for it.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from convgrad.cpu.conv import direct, fft, spreading, winograd
from convgrad.cpu.parts.problem import Offer, Work
from convgrad.cpu.runtime.sizes import Size, cheapest, fixed, shown, smaller, where
from convgrad.geometry.options import ORDERS, STEADY

_SHORT_KERNEL, _FEW_TAPS, _ENOUGH_VECTORS = 49, 12, 3


class Algorithm(NamedTuple):
    name: str
    offers: Callable[[Work], list[Offer] | str]
    local: bool = True
    """Whether each result is its defining sum, untouched by any other cell."""
    folds: bool = True
    """Whether it can take `Operands.fold`."""
    is_hopeless: Callable[[Work], bool] = lambda work: False
    """Whether another is so sure to be faster that its offers are not worth the time to price."""


def _fills_groups(work: Work) -> bool:
    """Whether it is a plain depthwise layer, with whole vectors of groups side by side."""
    problem = work.problem
    is_short = problem.taps <= _SHORT_KERNEL and all(axis.spacing <= 2 for axis in problem.axes)
    is_wide = work.channels_last and problem.groups >= _ENOUGH_VECTORS * work.vector
    return is_short and is_wide and problem.sources == problem.targets == 1


def _fills_lanes(work: Work) -> bool:
    is_wide = work.channels_last and work.problem.targets >= _ENOUGH_VECTORS * work.vector
    return is_wide or _fills_groups(work)


def _has_few_taps(work: Work) -> bool:
    return work.problem.taps <= _FEW_TAPS


def _dense(work: Work) -> list[Offer] | str:
    offers = direct.offers(work, "channels")
    return offers if isinstance(offers, str) else offers + spreading.offers(work)


# The earlier one wins a tie.
ALGORITHMS = (
    Algorithm("dense", _dense, is_hopeless=_fills_groups),
    Algorithm("depthwise", partial(direct.offers, lanes="groups")),
    Algorithm("rows", partial(direct.offers, lanes="width"), is_hopeless=_fills_lanes),
    Algorithm("winograd", winograd.offers, local=False, folds=False, is_hopeless=_fills_groups),
    Algorithm("fft", fft.offers, local=False, is_hopeless=_has_few_taps),
)
ALGORITHM_NAMES = ("direct", *(algorithm.name for algorithm in ALGORITHMS))

# An algorithm that is not local has to be clearly faster to be worth its looser error.
_HANDICAP = 1.08
NEVER = 1e300
_HOPELESS = "not priced, as another algorithm is sure to suit such a layer better"
_TOO_LARGE = "its transformed tiles or weights would not fit in bounded scratch"


class Choice(NamedTuple):
    form: int  # which of the survey's works it is for
    algorithm: Algorithm
    offer: Offer
    score: Size
    declined: dict[str, str]


def check_name(request: str) -> None:
    if request not in ("auto", *ALGORITHM_NAMES, *ORDERS, STEADY):
        names = ", ".join(map(repr, ("auto", *ALGORITHM_NAMES)))
        raise ValueError(f"algorithm must be one of {names}, not {request!r}")


class Survey:
    """Every offer that the request allows for any one of `works`, which are alternatives."""

    def __init__(
        self, works: Sequence[Work], request: str, folds: bool = False, measures: bool = False
    ) -> None:
        self._request = request
        self._reasons: dict[str, str] = {}
        self.choices: list[Choice] = []
        for algorithm in ALGORITHMS:
            asked = request in ("auto", algorithm.name, *["direct", STEADY] * algorithm.local)
            self._reasons[algorithm.name] = f"algorithm={request!r} was asked for"
            for form, work in enumerate(works) if asked and algorithm.folds >= folds else ():
                is_left_out = request != algorithm.name and algorithm.is_hopeless(work)
                answer = _HOPELESS if is_left_out else algorithm.offers(work)
                if not form:
                    self._reasons[algorithm.name] = (
                        answer if isinstance(answer, str) else _TOO_LARGE
                    )
                for offer in () if isinstance(answer, str) else answer:
                    if (request == STEADY and not offer.is_steady) or (
                        measures and not offer.measures
                    ):
                        continue
                    cycles = work.machine.cycles(offer.bill) * (1 if algorithm.local else _HANDICAP)
                    score = where(offer.fits, cycles, NEVER)
                    self.choices.append(Choice(form, algorithm, offer, score, {}))

    @property
    def lowest(self) -> Size:
        return reduce(smaller, (choice.score for choice in self.choices), NEVER)

    def choose(self) -> Choice:
        if self.lowest >= NEVER:
            reason = self._reasons.get(self._request, "no algorithm can serve")
            raise ValueError(f"algorithm {self._request!r} cannot serve this convolution: {reason}")
        best: Choice = self.choices[fixed(cheapest([choice.score for choice in self.choices]))]
        declined = dict(self._reasons)
        for other in sorted(self.choices, key=lambda choice: -shown(choice.score)):
            if (score := shown(other.score)) < NEVER:
                ratio = score / shown(best.score)
                declined[other.algorithm.name] = f"estimated to take {ratio:.2f} times as long"
        del declined[best.algorithm.name]
        return best._replace(declined=declined)
