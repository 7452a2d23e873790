"""The transform of 2n real cells into n complex bins and back, for any n that is a power of two.

The cells are a polynomial modulo z^2n + 1. Taking its upper half as the imaginary part makes it one
modulo z^n - i, which is node 1 of a tree. A butterfly splits node k, modulo z^2m - r^2, into nodes
2k and 2k + 1, modulo z^m - r and z^m + r. The leaves are the bins, whose order no product minds.

A spectrum is a run of pairs: a vector of real parts, and then one of imaginary parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from convgrad.cpu.parts.problem import DType, scalar_of
from convgrad.cpu.runtime.memory import Block
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.runtime.sizes import Size
from convgrad.geometry import Array
from convgrad.jit import kernel
from convgrad.jit.control import loop, when
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import Pointer, Type, Value, select, transpose

_TREE = Record("half roots* lane_roots* sweeps* count")
_SWEEP = Record("levels first node nodes leg")
"""So many `levels` below `nodes` nodes that start at pair `first`; at the last of those a node has
`leg` pairs. No levels stands for all that lie within a vector."""

_NEAR_BYTES = 16 << 10  # a node of this size stays in the nearest cache


class Pair(NamedTuple):
    real: Value
    imag: Value

    @classmethod
    def load(cls, at: Pointer, kind: Type, gap: Value | None = None) -> Pair:
        return cls(at.load(kind), (at + (kind.size if gap is None else gap)).load(kind))

    def store(self, at: Pointer, gap: Value | None = None) -> None:
        at.store(self.real)
        (at + (self.real.type.size if gap is None else gap)).store(self.imag)

    def plus(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)


def _split(a: Pair, b: Pair, root: Pair, odd: bool) -> tuple[Pair, Pair]:
    """An odd node's root is i times that of the node before it."""
    x, y = b.real * root.real - b.imag * root.imag, b.real * root.imag + b.imag * root.real
    if odd:
        return Pair(a.real - y, a.imag + x), Pair(a.real + y, a.imag - x)
    return Pair(a.real + x, a.imag + y), Pair(a.real - x, a.imag - y)


def _join(a: Pair, b: Pair, root: Pair, odd: bool) -> tuple[Pair, Pair]:
    """Twice what `_split` was given."""
    x, y = (a.imag - b.imag, b.real - a.real) if odd else (a.real - b.real, a.imag - b.imag)
    return a.plus(b), Pair(x * root.real + y * root.imag, y * root.real - x * root.imag)


def _network(
    pairs: list[Pair], root: Callable[[int], Pair], inverse: bool, node: int = 1
) -> list[Pair]:
    """All the levels of a subtree, depth first to spare registers. Its top is node 1."""
    if len(pairs) == 1:
        return pairs
    half, odd = len(pairs) // 2, node > 1 and node % 2 == 1

    def below(pairs: list[Pair]) -> list[Pair]:
        low = _network(pairs[:half], root, inverse, 2 * node)
        return low + _network(pairs[half:], root, inverse, 2 * node + 1)

    pairs, butterfly = (below(pairs), _join) if inverse else (list(pairs), _split)
    factor = root(node - odd)
    for j in range(half):
        pairs[j], pairs[j + half] = butterfly(pairs[j], pairs[j + half], factor, odd)
    return pairs if inverse else below(pairs)


def _descendant(top: Size, node: int) -> Size:
    """The number of a subtree's node in the whole tree."""
    width = 1 << node.bit_length() - 1
    return top * width + (node - width)


