"""A program as data: buffers, tables, and stages of scripts, for any sizes of one layer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from convgrad.cpu.model.machine import Machine
from convgrad.cpu.runtime.driver import BLOCK_AXES, BOX_AXES, INDICES, STAGE, drive
from convgrad.cpu.runtime.entry import ALIGNMENT, FIRST_ARGUMENT, PROGRAM, SECTION
from convgrad.cpu.runtime.sizes import (
    Size,
    Symbol,
    Tape,
    clipped,
    larger,
    load,
    pieces,
    round_up,
    shown,
    smaller,
    where,
    whole,
    wrapped,
)
from convgrad.geometry import Array
from convgrad.jit import Kernel

_THREAD_CYCLES = 18_000  # the least work that is worth waking a thread for
CONSTANTS = np.array([-1, 0, 1, 0], np.float32)


class Ref(NamedTuple):
    """An address that moves with the grid: `steps` has bytes for each of its indices.

    Slot 0 is memory itself and slot 1 has `CONSTANTS`. The arguments follow, and then the buffers.
    """

    slot: int
    offset: Size = 0
    steps: tuple[Size, ...] = (0,) * INDICES

    def plus(self, offset: Size) -> Ref:
        return Ref(self.slot, self.offset + offset, self.steps)

    def stepping(self, index: int, step: Size) -> Ref:
        return Ref(self.slot, self.offset, (*self.steps[:index], step, *self.steps[index + 1 :]))

    @property
    def words(self) -> tuple[Size, ...]:
        return (self.slot, self.offset, *self.steps)


def argument(position: int) -> Ref:
    """The start of one of the arrays that the program is run on."""
    return Ref(FIRST_ARGUMENT + position)


class Table(NamedTuple):
    """`length` entries of `width` words each."""

    address: Size
    length: Size
    width: int = 1


class Span(NamedTuple):
    """A piece of an axis. All but the last have the same scripts, and for those `start` is 0."""

    start: Size
    size: Size


class Cut(NamedTuple):
    """One axis of a grid: `total` things, at least one, taken `size` at a time."""

    total: Size = 1
    size: Size = 1
    odd_end: bool = False  # the last one needs its own scripts even if it is full

    @property
    def pieces(self) -> Size:
        return pieces(self.total, self.size)

    @property
    def first(self) -> Span:
        return Span(0, smaller(self.size, self.total))

    @property
    def last(self) -> Span:
        start = (self.pieces - 1) * self.size
        return Span(start, self.total - start)

    @property
    def differs(self) -> Size:
        return (self.pieces > 1) & (True if self.odd_end else self.last.size < self.size)


class Step(NamedTuple):
    """`kernel(arguments, frame)`, by their addresses."""

    name: str
    kernel: Size
    arguments: Size


Spans = Sequence[Span]


class Stage(NamedTuple):
    """`body(blocks, box)` runs for every box, and `before` and `after` around a chunk's boxes.

    The spans are plain numbers along an axis whose cut is. Elsewhere they are symbols that stand
    for the first piece and for the last, and so cannot be asked in an `if`.
    """

    name: str
    blocks: Sequence[Cut]
    boxes: Sequence[Cut]
    cycles: Size  # the estimate for all of it, on one core
    body: Callable[[Spans, Spans], list[Step]]
    before: Callable[[Spans], list[Step]] = lambda blocks: []
    after: Callable[[Spans], list[Step]] = lambda blocks: []
    parts: Size = None  # to how many chunks a block's boxes are dealt; by default one each
    span: Size = None  # boxes in each of the section's rounds; by default all, before or after them
    turns: Size = 1  # each part begins and ends its sums so many times, as that many parts would


class Packing(Hashable, Protocol):
    """A form of the weight. It holds nothing that depends on a call's sizes."""

    @property
    def nbytes(self) -> int: ...

    def fill(self, program: Program, ref: Ref) -> None:
        """Add the stages that write it."""


@dataclass
class _Section:
    buffers: dict[str, tuple[Size, bool]] = field(default_factory=dict)
    stages: list[Size] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    rounds: Size = 1
    has_spans: bool = False
    threads: Size = 1


