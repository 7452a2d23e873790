"""The share of an input gradient that comes back through circular, mirrored or repeated padding.

The padded gradient's interior is written straight to the result. Its border is cut into slabs,
each a problem of its own whose results are added to the cells that its padding was copied from.
"""

from collections.abc import Iterator
from itertools import starmap
from math import prod

from convgrad.cpu.conv.frame import Frame
from convgrad.cpu.conv.planner import Choice, Survey
from convgrad.cpu.parts.problem import Axis, Fold, Problem
from convgrad.cpu.runtime.sizes import Size, larger, pieces, real, smaller

_USUAL_CELLS = 1 << 14


def _read(axis: Axis) -> tuple[Size, Size]:
    """The first and the end of the padded cells that the windows cover."""
    return -axis.before, (axis.target - 1) * axis.stride + axis.reach + 1 - axis.before


def slabs(frame: Frame) -> Iterator[tuple[Problem, int, Fold]]:
    """Disjoint slabs that make up the padded input's border, and the axis that each ends."""
    axes, back = frame.problem.axes, frame.backward
    spans: list[tuple[Size, Size]] = [(0, axis.source) for axis in axes]
    for a in frame.folded_axes:
        start, stop = _read(axes[a])
        for side in ((start, smaller(stop, 0)), (larger(start, axes[a].source), stop)):
            if side[0] < side[1]:
                slab = [*spans[:a], side, *spans[a + 1 :]]
                moved = tuple(
                    axis._replace(target=high - low, before=axis.before - low * axis.stride)
                    for axis, (low, high) in zip(back.axes, slab, strict=True)
                )
                fold = Fold([low for low, _ in slab], [axis.mode for axis in axes])
                yield back._replace(axes=moved), a, fold
        spans[a] = smaller(start, 0), larger(stop, axes[a].source)


def choose(frame: Frame, slab: Problem, across: int, request: str) -> Choice:
    """The offer that is best for a slab of the usual size.

    Slabs are a small share of the work. If each chose by its own size, every combination of their
    choices would be another program.
    """

    def usual(a: int, axis: Axis) -> Axis:
        length = max(round(_USUAL_CELLS ** (1 / len(slab.axes))), axis.reach)
        target = axis.reach // 2 + 1 if a == across else length
        source = pieces(length * axis.stride, axis.spacing)
        return axis._replace(source=source, target=target, before=axis.reach)

    model = slab._replace(batch=4, axes=tuple(starmap(usual, enumerate(slab.axes))))
    survey = Survey(
        [frame.work(model, apply=True)], "auto" if request == "auto" else "direct", True
    )
    best, work = survey.choose(), frame.work(slab, apply=True)
    place = [each.offer for each in survey.choices if each.algorithm is best.algorithm].index(
        best.offer
    )
    offers = best.algorithm.offers(work)
    if not isinstance(offers, str) and place < len(offers) and offers[place].fits:
        return best._replace(offer=offers[place])
    return Survey([work], "direct").choose()


def most_terms(frame: Frame) -> Size:
    """How many cells of the padded input may be copies of one."""

    def along(axis: Axis) -> Size:
        start, stop = _read(axis)
        if axis.mode == "replicate":
            return 1 + larger(larger(-start, stop - axis.source), 0)
        return pieces(larger(stop, axis.source) - smaller(start, 0), axis.source)

    return prod(real(along(frame.problem.axes[a])) for a in frame.folded_axes)
