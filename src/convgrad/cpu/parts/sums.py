"""A weight gradient's partial sums: how many there are, where they lie, and adding them up.

Their number follows from the call alone, so the order of every sum is the same for any number of
threads. More threads than partial sums get smaller blocks of channels instead, which is safe. Many
partial sums are added up in *teams* first, so that with few threads each team needs only one copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from convgrad.cpu.kernels import sums
from convgrad.cpu.kernels.sums import CLEAR, SUM, Finish
from convgrad.cpu.parts.problem import Dealing, DType, Operand, Operands, Partials, Work, scalar_of
from convgrad.cpu.runtime.driver import GROUP_BLOCK, INDICES, LONGEST_SUM, PART, SEAT
from convgrad.cpu.runtime.entry import ALIGNMENT
from convgrad.cpu.runtime.program import Cut, Program, Ref, Spans, Stage, Step
from convgrad.cpu.runtime.sizes import (
    Size,
    clipped,
    larger,
    pieces,
    real,
    round_up,
    smaller,
    where,
    whole,
)

CHUNK_CYCLES = 25_000
"""Work is not cut finer than this for the sake of threads."""

_TEAMS, _UNLIMITED = 8, 1 << 60
_MOST_CHUNKS = 128  # enough for half as many threads
_COPIES_BYTES, _HELD_BYTES = 12 << 20, 4 << 20
_OVERHEAD = 0.04  # the share of a gradient's time that further partial sums may cost


def chunks_for(cycles: Size) -> Size:
    """Into how many chunks to cut a gradient's work. Past a few, they have to be large ones."""
    few = clipped(cycles / CHUNK_CYCLES, 1.0, 8.0)
    return clipped(cycles / (12 * CHUNK_CYCLES), few, _MOST_CHUNKS)


