"""The steps that take a block of terms, outputs or kernels to their spectra, and multiply those."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.fft import butterflies, steps
from convgrad.cpu.conv.fft.scheme import Scheme, Transforms
from convgrad.cpu.conv.fft.steps import DATA, PRODUCTS, RANK, RUN, TAPS
from convgrad.cpu.guard.noise import Promise
from convgrad.cpu.parts import phases
from convgrad.cpu.parts.boxes import Packed, Side, Spread
from convgrad.cpu.parts.problem import DType, Fold, Operand, scalar_of
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Cut, Program, Ref, Stage, Step
from convgrad.cpu.runtime.sizes import Size, pieces
from convgrad.geometry import Array


def _led(words: Sequence[Size], length: int = RANK) -> list[Size]:
    """With leading axes that do nothing."""
    return [*[0] * (length - len(words)), *words]


def _fields(
    program: Program, form: Transforms, box: str, spectra: Ref, inverse: bool
) -> dict[str, Any]:
    """What every step that transforms is told."""
    return {
        "box": program.private(box, form.bytes + LINE).words,
        "spectra": spectra.words,
        "bytes": form.bytes,
        "pitch": form.pitch,
        "transform": butterflies.link(program, form.cells, form.dtype, inverse),
    }


class Spectra(NamedTuple):
    """The weight's spectra, by group, output and term, for boxes with these `strides`."""

    weight: Operand
    form: Transforms
    strides: tuple[Size, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.form.counts) * self.form.pitch

    def block(self, ref: Ref, held: tuple[int, int]) -> tuple[Ref, int]:
        """Where a block starts among them all, and the bytes from one output to the next."""
        (_, outputs, terms), pitch = self.form.counts, self.form.pitch
        ref = ref.stepping(GROUP_BLOCK, outputs * terms * pitch)
        ref = ref.stepping(TARGET_BLOCK, held[0] * terms * pitch)
        return ref.stepping(SOURCE_BLOCK, held[1] * pitch), terms * pitch

    def _runs(self) -> Array:
        splits, rank = self.form.splits, len(self.form.splits)
        shape = *(len(s.pattern.phases) for s in splits), *(len(s.origins) for s in splits)
        runs = np.zeros((*shape, RUN.words), np.int64)
        cells, counts = runs[..., 1 : 1 + RANK], runs[..., 1 + RANK : -1]
        counts[...] = runs.flat[RUN.words - 1] = 1
        for a, (split, stride) in enumerate(zip(splits, self.weight.strides[3:], strict=True)):
            along = np.expand_dims(split.runs(), [b for b in range(2 * rank) if b % rank != a])
            runs[..., 0] += along[..., 0] * stride
            cells[..., a - rank], counts[..., a - rank] = along[..., 1], along[..., 2]
        return runs

    def _idle(self) -> Array:
        idle = np.ones(self.weight.shape[3:], bool)
        idle[np.ix_(*(split.taps for split in self.form.splits))] = False
        return np.asarray(np.argwhere(idle) @ self.weight.strides[3:])

    def step(
        self,
        program: Program,
        ref: Ref,
        row: int,
        held: tuple[int, int],
        back: Promise | None = None,
        box: str = "box",
    ) -> Step:
        """Make a block's spectra, or go `back` from them to a gradient that has this promise."""
        weight, form, idle = self.weight, self.form, program.constant(self._idle() if back else [])
        along = zip(form.splits, weight.strides[3:], strict=True)
        words = TAPS.pack(
            **_fields(program, form, box, ref, bool(back)),
            row=row,
            outputs=form.items(TARGET_BLOCK, held),
            terms=form.items(SOURCE_BLOCK, held),
            weight=weight.ref.stepping(GROUP_BLOCK, weight.strides[0]).words,
            channel_strides=weight.strides[1:3],
            runs=program.constant(self._runs()).address,
            tap_strides=_led([split.tap_step * stride for split, stride in along]),
            cell_steps=_led([split.cell_step for split in form.splits]),
            cell_strides=_led(self.strides),
            idle=idle.address,
            idle_count=idle.length,
        )
        scalar = scalar_of(form.dtype)
        if back:
            return program.step(steps.taps_from_spectra, words, scalar=scalar, promise=back)
        return program.step(
            steps.taps_to_spectra, words, scalar=scalar, read=weight.format, measured=form.measured
        )

    def fill(self, program: Program, ref: Ref) -> None:
        held = 1, pieces(16 << 10, self.form.pitch)
        script = [self.step(program, *self.block(ref, held), held)]
        blocks = [Cut(count) for count in self.form.blocks(held)]
        cycles = program.machine.cycles(self.form.weight_bill(program.machine))
        program.add(Stage("transform the weight", blocks, [Cut()], cycles, lambda *_: script))


