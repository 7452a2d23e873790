"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from functools import partial

from convgrad.cpu.conv.direct import choice, estimate, script
from convgrad.cpu.conv.direct.scheme import DEPTH, Lanes
from convgrad.cpu.parts.problem import Offer, Problem, Shortcut, Work

_FEWEST_TAPS, _MOST_TAPS = 16, 1 << 15  # that are looked through for zeros


def shortcuts(problem: Problem) -> list[Shortcut]:
    """The kinds of weight for which it has a form of its own."""
    axes, found = problem.axes, list[Shortcut]()
    is_plain = all(a.stride == a.dilation == a.spacing == 1 for a in axes)
    if is_plain and problem.sources == problem.targets == 1:
        if sum(a.taps > 1 for a in axes) > 1 and all(a.taps <= DEPTH for a in axes):
            found.append("separable")
        if _FEWEST_TAPS <= problem.taps <= _MOST_TAPS:
            found.append("sparse")
    return found


def offers(work: Work, lanes: Lanes) -> list[Offer] | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    if (
        lanes
        not in {"": (lanes,), "separable": ("groups", "width"), "sparse": ("width",)}[work.shortcut]
    ):
        return f"it has no form for a {work.shortcut} weight"
    return [
        Offer(str(scheme), estimate.bill(work, scheme), partial(script.write, work, scheme))
        for scheme in choice.schemes(work, lanes)
    ] or "the two gradients cannot share their boxes"
