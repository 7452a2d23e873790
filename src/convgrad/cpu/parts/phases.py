"""Splitting an axis into phases, so that inserted zeros are never touched.

Target cell `q * period + residue` reads source cells `q * advance + shift + offset`, for those taps
alone that land on a real cell. Each residue is a *phase*: an ordinary strided correlation.

The padding decides which residue gets which taps, and "same" padding changes with the size. So that
one program serves all, most axes *slide*: they count target cells from a `lead` before the first,
which makes the padding the same modulo the spacing. The cells of the lead are dropped.
"""

import functools
from math import gcd
from typing import NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import Axis
from convgrad.cpu.runtime.sizes import Size, fixed, pieces, smaller
from convgrad.geometry import Array

# Up to this period, phases without taps are run like the others and so write the bias. Past it
# there may be very many, and the target is filled beforehand instead.
_SHORT_PERIOD = 4
_LONGEST_SLIDE = 1 << 20  # so that products of three steps fit in a register

MANY = 64
"""Each phase has its own tables, so past this many a form with fewer is taken if there is one."""


class Phase(NamedTuple):
    residue: int
    taps: Array
    offsets: Array


class Pattern(NamedTuple):
    """All that decides an axis's phases: an `Axis` of plain numbers, cut down to one period.

    If it `merges`, one phase stands for all residues, as if those were further target channels.
    Target cell `q * period + before - r` then takes tap `r + period * t` from source cell `q + t`.
    """

    axis: Axis
    merges: bool

    @property
    def period(self) -> int:
        return self.axis.spacing // gcd(self.axis.stride, self.axis.spacing)

    @property
    def advance(self) -> int:
        return self.axis.stride // gcd(self.axis.stride, self.axis.spacing)

    @property
    def phases(self) -> list[Phase]:
        return _phases(self)

    @property
    def complete(self) -> bool:
        """Whether the phases write every target cell."""
        return self.merges or len(self.phases) == self.axis.target

    @property
    def residues(self) -> Array:
        if self.merges:
            return np.asarray(self.axis.before - np.arange(self.period))
        return np.array([phase.residue for phase in self.phases])

    @property
    def offsets(self) -> Array:
        offsets = np.concatenate([phase.offsets for phase in self.phases])
        return offsets if len(offsets) else np.zeros(1, np.int64)


@functools.lru_cache(maxsize=32)
def _phases(pattern: Pattern) -> list[Phase]:
    axis, period = pattern.axis, pattern.period
    if axis.spacing == 1:
        return [Phase(0, np.arange(axis.taps), np.arange(axis.taps) * axis.dilation)]
    if pattern.merges:
        steps = np.arange(pieces(axis.taps, period))
        return [Phase(axis.before, steps * period, steps)]
    common, inverse = axis.spacing // period, pow(pattern.advance, -1, period)
    listed = axis.target if period <= _SHORT_PERIOD else 1
    found: dict[int, list[tuple[int, int]]] = {residue: [] for residue in range(listed)}
    for tap in range(axis.taps):
        shift = tap * axis.dilation - axis.before
        residue = -(shift // common) * inverse % period
        if shift % common == 0 and residue < axis.target:
            offset = (residue * axis.stride + shift) // axis.spacing
            found.setdefault(residue, []).append((tap, offset))
    return [Phase(r, *np.array(found[r], np.int64).reshape(-1, 2).T) for r in sorted(found)]


def can_merge(axis: Axis) -> bool:
    return axis.spacing == 1 or axis.stride == axis.dilation == 1


def merges_whole(axis: Axis) -> bool:
    """Whether it can merge with as many taps in each phase."""
    return can_merge(axis) and axis.taps % axis.spacing == 0


def slides(axis: Axis) -> bool:
    """A period of two has few patterns, and its target can often be written in place."""
    steps = axis.stride, axis.spacing
    return not axis.pinned and axis.spacing > 2 * gcd(*steps) and max(steps) <= _LONGEST_SLIDE


def lead_of(axis: Axis) -> Size:
    """Under one period. Without a stride it changes neither the shift nor the positions."""
    if not slides(axis):
        return 0
    common = gcd(axis.stride, axis.spacing)
    period, missing = axis.spacing // common, (-1 - axis.before) % axis.spacing // common
    return missing * pow(axis.stride // common, -1, period) % period


def _before(axis: Axis) -> Size:
    return axis.before + lead_of(axis) * axis.stride


def pattern_of(axis: Axis, merges: bool = False) -> Pattern:
    before, merges = fixed(_before(axis) % axis.spacing), merges and axis.spacing > 1
    pattern = Pattern(axis._replace(source=1, target=1, before=before, mode="zeros"), merges)
    if merges or pattern.period == 1:
        return pattern
    residues = pattern.period if slides(axis) else fixed(smaller(axis.target, pattern.period))
    return Pattern(pattern.axis._replace(target=residues), merges)


def shift_of(axis: Axis) -> Size:
    return -(_before(axis) // axis.spacing)


def positions_of(axis: Axis, pattern: Pattern, phase: int = 0) -> Size:
    """How many values q takes in a phase. The first has the most, and others may have none."""
    if pattern.merges:
        return merged_positions(axis)
    return pieces(axis.target + lead_of(axis) - pattern.phases[phase].residue, pattern.period)


def merged_positions(axis: Axis) -> Size:
    return pieces(axis.target - 1 - axis.before % axis.spacing, axis.spacing) + 1
