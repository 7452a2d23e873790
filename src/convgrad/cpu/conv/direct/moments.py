"""Each channel's sum of results and of their squares, taken while a box is still in the cache.

They are float64 sums of float32 results. A box sums its distances from its first cell, so beside a
large mean only a few additions round, and a variance is off by less than a result's last digit.
"""

from convgrad.cpu.conv.direct.grid import Grid
from convgrad.cpu.parts.boxes import InPlace, Side
from convgrad.cpu.parts.problem import Dealing, Operand, Work
from convgrad.cpu.parts.sums import Sums
from convgrad.cpu.pointwise.kernels import add_wide, vectors
from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK, REF_WORDS, TARGET_BLOCK, resolve
from convgrad.cpu.runtime.program import Spans, Step
from convgrad.cpu.runtime.sizes import Size, smaller
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import rounded_product
from convgrad.jit.record import Record
from convgrad.jit.values import F32, F64, Pointer, Variable

_MOST_PARTS = 128
_BOX = Record(f"cells:{REF_WORDS} sums:{REF_WORDS} rows* count channels line_bytes")


@kernel
def _measure(arguments: Pointer, frame: Pointer) -> None:
    """A box without rows begins the sums, unless its chunk has done so before."""
    args = _BOX.read(arguments)
    cells, sums = resolve(args.cells, frame), resolve(args.sums, frame)
    for kind, channel in vectors(F32, 0, args.channels, 2):
        wide, column = F64.times(kind.lanes), cells + channel * F32.size
        plain, squared = (sums + (channel * F64.size + line * args.line_bytes) for line in (0, 1))
        with when((args.count | FRAME.read(frame).again).equals(0)):
            plain.store(wide(0))
            squared.store(wide(0))
        with when(args.count > 0):
            first, near, near_squared = column.load(kind), Variable(wide(0)), Variable(wide(0))
            for row in loop(args.count):
                distance = ((column + args.rows[row]).load(kind) - first).to(F64)
                near.add(distance)
                near_squared.add(distance * distance)
            pivot = first.to(F64)
            total = rounded_product(pivot, wide(args.count.to(F64))) + near
            add_wide(plain, total)
            add_wide(squared, rounded_product(pivot, total + near) + near_squared)


def refusal(work: Work, target: Operand, result: Operand) -> str:
    """Why the sums cannot be taken, if so."""
    problem = work.problem
    if (target.dtype.char, result.dtype.char, result.strides[0]) != ("f", "d", 8 * result.shape[1]):
        return "they are dense float64 sums of float32 results"
    if target.strides[1] != F32.size or (problem.groups > 1 and problem.targets > 1):
        return "a block's channels have to lie side by side"
    return "the input is dilated" if any(axis.spacing > 1 for axis in problem.axes) else ""


class Moments:
    """A part adds its boxes in order, so neither they nor the parts may follow the threads."""

    def __init__(self, grid: Grid, side: Side, result: Operand) -> None:
        self._grid, self._cells, self._line_bytes = grid, InPlace(side), result.strides[0]
        self.parts = smaller(grid.scheme.boxes, _MOST_PARTS)
        self.sums = Sums(grid.program, result.dtype, result, [(1, 0)])
        ref = self.sums.partials(0, False, Dealing(self.parts)).weight.ref
        groups, targets, _ = grid.scheme.blocks
        ref = ref.stepping(GROUP_BLOCK, groups * F64.size)
        self._ref = ref.stepping(TARGET_BLOCK, targets * F64.size)

    def _step(self, blocks: Spans, rows: Size = 0, count: Size = 0) -> list[Step]:
        words = _BOX.pack(
            cells=self._cells.ref.words,
            sums=self._ref.words,
            rows=rows,
            count=count,
            channels=blocks[0].size * blocks[1].size,
            line_bytes=self._line_bytes,
        )
        return [self._grid.program.step(_measure, words)]

    def before(self, blocks: Spans) -> list[Step]:
        return self._step(blocks)

    def body(self, blocks: Spans, box: Spans) -> list[Step]:
        program, sizes = self._grid.program, (span.size for span in box)
        rows = program.outer(*map(program.progression, sizes, self._cells.pitches))
        return self._step(blocks, rows.address, rows.length)
