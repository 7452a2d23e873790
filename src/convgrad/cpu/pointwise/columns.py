"""Scalar programs for the little that is worked out once for each channel.

NumPy would do, but between two passes over a large array the interpreter has left the caches, and
each of its calls then takes as long as all of this arithmetic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from convgrad.cpu.parts.problem import scalar_of
from convgrad.cpu.pointwise.kernels import arguments_of
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Program, Stage
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.values import F64, Number, Pointer, Type, Value, Variable

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))

Index = Value | int | tuple[Value | int, ...]
Body = Callable[..., None]
"""Emits the code. It takes the `Cells` of each array or None, and then the numbers."""


class Cells:
    """An array inside a kernel. Its cells are read as float64, and rounded when written."""

    def __init__(self, start: Pointer, scalar: Type, words: Sequence[Value]) -> None:
        self._start, self.scalar = start, scalar
        self.shape, self._strides = words[: len(words) // 2], words[len(words) // 2 :]

    def _at(self, index: Index) -> Pointer:
        pairs = zip(self._strides, index if isinstance(index, tuple) else [index], strict=True)
        return functools.reduce(Pointer.__add__, (step * i for step, i in pairs), self._start)

    def __getitem__(self, index: Index) -> Value:
        return self._at(index).load(self.scalar).to(F64)

    def __setitem__(self, index: Index, value: Number) -> None:
        self._at(index).store(F64(value).to(self.scalar))


def indices(shape: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
    if not shape:
        yield ()
        return
    for first in loop(shape[0]):
        yield from ((first, *rest) for rest in indices(shape[1:]))


@kernel
def _columns(arguments: Pointer, frame: Pointer, *, body: Body, forms: Any, numbers: Any) -> None:
    words, given = (arguments[n] for n in range(1 << 10)), []
    for start, form in zip(arguments_of(frame, F64, len(forms)), forms, strict=True):
        given.append(form and Cells(start, form[0], [next(words) for _ in range(2 * form[1])]))
    body(*given, *(next(words).view(F64) if is_float else next(words) for is_float in numbers))


def _write(program: Program, layer: tuple[Body, Any, Any]) -> None:
    step = program.step(_columns, program.sizes[0], body=layer[0], forms=layer[1], numbers=layer[2])
    program.add(Stage("columns", [], [], 0, lambda *_: [step]))


@functools.lru_cache(maxsize=2048)
def _plan(body: Body, axes: str, forms: tuple[Any, ...], numbers: tuple[Any, ...]) -> Plan:
    sizes: dict[str, int] = {str(n): n for n in range(10)}
    words: list[int] = []
    for letters, form in zip(axes.split(" "), forms, strict=True):
        if not form:
            continue
        dtype, shape, strides = form
        if dtype not in FLOATS:
            raise TypeError(f"need float32 or float64 cells, not {dtype}")
        if len(letters) != len(shape) or shape != tuple(map(sizes.setdefault, letters, shape)):
            raise ValueError(f"the shapes {[f and f[1] for f in forms]} do not fit {axes!r}")
        words += [*shape, *strides]
    words += [int(np.float64(n).view(np.int64)) if is_float else n for is_float, n in numbers]
    kinds = tuple(form and (scalar_of(form[0]), len(form[1])) for form in forms)
    return Plan(_write, (body, kinds, tuple(each for each, _ in numbers)), [words], len(forms))


def compute(host: Host, body: Body, axes: str, arrays: Sequence[Any], *numbers: float) -> None:
    """`axes` has a word for each array, in which a letter names a size and a digit gives one."""
    forms = tuple([None if a is None else (a.dtype, a.shape, a.strides) for a in arrays])
    typed = tuple([(isinstance(number, float), number) for number in numbers])
    host.run(_plan(body, axes, forms, typed), *arrays)


def _assign(target: Cells, source: Cells, factor: Value) -> None:
    for index in indices(target.shape):
        total = Variable(F64(-0.0))
        for rest in indices(source.shape[len(index) :]):
            total.add(source[(*index, *rest)])
        target[index] = total * factor


def assign(host: Host, target: Array, source: Array | float, factor: float = 1.0) -> Array:
    """Fill `target` with `source`, which is broadcast, or else summed over its further axes."""
    if not isinstance(source, np.ndarray):
        source = host.constant(np.array(source, np.float64))
    if source.ndim <= target.ndim:
        source = np.broadcast_to(source, target.shape)
    axes = f"{'abcdef'[: target.ndim]} {'abcdef'[: source.ndim]}"
    compute(host, _assign, axes, [target, source], float(factor))
    return target
