"""Programs: stages of scripts, laid out in memory once and then run without Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu import costs
from convgrad.cpu.kernels.driver import BLOCK_AXES, BOX_AXES, GRID, INDICES, PRIVATE, SHARED, drive
from convgrad.cpu.memory import LINE, give_scratch, round_up, take_scratch
from convgrad.cpu.problem import Array
from convgrad.jit import Kernel, get_num_threads
from convgrad.jit.pool import JOB, STAGE, ready, runner

PART, GROUP_BLOCK, TARGET_BLOCK, SOURCE_BLOCK = range(4)

# Python regains control this often, which is when it notices Ctrl-C.
_SLICE_SECONDS = 0.1
_MOST_BOXES_A_ROUND = 512  # a longer running sum would lose accuracy


class Ref(NamedTuple):
    """An address that moves with the grid: `steps` has bytes for each of its indices."""

    slot: int
    offset: int = 0
    steps: tuple[int, ...] = (0,) * INDICES

    def plus(self, offset: int) -> Ref:
        return Ref(self.slot, self.offset + offset, self.steps)

    def stepping(self, index: int, step: int) -> Ref:
        return Ref(self.slot, self.offset, (*self.steps[:index], step, *self.steps[index + 1 :]))

    @property
    def words(self) -> tuple[int, ...]:
        return (self.slot, self.offset, *self.steps)


class Cut(NamedTuple):
    """One axis of a grid: `total` things taken `size` at a time."""

    total: int = 1
    size: int = 1
    odd_end: bool = False  # the last one needs its own script even if it is full

    @property
    def pieces(self) -> int:
        return -(-self.total // self.size)

    def spans(self) -> list[range]:
        """The first span, and the last if it differs."""
        first = range(min(self.size, self.total))
        last = range((self.pieces - 1) * self.size, self.total)
        differs = self.pieces > 1 and (self.odd_end or len(last) < self.size)
        return [first, last] if differs else [first]


Op = tuple[int, int]  # the addresses of a kernel and of its arguments
Spans = Sequence[range]


class Stage(NamedTuple):
    """`body(blocks, box)` runs for every box; `before` and `after` once a chunk, around its boxes.

    With `parts`, the boxes are dealt to that many chunks for each block, in rounds, and
    `after(blocks, again)` is told whether an earlier round has already run.
    """

    blocks: Sequence[Cut]
    boxes: Sequence[Cut]
    seconds: float
    body: Callable[[Spans, Spans], list[Op]]
    before: Callable[[Spans], list[Op]] = lambda blocks: []
    after: Callable[[Spans, bool], list[Op]] = lambda blocks, again: []
    parts: int = 0


def _variants(cuts: Sequence[Cut], unit: int) -> tuple[list[int], list[tuple[int, Spans]]]:
    """What each axis adds to a script's number, and every number with its spans."""
    choices = [cut.spans() for cut in cuts]
    adds = []
    for spans in choices:
        adds.append(unit * (len(spans) - 1))
        unit *= len(spans)
    picks = product(
        *(list(zip((0, add), s, strict=False)) for add, s in zip(adds, choices, strict=True))
    )
    return adds, [(sum(n for n, _ in pick), [span for _, span in pick]) for pick in picks]


