"""Layer normalisation of the rows of a matrix, each of which is read from memory only once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.kernels import (
    CELLS_A_CHUNK,
    ROWS_A_BLOCK,
    add_wide,
    arguments_of,
    vectors,
)
from convgrad.cpu.pointwise.sweep import add_parts, supports
from convgrad.cpu.runtime.driver import FRAME, GROUP_BLOCK
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import pieces
from convgrad.cpu.runtime.tapes import NOW, Host
from convgrad.geometry import Array
from convgrad.jit import Kernel, kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import F64, Pointer, Type, Value, Variable, maximum, minimum, stack

WIDEST = 8192
"""Cells in a row. Each lane sums its share of them in the row's own type."""
_KEPT = 3
"""The forward pass keeps each row's pivot, its mean's offset from that, and its inverse spread."""

_ROWS = Record("rows width rows_a_chunk")
_FEWEST_ROWS_SUMMED, _MOST_CHUNKS_SUMMED = 64, 256


class _Chunk:
    def __init__(self, arguments: Pointer, frame: Pointer, scalar: Type) -> None:
        words = _ROWS.read(arguments)
        self.scalar = scalar
        self.width: Value = words.width
        self.number = FRAME.read(frame).index[GROUP_BLOCK]
        self.first = self.number * words.rows_a_chunk
        self.last = minimum(self.first + words.rows_a_chunk, words.rows)
        self._share = scalar(1) / words.width.to(scalar)

    def at(self, matrix: Pointer, row: Value | int, column: Value) -> Pointer:
        return matrix + (self.width * row + column) * self.scalar.size

    def means(self, count: int, terms: Callable[[Type, Value], Sequence[Value]]) -> list[Value]:
        """The means of `terms(kind, column)` over a row."""
        kinds = vector(self.scalar), self.scalar
        wide, narrow = ([Variable(kind(0)) for _ in range(count)] for kind in kinds)
        for kind, column in vectors(self.scalar, 0, self.width):
            for lanes, one, term in zip(wide, narrow, terms(kind, column), strict=True):
                lanes.add(term) if kind == kinds[0] else one.add(term.sum())
        return [(a.get().sum() + b) * self._share for a, b in zip(wide, narrow, strict=True)]

    def standardised(
        self, x: Pointer, kept: Pointer, row: Value, column: Value, kind: Type
    ) -> Value:
        pivot, offset, inverse = (kind(kept[row * _KEPT + n]) for n in range(_KEPT))
        return (self.at(x, row, column).load(kind) - pivot - offset) * inverse


@kernel
def _normalise(arguments: Pointer, frame: Pointer, *, scalar: Type, eps: float) -> None:
    chunk = _Chunk(arguments, frame, scalar)
    y, kept, x, weight, bias = arguments_of(frame, scalar, 5)

    def measure(row: Value) -> None:
        (pivot,) = chunk.means(1, lambda kind, column: [chunk.at(x, row, column).load(kind)])

        def powers(kind: Type, column: Value) -> list[Value]:
            centred = chunk.at(x, row, column).load(kind) - pivot
            return [centred, centred * centred]

        offset, square = chunk.means(2, powers)
        variance = maximum(scalar(0), square - offset * offset)  # this way round, NaN stays
        for n, value in enumerate((pivot, offset, scalar(1) / (variance + eps).root())):
            kept[row * _KEPT + n] = value

    # A row's results wait for its sums and a root, so other rows go in between.
    for top in loop(chunk.last, chunk.first, ROWS_A_BLOCK):
        end = minimum(top + ROWS_A_BLOCK, chunk.last)
        for row in loop(end, top):
            measure(row)
        for row in loop(end, top):
            for kind, column in vectors(scalar, 0, chunk.width):
                scale, shift = (chunk.at(line, 0, column).load(kind) for line in (weight, bias))
                z = chunk.standardised(x, kept, row, column, kind)
                chunk.at(y, row, column).store(z * scale + shift)


