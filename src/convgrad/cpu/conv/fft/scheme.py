"""The ways to cut a work into transforms, and what each costs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, isqrt, prod, sqrt
from typing import NamedTuple

import numpy as np

from convgrad.cache import Remembered
from convgrad.cpu.conv.fft.butterflies import fewest_cells
from convgrad.cpu.conv.fft.steps import Measured
from convgrad.cpu.guard.noise import roundoff
from convgrad.cpu.model.machine import Bill, Machine, total
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.boxes import ideal, skewed
from convgrad.cpu.parts.problem import DType, Work, scalar_of
from convgrad.cpu.runtime.driver import SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    even,
    larger,
    pieces,
    real,
    round_up,
    shown,
    smaller,
    where,
)
from convgrad.geometry import Array

_SCRATCH_BYTES = 2 << 20
_FEWEST_SLOTS = 4  # the box, and the spectra of a term, an output and their taps
LARGEST_BYTES = _SCRATCH_BYTES // _FEWEST_SLOTS
_SHARED_BYTES, _SHARED_GROWTH = 8 << 20, 6  # the weight's spectra may take either
_BOX_BYTES = 256 << 20  # of spectra that one box multiplies, so that it ends soon
_MOST_RUNS, _LONGEST_STEP = 1 << 16, 1 << 31
_MANY_BLOCKS, _ROW_UNIT = 32, 16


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


class Transforms(NamedTuple):
    """What is transformed, whatever the call's sizes.

    A *term* is one piece of a source channel, and an *output* is one phase of a target channel. A
    thread works on a block of `held` (outputs, terms) at a time.
    """

    dtype: DType  # of the arithmetic
    cells: int
    splits: tuple[Split, ...]
    channels: tuple[int, int, int]  # groups, targets and sources

    @property
    def bytes(self) -> int:
        return self.cells * self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return int(skewed(self.bytes))

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of groups, and of each one's outputs and terms."""
        groups, targets, sources = self.channels
        outputs = targets * prod(len(split.pattern.phases) for split in self.splits)
        return groups, outputs, sources * prod(len(split.origins) for split in self.splits)

    @property
    def measured(self) -> Measured:
        return "bins" if self.counts[2] > 1 else "cells"

    def blocks(self, held: tuple[int, int]) -> list[int]:
        return list(map(pieces, self.counts, (1, *held)))

    def items(self, index: int, held: tuple[int, int]) -> tuple[int, int, int]:
        """How many outputs or terms, by the grid's index, are in a block, a group and a channel."""
        side = 1 + (index == SOURCE_BLOCK)
        return held[side - 1], self.counts[side], self.counts[side] // self.channels[side]

    def steps(self, index: int) -> list[int]:
        """How many of the target's or the source's cells lie from one of a box's to the next."""
        patterns = (split.pattern for split in self.splits)
        return [each.advance if index == SOURCE_BLOCK else each.period for each in patterns]

    def bill(self, machine: Machine) -> Bill:
        """For one transform."""
        levels, far = self.cells.bit_length() - 2, machine.past_core(4 * self.bytes)
        butterflies = self.cells // machine.lanes(self.dtype) // 4 * levels
        return {"butterfly": butterflies, "far transform": far * self.bytes, "step": 4}

    def weight_bill(self, machine: Machine) -> Bill:
        """For taking the whole weight to its spectra, or back."""
        weights = prod(self.channels) * prod(len(split.taps) for split in self.splits)
        return total((prod(self.counts), self.bill(machine)), (weights, {"element": 1}))