class Blocks:
    """For `held` outputs and terms at a time, in this `dtype` and the buffer named `box`."""

    def __init__(
        self, program: Program, scheme: Scheme, dtype: DType, held: tuple[int, int], box: str
    ) -> None:
        self.program, self.scheme, self.held, self.box = program, scheme, held, box
        self.form, self.scalar = scheme.form._replace(dtype=dtype), scalar_of(dtype)
        self.strides = tuple(n // scheme.work.item * dtype.itemsize for n in scheme.strides)

    def room(self, name: str, spectra: int = 1) -> Ref:
        return self.program.private(name, spectra * self.form.pitch)

    def side(self, operand: Operand, index: int, fold: Fold | None = None) -> Side:
        """Cut into single channels and cells, as the steps tell each transfer where it starts."""
        work, ones = self.scheme.work, [1] * len(self.scheme.boxes)
        if index == TARGET_BLOCK:
            return Side.target(work, operand, (1, 1, 1), ones, ones, fold=fold)
        origins = [phases.shift_of(axis) for axis in work.problem.all_axes]
        return Side.source(work, operand, (1, 1, 1), ones, ones, origins)

    def move(self, side: Side, name: str, out: bool = False) -> tuple[Size, ...]:
        """The transfer of one term or output, as a kernel and its arguments."""
        scheme, index = self.scheme, side.channel_index
        along = zip([1, *self.form.steps(index)], [1, *scheme.extents], strict=True)
        spreads = [Spread((0,), step, 1, extent - 1) for step, extent in along]
        box = Packed(self.program, name, self.form.dtype, side, spreads, "planes", (1, 1))
        moved = [1, *(scheme.extents if index == SOURCE_BLOCK else scheme.positions)]
        positions = [n - spread.reach for n, spread in zip(moved, spreads, strict=True)]
        return (box.scatter if out else box.gather)(positions, 1, 1)[0][1:]

    def data(self, side: Side, spectra: Ref, out: bool = False, **fields: Any) -> list[Size]:
        form, scheme, index = self.form, self.scheme, side.channel_index
        is_source = index == SOURCE_BLOCK
        origins = product(*(s.origins if is_source else s.pattern.residues for s in form.splits))
        along = zip(scheme.positions, form.steps(index), strict=True)
        rows = scheme.extents[0] if is_source else scheme.positions[0] * out
        return DATA.pack(
            **_fields(self.program, form, self.box, spectra, out),
            index=index,
            items=form.items(index, self.held),
            origins=self.program.constant([_led(each, BOX_AXES) for each in origins]).address,
            box_steps=_led([1, *map(prod, along)], BOX_AXES),
            move=self.move(side, self.box, out),
            filled=rows * self.strides[0],
            **fields,
        )

    def gather(self, operand: Operand, index: int, spectra: Ref, cut: Ref | None = None) -> Step:
        """Where the weight is applied, cells are measured and those not finite are left out."""
        infinity = np.full(8 // self.scalar.size, np.inf, self.form.dtype).view(np.int64)
        cut = cut or Ref(0, self.program.constant(infinity).address)
        words = self.data(self.side(operand, index), spectra, cut=cut.words)
        measured = self.form.measured if self.scheme.work.apply else ""
        return self.program.step(steps.to_spectra, words, scalar=self.scalar, measured=measured)

    def multiply(self, by_term: Ref, by_output: Ref, by_both: Ref, row: int) -> Step:
        words = PRODUCTS.pack(
            by_term=by_term.words,
            by_output=by_output.words,
            by_both=by_both.words,
            bytes=self.form.bytes,
            pitch=self.form.pitch,
            row=row,
            outputs=self.form.items(TARGET_BLOCK, self.held),
            terms=self.form.items(SOURCE_BLOCK, self.held),
        )
        options = {"scalar": self.scalar, "correlate": self.scheme.work.correlate}
        return self.program.step(steps.multiply_spectra, words, **options)