@kernel
def _differentiate(arguments: Pointer, frame: Pointer, *, scalar: Type, eps: float) -> None:
    """`dx = (w g - mean(w g) - z mean(w g z)) / std`. The sums are (chunks, 2, width)."""
    chunk = _Chunk(arguments, frame, scalar)
    dx, kept, x, weight, grad, sums = arguments_of(frame, scalar, 6)
    lines = [sums + (chunk.number * 2 + n) * chunk.width * 8 for n in range(2)]
    means = stack(scalar, 2 * ROWS_A_BLOCK)

    def cells(row: Value, kind: Type, column: Value) -> tuple[Value, Value, Value]:
        g, z = (
            chunk.at(grad, row, column).load(kind),
            chunk.standardised(x, kept, row, column, kind),
        )
        return g, g * chunk.at(weight, 0, column).load(kind), z

    def terms(row: Value, kind: Type, column: Value) -> list[Value]:
        _, weighted, z = cells(row, kind, column)
        return [weighted, weighted * z]

    for kind, column in vectors(scalar, 0, chunk.width):
        for line in lines:
            (line + column * 8).store(F64.times(kind.lanes)(0))
    for top in loop(chunk.last, chunk.first, ROWS_A_BLOCK):
        end = minimum(top + ROWS_A_BLOCK, chunk.last)
        for row in loop(end, top):
            for n, mean in enumerate(chunk.means(2, functools.partial(terms, row))):
                means[(row - top) * 2 + n] = mean
        for kind, column in vectors(scalar, 0, chunk.width):
            moment, total = Variable(kind(0)), Variable(kind(0))
            for row in loop(end, top):
                g, weighted, z = cells(row, kind, column)
                level, slope = (means[(row - top) * 2 + n] for n in range(2))
                inverse = kept[row * _KEPT + _KEPT - 1]
                chunk.at(dx, row, column).store((weighted - level - z * slope) * inverse)
                moment.add(g * z)
                total.add(g)
            for line, block in zip(lines, (moment, total), strict=True):
                add_wide(line + column * 8, block.get())


def _write(program: Program, layer: tuple[Kernel, DType, float]) -> None:
    function, dtype, eps = layer
    rows, width, rows_a_chunk = words = program.sizes[0]
    step = program.step(function, words, scalar=scalar_of(dtype), eps=eps)
    cycles = program.machine.cycles({"copied byte": rows * width * (3 * dtype.itemsize)})
    program.add(Stage("rows", [Cut(pieces(rows, rows_a_chunk))], [], cycles, lambda *_: [step]))
    if function is _differentiate:
        add_parts(program, 5, pieces(rows, rows_a_chunk), 2 * width)


@functools.lru_cache(maxsize=512)
def _plan(function: Kernel, dtype: DType, eps: float, words: tuple[int, ...], count: int) -> Plan:
    return Plan(_write, (function, dtype, eps), [words], count)


def _checked(x: Array, *pairs: tuple[Array, tuple[int, ...]]) -> None:
    """The kernels trust these sizes, so a mismatch would read past an array's end."""
    if not supports(x) or x.ndim != 2 or x.shape[1] > WIDEST:
        raise TypeError(f"need short rows of float32 or float64, not {x.dtype} of shape {x.shape}")
    for array, shape in ((x, x.shape), *pairs):
        if array.shape != shape or array.dtype != x.dtype or not array.flags.c_contiguous:
            raise ValueError(f"need contiguous {x.dtype} of shape {shape}, not {array.shape}")


def _line(given: Array | None, x: Array, value: float, host: Host) -> Array:
    return host.constant(np.full(x.shape[1], value, x.dtype)) if given is None else given


def normalise(
    x: Array, weight: Array | None, bias: Array | None, eps: float, host: Host = NOW
) -> tuple[Array, Array]:
    """The result, and what is kept for the gradients. All arrays are contiguous and of one type."""
    weight, bias, line = _line(weight, x, 1, host), _line(bias, x, 0, host), x.shape[1:]
    _checked(x, (weight, line), (bias, line))
    y, kept = host.new(x.shape, x.dtype), host.new((len(x), _KEPT), x.dtype)
    words = *x.shape, max(CELLS_A_CHUNK // 4 // x.shape[1], 1)
    host.run(_plan(_normalise, x.dtype, eps, words, 5), y, kept, x, weight, bias)
    return y, kept


def backward(
    grad: Array, x: Array, weight: Array | None, kept: Array, host: Host = NOW
) -> tuple[Any, ...]:
    """The gradients of the input, the weight and the bias."""
    weight = _line(weight, x, 1, host)
    _checked(x, (weight, x.shape[1:]), (grad, x.shape), (kept, (len(x), _KEPT)))
    rows, width = x.shape
    most = max(CELLS_A_CHUNK // width, _FEWEST_ROWS_SUMMED, rows // _MOST_CHUNKS_SUMMED)
    dx, parts = host.new(x.shape, x.dtype), host.new((pieces(rows, most), 2, width), float)
    plan = _plan(_differentiate, x.dtype, 0, (rows, width, most), 6)
    host.run(plan, dx, kept, x, weight, grad, parts)
    return dx, *(assign(host, host.new([width], x.dtype), line) for line in parts[0])
