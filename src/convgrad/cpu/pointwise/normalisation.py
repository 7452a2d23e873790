"""Batch and group normalisation: from sums over channels to the tables that the passes apply.

A table's lines are (channels,), or with groups (examples, channels). Kernels here see the latter.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.kernels import activations
from convgrad.cpu.pointwise import passes
from convgrad.cpu.pointwise.columns import Cells, assign, compute, indices
from convgrad.cpu.runtime.tapes import NOW, Host
from convgrad.geometry import Array
from convgrad.jit.control import loop
from convgrad.jit.values import F64, Value, Variable, maximum

LINES = 4
PIVOT, OFFSET, VARIANCE, INVERSE_STD = range(LINES)


def _sheets(lines: Array) -> Array:
    return lines if lines.ndim == 3 else lines[:, None]


def _groups(lines: Cells, size: Value) -> Iterator[tuple[Value, Value, Callable[..., Value]]]:
    """Each group's example and first channel, and a function for the mean of a term over it."""

    def mean(term: Callable[[tuple[Value, Value]], Value]) -> Value:
        total = Variable(F64(0))
        for channel in loop(first + size, first):
            total.add(term((example, channel)))
        return total * share

    share = F64(1) / size.to(F64)
    for example in loop(lines.shape[1]):
        for first in loop(lines.shape[2], 0, size):
            yield example, first, mean


def _set(lines: Cells, at: Any, pivot: Value, offset: Value, variance: Value, eps: Value) -> None:
    for line, value in enumerate((pivot, offset, variance, F64(1) / (variance + eps).root())):
        lines[line, *at] = value


def _measure(
    lines: Cells, sums: Cells, around: Cells, size: Value, share: Value, eps: Value
) -> None:
    def offset(at: Any) -> Value:
        return sums[0, *at] * share

    def distance(at: Any) -> Value:
        return (around[at] - origin) + offset(at)

    def spread(at: Any) -> Value:
        own = maximum(F64(0), sums[1, *at] * share - offset(at) * offset(at))  # NaN stays
        return own + (distance(at) - middle) * (distance(at) - middle)

    for example, first, mean in _groups(lines, size):
        origin = around[example, first]
        middle = mean(distance)
        variance, pivot = mean(spread), (origin + middle).to(around.scalar).to(F64)
        for channel in loop(first + size, first):
            _set(lines, (example, channel), pivot, (origin - pivot) + middle, variance, eps)


def _adopt(lines: Cells, pivots: Cells, mean: Cells, variance: Cells, eps: Value) -> None:
    for c in loop(mean.shape[0]):
        pivots[c] = mean[c]
        _set(lines, [c], pivots[c], mean[c] - pivots[c], variance[c], eps)


def _tabulate(table: Cells, lines: Cells, weight: Cells | None, bias: Cells | None) -> None:
    for at in indices(table.shape[1:]):
        scale = lines[INVERSE_STD, *at] * (weight[at[1]] if weight else 1)
        table[0, *at], table[1, *at] = lines[PIVOT, *at], scale
        table[2, *at] = (bias[at[1]] if bias else 0) - lines[OFFSET, *at] * scale


def _track(mean: Cells, variance: Cells, lines: Cells, rate: Value, unbiased: Value) -> None:
    for c in loop(mean.shape[0]):
        mean[c] = (1 - rate) * mean[c] + rate * (lines[PIVOT, c] + lines[OFFSET, c])
        variance[c] = (1 - rate) * variance[c] + rate * unbiased * lines[VARIANCE, c]


