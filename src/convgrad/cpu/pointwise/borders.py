"""An array inside a border of zeros, which a convolution can read as it is, with no padding."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.pointwise.kernels import arguments_of, vectors
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Program, Stage
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.record import Record
from convgrad.jit.values import F32, Pointer

_SLAB = Record("start count pitch words")


@kernel
def _clear(arguments: Pointer, frame: Pointer) -> None:
    (array,) = arguments_of(frame, F32, 1)
    for number in loop(arguments[0]):
        slab = _SLAB.read(arguments + 8 + number * (8 * _SLAB.words))
        for i in loop(slab.count):
            run = array + (slab.start + i * slab.pitch)
            for kind, at in vectors(F32, 0, slab.words):
                (run + at * F32.size).store(kind(0))


def _write(program: Program, count: int) -> None:
    step = program.step(_clear, [count, *(word for slab in program.sizes for word in slab)])
    program.add(Stage("clear a border", [], [], 0, lambda *_: [step]))


@functools.lru_cache(maxsize=512)
def _plan(shape: tuple[int, ...], item: int, inside: tuple[tuple[int, int], ...]) -> Plan:
    slabs = []
    for axis, (first, stop) in enumerate(inside):
        count, step = prod(shape[:axis]), prod(shape[axis + 1 :]) * item
        for start, length in ((0, first), (stop, shape[axis] - stop)):
            words, pitch = length * step // F32.size, shape[axis] * step
            slabs.append(
                _SLAB.pack(start=start * step, count=count * (length > 0), pitch=pitch, words=words)
            )
    return Plan(_write, len(slabs), slabs, 1)


def bordered(
    host: Host, shape: Sequence[int], dtype: Any, margins: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """A new float array of this shape with zeros before and after it along each axis, and the
    part inside those, which is left to be written."""
    inside = tuple((low, low + n) for n, (low, _) in zip(shape, margins, strict=True))
    whole = host.new([n + sum(pair) for n, pair in zip(shape, margins, strict=True)], dtype)
    if whole.shape != tuple(shape):
        host.run(_plan(whole.shape, np.dtype(dtype).itemsize, inside), whole)
    return whole, whole[tuple(slice(*pair) for pair in inside)]
