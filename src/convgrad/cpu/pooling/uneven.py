"""Adaptive pooling whose windows differ in length, on float arrays of (batch, channels, *space).

Along an axis of n cells, window i of m runs from floor(i * n / m) to ceil((i + 1) * n / m).
"""

import functools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.driver import GROUP_BLOCK, REF_WORDS, resolve
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Spans, Stage, Step, argument
from convgrad.cpu.runtime.sizes import pieces, real
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import (
    F64,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
)

Job = Literal["means", "shares", "places"]
_RANK, _CHUNK_CELLS, _LONGEST = 3, 1 << 15, 1 << 31

UNEVEN = Record(f"cells:{REF_WORDS} pooled:{REF_WORDS} planes sizes:{_RANK} counts:{_RANK}")


class _Window(NamedTuple):
    starts: list[Value]
    stops: list[Value]
    sizes: list[Value]

    def rows(self, plane: Value) -> Iterator[Value]:
        """The number in the array of each row's first cell."""
        for deep in loop(self.stops[0], self.starts[0]):
            for row in loop(self.stops[1], self.starts[1]):
                yield ((plane * self.sizes[0] + deep) * self.sizes[1] + row) * self.sizes[2]

    def vectors(self, lanes: int) -> Iterator[tuple[Value, Value]]:
        """Where each starts in a row, and its lanes that count. None leaves the row."""
        for first in loop(self.stops[2], self.starts[2], lanes):
            start = minimum(first, self.sizes[2] - lanes)
            bits = ((I64(1) << minimum(self.stops[2] - first, lanes)) - 1) << (first - start)
            yield start, bits.as_lanes(lanes)

    @property
    def area(self) -> Value:
        lengths = (stop - start for start, stop in zip(self.starts, self.stops, strict=True))
        return functools.reduce(Value.__mul__, lengths).to(F64)


def _windows(args: Fields, starts: list[Value], stops: list[Value]) -> Iterator[_Window]:
    if (a := len(starts)) == _RANK:
        yield _Window(starts, stops, [args.sizes[a] for a in range(_RANK)])
        return
    size, count, start = args.sizes[a], args.counts[a], Variable(0)
    for i in loop(count):
        edge = (i + 1) * size // count
        stop = edge + select(edge * count < (i + 1) * size, 1, 0)
        yield from _windows(args, [*starts, start.get()], [*stops, stop])
        start.set(edge)


def _place(window: _Window, plane: Value, cells: Pointer, full: Type) -> Value:
    """The first cell in the plane that is NaN, or else the first of the largest."""
    whole, most = Type(False, full.bits), 2 ** (full.bits - 1) - 1
    ints, first = (
        whole.times(full.lanes),
        plane * window.sizes[0] * window.sizes[1] * window.sizes[2],
    )
    lane = concatenate([whole(k) for k in range(full.lanes)])
    top, place = Variable(whole(-most)), Variable(whole(0))
    for start, counts in window.vectors(full.lanes):
        tops, rows = Variable(ints(-most)), Variable(ints(0))
        for row in window.rows(plane):
            value = (cells + (row + start) * whole.size).load(full)
            size = abs(value).view(whole)  # integers in the same order, with NaN on top
            keys = select(value.differs(value), most, select(value < 0, 0 - size, size))
            rows.set(select(keys > tops, ints((row - first).to(whole)), rows))
            tops.set(maximum(keys, tops))
        own = select(counts, tops, -most).folded(maximum)
        places = select(counts & tops.equals(ints(own)), rows + lane, most)
        at = places.folded(minimum) + start.to(whole)
        place.set(select((own > top) | (own.equals(top) & (at < place)), at, place))
        top.set(maximum(own, top))
    return place.to(I64)


@kernel
def uneven(arguments: Pointer, frame: Pointer, *, full: Type, job: Job) -> None:
    args, scalar, number = UNEVEN.read(arguments), full.times(1), Variable(0)
    cells = resolve(args.cells, frame)
    pooled = Pointer(resolve(args.pooled, frame).name, I64 if job == "places" else scalar)
    area = args.sizes[0] * args.sizes[1] * args.sizes[2]
    for plane in loop(args.planes):
        for at in loop(area, step=full.lanes) if job == "shares" else ():
            (cells + (plane * area + minimum(at, area - full.lanes)) * scalar.size).store(full(0))
        for window in _windows(args, [], []):
            if job == "places":
                pooled[number] = _place(window, plane, cells, full)
            total = Variable(F64.times(full.lanes)(0))
            if job == "shares":
                share = full((pooled[number].to(F64) / window.area).to(scalar))
            for start, counts in window.vectors(full.lanes) if job != "places" else ():
                for row in window.rows(plane):
                    cell = cells + (row + start) * scalar.size
                    if job == "shares":
                        cell.store(cell.load(full) + select(counts, share, 0))
                    else:
                        total.add(select(counts, cell.load(full), 0).to(F64))
            if job == "means":
                pooled[number] = (total.sum() / window.area).to(scalar)
            number.add(1)


def _write(program: Program, layer: tuple[Job, DType]) -> None:
    (job, dtype), ((planes,), sizes, counts) = layer, program.sizes
    lanes = program.machine.lanes(dtype)
    full = scalar_of(dtype).times(lanes if sizes[-1] >= lanes else 1)
    cut, item = Cut(planes, pieces(_CHUNK_CELLS, prod(sizes))), dtype.itemsize
    steps = prod(sizes) * item, prod(counts) * (8 if job == "places" else item)
    cells, pooled = (argument(k).stepping(GROUP_BLOCK, cut.size * steps[k]) for k in (0, 1))

    def body(blocks: Spans, box: Spans) -> list[Step]:
        refs = {"cells": cells.words, "pooled": pooled.words}
        words = UNEVEN.pack(**refs, planes=blocks[0].size, sizes=sizes, counts=counts)
        return [program.step(uneven, words, full=full, job=job)]

    bill = {"window tap": real(planes) * (prod(sizes) / 2 + 40.0 * prod(counts))}
    program.add(Stage("pool unevenly", [cut], [], program.machine.cycles(bill), body))


def supports(x: Any, counts: Sequence[int]) -> bool:
    is_float = type(x) is np.ndarray and x.dtype in (np.float32, np.float64)
    return is_float and x.size > 0 and max(prod(x.shape[2:]), *counts) < _LONGEST


@functools.lru_cache(maxsize=256)
def _plan(job: Job, dtype: DType, shape: tuple[int, ...], counts: tuple[int, ...]) -> Plan:
    ones = (1,) * (_RANK - len(counts))
    return Plan(_write, (job, dtype), [[prod(shape[:2])], ones + shape[2:], ones + counts], 2)


def _pool(job: Job, x: Array, counts: tuple[int, ...]) -> Array:
    out = hosts.empty((*x.shape[:2], *counts), np.dtype(np.int64) if job == "places" else x.dtype)
    _plan(job, x.dtype, x.shape, counts).run(np.ascontiguousarray(x), out)
    return out


def means(x: Array, counts: tuple[int, ...]) -> Array:
    return _pool("means", x, counts)


def places(x: Array, counts: tuple[int, ...]) -> Array:
    """Where each window's maximum is in its flattened plane."""
    return _pool("places", x, counts)


def shares(grad: Array, sizes: tuple[int, ...]) -> Array:
    """The gradient of `means`, for planes of these sizes."""
    out = hosts.empty((*grad.shape[:2], *sizes), grad.dtype)
    _plan("shares", grad.dtype, out.shape, grad.shape[2:]).run(out, np.ascontiguousarray(grad))
    return out
