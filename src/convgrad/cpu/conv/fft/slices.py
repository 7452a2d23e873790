"""A large kernel on a volume: each slice is transformed once, and the first axis summed directly.

A box that held the whole kernel would be mostly halo. So here the first axis is taken in runs of
slices, which count as its phases. A run's terms go to shared scratch, where each output sums the
products of as many of them as the kernel has slices.

The arithmetic is always float64, as the guard would have to transform every term again.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from convgrad.cache import Remembered
from convgrad.cpu.conv.fft.band import LIVE
from convgrad.cpu.conv.fft.scheme import LARGEST_BYTES, Scheme, Split, Transforms
from convgrad.cpu.model.machine import Bill, total
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.phases import Pattern, Phase
from convgrad.cpu.parts.problem import Work
from convgrad.cpu.runtime.driver import INDICES, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.sizes import Size, real, smaller

ROUND_BYTES = 20 << 20
_WEIGHT_BYTES = 12 << 20
_FEWEST_TAPS, _MOST_TAPS, _RUNS = 8, 256, (128, 64, 32, 16)
_PRODUCT = 0.7  # of the usual price, as both factors are near


class _Run(Pattern):
    """An axis without strides, as one whose period is its `target`."""

    @property
    def period(self) -> int:
        return int(self.axis.target)

    advance = period

    @property
    def phases(self) -> list[Phase]:
        taps = np.arange(self.axis.taps)
        return [Phase(residue, taps, taps + residue) for residue in range(self.period)]


class Sliced(Scheme):
    """`kernel` is the form of the weight's spectra, which all the slices of a run share."""

    in_slices = True

    def __init__(self, work: Work, kernel: Transforms, run: int) -> None:
        first, *others = kernel.splits
        pattern = _Run(first.pattern.axis._replace(target=run), merges=False)
        self.work, self.kernel, self.shares = work, kernel, True
        self.form = kernel._replace(splits=(Split(pattern, first.parts + 1), *others))
        self.held = 1, 1
        self.blocks = self.form.blocks(self.held)
        self._fit()

    @property
    def box_bytes(self) -> int:
        """Of shared scratch."""
        return self.form.counts[0] * self.form.counts[2] * self.form.pitch

    def live(self, index: int) -> list[Size]:
        """Which terms or outputs are not mere padding. A box of small slices holds several runs."""
        axes, (_, run, terms) = self.work.problem.axes, self.form.counts
        first, step = axes[0], self.positions[0] * run
        fields = {"index": index, "axis": INDICES - len(axes), "step": step}
        if index == TARGET_BLOCK:
            return LIVE.pack(count=run, stop=first.target, **fields)
        if first.mode != "zeros":
            return LIVE.pack(count=terms, stop=terms, **fields | {"step": 0})
        low, high = first.before - (step - run), first.before + first.source
        return LIVE.pack(count=terms, first=low, stop=high, **fields)

    def _slices(self, index: int) -> Size:
        """About how many terms or outputs are live, in all."""
        (groups, outputs, terms), first = self.form.counts, self.work.problem.axes[0]
        batch, runs, *others = map(real, self.boxes)
        count = smaller(runs * outputs, real(first.target))
        if index == SOURCE_BLOCK:
            count = runs * terms
            if first.mode == "zeros":
                count = smaller(count, first.source + (runs - 1) * (first.taps - 1))
        return count * batch * prod(others) * groups

    def transforms(self, index: int) -> Bill:
        """For all the terms or all the outputs, by the grid's index."""
        form, box = self.form, self.extents if index == SOURCE_BLOCK else self.positions
        bills = form.bill(self.work.machine), self._moved(box, index, form.counts[0])
        return total(
            *((self._slices(index), b) for b in (*bills, {"far spectrum": 2 * form.bytes}))
        )

    @Remembered
    def products(self) -> Bill:
        each = _PRODUCT * self.kernel.counts[2] * self.form.cells / self.work.vector / 2
        return total((self._slices(TARGET_BLOCK), {"spectrum product": each}))

    @Remembered
    def bill(self) -> Bill:
        return total(
            (1, self.transforms(SOURCE_BLOCK)),
            (1, self.products),
            (1, self.transforms(TARGET_BLOCK)),
            (int(not self.work.packed), self.kernel.weight_bill(self.work.machine)),
        )

    def __str__(self) -> str:
        run = self.form.counts[1]
        return f"transforms of {self.form.cells} cells in float64, in runs of {run} slices"


def schemes(work: Work) -> Iterator[Sliced]:
    problem, (first, *others) = work.problem, work.problem.axes
    is_plain = all(a.stride == a.spacing == 1 for a in problem.axes) and first.dilation == 1
    is_blur = is_plain and work.plain and problem.sources == problem.targets == 1
    if not (is_blur and len(others) > 1 and _FEWEST_TAPS <= first.taps <= _MOST_TAPS):
        return
    work, parts = work._replace(dtype=np.dtype(np.float64)), [first.taps] + [1] * len(others)
    splits = tuple(map(Split, map(phases.pattern_of, problem.axes), parts))
    window, most = prod(split.halo + 1 for split in splits), LARGEST_BYTES // work.item
    for cells in (most >> n for n in (3, 2, 1)):
        kernel = Transforms(work.dtype, cells, splits, (problem.groups, 1, 1))
        if window * 5 // 4 > cells or prod(kernel.counts) * kernel.pitch > _WEIGHT_BYTES:
            continue
        room = ROUND_BYTES // (problem.groups * kernel.pitch) - (first.taps - 1)
        yield from (Sliced(work, kernel, run) for run in [n for n in _RUNS if n <= room][:2])
