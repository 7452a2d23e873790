"""The ways to cut a work into transforms, and what each costs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, isqrt, prod

import numpy as np

from convgrad.cpu.conv.fft.butterflies import fewest_cells
from convgrad.cpu.model.machine import Bill, total
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.boxes import ideal, skewed
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    even,
    larger,
    pieces,
    real,
    shown,
    smaller,
    where,
)
from convgrad.geometry import Array

_SCRATCH_BYTES = 2 << 20
_FEWEST_SLOTS = 4  # the box, and the spectra of a term, an output and their taps
_SHARED_BYTES, _SHARED_GROWTH = 8 << 20, 6  # the weight's spectra may take either
_BOX_BYTES = 256 << 20  # of spectra that one box multiplies, so that it ends soon
_MOST_RUNS, _LONGEST_STEP = 1 << 16, 1 << 31
_MANY_BLOCKS = 32


@dataclass(unsafe_hash=True)
class Split:
    """An axis's taps in *pieces*, each a correlation without a stride on cells of its own.

    There is one for each residue of the stride, in each of up to `parts` stretches of the kernel.
    """

    pattern: phases.Pattern
    parts: int

    def __post_init__(self) -> None:
        axis, advance, offsets = self.pattern.axis, self.pattern.advance, self.pattern.offsets
        cells, residues = np.divmod(offsets - offsets.min(), advance)
        keys = cells // pieces(int(cells.max()) + 1, self.parts) * advance + residues
        keys, piece = np.unique(keys, return_inverse=True)
        self.origins = np.full(len(keys), offsets.max())
        np.minimum.at(self.origins, piece, offsets)
        self._piece, self._cells = piece, (offsets - self.origins[piece]) // advance
        self.taps = np.concatenate([phase.taps for phase in self.pattern.phases])
        self.halo = int(self._cells.max())
        common = gcd(axis.spacing * advance, axis.dilation)
        self.tap_step, self.cell_step = axis.spacing * advance // common, axis.dilation // common

    def runs(self) -> Array:
        """The first tap, its cell and the number of taps, by phase and piece."""
        taps, width = [phase.taps for phase in self.pattern.phases], len(self.origins)
        keys = np.repeat(np.arange(len(taps)), list(map(len, taps))) * width + self._piece
        keys, first, counts = np.unique(keys, return_index=True, return_counts=True)
        runs = np.zeros((len(taps) * width, 3), np.int64)
        runs[keys] = np.stack([self.taps[first], self._cells[first], counts], axis=1)
        return runs.reshape(-1, width, 3)


_split = functools.lru_cache(maxsize=32)(Split)


class Scheme:
    """Transforms of so many `cells`, each of a box of `extents` that gives results at `positions`.

    A thread works on a block of `held` (outputs, terms) at a time.
    """

    def __init__(self, work: Work, splits: tuple[Split, ...], cells: int) -> None:
        self.work, self.splits, self.cells, problem = work, splits, cells, work.problem
        self.bytes = cells * work.item
        self.pitch: int = skewed(self.bytes)
        self.outputs = problem.targets * prod(len(s.pattern.phases) for s in splits)
        self.terms = problem.sources * prod(len(s.origins) for s in splits)
        self.kernels = problem.groups * self.outputs * self.terms
        bound = max(_SHARED_BYTES, _SHARED_GROWTH * problem.weights * work.item)
        self.shares = work.apply and self.kernels * self.bytes <= bound
        """Whether the weight's spectra are made once for all, rather than by each chunk."""
        if problem.groups >= _MANY_BLOCKS and not work.packed:
            self.shares &= self._held(False) != (self.outputs, self.terms)
        self.held = self._held(self.shares)
        self.blocks = problem.groups, *map(pieces, (self.outputs, self.terms), self.held)
        self._fit()

    def taken_by(self, spectra: int) -> int:
        return (spectra - 1) * self.pitch + self.bytes

    def _held(self, shares: bool) -> tuple[int, int]:
        if self.work.apply and self.outputs == self.terms == 1:
            return 1, 1  # the product takes the place of the source's spectrum
        wished = max(self.work.machine.room // self.pitch, 16)
        slots = clipped(_SCRATCH_BYTES // self.pitch, _FEWEST_SLOTS, wished) - 1
        terms = even(self.terms, min(slots // 3, 16) if shares else isqrt(slots + 1) - 1)
        most = (slots - terms) // (1 if shares else terms + 1)
        brief = max(_BOX_BYTES // (self.terms * self.bytes), 1)
        return even(self.outputs, min(most, brief, 32)), terms

    def _fit(self) -> None:
        axes, halos = self.work.problem.axes, [split.halo for split in self.splits]
        pairs = list(zip(axes, self.splits, strict=True))
        totals = [phases.positions_of(axis, split.pattern) for axis, split in pairs]
        whole = [count + halo for count, halo in zip(totals, halos, strict=True)]
        for a, (axis, split) in enumerate(pairs):
            if (axis.mode, axis.stride, axis.spacing, split.parts) == ("zeros", 1, 1, 1):
                # A window may run over the end of a row, into the zeros that start the next.
                both = smaller(axis.before, whole[a] - axis.before - axis.source)
                whole[a] -= larger(smaller(both, smaller(totals[a] - 1, halos[a])), 0)
        wished = _wished(tuple(halos), self.cells)
        self.positions: list[Size] = [max(wish // 2, 1) for wish in wished]
        self.extents = [n + halo for n, halo in zip(self.positions, halos, strict=True)]

        def take(a: int, most: Size) -> None:
            fits = whole[a] <= most
            self.positions[a] = where(fits, totals[a], even(totals[a], most - halos[a]))
            self.extents[a] = where(fits, whole[a], self.positions[a] + halos[a])

        def room(a: int) -> Size:
            return self.cells // prod(self.extents[:a] + self.extents[a + 1 :])

        for a in reversed(range(1, len(axes))):
            if self.work.packed:  # kept spectra serve only one length of rows
                take(a, halos[a] + wished[a])
                self.extents[a] = halos[a] + wished[a]
            else:
                take(a, smaller(room(a), halos[a] + wished[a] * 3 // 2))
        for a in range(1 if self.work.packed else len(axes)):
            take(a, room(a))
        self.boxes = [self.work.problem.batch, *map(pieces, totals, self.positions)]

    @property
    def strides(self) -> tuple[Size, ...]:
        return tuple(self.work.item * prod(self.extents[a + 1 :]) for a in range(len(self.splits)))

    @functools.cached_property
    def transform(self) -> Bill:
        return transform_bill(
            self.work.machine.lanes(self.work.dtype), self.cells, self.far * self.bytes
        )

    @property
    def far(self) -> float:
        """The share of a thread's spectra that come from beyond its core's cache."""
        return float(self.work.machine.past_core((sum(self.held) + 2) * self.bytes))

    @property
    def kernel(self) -> Bill:
        """For taking one output's and term's taps to their spectrum, or back."""
        return {**self.transform, "element": self.work.problem.weights / self.kernels}

    def _moved(self, extents: list[Size], step: int, channels: int) -> Bill:
        work, cells = self.work, real(prod(extents))
        gap = step * (work.problem.groups * channels if work.channels_last else 1)
        each = (
            {"copied byte": work.item}
            if gap == 1
            else {"element": 1, "byte": min(gap * work.item, 64)}
        )
        return total(
            (cells, each), (prod(extents[:-1]), {"row": 2}), (prod(extents[:-2]), {"block": 3})
        )

    @functools.cached_property
    def bill(self) -> Bill:
        work, problem, last = self.work, self.work.problem, self.splits[-1].pattern
        (groups, output_blocks, term_blocks), boxes = self.blocks, prod(map(real, self.boxes))
        sources = boxes * (groups * self.terms * output_blocks)
        targets = boxes * (groups * self.outputs * (term_blocks if work.correlate else 1))
        made: Size = problem.batch if work.per_example else int(not (self.shares and work.packed))
        if work.apply and not self.shares and term_blocks > 1:
            made = boxes
        far = work.machine.past_core(self.kernels * self.bytes) if self.shares else self.far
        product = {
            "spectrum product": self.cells / work.vector / 2 * (1 + work.correlate),
            "far spectrum": far * self.bytes * (1 + work.correlate),
        }
        elements = problem.source_cells * problem.sources + problem.target_cells * problem.targets
        return total(
            (sources + targets, self.transform),
            (sources, self._moved(self.extents, last.advance, problem.sources)),
            (targets, self._moved(self.positions, last.period, problem.targets)),
            (boxes * self.kernels, product),
            (made * real(self.kernels), self.kernel),
            (work.memory_share * elements, {"memory byte": groups * work.item}),
        )

    def __str__(self) -> str:
        box, kept = ("x".join(str(shown(n)) for n in ns) for ns in (self.extents, self.positions))
        count = self.terms // self.work.problem.sources
        parts = f", with the kernel in {count} pieces" * (count > 1)
        return f"transforms of {self.cells} cells, from boxes of {box} to {kept}{parts}"


def transform_bill(lanes: int, cells: int, far_bytes: float) -> Bill:
    butterflies = cells // lanes // 4 * (cells.bit_length() - 2)
    return {"butterfly": butterflies, "far transform": far_bytes, "step": 4}


@functools.lru_cache(maxsize=256)
def _wished(halos: tuple[int, ...], cells: int) -> list[int]:
    """The positions that would be best in an endless image. Short rows are slow to move."""
    costs = [0, *(halo + 0.5 for halo in halos[:-1]), halos[-1] + 8]
    return ideal(costs, lambda box: prod(map(sum, zip(box[1:], halos, strict=True))), cells)[1:]


def _partitions(patterns: list[phases.Pattern]) -> Iterator[tuple[tuple[Split, ...], int]]:
    """The whole kernel and then ever smaller pieces, outer axes first, with a piece's cells."""
    splits = [_split(pattern, 1) for pattern in patterns]
    yield tuple(splits), prod(split.halo + 1 for split in splits)
    for a, pattern in enumerate(patterns):
        while halo := splits[a].halo:
            splits[a] = _split(pattern, 2 * splits[a].parts)
            if splits[a].halo < halo:
                yield tuple(splits), prod(split.halo + 1 for split in splits)


def schemes(work: Work) -> list[Scheme] | str:
    axes = work.problem.axes
    if work.apply and work.correlate:
        return "it computes one gradient at a time"
    if any(axis.spacing > 1 and axis.mode != "zeros" for axis in axes):
        return "a dilated input can only be padded with zeros"
    if any(max(axis.stride, axis.spacing) > _LONGEST_STEP for axis in axes):
        return f"a stride or an input dilation is over {_LONGEST_STEP}"
    patterns = [phases.pattern_of(axis) for axis in axes]
    if any(not any(len(phase.taps) for phase in pattern.phases) for pattern in patterns):
        return "every tap meets an inserted zero, so its sums would be nothing but rounding error"
    fewest, most = fewest_cells(work.vector), _SCRATCH_BYTES // _FEWEST_SLOTS // work.item
    found: list[Scheme] = []
    for number, (splits, volume) in enumerate(_partitions(patterns)):
        if prod(len(s.pattern.phases) * len(s.origins) for s in splits) > _MOST_RUNS:
            break
        # Each piece transforms the source anew, so pieces are only for the longest transforms.
        low = max(volume * 5 // 4, most // 2 if number else fewest)
        high = max(volume * (32 if len(axes) == 1 else 128), low)
        lengths = [1 << n for n in range((low - 1).bit_length(), min(high, most).bit_length())]
        found += [Scheme(work, splits, cells) for cells in lengths]
        if found and volume * 3 ** len(axes) * 2 <= most:
            break
    return found or f"its strides and dilations cut the kernel into over {_MOST_RUNS} pieces"