class Program:
    """Written by an algorithm, for `sizes` that are symbols, and then set up for each call's own.

    Addresses are symbols too, so nothing is compiled as yet. With `packed`, forms of the weight are
    kept by the caller instead of being made anew, and `cold` ones come from main memory.
    """

    def __init__(
        self,
        machine: Machine,
        threads: int,
        sizes: Sequence[Sequence[int]],
        arguments: int,
        packed: bool = False,
        cold: bool = False,
    ) -> None:
        self.machine, self.tape, self.packed, self.cold = machine, Tape(), packed, cold
        self.threads = self.tape.new(threads)
        """May decide how work is cut, but never the order of a sum."""
        self.sizes = [tuple(map(self.tape.new, row)) for row in sizes]
        self.packings: dict[Packing, Symbol] = {}
        """The kept forms that the program reads, and the registers that take their addresses."""
        self.notes: dict[str, None] = {}
        """Lines for people to read after the stages, each once."""
        self.known: dict[Hashable, Any] = {}
        """What its writer has worked out, and may want again."""
        self.cycles: Size = 0
        self.tables: dict[int, Array] = {}
        """Each under the register that takes its address."""
        self.kernels: dict[tuple[Any, ...], Symbol] = {}
        """The address of each kernel with its options."""
        self._arguments = arguments
        self._sections = [_Section()]

    def section(self) -> None:
        """Go on with fresh buffers. Stages that come in rounds need a section to themselves."""
        self._sections.append(_Section())

    def shared(self, name: str, size: Size) -> Ref:
        """Scratch that all threads see. Within a section, one name is one buffer."""
        return self._buffer(name, size, False)

    def private(self, name: str, size: Size) -> Ref:
        """Scratch of which each thread has its own."""
        return self._buffer(name, size, True)

    def _buffer(self, name: str, size: Size, private: bool) -> Ref:
        buffers = self._sections[-1].buffers
        known, kind = buffers.get(name, (0, private))
        assert kind == private
        buffers[name] = larger(known, size), private
        return Ref(FIRST_ARGUMENT + self._arguments + list(buffers).index(name))

    def weights(self, packing: Packing) -> Ref:
        """Where a form of the weight is, for the stages that follow."""
        if not self.packed:
            packing.fill(self, ref := self.shared("weights", packing.nbytes))
            return ref
        if packing not in self.packings:
            self.packings[packing] = self.tape.address()
        return Ref(0, self.packings[packing])

    def constant(self, words: Any, width: int = 1) -> Table:
        """A table that is the same for all sizes."""
        address, table = self.tape.address(), np.ascontiguousarray(words, np.int64)
        self.tables[address.register] = table
        return Table(address, table.size // width, width)

    def record(self, words: Sequence[Size]) -> Size:
        """The address of some words."""
        if Symbol not in map(type, words):
            return self.constant([wrapped(word) for word in words]).address
        address = self.tape.do("RESERVE", len(words))
        self.tape.do("FILL", address, self.tape.listed(words), len(words))
        return address

    def tabulate(self, length: Size, entry: Callable[[Size], Sequence[Size]], width: int) -> Table:
        """The table of `entry(i)`, each of `width` words."""
        address = self.tape.do("RESERVE", length * width)
        with self.tape.loop(length) as i:
            words = entry(i)
            assert len(words) == width
            self.tape.do("FILL", address + 8 * width * i, self.tape.listed(words), width)
        return Table(address, length, width)

    def progression(self, length: Size, *steps: Size) -> Table:
        """The table of `i * step`, with a word for each of the steps."""
        if Symbol not in map(type, (length, *steps)):
            return self.combine([np.arange(length)], *([step] for step in steps))
        return self.tabulate(length, lambda i: [i * step for step in steps], len(steps))

    def combine(self, columns: Sequence[Array], *words: Sequence[Size]) -> Table:
        """A table from columns that are known now. Each word has a factor for each column."""
        known = np.stack(columns, axis=1).astype(np.int64)
        if Symbol not in map(type, chain(*words)):
            factors = np.array([list(map(wrapped, word)) for word in words], np.int64)
            return self.constant(known @ factors.T, len(words))
        table = self.constant(known, len(columns))

        def entry(i: Size) -> list[Size]:
            row = [load(i * 8 * table.width + (table.address + 8 * k)) for k in range(table.width)]
            return [sum(map(operator.mul, row, word)) for word in words]

        return self.tabulate(table.length, entry, len(words))

    def outer(self, *tables: Table, length: Size = None) -> Table:
        """Every sum of one entry from each table, in row-major order.

        With `length`, the result is cut off there, or filled up by repeating its last entry.
        """

        def add(first: Table, second: Table, length: Size = None) -> Table:
            length = first.length * second.length if length is None else length
            address = self.tape.do("RESERVE", length * first.width)
            operands = (*first[:2], *second, length)
            self.tape.do("OUTER", address, self.tape.listed(operands))
            return Table(address, length, first.width)

        *leading, last = tables
        if not leading and length is None:
            return last
        leading = leading or [self.constant([0] * last.width, last.width)]
        return add(reduce(add, leading), last, length)

    def link(self, kernel: Kernel, **options: Hashable) -> Size:
        """A kernel's address."""
        if (key := (kernel, *options.items())) not in self.kernels:
            self.kernels[key] = self.tape.address()
        return self.kernels[key]

    def step(self, kernel: Kernel, words: Sequence[Size], **options: Hashable) -> Step:
        return Step(kernel.name, self.link(kernel, **options), self.record(words))

    def threads_for(self, cycles: Size) -> Size:
        """How many threads so much work is worth."""
        return clipped(whole(cycles / _THREAD_CYCLES), 1, self.threads)

    def add(self, stage: Stage) -> None:
        section = self._sections[-1]
        blocks, boxes = (prod(cut.pieces for cut in cuts) for cuts in (stage.blocks, stage.boxes))
        span = boxes if stage.span is None else smaller(stage.span, boxes)
        parts = span if stage.parts is None else smaller(stage.parts, span)
        threads = smaller(self.threads_for(stage.cycles * (span / boxes)), blocks * parts)
        cuts = [*stage.blocks, *[Cut()] * (BLOCK_AXES + BOX_AXES - len(stage.blocks))]
        cuts[len(cuts) - len(stage.boxes) :] = stage.boxes
        variant, scripts, names = self._scripts(stage, cuts)
        words = STAGE.pack(
            counts=[cut.pieces for cut in cuts],
            variant=variant,
            scripts=scripts.address,
            blocks=blocks,
            boxes=boxes,
            parts=parts,
            span=span,
            every_round=int(stage.span is not None),
            is_late=int(section.has_spans),
            turns=stage.turns,
            threads=threads,
            box_cycles=whole(stage.cycles / blocks / boxes),
        )
        section.stages.append(self.record(words))
        section.has_spans |= stage.span is not None
        section.rounds = larger(section.rounds, pieces(boxes, span))
        section.threads = larger(section.threads, threads)
        self.cycles += stage.cycles
        grid = (
            f"{shown(blocks * parts)} chunks from {shown(blocks)} blocks and {shown(boxes)} boxes"
        )
        section.lines.append(f"{stage.name}: {grid}; {names}")

    def _scripts(self, stage: Stage, cuts: list[Cut]) -> tuple[list[Size], Table, str]:
        """What each axis adds to the scripts' number at its last piece, and the scripts by number.

        Python goes through the variants of the axes that it knows. The others are the set-up's.
        """
        differs = [cut.differs for cut in cuts]
        known = [a for a, each in enumerate(differs) if type(each) is not Symbol and each]
        unknown = [a for a, each in enumerate(differs) if type(each) is Symbol]
        adds: list[Size] = [0] * len(cuts)
        count: Size = 1
        for a in (*reversed(known), *unknown):
            adds[a], count = count * differs[a], count * (1 + differs[a])
        ends, names = [(cut.first, cut.last) for cut in cuts], {}

        def variants(number: Size) -> list[Size]:
            spans, addresses = [first for first, _ in ends], []
            for a in unknown:
                is_last = (number * 2 ** len(known)) & adds[a]
                spans[a] = Span(*(where(is_last, n, m) for m, n in zip(*ends[a], strict=True)))
            for picks in product((0, 1), repeat=len(known)):
                for a, pick in zip(known, picks, strict=True):
                    spans[a] = ends[a][pick]
                blocks, box = spans[:BLOCK_AXES], spans[len(spans) - len(stage.boxes) :]
                for steps in (stage.before(blocks), stage.body(blocks, box), stage.after(blocks)):
                    names.update(dict.fromkeys(step.name for step in steps))
                    words = [word for step in steps for word in step[1:]]
                    addresses.append(self.record([len(steps), *words]))
            return addresses

        scripts = self.tabulate(count // 2 ** len(known), variants, 3 * 2 ** len(known))
        return adds, scripts, ", ".join(names)

    @property
    def scratch_bytes(self) -> Size:
        def needed(section: _Section) -> Size:
            slots = FIRST_ARGUMENT + self._arguments + len(section.buffers)
            return round_up(8 * slots * section.threads, ALIGNMENT) + sum(
                round_up(size, ALIGNMENT) * (section.threads if private else 1)
                for size, private in section.buffers.values()
            )

        return reduce(larger, map(needed, self._sections))

    def finish(self) -> list[Size]:
        """The program's address, its scratch, its most threads and its estimate."""
        sections = []
        for section in self._sections:
            buffers = [word for buffer in section.buffers.values() for word in buffer]
            words = SECTION.pack(
                buffers=self.record(buffers),
                buffer_count=len(section.buffers),
                threads=section.threads,
                rounds=section.rounds,
                stages=self.record(section.stages),
                count=len(section.stages),
            )
            sections += [self.record(words)] if section.stages else []
        words = PROGRAM.pack(
            drive=self.link(drive),
            constants=self.constant(CONSTANTS.view(np.int64)).address,
            arguments=self._arguments,
            sections=self.record(sections),
            count=len(sections),
        )
        threads = reduce(larger, (section.threads for section in self._sections))
        return [self.record(words), self.scratch_bytes, threads, whole(self.cycles)]

    def __str__(self) -> str:
        lines = []
        for section in self._sections:
            for private, owner in ((False, "shared"), (True, "each thread's")):
                buffers = section.buffers.items()
                if own := [
                    f"{name} {shown(n):,}" for name, (n, kind) in buffers if kind == private
                ]:
                    lines.append(f"{owner} bytes: {', '.join(own)}")
            rounds = shown(section.rounds)
            lines += [f"{rounds} rounds of:"] * (rounds > 1)
            lines += ["  " * (rounds > 1) + line for line in section.lines]
        return "\n".join([*lines, *self.notes])
