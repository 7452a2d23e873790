"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from functools import partial

from convgrad.cpu.conv.direct import choice, estimate, script
from convgrad.cpu.conv.direct.scheme import Lanes
from convgrad.cpu.parts.problem import Offer, Work


def offers(work: Work, lanes: Lanes) -> list[Offer] | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    return [
        Offer(str(scheme), estimate.bill(work, scheme), partial(script.write, work, scheme))
        for scheme in choice.schemes(work, lanes)
    ] or "the two gradients cannot share their boxes"
