"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from __future__ import annotations

from functools import partial

from convgrad.cpu.direct.choice import schemes
from convgrad.cpu.direct.estimate import timing
from convgrad.cpu.direct.scheme import Lanes
from convgrad.cpu.direct.script import build
from convgrad.cpu.problem import Offer, Work


def offers(work: Work, lanes: Lanes) -> list[Offer] | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    timed = [(scheme, timing(work, scheme)) for scheme in schemes(work, lanes)]
    found = [Offer(t.seconds, partial(build, work, scheme, t), t.bill) for scheme, t in timed]
    return found or "the two gradients cannot share their boxes"