class Scheme:
    """Each transform is of a box of `extents`, which gives results at so many `positions`."""

    in_slices = False

    def __init__(self, work: Work, splits: tuple[Split, ...], cells: int) -> None:
        self.work, problem = work, work.problem
        channels = problem.groups, problem.targets, problem.sources
        self.form = form = Transforms(work.dtype, cells, splits, channels)
        bound = max(_SHARED_BYTES, _SHARED_GROWTH * problem.weights * work.item)
        self.shares = work.apply and prod(form.counts) * form.bytes <= bound
        """Whether the weight's spectra are made once for all, rather than by each chunk."""
        if problem.groups >= _MANY_BLOCKS and not work.packed:
            self.shares &= self._held(False) != form.counts[1:]
        self.held = self._held(self.shares)
        self.blocks = form.blocks(self.held)
        self._fit()

    def _held(self, shares: bool) -> tuple[int, int]:
        """Unless it `shares`, a thread also holds a spectrum for each output and term."""
        (_, outputs, terms), pitch = self.form.counts, self.form.pitch
        wished = max(self.work.machine.room // pitch, 16)
        slots = clipped(_SCRATCH_BYTES // pitch, _FEWEST_SLOTS, wished) - 1
        square = max(isqrt(slots + 1) - 1, (slots - outputs) // (outputs + 1))
        held = even(terms, min(slots // 3, 16) if shares else square)
        most = (slots - held) // (1 if shares else held + 1)
        return even(outputs, min(most, _BOX_BYTES // (terms * pitch), 32)), held

    def _fit(self) -> None:
        axes, halos = self.work.problem.axes, [split.halo for split in self.form.splits]
        pairs = list(zip(axes, self.form.splits, strict=True))
        cells = min(self.form.cells, (LARGEST_BYTES - LINE) // self.work.item)  # boxes are skewed
        totals = [phases.positions_of(axis, split.pattern) for axis, split in pairs]
        whole = [count + halo for count, halo in zip(totals, halos, strict=True)]
        for a, (axis, split) in enumerate(pairs):
            if (axis.mode, axis.stride, axis.spacing, split.parts) == ("zeros", 1, 1, 1):
                # A window may run over the end of a row, into the zeros that start the next.
                both = smaller(axis.before, whole[a] - axis.before - axis.source)
                whole[a] -= larger(smaller(both, smaller(totals[a] - 1, halos[a])), 0)
        wished = _wished(tuple(halos), cells)
        self.positions: list[Size] = [max(wish // 2, 1) for wish in wished]
        self.extents = [n + halo for n, halo in zip(self.positions, halos, strict=True)]

        def take(a: int, most: Size) -> None:
            fits = whole[a] <= most
            self.positions[a] = where(fits, totals[a], even(totals[a], most - halos[a]))
            self.extents[a] = where(fits, whole[a], self.positions[a] + halos[a])

        def room(a: int) -> Size:
            return cells // prod(self.extents[:a] + self.extents[a + 1 :])

        # Kept spectra serve one length of rows: the wished one, or for slices one of a few.
        free = 1 + self.in_slices if self.work.packed else len(axes)
        for a in reversed(range(1, len(axes))):
            if a >= free and not self.in_slices:
                take(a, halos[a] + wished[a])
                self.extents[a] = halos[a] + wished[a]
                continue
            take(a, smaller(room(a), halos[a] + wished[a] * 3 // 2))
            if a >= free:
                self.extents[a] = smaller(round_up(self.extents[a], _ROW_UNIT), room(a))
        for a in range(free):
            take(a, room(a))
        self.boxes = [self.work.problem.batch, *map(pieces, totals, self.positions)]
        self.strides = tuple(self.work.item * prod(self.extents[a + 1 :]) for a in range(len(axes)))

    def _moved(self, extents: list[Size], index: int, channels: int) -> Bill:
        work, cells = self.work, real(prod(extents))
        gap = self.form.steps(index)[-1] * (channels if work.channels_last else 1)
        apart = {"element": 1, "byte": min(gap * work.item, LINE)}
        calls = (prod(extents[:-1]), {"row": 2}), (prod(extents[:-2]), {"block": 3})
        return total((cells, apart if gap > 1 else {"copied byte": work.item}), *calls)

    @Remembered
    def bill(self) -> Bill:
        work, form, problem, machine = self.work, self.form, self.work.problem, self.work.machine
        (groups, outputs, terms), (_, output_blocks, term_blocks) = form.counts, self.blocks
        boxes, kernels = prod(map(real, self.boxes)), groups * outputs * terms
        sources = boxes * (groups * terms * output_blocks)
        targets = boxes * (groups * outputs * (term_blocks if work.correlate else 1))
        made: Size = problem.batch if work.per_example else int(not (self.shares and work.packed))
        if work.apply and not self.shares and term_blocks > 1:
            made = boxes
        spectra = kernels if self.shares else prod(self.held) + sum(self.held)
        product = {
            "spectrum product": form.cells / work.vector / 2,
            "far spectrum": machine.past_core(spectra * form.bytes) * form.bytes,
        }
        elements = problem.source_cells * problem.sources + problem.target_cells * problem.targets
        # The guard's estimate adds up the terms' peaks, while the results grow with their root.
        unit = roundoff(scalar_of(work.dtype)) / work.promise.tolerance
        guard = {"guarded vector": 0.1 / work.vector, "suspect": unit * (50 + 100 * sqrt(terms))}
        return total(
            (problem.target_cells * (groups * problem.targets * work.apply), guard),
            (sources + targets, form.bill(machine)),
            (sources, self._moved(self.extents, SOURCE_BLOCK, groups * problem.sources)),
            (targets, self._moved(self.positions, TARGET_BLOCK, groups * problem.targets)),
            (boxes * (kernels * (1 + work.correlate)), product),
            (made, form.weight_bill(machine)),
            (work.memory_share * elements, {"memory byte": groups * work.item}),
        )

    def __str__(self) -> str:
        box, kept = ("x".join(str(shown(n)) for n in ns) for ns in (self.extents, self.positions))
        count = self.form.items(SOURCE_BLOCK, self.held)[2]
        parts = f", with the kernel in {count} pieces" * (count > 1)
        return f"transforms of {self.form.cells} cells, from boxes of {box} to {kept}{parts}"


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
    fewest, most = fewest_cells(work.vector), LARGEST_BYTES // work.item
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
