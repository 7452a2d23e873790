"""Batch and group normalisation: from sums over channels to the tables that the passes apply."""

from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.kernels import activations
from convgrad.cpu.pointwise import passes
from convgrad.geometry import Array

# NaN and infinity in the statistics pass on quietly, as they do in the kernels.
_quietly = np.errstate(all="ignore")


class Statistics(NamedTuple):
    """Each channel's mean, as `pivot + offset`, and its variance. All but the pivot are float64."""

    pivot: Array
    offset: Array
    variance: Array
    inverse_std: Array
    eps: float
    measured: bool = False  # on the input, so that gradients flow through them
    groups: int = 0  # of channels, each with its own in every example; or none, for the batch

    @classmethod
    @_quietly
    def of(cls, x: Array, eps: float, groups: int = 0) -> "Statistics":
        pivot, offset, variance = passes.moments(x, each=bool(groups))
        if 0 < groups < x.shape[1]:
            # From the group's first pivot, which a subtraction takes away exactly.
            first = pivot[:, :: x.shape[1] // groups].repeat(x.shape[1] // groups, 1)
            means = (pivot.astype(float) - first) + offset
            apart = means - _pooled(means, groups)
            offset, variance = offset - apart, _pooled(variance + apart * apart, groups)
        return cls(pivot, offset, variance, (variance + eps) ** -0.5, eps, True, groups)

    @classmethod
    @_quietly
    def given(cls, mean: Array, variance: Array, eps: float, dtype: Any) -> "Statistics":
        pivot, variance = mean.astype(dtype), variance.astype(float)
        return cls(pivot, mean.astype(float) - pivot, variance, (variance + eps) ** -0.5, eps)

    @_quietly
    def table(self, weight: Array | None, bias: Array | None) -> Array:
        """The pivot, the scale and the shift."""
        scale = self.inverse_std if weight is None else weight * self.inverse_std
        shift = (0 if bias is None else bias) - self.offset * scale
        return np.array([self.pivot, scale, shift], self.pivot.dtype)


def _pooled(values: Array, groups: int) -> Any:
    """In each channel's place, the mean over its group."""
    if not groups:
        return values
    size = values.shape[1] // groups
    return (values.reshape(-1, groups, size).sum(2) / size).repeat(size, 1)


class Gradients(NamedTuple):
    """Those of the weight and the bias are float64, and shaped like a line of the table."""

    input: Any
    weight: Array
    bias: Array
    residual: Any


@_quietly
def backward(
    grad: Array,
    x: Array,
    table: Array,
    stats: Statistics | None,
    activation: str = "",
    y: Array | None = None,
    wants_input: bool = True,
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
    made, (total, moment) = passes.gradient_sums(grad, x, table, activation, y, stored)
    if stats is not None:
        moment = (moment - stats.offset * total) * stats.inverse_std
    if stored == "g":
        g, activation = made, ""
    if stored == "g * scale":
        dx = made
    elif wants_input:
        # With z the standardised input and w the weight, the input's gradient is
        # (w g - mean(w g) - z mean(w g z)) / std; the means are absent with given statistics.
        lines = np.zeros((5, *total.shape), table.dtype)
        lines[:3] = table
        if stats is not None and measured:
            share = table[1] * (total.size / -x.size)
            lines[3] = slope = _pooled(share * moment, stats.groups) * stats.inverse_std
            lines[4] = _pooled(share * total, stats.groups) - slope * stats.offset
        is_spare = stored == "g" and y is None
        dx = passes.input_gradient(g, x, lines, activation, g if is_spare else None)
    return Gradients(dx, moment, total, g)


def _gates(activation: str) -> bool:
    return activations.activation(activation).gates