class Statistics(NamedTuple):
    """Each channel's mean and variance, in float64. The pivot is exact in the data's `dtype`."""

    lines: Array
    dtype: Any
    eps: float
    measured: bool = False  # on the input, so that gradients flow through them
    size: int = 1  # the channels in a group

    @classmethod
    def of(
        cls, x: Array, eps: float, groups: int = 0, host: Host = NOW, sums: Array | None = None
    ) -> "Statistics":
        """With `groups`, each example has its own. The `sums` of x and its squares may be known."""
        if sums is None:
            around, sums = passes.powers(x, bool(groups), host)
        else:
            around = np.broadcast_to(host.constant(np.zeros(1, x.dtype)), sums.shape[1:])
        lines, size = host.new((LINES, *around.shape), float), x.shape[1] // (groups or x.shape[1])
        if groups and x.shape[1] % groups:
            raise ValueError(f"{x.shape[1]} channels do not make {groups} groups")
        arrays = _sheets(lines), _sheets(sums), np.atleast_2d(around)
        compute(host, _measure, "4ec 2ec ec", arrays, size, around.size / x.size, float(eps))
        return cls(lines, x.dtype, eps, True, size)

    @classmethod
    def given(
        cls, mean: Array, variance: Array, eps: float, dtype: Any, host: Host = NOW
    ) -> "Statistics":
        lines, pivots = host.new((LINES, len(mean)), float), host.new(mean.shape, dtype)
        compute(host, _adopt, "4c c c c", [lines, pivots, mean, variance], float(eps))
        return cls(lines, dtype, eps)

    def table(self, weight: Array | None, bias: Array | None, host: Host = NOW) -> Array:
        """The pivot, the scale and the shift."""
        table = host.new((3, *self.lines.shape[1:]), self.dtype)
        compute(host, _tabulate, "3ec 4ec c c", [_sheets(table), _sheets(self.lines), weight, bias])
        return table

    def track(self, mean: Array, variance: Array, rate: float, count: int, host: Host) -> None:
        """Move running statistics towards these, which are of `count` values."""
        arrays = mean, variance, self.lines
        compute(host, _track, "c c 4c", arrays, float(rate), count / (count - 1))


def _standardise(sums: Cells, lines: Cells) -> None:
    """From the sums of `g * (x - pivot)` to those of `g * z`."""
    for at in indices(sums.shape[1:]):
        centred = sums[1, *at] - lines[OFFSET, *at] * sums[0, *at]
        sums[1, *at] = centred * lines[INVERSE_STD, *at]


def _slopes(out: Cells, table: Cells, sums: Cells, lines: Cells, size: Value, share: Value) -> None:
    """With z the standardised input and w the weight, the input's gradient is
    `(w g - mean(w g) - z mean(w g z)) / std`."""
    for example, first, mean in _groups(out, size):
        level = mean(lambda at: table[1, *at] * sums[0, *at]) * share
        slope = mean(lambda at: table[1, *at] * sums[1, *at]) * share
        slope *= lines[INVERSE_STD, example, first]
        for channel in loop(first + size, first):
            for line in range(3):
                out[line, example, channel] = table[line, example, channel]
            out[3, example, channel] = slope
            out[4, example, channel] = level - slope * lines[OFFSET, example, channel]


class Gradients(NamedTuple):
    """Those of the weight and the bias are float64, and shaped like a line of the table."""

    input: Any
    weight: Array
    bias: Array
    residual: Any


def backward(
    grad: Array,
    x: Array,
    table: Array,
    stats: Statistics | None,
    activation: str = "",
    y: Array | None = None,
    wants_input: bool = True,
    host: Host = NOW,
) -> Gradients:
    """Differentiate `passes.apply`. Without `stats`, the weight and bias are the table's own.

    If there was a residual, give the result `y`: the activation has to be one that gates.
    """
    measured, dx, g = stats is not None and stats.measured, None, grad
    stored: passes.Stored = "g * scale" if wants_input and not measured else ""
    # A gate costs less to work out again than to store.
    if activation and (y is not None or (wants_input and measured and not _gates(activation))):
        stored = "g"
    y = y if activation else None
    made, sums = passes.gradient_sums(grad, x, table, activation, y, stored, host)
    if stats is not None:
        compute(host, _standardise, "2ec 4ec", [_sheets(sums), _sheets(stats.lines)])
    if stored == "g":
        g, activation = made, ""
    if stored == "g * scale":
        dx = made
    elif wants_input:
        lines = host.new((5, *table.shape[1:]), table.dtype)
        if stats is not None and measured:
            arrays = list(map(_sheets, (lines, table, sums, stats.lines)))
            compute(host, _slopes, "5ec 3ec 2ec 4ec", arrays, stats.size, sums[0].size / -x.size)
        else:
            assign(host, lines[:3], table)
            assign(host, lines[3:], 0)
        is_spare = stored == "g" and y is None
        dx = passes.input_gradient(g, x, lines, activation, g if is_spare else None, host)
    return Gradients(dx, sums[1], sums[0], g)


def _gates(activation: str) -> bool:
    return activations.activation(activation).gates