def count_parts(work: Work, blocks: int, boxes: Size, cycles: Size, a_part: float) -> Size:
    """How many partial sums each gradient gets: a power of two, or one for each box.

    `a_part` is the cycles that one more costs, and `boxes` and `cycles` are for all the batch.
    """
    results = work.problem.batch if work.per_example else 1
    # Its copy goes out to a cache that all cores see, and comes back to be added up.
    a_part += work.machine.cycles({"memory byte": work.problem.weights * work.item})
    afforded = cycles / results / a_part
    wanted = larger(whole(afforded * _OVERHEAD) + 1, where(afforded > 4, 2, 1) * (blocks == 1))
    room = max(_COPIES_BYTES // (work.problem.weights * work.item), 1)
    wanted = smaller(wanted, smaller(pieces(_MOST_CHUNKS, blocks * results), room))
    power: Size = 1
    for n in (2, 4, 8, 16, 32, 64, 128):
        power = where(wanted < n, power, n)
    return smaller(power, boxes // results)


def starves(program: Program, chunks: Size, cycles: Size, spare: int = 4) -> Size:
    """Whether work in so many equal chunks would leave over one in `spare` of its time idle."""
    threads = program.threads_for(cycles)
    return round_up(chunks, threads) * spare > chunks * (spare + 1)


def boxes_for(work: Work, blocks: int, cycles: Size, a_part: float) -> Size:
    """How many boxes of all blocks a gradient wants. A few for each partial sum will do."""
    parts = count_parts(work, blocks, _UNLIMITED, cycles, a_part)
    return smaller(
        chunks_for(cycles), 2 * blocks * parts * (work.problem.batch if work.per_example else 1)
    )


def teams_of(work: Work, blocks: int, parts: Size) -> Size:
    """How many partial sums make a team: as many as leave a few chunks, if that divides them."""
    size = clipped(parts * (1 << blocks.bit_length() - 1) // _TEAMS, 1, parts)
    return 1 if work.per_example else where(parts % size == 0, size, 1)


def dealing(program: Program, blocks: int, boxes: Size, parts: Size, team: Size) -> Dealing:
    """A team is one chunk if that keeps the threads busy, and gives the same bits."""
    joins = (4 * program.threads * team <= blocks * parts) & (boxes <= LONGEST_SUM * parts)
    return Dealing(parts, team, joins)


def title(operands: Operands) -> str:
    """What to call the stage that does the wanted halves."""
    halves = ["apply the weight"] * bool(operands.target) + ["correlate"] * bool(operands.gradient)
    return "fold the padding back" if operands.fold else " and ".join(halves)


def dealt(stage: Stage, partials: Partials) -> Stage:
    """The stage with its boxes dealt to the partial sums, and perhaps its examples to rounds."""
    if partials.examples is None:
        return stage._replace(parts=partials.parts, turns=partials.turns)
    span = partials.examples * prod(cut.pieces for cut in stage.boxes[1:])
    return stage._replace(parts=partials.parts, span=span)


def clear_step(program: Program, ref: Ref, size: Size) -> Step:
    return program.step(sums.clear, CLEAR.pack(out=ref.words, bytes=size))


def sift_step(program: Program, dtype: DType, buffers: Sequence[tuple[Ref, Size]]) -> Step:
    words = [word for ref, size in buffers for word in CLEAR.pack(out=ref.words, bytes=size)]
    return program.step(sums.sift, words, scalar=scalar_of(dtype))


class Sums:
    """The gradient that `result` is to hold, from terms that each have their partial sums.

    `planes` has, for the real and perhaps the imaginary part, how many terms are added and how many
    subtracted. With `examples` the gradient is each one's, `step` bytes apart. If `norms` is given
    it takes each example's norm, and `result` only says how to lay the gradients out.
    """

    def __init__(
        self,
        program: Program,
        dtype: DType,
        result: Operand,
        planes: Sequence[Sequence[int]],
        examples: Size = None,
        step: Size = 0,
        norms: Operand | None = None,
        finish: Finish = "",
    ) -> None:
        self._program, self._dtype, self._result, self._planes = program, dtype, result, planes
        self._examples, self._step, self._norms = examples, 0 if examples is None else step, norms
        self._count = prod(result.shape)
        self._size = round_up(self._count * dtype.itemsize, ALIGNMENT)
        self._copies, self._parts, self._held = Ref(0), 0, 1 if examples is None else examples
        self._done, self._finish, self._team = False, finish, 1

    @classmethod
    def of_one(cls, program: Program, dtype: DType, result: Operand, copy: Ref) -> Sums:
        """Of one copy that is there already, so that `finish` only casts it."""
        self = cls(program, dtype, result, [(1, 0)])
        self._copies, self._parts = copy, 1
        return self

    def partials(self, term: int, checked: bool, dealing: Dealing) -> Partials:
        """Room for one term. All have the same number of parts."""
        result, each = self._result, self._examples is not None
        # A team is added up either by its chunk, in turns, or else by the last stage.
        turns = where(dealing.joins, dealing.team, 1)
        self._team, parts = dealing.team // turns, dealing.parts // turns
        if result.dtype == self._dtype and not (self._norms or self._finish) and parts == 1:
            self._done, ref = True, result.ref.stepping(PART, self._step)
            return Partials(result._replace(ref=ref), self._held, None, checked, turns)
        size = sum(map(sum, self._planes)) * parts * self._size
        self._parts, self._held = parts, clipped(_HELD_BYTES // size, 1, self._held)
        self._copies = self._program.shared("partial sums", size * self._held)
        ref = self._copies.plus(
            term * self._term_bytes
            + result.ref.offset // result.dtype.itemsize * self._dtype.itemsize
        )
        ref = ref.stepping(PART, self._size)
        held = self._held if each else None
        return Partials(result.like(ref, self._dtype), parts * self._held, held, checked, turns)

    @property
    def _term_bytes(self) -> Size:
        return self._held * self._parts * self._size

    def finish(self) -> None:
        """Add the stage that writes the result. Without any terms, that is zeros."""
        if self._done:
            return
        program, out, count = self._program, self._norms or self._result, self._count
        examples = 1 if self._examples is None else self._examples
        size = clipped(round_up(count // program.threads // 2, 64), 256, 4096)
        cut = Cut(1, 1) if self._norms else Cut(count, size)
        source = self._copies.stepping(GROUP_BLOCK, size * self._dtype.itemsize)
        target = Ref(out.ref.slot).stepping(GROUP_BLOCK, size * out.dtype.itemsize)
        terms = [n for plane in self._planes for n in plane]

        def body(blocks: Spans, box: Spans) -> list[Step]:
            words = SUM.pack(
                source=source.stepping(SEAT, self._parts * self._size).words,
                out=target.stepping(INDICES - 1, self._step).words,
                count=count if self._norms else blocks[0].size,
                parts=self._parts,
                team=self._team,
                part_bytes=self._size,
                term_bytes=self._term_bytes,
                planes=len(self._planes),
                terms=(*terms, 0, 0)[:4],
            )
            options = {
                "scalar": scalar_of(self._dtype),
                "write": out.planes()[0].format,
                "finish": self._finish,
            }
            return [program.step(sums.norm if self._norms else sums.add_up, words, **options)]

        copied = real(count) * examples * (sum(terms) * self._parts + 1) * self._dtype.itemsize
        cycles = program.machine.cycles({"copied byte": copied})
        span = None if self._examples is None else self._held
        program.add(Stage("add up", [cut], [Cut(examples)], cycles, body, span=span))
