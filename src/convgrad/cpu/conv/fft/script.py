"""The stages of an FFT pass. A box is one transform's worth of one example."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.fft import butterflies, steps
from convgrad.cpu.conv.fft.scheme import Scheme, Transforms
from convgrad.cpu.conv.fft.steps import DATA, PRODUCTS, RANK, REPEAT, RUN, TAPS
from convgrad.cpu.parts import phases, sums
from convgrad.cpu.parts.boxes import Packed, Side, Spread
from convgrad.cpu.parts.problem import Operand, Operands, scalar_of
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Stage, Step
from convgrad.cpu.runtime.sizes import Size, pieces
from convgrad.geometry import Array


def _led(words: Sequence[Size], length: int = RANK) -> list[Size]:
    """With leading axes that do nothing."""
    return [*[0] * (length - len(words)), *words]


def _fields(program: Program, form: Transforms, spectra: Ref, inverse: bool) -> dict[str, Any]:
    """What every step that transforms is told."""
    return {
        "box": program.private("box", form.bytes).words,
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

    def step(self, program: Program, ref: Ref, row: int, held: tuple[int, int], back: bool) -> Step:
        """Make a block's spectra, or go `back` from them to the weight."""
        weight, form, idle = self.weight, self.form, program.constant(self._idle() if back else [])
        along = zip(form.splits, weight.strides[3:], strict=True)
        words = TAPS.pack(
            **_fields(program, form, ref, back),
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
            return program.step(steps.taps_from_spectra, words, scalar=scalar)
        return program.step(steps.taps_to_spectra, words, scalar=scalar, read=weight.format)

    def fill(self, program: Program, ref: Ref) -> None:
        held = 1, pieces(16 << 10, self.form.pitch)
        script = [self.step(program, *self.block(ref, held), held, back=False)]
        blocks = [Cut(count) for count in self.form.blocks(held)]
        cycles = program.machine.cycles(self.form.weight_bill(program.machine))
        program.add(Stage("transform the weight", blocks, [Cut()], cycles, lambda *_: script))


class _Script:
    def __init__(self, scheme: Scheme, program: Program, operands: Operands) -> None:
        self.scheme, self.program, self.operands = scheme, program, operands
        self.work, self.form, self.scalar = scheme.work, scheme.form, scalar_of(scheme.form.dtype)
        self.cycles = program.machine.cycles(scheme.bill)
        in_place = self.work.apply and self.form.counts[1:] == (1, 1)
        self.results = "source spectra" if in_place else "target spectra"
        self.by_term = self._room("source spectra", scheme.held[1])
        self.by_output = self._room(self.results, scheme.held[0])

    def _room(self, name: str, spectra: int) -> Ref:
        return self.program.private(name, (spectra - 1) * self.form.pitch + self.form.bytes)

    def _side(self, operand: Operand, index: int) -> Side:
        """Cut into single channels and cells, as the steps tell each transfer where it starts."""
        ones = [1] * len(self.scheme.boxes)
        if index == TARGET_BLOCK:
            return Side.target(self.work, operand, (1, 1, 1), ones, ones, fold=self.operands.fold)
        origins = [phases.shift_of(axis) for axis in self.work.problem.all_axes]
        return Side.source(self.work, operand, (1, 1, 1), ones, ones, origins)

    def _move(self, side: Side, name: str = "box", out: bool = False) -> tuple[Size, ...]:
        """The transfer of one term or output, as a kernel and its arguments."""
        scheme, index = self.scheme, side.channel_index
        along = zip([1, *self.form.steps(index)], [1, *scheme.extents], strict=True)
        spreads = [Spread((0,), step, 1, extent - 1) for step, extent in along]
        box = Packed(self.program, name, self.form.dtype, side, spreads, "planes", (1, 1))
        moved = [1, *(scheme.extents if index == SOURCE_BLOCK else scheme.positions)]
        positions = [n - spread.reach for n, spread in zip(moved, spreads, strict=True)]
        return (box.scatter if out else box.gather)(positions, 1, 1)[0][1:]

    def _data(self, index: int, inverse: bool, **fields: Any) -> list[Size]:
        form, is_source = self.form, index == SOURCE_BLOCK
        origins = product(*(s.origins if is_source else s.pattern.residues for s in form.splits))
        along = zip(self.scheme.positions, form.steps(index), strict=True)
        return DATA.pack(
            **_fields(self.program, form, self.by_term if is_source else self.by_output, inverse),
            index=index,
            items=form.items(index, self.scheme.held),
            origins=self.program.constant([_led(each, BOX_AXES) for each in origins]).address,
            box_steps=_led([1, *map(prod, along)], BOX_AXES),
            **fields,
        )

    def _gather(self, operand: Operand, index: int) -> Step:
        filled = self.scheme.extents[0] * self.scheme.strides[0] if index == SOURCE_BLOCK else 0
        words = self._data(index, False, move=self._move(self._side(operand, index)), filled=filled)
        return self.program.step(steps.to_spectra, words, scalar=self.scalar)

    def _scatter(self, target: Operand) -> Step:
        ending, side = self.operands.ending, self._side(target, TARGET_BLOCK)
        bias, scale = (row or Operand.constant(0, [1]) for row in (ending.bias, ending.scale))
        residual = ending.residual and side._replace(operand=ending.residual)
        words = self._data(
            TARGET_BLOCK,
            True,
            move=self._move(side, out=True),
            filled=self.scheme.positions[0] * self.scheme.strides[0],
            residual=self._move(residual, self.results) if residual else (0, 0),
            bias=side._replace(operand=bias.pick((0, 0))).ref.words,
            scale=side._replace(operand=scale.pick((0, 0))).ref.words,
        )
        return self.program.step(
            steps.from_spectra,
            words,
            scalar=self.scalar,
            final=ending.epilogue._replace(bias=True),
            formats=(bias.format, scale.format),
            rounded=ending.rounded if ending.rounded.size == 2 else None,
        )

    def _multiply(self, by_both: Ref, row: int) -> Step:
        words = PRODUCTS.pack(
            by_term=self.by_term.words,
            by_output=self.by_output.words,
            by_both=by_both.words,
            bytes=self.form.bytes,
            pitch=self.form.pitch,
            row=row,
            outputs=self.form.items(TARGET_BLOCK, self.scheme.held),
            terms=self.form.items(SOURCE_BLOCK, self.scheme.held),
        )
        options = {"scalar": self.scalar, "correlate": self.work.correlate}
        return self.program.step(steps.multiply_spectra, words, **options)

    def _repeated(self, script: list[Step], index: int, times: int) -> list[Step]:
        if times == 1:
            return script
        address = self.program.record([word for step in script for word in step[1:]])
        words = REPEAT.pack(index=index, times=times, script=address, length=len(script))
        name = f"{times} times ({', '.join(step.name for step in script)})"
        return [self.program.step(steps.repeat, words)._replace(name=name)]

    def _stage(self, blocks: Sequence[int], before: list[Step], body: list[Step]) -> Stage:
        cuts = [Cut(n) for n in blocks], [Cut(n) for n in self.scheme.boxes]
        name = sums.title(self.operands)
        return Stage(name, *cuts, self.cycles, lambda *_: body, lambda _: before)

    def apply(self) -> Stage:
        scheme, program, operands, held = self.scheme, self.program, self.operands, self.scheme.held
        assert operands.weight and operands.target
        spectra = Spectra(operands.weight, self.form, scheme.strides)
        (groups, output_blocks, term_blocks), parts = scheme.blocks, None
        before: list[Step] = []
        script = [self._gather(operands.source, SOURCE_BLOCK)]
        if scheme.shares:
            earlier, place = program.cycles, spectra.block(program.weights(spectra), held)
            self.cycles -= program.cycles - earlier
        else:
            place = self._room("weight spectra", prod(held)), held[1] * self.form.pitch
            make = spectra.step(program, *place, held, back=False)
            (script if term_blocks > 1 or operands.fold else before).append(make)
            if before:  # every part makes them anew
                parts = pieces(4 * program.threads - 3, groups * output_blocks)
        script = self._repeated([*script, self._multiply(*place)], SOURCE_BLOCK, term_blocks)
        script.append(self._scatter(operands.target))
        if operands.fold:  # boxes and phases add to the same cells, so they take turns
            parts = 1
            if self.form.counts[1] > self.work.problem.targets:
                script, output_blocks = self._repeated(script, TARGET_BLOCK, output_blocks), 1
        return self._stage((groups, output_blocks), before, script)._replace(parts=parts)

    def correlate(self) -> Stage:
        scheme, program, operands, held = self.scheme, self.program, self.operands, self.scheme.held
        assert operands.paired and operands.gradient
        a_part = program.machine.cycles(self.form.weight_bill(program.machine))
        counts = prod(scheme.blocks), prod(scheme.boxes)
        partials = operands.gradient(sums.count_parts(self.work, *counts, self.cycles, a_part))
        place = self._room("running sums", prod(held)), held[1] * self.form.pitch
        size = (prod(held) - 1) * self.form.pitch + self.form.bytes
        script = [
            self._gather(operands.source, SOURCE_BLOCK),
            self._gather(operands.paired, TARGET_BLOCK),
            self._multiply(*place),
        ]
        back = Spectra(partials.weight, self.form, scheme.strides).step(program, *place, held, True)
        stage = self._stage(scheme.blocks, [sums.clear_step(program, place[0], size)], script)
        return sums.dealt(stage._replace(after=lambda _: [back]), partials)


def write(scheme: Scheme, program: Program, operands: Operands) -> None:
    script = _Script(scheme, program, operands)
    program.add(script.apply() if scheme.work.apply else script.correlate())
