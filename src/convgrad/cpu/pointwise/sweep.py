"""Running a formula over arrays shaped (batch, channels, *space), with channels first or last.

The shape and the layout alone decide the chunks, and their sums are added in order, so the bits do
not depend on the number of threads.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.pointwise import kernels
from convgrad.cpu.pointwise.columns import FLOATS, assign
from convgrad.cpu.pointwise.kernels import (
    CELLS_A_CHUNK,
    MOST_OPERANDS,
    PARTS,
    SUMS_A_CHUNK,
    SWEEP,
    Formula,
)
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage, argument
from convgrad.cpu.runtime.sizes import Size, pieces
from convgrad.cpu.runtime.tapes import NOW, Host
from convgrad.geometry import Array

Order = tuple[int, ...]
"""An array's axes, from the slowest in memory to the fastest."""

_SHORTEST_ROW = 16  # with less space than this in a channel, vectors run across the channels
_FEWEST_CHANNELS = 8  # narrower rows with gaps between them are better copied first
# So that the chunks' column sums are much smaller than the array:
_FEWEST_ROWS_SUMMED, _MOST_CHUNKS_SUMMED = 64, 256


class _Rows(NamedTuple):
    """The first words of a `SWEEP`, and whether rows run across the channels."""

    sheets: int
    rows: int
    width: int
    channels: int
    rows_a_chunk: int
    across: bool

    @property
    def parts(self) -> int:
        """How many times each channel is summed."""
        if self.across:
            return int(pieces(self.rows, self.rows_a_chunk))
        return int(pieces(self.width, CELLS_A_CHUNK) * self.rows // self.channels)


def supports(x: object) -> bool:
    """Whether `x` is a NumPy array of float32 or float64 that has at least one cell."""
    return isinstance(x, np.ndarray) and x.dtype in FLOATS and x.size > 0


@functools.cache
def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def order_of(x: Array) -> Order:
    """The layout in which `x` is swept: channels last if it is so already, and else first."""
    if prod(x.shape[2:]) > 1 and x.strides[1] == x.itemsize and not x.flags.c_contiguous:
        return channels_last(x.ndim)
    return tuple(range(x.ndim))


def pitch_of(x: Array) -> int:
    """If `x` is enough of the channels of a dense array that has them last, their number, or 0."""
    if x.ndim < 3 or x.shape[1] < _FEWEST_CHANNELS or (order := order_of(x))[-1] != 1:
        return 0
    axes = [(x.shape[a], x.strides[a]) for a in order[-2::-1] if x.shape[a] > 1]
    if not axes or any(far != n * near for (n, near), (_, far) in pairwise(axes)):
        return 0
    pitch, rest = divmod(axes[0][1], x.itemsize)
    return int(pitch) if pitch > x.shape[1] and not rest else 0


def can_sweep(x: Array, order: Order) -> bool:
    """Whether a pass in this order can read or write `x` where it lies."""
    return bool(x.transpose(order).flags.c_contiguous or (order[-1] == 1 and pitch_of(x)))


@functools.cache
def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def new_in(host: Host, shape: Sequence[int], dtype: DType, order: Order) -> Array:
    return host.new([shape[axis] for axis in order], dtype).transpose(inverse(order))


def add_parts(program: Program, place: int, count: Size, length: Size) -> None:
    """The stage that leaves the total of an argument's rows in its first."""
    words = PARTS.pack(slot=argument(place).slot, count=count, length=length)
    step, cycles = program.step(kernels.add_parts, words), count * length / 2
    cuts = [Cut(pieces(length, SUMS_A_CHUNK))]
    program.add(Stage("add up", cuts, [], cycles, lambda *_: [step]))


def _cut(formula: Formula, shape: tuple[int, ...], last: bool, columns: int) -> _Rows:
    """`columns` counts the channels of the table, and those of each example if it has its own."""
    cells = prod(shape)
    if not columns:
        return _Rows(1, 1, cells, 1, 1, across=False)
    space = prod(shape[2:])
    if not last and space >= _SHORTEST_ROW:
        return _Rows(1, cells // space, space, columns, max(CELLS_A_CHUNK // space, 1), False)
    sheets, width = (columns // shape[1], shape[1]) if last else (1, columns * space)
    rows = cells // sheets // width
    most = max(CELLS_A_CHUNK // width, 1)
    if formula.sums:
        most = max(most, _FEWEST_ROWS_SUMMED, rows * sheets // _MOST_CHUNKS_SUMMED)
    # One chunk, or an even number of equal ones, so that two threads have the same.
    count = pieces(rows, most)
    return _Rows(sheets, rows, width, width, pieces(rows, count + count % 2 * (count > 1)), True)


def _write(program: Program, layer: tuple[Formula, DType, bool]) -> None:
    formula, dtype, across = layer
    sheets, rows, width, _, rows_a_chunk, *_ = words = program.sizes[0]
    options: Any = {"formula": formula, "scalar": scalar_of(dtype), "across": across}
    step = program.step(kernels.sweep, words, **options)
    bill = {"copied byte": sheets * rows * width * (dtype.itemsize * (formula.operands + 1))}
    cuts = [Cut(pieces(rows, rows_a_chunk)), Cut(pieces(width, CELLS_A_CHUNK)), Cut(sheets)]
    program.add(Stage("sweep", cuts, [], program.machine.cycles(bill), lambda *_: [step]))
    if formula.sums:
        add_parts(program, 1, *program.sizes[1])


@functools.lru_cache(maxsize=1024)
def _plan(
    formula: Formula, dtype: DType, shape: Order, last: bool, table: Order, pitches: Order
) -> tuple[Plan, _Rows]:
    """The kernel trusts these sizes, so a mismatch would read past an array's end."""
    if dtype not in FLOATS or not all(shape):
        raise TypeError(f"need float32 or float64 cells, not {dtype} of shape {shape}")
    if table[0] != formula.coefficients or (formula.sums and len(table) == 1):
        raise ValueError("the formula takes another number of coefficients")
    if table != (0,) and (len(shape) < 2 or table[1:] not in (shape[1:2], shape[:2])):
        raise ValueError(f"coefficients must have one value for each channel of {shape}")
    rows = _cut(formula, shape, last, prod(table[1:]) * (len(table) > 1))
    gaps = tuple(n for n, pitch in enumerate(pitches) if pitch)
    words = (*rows[:-1], *pitches, *[0] * MOST_OPERANDS)[: SWEEP.words]
    layer = formula._replace(gaps=gaps), dtype, rows.across
    sizes = words, (rows.parts, rows.sheets * rows.channels * formula.sums)
    return Plan(_write, layer, sizes, 3 + formula.operands), rows


def evaluate(
    formula: Formula,
    operands: Sequence[Array],
    table: Any = None,
    out: Array | None = None,
    host: Host = NOW,
) -> tuple[Any, Any]:
    """The formula's values, in the first operand's type and layout, and its float64 sums.

    `table` is (coefficients, channels), or (coefficients, batch, channels). Each of the sums has
    the shape of one of its lines. `out` may be one of the operands.
    """
    x = operands[0]
    shape, dtype, order = x.shape, x.dtype, order_of(x)
    if len(operands) != formula.operands or {a.shape for a in operands} != {shape}:
        raise ValueError(f"the operands' shapes differ: {[a.shape for a in operands]}")
    last = x.ndim > 2 and order[-1] == 1
    if out is not None and ((out.shape, out.dtype) != (shape, dtype) or not can_sweep(out, order)):
        raise ValueError("the result must have the first operand's shape, type and layout")
    pitches = [pitch_of(a) if last and a.dtype == dtype else 0 for a in operands]
    every = pitch_of(out) if last and out is not None else 0, *pitches
    lines = table.shape if table is not None else (0, shape[1]) if any(every) else (0,)
    plan, rows = _plan(formula, dtype, shape, last, lines, every)
    if formula.stores and out is None:
        host.may_overwrite(out := new_in(host, shape, dtype, order), operands)
    space = rows.sheets * rows.width // prod(lines[1:]) if rows.across else 1
    if not formula.coefficients:
        table = None
    elif space > 1 or table.dtype != dtype or not table.flags.c_contiguous:
        table = assign(host, host.new((*lines, space), dtype), table[..., None])
    cells = [
        a if pitch else np.ascontiguousarray(a.transpose(order), dtype)
        for a, pitch in zip(operands, pitches, strict=True)
    ]
    if not formula.sums:
        host.run(plan, out, None, table, *cells)
        return out, None
    if rows.across:
        parts = host.new((rows.parts, rows.sheets, formula.sums, rows.width), float)
    else:
        parts = host.new((rows.parts, rows.channels, formula.sums, 1), float)
    host.run(plan, out, parts, table, *cells)
    sums = parts[0].swapaxes(0, 1).reshape(formula.sums, *lines[1:], space)
    return out, sums[..., 0] if space == 1 else assign(host, host.new(sums.shape[:-1], float), sums)