def _within_vectors(at: Pointer, roots: Pointer, full: Type, inverse: bool) -> None:
    """The last levels of as many nodes as there are lanes, with a node in each lane."""
    size = 2 * full.size

    def turned(pairs: list[Pair]) -> list[Pair]:
        return list(map(Pair, *(transpose(list(part)) for part in zip(*pairs, strict=True))))

    def root(node: int) -> Pair:
        return Pair.load(roots + node // 2 * size, full)

    pairs = [Pair.load(at + j * size, full) for j in range(full.lanes)]
    pairs = turned(_network(pairs, root, True)) if inverse else _network(turned(pairs), root, False)
    for j, pair in enumerate(pairs):
        pair.store(at + j * size)


@kernel
def transform(
    cells: Pointer, spectrum: Pointer, words: Pointer, *, scalar: Type, inverse: bool
) -> None:
    """The `inverse` gives n times the cells, and destroys the spectrum."""
    tree, full = _TREE.read(words), vector(scalar)
    size = 2 * full.size

    def across(levels: int, start: Pointer, node: Value, leg: Value) -> None:
        # The top of the tree has the cells on one side. Everything else is done in place.
        top = node.equals(1)
        outer = Pointer.at(select(top, cells.address, start.address))
        sides = [(outer, select(top, full.size, size), select(top, tree.half, full.size))]
        sides.insert(0 if inverse else 1, (start, size, None))  # type: ignore[arg-type]
        (source, source_step, source_gap), (to, step, gap) = sides
        roots = {}
        for n in (1, *range(2, 1 << levels, 2)):
            root = Pair.load(tree.roots + _descendant(node, n) * (2 * scalar.size), scalar)
            roots[n] = Pair(full(root.real), full(root.imag))
        for i in loop(leg):
            read, write = source + i * source_step, to + i * step
            pairs = [
                Pair.load(read + leg * source_step * j, full, source_gap)
                for j in range(1 << levels)
            ]
            for j, pair in enumerate(_network(pairs, roots.__getitem__, inverse)):
                pair.store(write + leg * step * j, gap)

    for number in loop(tree.count):
        number = tree.count - 1 - number if inverse else number
        sweep = _SWEEP.read(tree.sweeps + number * (8 * _SWEEP.words))
        first, leg = sweep.first, sweep.leg
        with when(sweep.levels.equals(0)):
            for at in loop(first + sweep.nodes, start=first, step=full.lanes):
                roots = tree.lane_roots + at * full.size
                _within_vectors(spectrum + at * size, roots, full, inverse)
        for levels in (2, 3):
            with when(sweep.levels.equals(levels)):
                for n in loop(sweep.nodes):
                    start = spectrum + (first + (n * leg << levels)) * size
                    across(levels, start, sweep.node + n, leg)


def _sweeps(
    first: int, node: int, nodes: int, pairs: int, lanes: int, near: int
) -> Iterator[list[int]]:
    """For nodes of so many pairs each. Large ones are finished one after the other."""
    if pairs == 1:
        yield _SWEEP.pack(first=first, nodes=nodes)
    elif nodes > 1 and pairs >= max(near // 4, lanes):
        for n in range(nodes):
            yield from _sweeps(first + n * pairs, node + n, 1, pairs, lanes, near)
    else:
        levels = 2 if pairs in (4, 16) else 3
        yield _SWEEP.pack(levels=levels, first=first, node=node, nodes=nodes, leg=pairs >> levels)
        yield from _sweeps(first, node << levels, nodes << levels, pairs >> levels, lanes, near)


@functools.lru_cache(maxsize=32)
def _tables(bins: int, dtype: DType, lanes: int) -> list[Array]:
    """The roots of the nodes above the vectors, those of the nodes within, and the sweeps."""
    levels = [np.array([0.25])]  # angles in half turns, which are exact
    while len(levels[-1]) < bins // 2:
        levels.append(np.add.outer(levels[-1] / 2, [0, 0.5]).ravel())
    angles, pairs = np.pi * np.concatenate([[0], *levels]), bins // lanes
    tops = np.arange(pairs, 2 * pairs).reshape(-1, lanes)
    within = np.stack([_descendant(tops, n) for n in (1, *range(2, lanes, 2))], axis=1)
    tables = []
    for chosen in (angles[:pairs, None], angles[within]):
        roots = np.stack([np.cos(chosen), np.sin(chosen)], axis=-2).ravel()
        aligned = Block(roots.size * dtype.itemsize).bytes.view(dtype)
        aligned[:] = roots
        tables.append(aligned.view(np.int64))
    near = _NEAR_BYTES // (2 * lanes * dtype.itemsize)
    return [*tables, np.array(list(_sweeps(0, 1, 1, pairs, lanes, near)), np.int64)]


def fewest_cells(lanes: int) -> int:
    return 2 * lanes * max(lanes, 4)


def link(program: Program, cells: int, dtype: DType, inverse: bool) -> tuple[int, Size]:
    """The addresses of `transform` and of its last argument."""
    tables = _tables(cells // 2, dtype, program.machine.lanes(dtype))
    roots, lane_roots, sweeps = (program.constant(table).address for table in tables)
    half, count = cells // 2 * dtype.itemsize, len(tables[2])
    words = _TREE.pack(half=half, roots=roots, lane_roots=lane_roots, sweeps=sweeps, count=count)
    return program.link(transform, scalar=scalar_of(dtype), inverse=inverse), program.record(words)
