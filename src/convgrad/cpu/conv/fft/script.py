"""The stages of an FFT pass. A box is one transform's worth of one example."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv.fft import butterflies, steps
from convgrad.cpu.conv.fft.scheme import Scheme, Split, transform_bill
from convgrad.cpu.conv.fft.steps import DATA, PRODUCTS, RANK, REPEAT, RUN, TAPS
from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.transfer import AXIS, TRANSFER, extension, transfer
from convgrad.cpu.parts import phases, sums
from convgrad.cpu.parts.boxes import skewed
from convgrad.cpu.parts.problem import DType, Fold, Operand, Operands, scalar_of
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Cut, Program, Ref, Stage, Step
from convgrad.cpu.runtime.sizes import Size, pieces, real


def _led(words: Sequence[Size], length: int, filler: int = 0) -> list[Size]:
    """With leading axes that do nothing."""
    return [*[filler] * (length - len(words)), *words]


def _transforms(
    program: Program, dtype: DType, cells: int, spectra: Ref, inverse: bool
) -> dict[str, Any]:
    size = cells * dtype.itemsize
    return {
        "box": program.private("box", size).words,
        "spectra": spectra.words,
        "bytes": size,
        "pitch": skewed(size),
        "transform": butterflies.link(program, cells, dtype, inverse),
    }


class Spectra(NamedTuple):
    """The weight's spectra, by group, output and term, for boxes with these `strides`."""

    weight: Operand
    dtype: DType
    cells: int
    splits: tuple[Split, ...]
    strides: tuple[Size, ...]

    @property
    def counts(self) -> tuple[int, int, int]:
        groups, targets, sources = self.weight.shape[:3]
        outputs = targets * prod(len(split.pattern.phases) for split in self.splits)
        return groups, outputs, sources * prod(len(split.origins) for split in self.splits)

    @property
    def pitch(self) -> int:
        return int(skewed(self.cells * self.dtype.itemsize))

    @property
    def nbytes(self) -> int:
        return prod(self.counts) * self.pitch

    def block(self, ref: Ref, held: tuple[int, int]) -> tuple[Ref, int]:
        """Where a block starts among them all, and the bytes from one output to the next."""
        row = self.counts[2] * self.pitch
        ref = ref.stepping(GROUP_BLOCK, self.counts[1] * row).stepping(TARGET_BLOCK, held[0] * row)
        return ref.stepping(SOURCE_BLOCK, held[1] * self.pitch), row

    def _runs(self) -> Any:
        rank, shape = len(self.splits), [len(split.pattern.phases) for split in self.splits]
        runs = np.zeros((*shape, *(len(s.origins) for s in self.splits), RUN.words), np.int64)
        cells, counts = runs[..., 1 : 1 + RANK], runs[..., 1 + RANK : -1]
        counts[...] = runs.flat[RUN.words - 1] = 1
        for a, (split, stride) in enumerate(zip(self.splits, self.weight.strides[3:], strict=True)):
            along = np.expand_dims(split.runs(), [b for b in range(2 * rank) if b % rank != a])
            runs[..., 0] += along[..., 0] * stride
            cells[..., a - rank], counts[..., a - rank] = along[..., 1], along[..., 2]
        return runs

    def _idle(self) -> Any:
        if all(split.pattern.axis.spacing == 1 for split in self.splits):
            return []
        idle = np.ones(self.weight.shape[3:], bool)
        idle[np.ix_(*(split.taps for split in self.splits))] = False
        return np.argwhere(idle) @ self.weight.strides[3:]

    def step(self, program: Program, ref: Ref, row: int, held: tuple[int, int], back: bool) -> Step:
        """Make a block's spectra, or go `back` from them to the weight."""
        weight, (_, outputs, terms) = self.weight, self.counts
        tap_strides = [s.tap_step * n for s, n in zip(self.splits, weight.strides[3:], strict=True)]
        idle = program.constant(self._idle() if back else [])
        words = TAPS.pack(
            **_transforms(program, self.dtype, self.cells, ref, back),
            row=row,
            outputs=(held[0], outputs, outputs // weight.shape[1]),
            terms=(held[1], terms, terms // weight.shape[2]),
            weight=weight.ref.stepping(GROUP_BLOCK, weight.strides[0]).words,
            channel_strides=weight.strides[1:3],
            runs=program.constant(self._runs()).address,
            tap_strides=_led(tap_strides, RANK),
            cell_steps=_led([split.cell_step for split in self.splits], RANK),
            cell_strides=_led(self.strides, RANK),
            idle=idle.address,
            idle_count=idle.length,
        )
        scalar = scalar_of(self.dtype)
        if back:
            return program.step(steps.taps_from_spectra, words, scalar=scalar)
        return program.step(steps.taps_to_spectra, words, scalar=scalar, read=weight.format)

    def cycles(self, program: Program) -> Size:
        """For making them all, or for going back."""
        each = transform_bill(program.machine.lanes(self.dtype), self.cells, 0)
        taps = program.machine.cycles({"element": prod(self.weight.shape)})
        return taps + prod(self.counts) * program.machine.cycles(each)

    def fill(self, program: Program, ref: Ref) -> None:
        held = 1, pieces(16 << 10, self.pitch)
        script = [self.step(program, *self.block(ref, held), held, back=False)]
        blocks = [Cut(pieces(n, size)) for n, size in zip(self.counts, (1, *held), strict=True)]
        cycles = self.cycles(program)
        program.add(Stage("transform the weight", blocks, [Cut()], cycles, lambda *_: script))


class _Script:
    def __init__(self, scheme: Scheme, program: Program) -> None:
        self.scheme, self.program, self.work = scheme, program, scheme.work
        self.scalar, self.patterns = scalar_of(self.work.dtype), [s.pattern for s in scheme.splits]
        self.outputs = scheme.held[0], scheme.outputs, scheme.outputs // self.work.problem.targets
        self.terms = scheme.held[1], scheme.terms, scheme.terms // self.work.problem.sources
        self.box = program.private("box", scheme.bytes)
        self.by_term = self.by_output = self.room("source spectra", scheme.held[1])
        if self.work.correlate or scheme.outputs * scheme.terms > 1:
            self.by_output = self.room("target spectra", scheme.held[0])

    def room(self, name: str, spectra: int) -> Ref:
        return self.program.private(name, self.scheme.taken_by(spectra))

    def spectra(self, weight: Operand) -> Spectra:
        scheme = self.scheme
        return Spectra(weight, self.work.dtype, scheme.cells, scheme.splits, scheme.strides)

    def _by_channel(self, ref: Ref, stride: Size, index: int) -> Ref:
        problem = self.work.problem
        channels = problem.sources if index == SOURCE_BLOCK else problem.targets
        return ref.stepping(GROUP_BLOCK, channels * stride).stepping(index, stride)

    def _move(
        self,
        operand: Operand,
        index: int,
        scratch: Ref,
        out: bool = False,
        fold: Fold | None = None,
    ) -> tuple[Size, ...]:
        """The transfer of one term or output, as a kernel and its arguments."""
        scheme, link, scalar = self.scheme, self.program.link, self.scalar
        axes = AXIS.pack(window=1, extent=1, step=1, size=1) * (RANK - len(self.patterns))
        axes += AXIS.pack(
            window=operand.shape[0],
            box_step=1,
            extent=1,
            step=1,
            size=operand.shape[0],
            array_stride=operand.strides[0],
        )
        for a, (axis, pattern) in enumerate(
            zip(self.work.problem.axes, self.patterns, strict=True)
        ):
            if index == SOURCE_BLOCK:
                origin, mode = phases.shift_of(axis), axis.mode
                extent, step = scheme.extents[a], pattern.advance
            else:
                origin, mode = (fold.origins[a], fold.modes[a]) if fold else (0, "zeros")
                extent, step = scheme.positions[a], pattern.period
            period, mirror = extension(mode, operand.shape[2 + a])
            axes += AXIS.pack(
                origin=origin,
                window=axis.target,
                box_step=1,
                extent=extent,
                step=step,
                size=operand.shape[2 + a],
                period=period,
                mirror=mirror,
                array_stride=operand.strides[2 + a],
                scratch_stride=scheme.strides[a],
            )
        read, write = (operand.format, Format.of(self.work.dtype))[:: -1 if out else 1]
        if fold:
            mover = link(copy.add, write=write, scalar=scalar)
        else:
            mover = link(copy.copy, read=read, write=write, scalar=scalar)
        words = TRANSFER.pack(
            array=self._by_channel(operand.ref, operand.strides[1], index).words,
            scratch=scratch.words,
            axes=axes,
            pieces=self.program.constant([0] * (BOX_AXES + 1)).address,
            piece_count=1,
            sets=(1, 0, 0),
            channels=(1, 0, 0),
            copy=mover,
            clear=0 if out else link(copy.clear, scalar=scalar),
        )
        return self.program.step(transfer, words, folds=bool(fold))[1:]

    def _data(self, index: int, inverse: bool, **fields: Any) -> list[Size]:
        scheme, is_source = self.scheme, index == SOURCE_BLOCK
        spectra = self.by_term if is_source else self.by_output
        origins = [s.origins if is_source else s.pattern.residues for s in scheme.splits]
        advances = [pattern.advance if is_source else pattern.period for pattern in self.patterns]
        box_steps = [n * advance for n, advance in zip(scheme.positions, advances, strict=True)]
        return DATA.pack(
            **_transforms(self.program, self.work.dtype, scheme.cells, spectra, inverse),
            index=index,
            items=self.terms if is_source else self.outputs,
            origins=self.program.constant([_led(o, BOX_AXES) for o in product(*origins)]).address,
            box_steps=_led([1, *box_steps], BOX_AXES),
            **fields,
        )

    def gather(self, operand: Operand, index: int) -> Step:
        filled = self.scheme.extents[0] * self.scheme.strides[0] if index == SOURCE_BLOCK else 0
        words = self._data(index, False, move=self._move(operand, index, self.box), filled=filled)
        return self.program.step(steps.to_spectra, words, scalar=self.scalar)

    def scatter(self, operands: Operands) -> Step:
        assert operands.target
        ending, zero, fields = operands.ending, Operand.constant(0, [1]), {}
        bias, scale = ending.bias or zero, ending.scale or zero
        if ending.residual:
            fields["residual"] = self._move(ending.residual, TARGET_BLOCK, self.by_output)
        words = self._data(
            TARGET_BLOCK,
            True,
            move=self._move(operands.target, TARGET_BLOCK, self.box, True, operands.fold),
            filled=self.scheme.positions[0] * self.scheme.strides[0],
            bias=self._by_channel(bias.ref, bias.strides[0], TARGET_BLOCK).words,
            scale=self._by_channel(scale.ref, scale.strides[0], TARGET_BLOCK).words,
            **fields,
        )
        return self.program.step(
            steps.from_spectra,
            words,
            scalar=self.scalar,
            final=ending.epilogue._replace(bias=True),
            formats=(bias.format, scale.format),
            rounded=ending.rounded if ending.rounded.size == 2 else None,
        )

    def multiply(self, by_both: Ref, row: int) -> Step:
        words = PRODUCTS.pack(
            by_term=self.by_term.words,
            by_output=self.by_output.words,
            by_both=by_both.words,
            bytes=self.scheme.bytes,
            pitch=self.scheme.pitch,
            row=row,
            outputs=self.outputs,
            terms=self.terms,
        )
        options = {"scalar": self.scalar, "correlate": self.work.correlate}
        return self.program.step(steps.multiply_spectra, words, **options)

    def repeated(self, script: list[Step], index: int, times: int) -> list[Step]:
        if times == 1:
            return script
        address = self.program.record([word for step in script for word in step[1:]])
        words = REPEAT.pack(index=index, times=times, script=address, length=len(script))
        name = f"{times} times ({', '.join(step.name for step in script)})"
        return [self.program.step(steps.repeat, words)._replace(name=name)]

    def stage(
        self, operands: Operands, blocks: Sequence[int], cycles: Size, body: list[Step]
    ) -> Stage:
        cuts = [Cut(n) for n in blocks], [Cut(n) for n in self.scheme.boxes]
        return Stage(sums.title(operands), *cuts, cycles, lambda *_: body)

    def apply(self, operands: Operands, cycles: Size) -> Stage:
        assert operands.weight
        scheme, program, spectra = self.scheme, self.program, self.spectra(operands.weight)
        (groups, output_blocks, term_blocks), parts = scheme.blocks, None
        before: list[Step] = []
        script = [self.gather(operands.source, SOURCE_BLOCK)]
        if scheme.shares:
            place = spectra.block(program.weights(spectra), scheme.held)
            cycles -= 0 if program.packed else spectra.cycles(program)
        else:
            place = self.room("weight spectra", prod(scheme.held)), scheme.held[1] * scheme.pitch
            make = spectra.step(program, *place, scheme.held, back=False)
            (script if term_blocks > 1 or operands.fold else before).append(make)
            if before:
                parts = pieces(4 * program.threads - 3, groups * output_blocks)
        script = self.repeated([*script, self.multiply(*place)], SOURCE_BLOCK, term_blocks)
        script.append(self.scatter(operands))
        if operands.fold:  # boxes and phases add to the same cells, so they take turns
            parts = 1
            if self.outputs[2] > 1:
                script, output_blocks = self.repeated(script, TARGET_BLOCK, output_blocks), 1
        stage = self.stage(operands, (groups, output_blocks), cycles, script)
        return stage._replace(before=lambda _: before, parts=parts)

    def correlate(self, operands: Operands, cycles: Size) -> Stage:
        assert operands.paired and operands.gradient
        scheme, program, count = self.scheme, self.program, prod(self.scheme.held)
        a_part = program.machine.cycles(scheme.kernel) * real(scheme.kernels)
        parts = sums.count_parts(self.work, prod(scheme.blocks), prod(scheme.boxes), cycles, a_part)
        partials = operands.gradient(parts)
        place = self.room("running sums", count), scheme.held[1] * scheme.pitch
        before = [sums.clear_step(program, place[0], scheme.taken_by(count))]
        script = [
            self.gather(operands.source, SOURCE_BLOCK),
            self.gather(operands.paired, TARGET_BLOCK),
        ]
        after = [self.spectra(partials.weight).step(program, *place, scheme.held, back=True)]
        stage = self.stage(operands, scheme.blocks, cycles, [*script, self.multiply(*place)])
        return sums.dealt(stage._replace(before=lambda _: before, after=lambda _: after), partials)


def write(scheme: Scheme, program: Program, operands: Operands) -> None:
    script, cycles = _Script(scheme, program), program.machine.cycles(scheme.bill)
    program.add((script.apply if scheme.work.apply else script.correlate)(operands, cycles))
