"""Running a formula over arrays shaped (batch, channels, *space).

The shape alone decides the chunks, and their sums are added in order, so the bits do not depend
on the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu import costs, tiles
from convgrad.cpu.parts.problem import Array
from convgrad.cpu.pointwise import kernels
from convgrad.cpu.pointwise.kernels import SUMS, SWEEP, Formula
from convgrad.cpu.runtime.memory import empty
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.jit import Kernel
from convgrad.jit.pool import ARRAYS

_CELLS_A_CHUNK = 1 << 15
_SHORTEST_ROW = 16  # with less space than this in a channel, vectors run across the channels
_FEWEST_ROWS_ACROSS = 16  # so that the chunks' column sums are much smaller than the array
_NATIVE = (np.dtype(np.float32), np.dtype(np.float64))


class _Rows(NamedTuple):
    size: int
    width: int
    channels: int
    rows_a_chunk: int
    across: bool

    @property
    def chunks(self) -> int:
        return -(-self.size // (self.width * self.rows_a_chunk))


def supports(x: object) -> bool:
    """Whether `x` is a NumPy array of float32 or float64 that has at least one cell."""
    return isinstance(x, np.ndarray) and x.dtype in _NATIVE and x.size > 0


def _cut(x: Array, formula: Formula) -> _Rows:
    if not formula.coefficients:
        return _Rows(x.size, _CELLS_A_CHUNK, 1, 1, across=False)
    channels, space = x.shape[1], prod(x.shape[2:])
    if space >= _SHORTEST_ROW:
        return _Rows(x.size, space, channels, max(_CELLS_A_CHUNK // space, 1), across=False)
    width = channels * space
    return _Rows(x.size, width, width, max(_CELLS_A_CHUNK // width, _FEWEST_ROWS_ACROSS), True)


@functools.lru_cache(maxsize=512)
def _program(kernel: Kernel, formula: Formula, dtype: np.dtype[Any], rows: _Rows) -> Program:
    program = Program(dtype, dry=False)
    fields = rows._asdict()
    across = fields.pop("across")
    address = program.link(kernel, formula=formula, scalar=tiles.scalar_of(dtype), across=across)
    op = program.op(address, SWEEP.pack(**fields))
    seconds = rows.size * dtype.itemsize * (formula.operands + 1) * costs.MEMORY * costs.CYCLE
    program.add(Stage([Cut(rows.chunks)], [], seconds, lambda blocks, box: [op]))
    return program.finish()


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
    coefficients = np.array(table, x.dtype)
    if rows.across:
        coefficients = coefficients.repeat(rows.width // x.shape[1], axis=1)
    arrays = [out, coefficients, *(np.ascontiguousarray(a, x.dtype) for a in operands)]
    _program(kernel, formula, x.dtype, rows)(*arrays, *[out] * (ARRAYS - len(arrays)))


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
        parts = np.zeros((rows.chunks, SUMS, channels, rows.width // channels))
    else:
        parts = empty((batch, channels, SUMS), np.dtype(np.float64))
    _run(kernels.total, formula, rows, operands, table, parts)
    sums: Array = parts.sum((0, 3)) if rows.across else parts.sum(0).T
    return sums
