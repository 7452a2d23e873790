"""Running a formula over arrays shaped (batch, channels, *space).

The shape alone decides the chunks, and their sums are added in order, so the bits do not depend
on the number of threads.
"""

import functools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.pointwise import kernels
from convgrad.cpu.pointwise.kernels import CELLS_A_CHUNK, SUMS, SWEEP, Formula
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import pieces
from convgrad.geometry import Array
from convgrad.jit import Kernel

_SHORTEST_ROW = 16  # with less space than this in a channel, vectors run across the channels
_FEWEST_ROWS_ACROSS = 16  # so that the chunks' column sums are much smaller than the array
_NATIVE = (np.dtype(np.float32), np.dtype(np.float64))


class _Rows(NamedTuple):
    """The words of a `SWEEP`, and whether rows run across the channels."""

    rows: int
    width: int
    channels: int
    rows_a_chunk: int
    across: bool


def supports(x: object) -> bool:
    """Whether `x` is a NumPy array of float32 or float64 that has at least one cell."""
    return isinstance(x, np.ndarray) and x.dtype in _NATIVE and x.size > 0


def _cut(x: Array, formula: Formula) -> _Rows:
    if not formula.coefficients:
        return _Rows(1, x.size, 1, 1, across=False)
    batch, channels, space = len(x), x.shape[1], prod(x.shape[2:])
    if space >= _SHORTEST_ROW:
        return _Rows(batch * channels, space, channels, max(CELLS_A_CHUNK // space, 1), False)
    width = channels * space
    return _Rows(batch, width, width, max(CELLS_A_CHUNK // width, _FEWEST_ROWS_ACROSS), True)


def _write(program: Program, layer: tuple[Kernel, Formula, DType, bool]) -> None:
    kernel, formula, dtype, across = layer
    rows, width, _, rows_a_chunk = words = program.sizes[0]
    step = program.step(kernel, words, formula=formula, scalar=scalar_of(dtype), across=across)
    bill = {"copied byte": rows * width * (dtype.itemsize * (formula.operands + 1))}
    cuts = [Cut(pieces(rows, rows_a_chunk)), Cut(pieces(width, CELLS_A_CHUNK))]
    program.add(Stage("sweep", cuts, [], program.machine.cycles(bill), lambda *_: [step]))


@functools.lru_cache(maxsize=512)
def _plan(kernel: Kernel, formula: Formula, dtype: DType, rows: _Rows) -> Plan:
    layer = kernel, formula, dtype, rows.across
    return Plan(_write, layer, [rows[: SWEEP.words]], 2 + formula.operands)


def _check(formula: Formula, operands: Sequence[Array], table: Sequence[Array]) -> None:
    """The kernels trust these sizes, so a mismatch would read past an array's end."""
    x = operands[0]
    if not supports(x):
        raise TypeError(f"need float32 or float64 cells, not {x.dtype} of shape {x.shape}")
    if (len(operands), len(table)) != (formula.operands, formula.coefficients):
        raise ValueError("the formula takes another number of operands or coefficients")
    if any(operand.shape != x.shape for operand in operands):
        raise ValueError(f"the operands' shapes differ: {[a.shape for a in operands]}")
    if table and (x.ndim < 2 or any(line.shape != x.shape[1:2] for line in table)):
        raise ValueError(f"coefficients must have one value for each channel of {x.shape}")


def _run(
    kernel: Kernel,
    formula: Formula,
    rows: _Rows,
    operands: Sequence[Array],
    table: Sequence[Array],
    out: Array,
) -> None:
    x = operands[0]
    coefficients = None
    if table:
        coefficients = empty((len(table), x.shape[1], rows.channels // x.shape[1]), x.dtype)
        coefficients.T[...] = np.array(table).T
    cells = [np.ascontiguousarray(a, x.dtype) for a in operands]
    _plan(kernel, formula, x.dtype, rows).run(out, coefficients, *cells)


def evaluate(formula: Formula, operands: Sequence[Array], table: Sequence[Array] = ()) -> Array:
    """The formula's value at every cell, in the first operand's type."""
    _check(formula, operands, table)
    x = operands[0]
    out = empty(x.shape, x.dtype)
    _run(kernels.store, formula, _cut(x, formula), operands, table, out)
    return out


def channel_sums(formula: Formula, operands: Sequence[Array], table: Sequence[Array]) -> Array:
    """The formula's sums over each channel, as float64 of shape (SUMS, channels)."""
    _check(formula, operands, table)
    rows, (batch, channels) = _cut(operands[0], formula), operands[0].shape[:2]
    if rows.across:
        chunks = pieces(batch, rows.rows_a_chunk)
        parts = empty((chunks, SUMS, channels, rows.width // channels), _NATIVE[1])
        parts.fill(0)
    else:
        parts = empty((pieces(rows.width, CELLS_A_CHUNK) * batch, channels, SUMS), _NATIVE[1])
    _run(kernels.total, formula, rows, operands, table, parts)
    sums: Array = parts.sum((0, 3)) if rows.across else parts.sum(0).T
    return sums
