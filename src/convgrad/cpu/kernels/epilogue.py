"""What happens to sums where they are stored: `activation(scale * sum + residual + bias)`.

The residual is read where it lies, or gathered beforehand into the place that the sums go to. The
cast to the result's type is part of moving them out of there.
"""

from collections.abc import Callable, Sequence

from convgrad.cpu.kernels.activations import activation
from convgrad.geometry import Epilogue
from convgrad.jit.control import when
from convgrad.jit.values import BOOL, Value, Variable

ROWS = 2
BIAS, SCALE = range(ROWS)
"""The epilogue's rows, each with a value for every channel."""

_YES = BOOL(1)


def finish(
    epilogue: Epilogue,
    totals: Sequence[Variable],
    channels: Callable[[int], Sequence[Value]],
    stored: Callable[[], Sequence[Value]],
    adds: Value,
    biased: Value = _YES,
    complete: Value = _YES,
) -> None:
    """Apply the epilogue to sums that may be only the first, or the last, of several runs.

    For each of the totals, `channels(row)` loads its channel's value and `stored()` its place's.
    """
    if epilogue.scale:
        for total, scale in zip(totals, channels(SCALE), strict=True):
            total.set(total * scale)
    for condition, terms in ((adds, stored), (biased, lambda: channels(BIAS))):
        with when(condition):
            for total, term in zip(totals, terms(), strict=True):
                total.add(term)
    if epilogue.activation:
        with when(complete):
            for total in totals:
                total.set(activation(epilogue.activation).value(total.get()))
