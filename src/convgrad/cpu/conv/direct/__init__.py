"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from functools import partial

from convgrad.cpu.conv.direct import choice, estimate, script
from convgrad.cpu.conv.direct.scheme import DEPTH, Lanes
from convgrad.cpu.parts.problem import Offer, Problem, Work


def may_separate(problem: Problem) -> bool:
    """Whether it has a form for a separable weight."""
    axes = problem.axes
    plain = all(a.stride == a.dilation == a.spacing == 1 and a.taps <= DEPTH for a in axes)
    return plain and problem.sources == problem.targets == 1 and sum(a.taps > 1 for a in axes) > 1


def offers(work: Work, lanes: Lanes) -> list[Offer] | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    if lanes == "channels" and work.separable:
        return "a separable weight has one channel in each group"
    return [
        Offer(str(scheme), estimate.bill(work, scheme), partial(script.write, work, scheme))
        for scheme in choice.schemes(work, lanes)
    ] or "the two gradients cannot share their boxes"
