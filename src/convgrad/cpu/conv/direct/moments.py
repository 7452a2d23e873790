"""Each channel's sum of results and of their squares, taken while a box is still in the cache.

They are float64 sums of float32 results. A box sums its distances from its first cell, so beside a
large mean only a few additions round, and a variance is right to about six digits.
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
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import F32, F64, Pointer, Type, Variable, minimum

_MOST_PARTS, _ROWS_A_BLOCK = 128, 16
_STRAY, _LARGEST = 1 + 1 / 16, 1e38  # so the first cell may be four deviations from the mean
_BOX = Record(f"cells:{REF_WORDS} sums:{REF_WORDS} rows* count channels line_bytes")


def _add_distances(args: Fields, column: Pointer, scalar: Type, *totals: Variable) -> None:
    """Set the totals of the distances and of their squares, from short sums of type `scalar`."""
    lanes = totals[0].type.lanes
    first = column.load(F32.times(lanes)).to(scalar)
    for total in totals:
        total.set(0)
    for top in loop(args.count, step=_ROWS_A_BLOCK):
        blocks = [Variable(first.type(0)) for _ in totals]
        for row in loop(minimum(top + _ROWS_A_BLOCK, args.count), top):
            distance = (column + args.rows[row]).load(F32.times(lanes)).to(scalar) - first
            blocks[0].add(distance)
            blocks[1].add(distance * distance)
        for total, block in zip(totals, blocks, strict=True):
            total.add(block.to(F64))


@kernel
def _measure(arguments: Pointer, frame: Pointer) -> None:
    """A box without rows begins the sums, unless its chunk has done so before."""
    args = _BOX.read(arguments)
    cells, sums = resolve(args.cells, frame), resolve(args.sums, frame)
    for kind, channel in vectors(F32, 0, args.channels, 4):
        wide, column = F64.times(kind.lanes), cells + channel * F32.size
        plain, squared = (sums + (channel * F64.size + line * args.line_bytes) for line in (0, 1))
        with when((args.count | FRAME.read(frame).again).equals(0)):
            plain.store(wide(0))
            squared.store(wide(0))
        with when(args.count > 0):
            first, near, near_squared = column.load(kind), Variable(wide(0)), Variable(wide(0))
            _add_distances(args, column, F32, near, near_squared)
            # Squares may leave float32's range, and a stray first cell makes them cancel.
            is_stray = ~(near * near * _STRAY <= near_squared * args.count.to(F64))
            with when((is_stray | ~(near_squared < _LARGEST)).bits().differs(0)):
                _add_distances(args, column, F64, near, near_squared)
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
