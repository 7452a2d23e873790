"""FFT convolution as the planner sees it. It calls SciPy, so Python drives it."""

from __future__ import annotations

from functools import partial

from convgrad.cpu import costs, phases
from convgrad.cpu.conv.fft import overlap_save
from convgrad.cpu.parts.problem import Array, Offer, Operands, Work
from convgrad.jit import get_num_threads

_PARALLEL_SECONDS = 1e-3  # shorter work is a single task


def offers(work: Work) -> list[Offer] | str:
    if work.apply and work.correlate:
        return "it computes one gradient at a time"
    if work.per_example:
        return "it takes one example at a time"
    dilated = (phases.split(axis) for axis in work.problem.axes if axis.spacing > 1)
    if any(not any(len(phase.taps) for phase in axis.phases) for axis in dilated):
        return "every tap meets an inserted zero, so its sums would be nothing but rounding error"
    if reason := overlap_save.decline(work.problem):
        return reason
    seconds, *_ = overlap_save.estimate(work.problem, work.dtype, work.correlate)
    seconds = min(seconds, max(seconds * 1.3 / costs.CORES, _PARALLEL_SECONDS))
    return [Offer(seconds, partial(_Runner, work))]


class _Runner:
    nbytes = 0

    def __init__(self, work: Work, operands: Operands, dry: bool) -> None:
        self._work, self._operands = work, operands
        _, self.shared_bytes, self.thread_bytes = overlap_save.estimate(
            work.problem, work.dtype, work.correlate
        )

    def __call__(self, *arrays: Array) -> int:
        work, layouts = self._work, self._operands
        source, weight, bias, target, paired, gradient = (
            layout.view(array) if layout else array
            for array, layout in zip(arrays, layouts.arrays, strict=True)
        )
        common = work.problem, work.dtype, source
        if work.correlate:
            return not overlap_save.correlate(*common, paired, gradient, get_num_threads())
        shift = bias if layouts.bias else None
        return not overlap_save.apply(
            *common, weight, shift, target, layouts.accumulate, get_num_threads()
        )
