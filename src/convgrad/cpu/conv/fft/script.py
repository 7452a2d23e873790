"""The stages of an FFT pass. A box is one transform's worth of one example."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.conv.fft import band, butterflies, steps
from convgrad.cpu.conv.fft.blocks import Blocks, Spectra
from convgrad.cpu.conv.fft.kept import RESULTS, from_spectra
from convgrad.cpu.conv.fft.rescue import RESCUE, rescue
from convgrad.cpu.conv.fft.scheme import Scheme
from convgrad.cpu.conv.fft.slices import ROUND_BYTES, Sliced
from convgrad.cpu.conv.fft.steps import REPEAT
from convgrad.cpu.guard import witness
from convgrad.cpu.model.machine import Bill
from convgrad.cpu.parts import phases, sums
from convgrad.cpu.parts.problem import Dealing, Operand, Operands
from convgrad.cpu.runtime.driver import GROUP_BLOCK, SEAT, SOURCE_BLOCK, TARGET_BLOCK, along_axes
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Cut, Program, Ref, Stage, Step
from convgrad.cpu.runtime.sizes import Size, even, fixed, pieces, whole

_WITNESSES = 256  # taps
_SHARE_BYTES = 4096  # of each spectrum, in one chunk of the sums over slices


class _Script:
    def __init__(self, scheme: Scheme, program: Program, operands: Operands) -> None:
        self.scheme, self.program, self.operands = scheme, program, operands
        self.work, self.form = scheme.work, scheme.form
        self.blocks = Blocks(program, scheme, self.form.dtype, scheme.held, "box")
        self.cycles = program.machine.cycles(scheme.bill)
        in_place = self.work.apply and self.form.counts[1:] == (1, 1)
        self.results = "source spectra" if in_place else "target spectra"

    @property
    def by_term(self) -> Ref:
        return self.blocks.room("source spectra", self.scheme.held[1])

    @property
    def by_output(self) -> Ref:
        return self.blocks.room(self.results, self.scheme.held[0])

    def _rescue(self, weight: Operand) -> Size:
        """Its buffers are touched only if it runs."""
        program, scheme, source, one = self.program, self.scheme, self.operands.source, (1, 1)
        plain = Blocks(program, scheme, self.form.dtype, one, "spare cells")
        wide = Blocks(program, scheme, np.dtype(np.float64), one, "spare cells")
        cells = program.private("spare cells", 2 * self.form.bytes + LINE)
        terms = self.form.counts[2]
        term, taps = wide.room("spare term"), wide.room("spare taps")
        total = wide.room("spare sum") if terms > 1 else term
        script = [
            wide.gather(source, SOURCE_BLOCK, term, program.private("cut", 8)),
            Spectra(weight, wide.form, wide.strides).step(program, taps, 0, one, box=wide.box),
            wide.multiply(term, total, taps, 0),
        ]
        a_round = program.machine.cycles(wide.form.bill(program.machine)) * (3 * terms + 2)
        a_vector = weight.shape[2] * prod(weight.shape[3:]) / self.form.items(TARGET_BLOCK, one)[2]
        words = RESCUE.pack(
            needs=plain.room("needs").words,
            reach=plain.room("reach").words,
            cells=program.record(plain.data(plain.side(source, SOURCE_BLOCK), cells)),
            taps=Spectra(weight, self.form, plain.strides).step(program, taps, 0, one)[2],
            wide=[word for step in script for word in step[1:]],
            sums=total.words,
            results=cells.words,
            inverse=butterflies.link(program, self.form.cells, wide.form.dtype, True),
            terms=terms,
            worth=whole(a_round / a_vector) + 1,
        )
        return program.record(words)

    def _scatter(self, weight: Operand, target: Operand, spectra: Ref) -> Step:
        program, blocks, operands, problem = (
            self.program,
            self.blocks,
            self.operands,
            self.work.problem,
        )
        ending, side = operands.ending, blocks.side(target, TARGET_BLOCK, operands.fold)
        bias, scale = (row or Operand.constant(0, [1]) for row in (ending.bias, ending.scale))
        residual = ending.residual and side._replace(operand=ending.residual)
        axes = [[phase[1:] for phase in split.pattern.phases] for split in self.form.splits]
        taps = witness.tap_table(axes, weight.strides[3:], _WITNESSES)
        advances = self.form.steps(SOURCE_BLOCK)
        guard: dict[str, Any] = {
            "scalar": blocks.scalar,
            "reading": witness.Reading.of(operands.source, weight),
            "promise": self.work.promise,
        }
        words = RESULTS.pack(
            data=blocks.data(side, spectra, out=True),
            residual=blocks.move(residual, self.results) if residual else (0, 0),
            bias=side._replace(operand=bias.pick((0, 0))).ref.words,
            scale=side._replace(operand=scale.pick((0, 0))).ref.words,
            witnesses=witness.describe(program, problem, operands.source, weight, advances, taps),
            rescue=self._rescue(weight),
            rescuer=program.link(rescue, **guard),
            positions=along_axes([1, *self.scheme.positions]),
            periods=along_axes([1, *self.form.steps(TARGET_BLOCK)]),
            sizes=along_axes([axis.target + phases.lead_of(axis) for axis in problem.all_axes]),
            strides=along_axes([0, *blocks.strides]),
        )
        return program.step(
            from_spectra,
            words,
            final=ending.epilogue._replace(bias=True),
            formats=(bias.format, scale.format),
            rounded=ending.rounded if ending.rounded.size == 2 else None,
            **guard,
        )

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
        script = [self.blocks.gather(operands.source, SOURCE_BLOCK, self.by_term)]
        if scheme.shares:
            earlier, place = program.cycles, spectra.block(program.weights(spectra), held)
            self.cycles -= program.cycles - earlier
        else:
            place = self.blocks.room("weight spectra", prod(held)), held[1] * self.form.pitch
            make = spectra.step(program, *place, held)
            (script if term_blocks > 1 or operands.fold else before).append(make)
            if before:  # every part makes them anew
                parts = pieces(4 * program.threads - 3, groups * output_blocks)
        script.append(self.blocks.multiply(self.by_term, self.by_output, *place))
        script = self._repeated(script, SOURCE_BLOCK, term_blocks)
        script.append(self._scatter(operands.weight, operands.target, self.by_output))
        if operands.fold:  # boxes and phases add to the same cells, so they take turns
            parts = 1
            if self.form.counts[1] > self.work.problem.targets:
                script, output_blocks = self._repeated(script, TARGET_BLOCK, output_blocks), 1
        return self._stage((groups, output_blocks), before, script)._replace(parts=parts)

    def in_slices(self, scheme: Sliced) -> None:
        program, operands, blocks, pitch = self.program, self.operands, self.blocks, self.form.pitch
        assert operands.weight and operands.target
        (groups, outputs, terms), taps = self.form.counts, scheme.kernel.counts[2]
        strides = map(fixed, scheme.strides[1:]) if program.packed else scheme.strides[1:]
        spectra = Spectra(operands.weight, scheme.kernel, (0, *strides))
        kernels = program.weights(spectra).stepping(GROUP_BLOCK, taps * pitch)
        span = even(prod(scheme.boxes), ROUND_BYTES // scheme.box_bytes)
        shared = program.shared("slices", span * scheme.box_bytes).stepping(SEAT, scheme.box_bytes)
        shared = shared.stepping(GROUP_BLOCK, terms * pitch)
        live_terms, live_outputs = map(scheme.live, (SOURCE_BLOCK, TARGET_BLOCK))
        size = 2 * self.work.vector * self.work.item
        words = band.BAND.pack(
            slices=shared.words,
            kernels=kernels.words,
            column=program.private("column", (taps + terms + band.HEIGHT) * size).words,
            terms=program.record(live_terms),
            outputs=program.record(live_outputs),
            taps=taps,
            bytes=self.form.bytes,
            pitch=pitch,
            share=(share := min(self.form.bytes, _SHARE_BYTES)),
        )

        def add(name: str, counts: tuple[int, ...], bill: Bill, *script: Step) -> None:
            stage, cycles = self._stage(counts, [], list(script)), program.machine.cycles(bill)
            program.add(stage._replace(name=name, cycles=cycles, span=span))

        add(
            "transform the slices",
            (groups, 1, terms),
            scheme.transforms(SOURCE_BLOCK),
            program.step(band.skip_padding, live_terms),
            blocks.gather(operands.source, SOURCE_BLOCK, shared.stepping(SOURCE_BLOCK, pitch)),
        )
        step = program.step(band.sum_band, words, scalar=blocks.scalar)
        add("sum along the first axis", (groups, self.form.bytes // share), scheme.products, step)
        add(
            "transform back",
            (groups, outputs),
            scheme.transforms(TARGET_BLOCK),
            program.step(band.skip_padding, live_outputs),
            self._scatter(operands.weight, operands.target, shared.stepping(TARGET_BLOCK, pitch)),
        )

    def correlate(self) -> Stage:
        scheme, program, operands, held = self.scheme, self.program, self.operands, self.scheme.held
        assert operands.paired and operands.gradient
        a_part = program.machine.cycles(self.form.weight_bill(program.machine))
        counts = prod(scheme.blocks), prod(scheme.boxes)
        parts = sums.count_parts(self.work, *counts, self.cycles, a_part)
        partials = operands.gradient(Dealing(parts))
        place = self.blocks.room("running sums", prod(held)), held[1] * self.form.pitch
        size = (prod(held) - 1) * self.form.pitch + self.form.bytes
        script = [
            self.blocks.gather(operands.source, SOURCE_BLOCK, self.by_term),
            self.blocks.gather(operands.paired, TARGET_BLOCK, self.by_output),
            self.blocks.multiply(self.by_term, self.by_output, *place),
        ]
        spectra = Spectra(partials.weight, self.form, scheme.strides)
        back = spectra.step(program, *place, held, back=self.work.promise)
        stage = self._stage(scheme.blocks, [sums.clear_step(program, place[0], size)], script)
        return sums.dealt(stage._replace(after=lambda _: [back]), partials)


def write(scheme: Scheme, program: Program, operands: Operands) -> None:
    if isinstance(scheme, Sliced):
        program.section()
        _Script(scheme, program, operands).in_slices(scheme)
        program.section()
        return
    script = _Script(scheme, program, operands)
    program.add(script.apply() if scheme.work.apply else script.correlate())