class Program:
    """Built by an algorithm, then called with one array for each slot."""

    def __init__(self, dtype: np.dtype[Any], dry: bool) -> None:
        self.dtype, self.dry = dtype, dry
        self.shared_bytes = LINE  # the first word is the non-finite flag
        self.thread_bytes = 0
        self.nbytes = 0
        self._tables: list[Array] = []
        self._grids: list[tuple[int, int, float, bool]] = []
        self._jobs: dict[int, list[int]] = {}
        self._threaded = False

    def shared(self, size: int) -> Ref:
        """Reserve bytes of scratch that all threads see."""
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + round_up(size, 2 * LINE)
        return Ref(SHARED, start)

    def private(self, size: int) -> Ref:
        """Reserve bytes in each thread's own scratch."""
        start, self.thread_bytes = self.thread_bytes, self.thread_bytes + round_up(size, 2 * LINE)
        return Ref(PRIVATE, start)

    def table(self, words: Sequence[int] | Array) -> int:
        """The address of these words, which live as long as the program."""
        table = np.ascontiguousarray(words, np.int64)
        self._tables.append(table)
        self.nbytes += table.nbytes + 128
        return table.ctypes.data

    def link(self, kernel: Kernel, **options: Hashable) -> int:
        """A kernel's address. A dry program only counts its scratch, so it compiles nothing."""
        return 0 if self.dry else kernel.address(**options)

    def op(self, address: int, arguments: list[int]) -> Op:
        return address, self.table(arguments)

    def _script(self, ops: list[Op]) -> int:
        return self.table([len(ops), *(word for op in ops for word in op)])

    def add(self, stage: Stage) -> None:
        if self.dry:
            return
        blocks = [*stage.blocks, *[Cut()] * (BLOCK_AXES - len(stage.blocks))]
        block_adds, block_variants = _variants(blocks, 1)
        box_adds, box_variants = _variants(stage.boxes, len(block_variants))
        block_variants.sort(key=lambda variant: variant[0])
        bodies = {
            i + j: self._script(stage.body(block, box))
            for i, block in block_variants
            for j, box in box_variants
        }
        unused = BOX_AXES - len(stage.boxes)
        block_count, box_count = (
            prod(cut.pieces for cut in cuts) for cuts in (blocks, stage.boxes)
        )
        common: dict[str, Any] = {
            "counts": [cut.pieces for cut in (*blocks, *[Cut()] * unused, *stage.boxes)],
            "variant": block_adds + [0] * unused + box_adds,
            "blocks": block_count,
            "before": self.table([self._script(stage.before(b)) for _, b in block_variants]),
            "body": self.table([bodies[number] for number in range(len(bodies))]),
        }
        each = stage.seconds / (block_count * box_count)
        parts = stage.parts or box_count
        afters: list[int] = []
        for first, span in _rounds(-(-box_count // parts), each):
            if len(afters) < 2:
                scripts = [self._script(stage.after(b, first > 0)) for _, b in block_variants]
                afters.append(self.table(scripts))
            grid = GRID.pack(
                **common, boxes=box_count, first=first, span=span, parts=parts, after=afters[-1]
            )
            self._schedule(self.table(grid), parts * block_count, each * span)

    def _schedule(self, grid: int, chunks: int, each: float) -> None:
        threaded = chunks > 1 and chunks * each > costs.THREADED_SECONDS
        self._threaded |= threaded
        self._grids.append((grid, chunks, each, threaded))

    def _slice(self, threads: int) -> list[int]:
        """Jobs that each take about a slice on so many threads. The cuts change no result."""
        slices: list[list[int]] = [[]]
        filled = 0.0
        for grid, chunks, each, threaded in self._grids:
            step = max(ceil(_SLICE_SECONDS / each), min(threads, costs.CORES))
            for first in range(0, chunks, step):
                end = min(first + step, chunks)
                if filled > _SLICE_SECONDS:
                    slices.append([])
                    filled = 0.0
                filled += (end - first) * each
                slices[-1] += STAGE.pack(
                    work=drive.address(), parameters=grid, first=first, end=end, threaded=threaded
                )
        jobs = [
            JOB.pack(
                stages=self.table(stages),
                count=len(stages) // STAGE.words,
                shared_bytes=self.shared_bytes,
                thread_bytes=self.thread_bytes,
            )
            for stages in slices
        ]
        return self._jobs.setdefault(threads, [self.table(job) for job in jobs])

    def finish(self) -> Program:
        self._slice(get_num_threads() if self._threaded else 1)  # now, so that `nbytes` counts it
        return self

    def __call__(self, *arrays: Array) -> int:
        pool, threads = ready() if self._threaded else (0, 1)
        scratch = take_scratch(self.shared_bytes + threads * self.thread_bytes)
        run, spoiled = runner(), 0
        for job in self._jobs.get(threads) or self._slice(threads):
            spoiled = run(pool, job, threads, scratch.address, *arrays)
            if spoiled:
                break
        give_scratch(scratch)
        return spoiled


def _rounds(boxes: int, seconds_a_box: float) -> Iterator[tuple[int, int]]:
    """(first, count) of a part's boxes, for rounds of about equal length."""
    longest = max(1, min(_MOST_BOXES_A_ROUND, int(_SLICE_SECONDS / seconds_a_box)))
    span = -(-boxes // -(-boxes // longest))
    for first in range(0, boxes, span):
        yield first, min(span, boxes - first)
