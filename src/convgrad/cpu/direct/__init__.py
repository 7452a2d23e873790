"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from __future__ import annotations

from functools import partial

from convgrad.cpu.direct.scheme import Lanes, choose
from convgrad.cpu.direct.script import build
from convgrad.cpu.problem import Offer, Work


def offer(work: Work, lanes: Lanes) -> Offer | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    scheme = choose(work, lanes)
    if scheme is None:
        return "the two gradients cannot share their boxes"
    return Offer(scheme.seconds, partial(build, work, scheme))
