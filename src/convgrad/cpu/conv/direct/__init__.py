"""Direct convolution: the defining sum, with a vector's lanes along channels, groups or width."""

from functools import partial

from convgrad.cpu.conv.direct import choice, estimate, script
from convgrad.cpu.conv.direct.scheme import Lanes
from convgrad.cpu.parts.problem import Offer, Work

_SHORTCUT_LANES = {"separable": ("groups", "width"), "sparse": ("width",)}


def offers(work: Work, lanes: Lanes) -> list[Offer] | str:
    if lanes == "groups" and work.problem.groups == 1:
        return "there is only one group"
    if work.shortcut and lanes not in _SHORTCUT_LANES[work.shortcut]:
        return f"it has no form for a {work.shortcut} weight"
    fills_vectors = work.problem.groups == 1 or work.problem.targets % work.vector == 0
    is_usual = lanes == ("channels" if fills_vectors else "groups")
    return [
        Offer(
            str(scheme),
            estimate.bill(work, scheme),
            partial(script.write, work, scheme),
            is_steady=is_usual and scheme.keeps_order,
            measures=not work.shortcut,
        )
        for scheme in choice.schemes(work, lanes)
    ] or "the two gradients cannot share their boxes"
