"""Splitting an axis into phases, so that inserted zeros are never touched.

Target cell `q * period + residue` reads source cells `q * advance + offset`, for those taps alone
that land on a real cell. Each residue is a *phase*: an ordinary strided correlation.
"""

from __future__ import annotations

import functools
from math import gcd
from typing import NamedTuple

import numpy as np

from convgrad.cpu.problem import Array, Axis

# Up to this period, phases without taps are run like the others and so write the bias. Past it
# there may be very many, and the target is filled beforehand instead.
_SHORT_PERIOD = 4

MANY = 64
"""Each phase has its own tables, so past this many a form with fewer is taken if there is one."""


class Phase(NamedTuple):
    residue: int
    positions: int
    taps: Array
    offsets: Array


class Phases(NamedTuple):
    period: int
    advance: int
    phases: list[Phase]
    complete: bool
    """Whether the phases write every target cell."""
    merged: Array | None = None
    """For a merged axis: the tap that each of its target residues adds to `taps`."""

    @property
    def positions(self) -> int:
        return max(phase.positions for phase in self.phases)

    @property
    def residues(self) -> Array:
        if self.merged is not None:
            return self.phases[0].residue - self.merged
        return np.array([phase.residue for phase in self.phases])

    @property
    def offsets(self) -> Array:
        offsets = np.concatenate([phase.offsets for phase in self.phases])
        return offsets if len(offsets) else np.zeros(1, np.int64)


@functools.lru_cache(maxsize=32)
def split(axis: Axis) -> Phases:
    if axis.spacing == 1:
        taps = np.arange(axis.taps)
        only = Phase(0, axis.target, taps, taps * axis.dilation - axis.before)
        return Phases(1, axis.stride, [only], True)
    common = gcd(axis.stride, axis.spacing)
    period, advance = axis.spacing // common, axis.stride // common
    inverse = pow(advance, -1, period)
    found: dict[int, list[tuple[int, int]]] = {0: []}
    if period <= _SHORT_PERIOD:
        found = {residue: [] for residue in range(min(period, axis.target))}
    for tap in range(axis.taps):
        shift = tap * axis.dilation - axis.before
        residue = -(shift // common) * inverse % period
        if shift % common == 0 and residue < axis.target:
            offset = (residue * axis.stride + shift) // axis.spacing
            found.setdefault(residue, []).append((tap, offset))
    phases = [
        Phase(r, -(-(axis.target - r) // period), *np.array(found[r], np.int64).reshape(-1, 2).T)
        for r in sorted(found)
    ]
    return Phases(period, advance, phases, len(phases) == min(period, axis.target))


def can_merge(axis: Axis) -> bool:
    return axis.spacing == 1 or axis.stride == axis.dilation == 1


def merge(axis: Axis) -> Phases:
    """One phase whose results stand for all residues, as if those were further channels.

    Target cell `q * period + base - r` takes tap `r + period * t` from source cell `q + t + shift`.
    Unless the period divides the kernel, the last `t` runs past it for some `r`.
    """
    if axis.spacing == 1:
        return split(axis)
    period, base = axis.spacing, axis.before % axis.spacing
    steps = np.arange(-(-axis.taps // period))
    positions = -(-(axis.target - 1 - base) // period) + 1
    only = Phase(base, positions, steps * period, steps - axis.before // period)
    return Phases(period, 1, [only], True, np.arange(period))
