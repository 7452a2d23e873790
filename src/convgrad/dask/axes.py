"""Cutting one axis: where the cuts fall, and which input cells a run of outputs reads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from convgrad.geometry import Window
from convgrad.geometry.window import spread

# Cells along one axis: neighbours, or those that a padding mode repeats, in any order.
Run: TypeAlias = range | tuple[int, ...]
# Runs laid end to end.
Span: TypeAlias = tuple[Run, ...]
# The positions at which an axis is cut.
Cuts: TypeAlias = Sequence[int]

AnyWindow = TypeVar("AnyWindow", bound=Window)


class Part(NamedTuple, Generic[AnyWindow]):
    """Some outputs of an axis, the cells that they read, and the window over those alone."""

    outputs: range
    cells: Span
    window: AnyWindow


def ranges(cuts: Iterable[int], size: int) -> list[range]:
    """Cut an axis, ignoring cuts that repeat or lie outside. An empty axis is one empty range."""
    inside = sorted({cut for cut in cuts if 0 < cut < size})
    return [range(*ends) for ends in pairwise([0, *inside, size])]


def finer(first: Cuts, second: Cuts) -> Cuts:
    """Choose between two operands' cuts. Using both would leave slivers where they nearly agree."""
    return max(first, second, key=len)


def output_cuts(window: Window, cuts: Cuts) -> Cuts:
    """Carry the input's cuts to the output: each output goes with the cell under its middle."""
    shift = window.before - (window.extent - 1) // 2
    return [-(-(cut * window.input_dilation + shift) // window.stride) for cut in cuts]


def input_cuts(window: Window, cuts: Cuts) -> Cuts:
    """Carry the output's cuts back to the input."""
    shift = window.before - (window.extent - 1) // 2
    return [(cut * window.stride - shift) // window.input_dilation for cut in cuts]


def parts(window: AnyWindow, cuts: Cuts) -> list[Part[AnyWindow]]:
    """Split a window at cuts of its output."""
    runs = ranges(cuts, window.output_size)
    if len(runs) == 1:
        return [Part(runs[0], (range(window.size),), window)]
    return [_part(window, outputs) for outputs in runs]


def _part(window: AnyWindow, outputs: range) -> Part[AnyWindow]:
    # Positions count along the dilated input, so they are negative in the padding before it.
    read = window.span(outputs)
    # Only a pooling window in ceil mode hangs over the end, and it must go on doing so.
    start, stop = read.start, min(read.stop, window.dilated_size + window.after)
    step = window.input_dilation
    inside = range(max(-(-start // step), 0), min(-(-stop // step), window.size))
    if window.mode != "zeros":
        before = _repeated(window, range(start, min(stop, 0)))
        after = _repeated(window, range(max(start, window.size), stop))
        local = replace(window, size=stop - start, before=0, after=0)
        return Part(outputs, (before, inside, after), local)
    ahead = inside.start * step - start if inside else stop - start
    behind = stop - start - ahead - spread(len(inside), step)
    return Part(outputs, (inside,), replace(window, size=len(inside), before=ahead, after=behind))


def _repeated(window: Window, places: range) -> tuple[int, ...]:
    """Return the cells that the padding mode puts at places outside the input."""
    return tuple(c.first + n * c.step for c in window.copies(places) for n in range(c.length))
