"""Direct sums, from the source's side: each cell is multiplied by all taps, and spread out.

The taps count as channels, so the lanes are full even for one target, and no padding is multiplied.
That suits an input gradient with few channels, or with few cells in its output gradient.
"""

from functools import partial

from convgrad.cpu.conv.spreading import script
from convgrad.cpu.conv.spreading.scheme import Scheme
from convgrad.cpu.parts.problem import Offer, Work

_MOST_TAPS = 1 << 15


def offers(work: Work) -> list[Offer]:
    problem = work.problem
    is_dense = all(axis.stride == 1 and axis.mode == "zeros" for axis in problem.axes)
    if work.correlate or not (work.plain and is_dense and 1 < problem.taps <= _MOST_TAPS):
        return []
    scheme = Scheme(work)
    name = f"channels in the lanes, panels of {scheme.width}, taps as channels"
    return [Offer(name, scheme.bill(), partial(script.write, scheme), scheme.fits)]
