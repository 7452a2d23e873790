"""Weights whose values allow less work. Where that would pay, a run first looks for them."""

from convgrad.cpu.conv.direct import estimate, factors, stencil
from convgrad.cpu.conv.direct.scheme import DEPTH
from convgrad.cpu.conv.planner import Survey
from convgrad.cpu.parts.problem import Operand, Shortcut, Work
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import Size, larger, smaller, whole

_GAIN = 1.15
_FEWEST_TAPS, _MOST_TAPS = 16, 1 << 15  # that are looked through for zeros
_FEWEST_LEFT = 5

_SEPARABLE = "a separable weight is applied an axis at a time instead"
_SPARSE = "a weight with few taps that are not zero is applied without the others instead"


def survey(work: Work, shortcut: Shortcut) -> Survey:
    return Survey([work._replace(shortcut=shortcut)], "direct")


def watch(program: Program, work: Work, weight: Operand, usual: Size) -> None:
    """Add the stages that stop the run for a weight that would beat the `usual` cycles."""
    problem, axes = work.problem, work.problem.axes
    is_plain = all(a.stride == a.dilation == a.spacing == 1 for a in axes)
    if not (is_plain and problem.sources == problem.targets == 1):
        return
    may_separate = sum(a.taps > 1 for a in axes) > 1 and all(a.taps <= DEPTH for a in axes)
    if may_separate and survey(work, "separable").lowest * _GAIN < usual:
        factors.lines_of(program, weight, work.dtype, reports=True)
        program.notes[_SEPARABLE] = None
    if _FEWEST_TAPS <= problem.taps <= _MOST_TAPS:
        spare = larger(usual / _GAIN - survey(work, "sparse").lowest, 0.0)  # which counts no taps
        a_tap = estimate.a_tap(work, problem.target_cells * problem.groups)
        most = whole(spare / work.machine.cycles({"width": a_tap}))
        if (most := smaller(most, min(problem.taps // 2, DEPTH))) >= _FEWEST_LEFT:
            stencil.watch(program, weight, most)
            program.notes[_SPARSE] = None
