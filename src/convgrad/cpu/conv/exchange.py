"""The input gradient of a kernel that spans its whole input, for a few examples.

Each number of the weight is then used a few times, so packing it would take far longer than the
products. Instead it is read where it lies, as the source of a pointwise convolution: its filters
are the channels, the output gradient is the weight, and the examples are the target's channels.
"""

import operator
from functools import reduce

from convgrad.cpu.conv.frame import Frame
from convgrad.cpu.conv.planner import Choice, Survey
from convgrad.cpu.parts.problem import Axis, Operand, Operands, Problem
from convgrad.cpu.runtime.sizes import Size, even, fixed
from convgrad.geometry import Axes

_MOST_EXAMPLES = 16  # each count needs a program
_AT_ONCE, _MOST_STAGES = 256, 32  # More filters in a stage would leave a box short rows.
_FEWEST_WEIGHTS, _SHORTEST_FILTER = 1 << 13, 256


def suits(frame: Frame, weight_axes: Axes) -> bool:
    """By shapes and layouts alone, as it decides the order of the sums."""
    problem = frame.problem
    if frame.program.packed or frame.request not in ("auto", "direct") or weight_axes[0]:
        return False
    is_large = (
        problem.weights >= _FEWEST_WEIGHTS and problem.sources * problem.taps >= _SHORTEST_FILTER
    )
    if not is_large or problem.groups > 1 or any(a.dilation * a.spacing > 1 for a in problem.axes):
        return False
    spans = [(a.source == a.taps) & (a.before == 0) & (a.target == 1) for a in problem.axes]
    return bool(reduce(operator.and_, spans, problem.batch <= _MOST_EXAMPLES))


def _joined(weight: Operand, target: Operand) -> list[tuple[int, Size, Size]]:
    """A filter's axes in the weight's order, as (length, the weight's stride, the target's).

    Those that follow each other in both become one. No sum runs along them, so no bit changes.
    """
    axes = zip(weight.shape[2:], weight.strides[2:], target.strides[1:], strict=True)
    lines: list[tuple[int, Size, Size]] = []
    for length, own, other in sorted(axes, key=lambda axis: -abs(axis[1])):
        if length == 1:
            continue
        if lines and lines[-1][1] == length * own and lines[-1][2] == length * other:
            length *= lines.pop()[0]
        lines.append((length, own, other))
    return lines


def input_gradient(frame: Frame, operands: Operands) -> Choice:
    """`operands` has the forward pass's weight, no epilogue, and a target that can be added to."""
    grad, weight, target = operands.source, operands.weight, operands.target
    assert weight and target
    examples, filters = fixed(frame.problem.batch), frame.problem.targets
    lengths, own, other = zip(*_joined(weight, target), strict=True)
    target = target._replace(shape=(1, examples, *lengths), strides=(0, target.strides[0], *other))
    pitch, (apart, step) = weight.strides[1], map(fixed, grad.strides[:2])
    axes, ending = tuple(Axis(n, n) for n in lengths), operands.ending
    most = even(filters, max(_AT_ONCE, filters // _MOST_STAGES))
    for first in range(0, filters, most):
        count = min(most, filters - first)
        source = Operand(
            weight.ref.plus(first * pitch), weight.dtype, (1, count, *lengths), (0, pitch, *own)
        )
        shape, strides = (1, examples, count, *[1] * len(axes)), (0, apart, step, *[0] * len(axes))
        factors = Operand(grad.ref.plus(first * step), grad.dtype, shape, strides)
        work = frame.work(Problem(1, 1, count, examples, axes), apply=True)
        choice = Survey([work._replace(channels_last=False)], "rows").choose()
        choice.offer.write(frame.program, Operands(source, factors, target, ending))
        ending = ending._replace(residual=target)
    return choice
