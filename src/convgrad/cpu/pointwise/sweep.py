"""Running a formula over arrays shaped (batch, channels, *space), with channels first or last.

The shape and the layout alone decide the chunks, and their sums are added in order, so the bits do
not depend on the number of threads.
"""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.pointwise import kernels
from convgrad.cpu.pointwise.kernels import CELLS_A_CHUNK, SWEEP, Formula
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import pieces
from convgrad.geometry import Array

Order = tuple[int, ...]
"""An array's axes, from the slowest in memory to the fastest."""

_SHORTEST_ROW = 16  # with less space than this in a channel, vectors run across the channels
# So that the chunks' column sums are much smaller than the array:
_FEWEST_ROWS_SUMMED, _MOST_CHUNKS_SUMMED = 64, 256
_NATIVE = (np.dtype(np.float32), np.dtype(np.float64))


class _Rows(NamedTuple):
    """The words of a `SWEEP`, and whether rows run across the channels."""

    sheets: int
    rows: int
    width: int
    channels: int
    rows_a_chunk: int
    across: bool


def supports(x: object) -> bool:
    """Whether `x` is a NumPy array of float32 or float64 that has at least one cell."""
    return isinstance(x, np.ndarray) and x.dtype in _NATIVE and x.size > 0


@functools.cache
def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def order_of(x: Array) -> Order:
    """The layout in which `x` is swept: channels last if it is so already, and else first."""
    if x.ndim > 2 and x.strides[1] == x.itemsize and not x.flags.c_contiguous:
        return channels_last(x.ndim)
    return tuple(range(x.ndim))


@functools.cache
def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def empty_in(shape: Sequence[int], dtype: DType, order: Order) -> Array:
    return empty(tuple([shape[axis] for axis in order]), dtype).transpose(inverse(order))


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
    return _Rows(sheets, rows, width, width, most, True)


def _write(program: Program, layer: tuple[Formula, DType, bool]) -> None:
    formula, dtype, across = layer
    sheets, rows, width, _, rows_a_chunk = words = program.sizes[0]
    options: Any = {"formula": formula, "scalar": scalar_of(dtype), "across": across}
    step = program.step(kernels.sweep, words, **options)
    bill = {"copied byte": sheets * rows * width * (dtype.itemsize * (formula.operands + 1))}
    cuts = [Cut(pieces(rows, rows_a_chunk)), Cut(pieces(width, CELLS_A_CHUNK)), Cut(sheets)]
    program.add(Stage("sweep", cuts, [], program.machine.cycles(bill), lambda *_: [step]))


@functools.lru_cache(maxsize=1024)
def _plan(
    formula: Formula, dtype: DType, shape: tuple[int, ...], last: bool, table: tuple[int, ...]
) -> tuple[Plan, _Rows]:
    """The kernel trusts these sizes, so a mismatch would read past an array's end."""
    if dtype not in _NATIVE or not all(shape):
        raise TypeError(f"need float32 or float64 cells, not {dtype} of shape {shape}")
    if table[0] != formula.coefficients or (formula.sums and len(table) == 1):
        raise ValueError("the formula takes another number of coefficients")
    if table != (0,) and (len(shape) < 2 or table[1:] not in (shape[1:2], shape[:2])):
        raise ValueError(f"coefficients must have one value for each channel of {shape}")
    rows = _cut(formula, shape, last, prod(table[1:]) * (len(table) > 1))
    layer = formula, dtype, rows.across
    return Plan(_write, layer, [rows[: SWEEP.words]], 3 + formula.operands), rows


def evaluate(
    formula: Formula, operands: Sequence[Array], table: Any = None, out: Array | None = None
) -> tuple[Any, Any]:
    """The formula's values, in the first operand's type and layout, and its float64 sums.

    `table` is (coefficients, channels), or (coefficients, batch, channels). Each of the sums has
    the shape of one of its lines. `out` may be one of the operands.
    """
    x = operands[0]
    shape, dtype, order = x.shape, x.dtype, order_of(x)
    if len(operands) != formula.operands or {a.shape for a in operands} != {shape}:
        raise ValueError(f"the operands' shapes differ: {[a.shape for a in operands]}")
    table = None if table is None else np.ascontiguousarray(table, dtype)
    lines, last = (0,) if table is None else table.shape, x.ndim > 2 and order[-1] == 1
    plan, rows = _plan(formula, dtype, shape, last, lines)
    if formula.stores and out is None:
        out = empty_in(shape, dtype, order)
    elif out is not None and (
        (out.shape, out.dtype) != (shape, dtype) or not out.transpose(order).flags.c_contiguous
    ):
        raise ValueError("the result must have the first operand's shape, type and layout")
    if rows.across and (space := rows.sheets * rows.width // prod(lines[1:])) > 1:
        table = table.repeat(space, -1)
    cells = [np.ascontiguousarray(a.transpose(order), dtype) for a in operands]
    if not formula.sums:
        plan.run(out, None, table, *cells)
        return out, None
    if rows.across:
        form = pieces(rows.rows, rows.rows_a_chunk), rows.sheets, formula.sums, -1, space
        parts = empty((prod(form[:3]) * rows.width,), _NATIVE[1]).reshape(form)
    else:
        count = pieces(rows.width, CELLS_A_CHUNK) * rows.rows // rows.channels
        parts = empty((count, rows.channels, formula.sums), _NATIVE[1])
    plan.run(out, parts, table, *cells)
    sums = np.add.reduce(parts, (0, 4) if rows.across else 0).swapaxes(0, 1)
    return out, sums.reshape(formula.sums, *lines[1:])
