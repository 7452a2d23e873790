"""The three passes on real operands, each by the cheaper route.

Data is (batch, channel, *space) and weights are (out, in, *kernel), as views of arrays in the
convolution's layouts. Entries and results are float32 or float64, and no shape is empty.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from math import prod
from typing import Protocol, TypeAlias

import numpy as np

from convgrad.cpu.conv import calls
from convgrad.cpu.conv.report import contiguous
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Estimate
from convgrad.cpu.sparse import tiles
from convgrad.cpu.sparse.entries import Entries
from convgrad.cpu.sparse.scheme import Scheme, scheme_for
from convgrad.geometry import Array, Convolution, Kind, Op

Data: TypeAlias = Array | Entries


class DensePasses(Protocol):
    """The passes on dense tiles, with arrays in the same order of axes."""

    @property
    def algorithm(self) -> str: ...

    def forward(
        self, conv: Convolution, x: Array, weight: Array, bias: Array, out: Array
    ) -> None: ...

    def transposed(self, conv: Convolution, grad: Array, weight: Array, out: Array) -> None: ...

    def grad_weight(self, conv: Convolution, grad: Array, x: Array, each: bool) -> Array:
        """Gradients along a first axis: one for each example, or just their sum."""


def is_empty(conv: Convolution) -> bool:
    """Whether there is not one product to take."""
    return 0 in (*conv.input_shape, *conv.weight_shape, *conv.output_shape)


@functools.lru_cache(maxsize=256)
def _dense_cycles(scheme: Scheme, algorithm: str, _machine: object) -> int:
    kind = Kind.CONV if scheme.from_input else Kind.GRAD_INPUT
    op = Op(Kind.GRAD_WEIGHT if scheme.correlate else kind, scheme.conv, algorithm)
    roles = op.kind.roles + op.kind.results
    arrays = [None if r == "bias" else contiguous(op.shape_of(r), scheme.dtype) for r in roles]
    return Estimate(calls.write, *calls.describe(op, arrays)).cycles


def by_entries(scheme: Scheme, algorithm: str, *sparse: Entries) -> bool:
    """Whether to multiply the first operand entry by entry. Only shapes and counts decide."""
    if algorithm not in ("auto", "direct"):
        return False
    machine, counts = hosts.current.get().machine, [len(entries) for entries in sparse]
    size = sum(prod(entries.shape) * entries.dtype.itemsize for entries in sparse)
    writing: float = machine.cycles({"cleared byte": size, "written entry": sum(counts)})
    dense = _dense_cycles(scheme, algorithm, (machine.target, machine.caches))
    return scheme.cycles(*counts) < dense + writing


def apply(
    conv: Convolution,
    dense: DensePasses,
    forward: bool,
    entries: Entries,
    weight: Array,
    bias: Array,
    out: Array,
) -> None:
    """Write the forward pass of `entries`, or its transpose, plus a contiguous `bias`."""
    scheme = scheme_for(conv, out.dtype, forward, False)
    if by_entries(scheme, dense.algorithm, entries):
        scheme.run(entries, out, range(conv.batch), weight[None], bias)
        return
    pieces = list(tiles.cut(conv, range(conv.batch), tiles.example_bytes(entries)))
    if len(pieces) > 1:
        entries.check()  # before anything is written
    if forward:
        for tile in pieces:
            dense.forward(tile.conv, tile.input(entries), weight, bias, tile.output(out))
        return
    if pieces[0].cells is not None:
        out.fill(0)
    for tile in pieces:
        if tile.cells is None:
            dense.transposed(tile.conv, tile.output(entries), weight, tile.input(out))
        else:
            part = empty(tile.conv.input_shape, out.dtype).transpose(conv.data_axes)
            dense.transposed(tile.conv, tile.output(entries), weight, part)
            tile.add_to_input(out, part)
    if bias.any():
        np.moveaxis(out, 1, -1)[...] += bias


def by_example(weights: Array, conv: Convolution) -> Array:
    """A stack of weights in their declared layout, as (number, out, in, *kernel)."""
    return weights.transpose(0, *(1 + axis for axis in conv.weight_axes))


class _Correlation:
    """The weight gradient of any run of examples."""

    def __init__(
        self, conv: Convolution, dense: DensePasses, grad: Data, x: Data, each: bool
    ) -> None:
        self.conv, self.dense, self.grad, self.x, self.each = conv, dense, grad, x, each
        sparse = [a for a in (x, grad) if isinstance(a, Entries)]
        self.dtype = sparse[0].dtype
        orders = [sparse, sparse[::-1]]
        offers = [(scheme_for(conv, self.dtype, order[0] is x, True), order) for order in orders]
        self.scheme, sparse = min(offers, key=lambda pair: pair[0].cycles(*map(len, pair[1])))
        self.entries = sparse[0]
        # Both routes write a gradient for each example, so those cost neither of them more.
        self.by_entries = by_entries(self.scheme, dense.algorithm, *sparse)

    def _terms(self, examples: range) -> Iterator[Array]:
        if not self.by_entries:
            for tile in tiles.cut(self.conv, examples, tiles.example_bytes(self.grad, self.x)):
                grad, x = tile.output(self.grad), tile.input(self.x)
                yield self.dense.grad_weight(tile.conv, grad, x, self.each)
            return
        other = self.grad if self.scheme.from_input else self.x
        most = len(examples)
        if other.dtype != self.dtype:  # converted a few examples at a time
            most = tiles.TILE_BYTES // (prod(other.shape[1:]) * self.dtype.itemsize)
        for run in tiles.even_runs(len(examples), most):
            some, part = examples[run.start : run.stop], other
            if not isinstance(other, Entries):
                part = other[some.start : some.stop].astype(self.dtype, copy=False)
            out = empty((len(some) if self.each else 1, *self.conv.weight_shape), self.dtype)
            out = by_example(out, self.conv)
            self.scheme.run(self.entries, part, some, out)
            yield out

    def total(self, examples: range) -> Array:
        terms = self._terms(examples)
        total = next(terms)
        for term in terms:
            total = np.add(total, term, dtype=np.float64)
        return total.astype(self.dtype, copy=False)


def correlate(
    conv: Convolution, dense: DensePasses, grad: Data, x: Data, each: bool
) -> Iterator[tuple[slice, Array]]:
    """Weight gradients along a first axis: the batch's sum, or each example's, a few at a time."""
    correlation = _Correlation(conv, dense, grad, x, each)
    if not each:
        yield slice(1), correlation.total(range(conv.batch))
        return
    # Within a tile's size, a run of several examples is never cut into more than one term.
    elements = max(prod(conv.weight_shape), prod(grad.shape[1:]) + prod(x.shape[1:]))
    most = tiles.TILE_BYTES // (elements * correlation.dtype.itemsize)
    for examples in tiles.even_runs(conv.batch, most):
        yield slice(examples.start, examples.stop), correlation.total(examples)
