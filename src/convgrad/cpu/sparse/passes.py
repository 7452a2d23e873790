"""The three passes on real operands, each by the cheaper route.

Data is (batch, channel, *space) and weights are (out, in, *kernel), as views of arrays in the
convolution's layouts. Entries and results are float32 or float64, and no shape is empty.
`run(op, *arrays, out=None)` is the back end for NumPy arrays, which does the passes on dense tiles.
"""

import functools
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, TypeAlias

import numpy as np

from convgrad.cpu.conv import calls
from convgrad.cpu.conv.report import contiguous
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Estimate
from convgrad.cpu.sparse import tiles
from convgrad.cpu.sparse.entries import Entries
from convgrad.cpu.sparse.scheme import Scheme, scheme_for
from convgrad.geometry import Array, Convolution, Epilogue, Kind, Op
from convgrad.geometry.layout import inverse

Data: TypeAlias = Array | Entries
Run: TypeAlias = Callable[..., Any]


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


def _convolve(run: Run, op: Op, out: Array, data: Array, weight: Array, *bias: Array) -> None:
    """Write a dense pass, for which arrays go back to their declared layouts."""
    conv = op.geometry
    out, data = (array.transpose(inverse(conv.data_axes)) for array in (out, data))
    target = out if out.flags.c_contiguous else None
    result = run(op, data, weight.transpose(inverse(conv.weight_axes)), *bias, out=target)
    if target is None:
        out[...] = result


def apply(run: Run, op: Op, entries: Entries, weight: Array, bias: Array, out: Array) -> None:
    """Write the forward pass of `entries`, or else its transpose, plus a contiguous `bias`."""
    conv, forward = op.geometry, op.kind is Kind.CONV
    scheme = scheme_for(conv, out.dtype, forward, False)
    if by_entries(scheme, op.algorithm, entries):
        scheme.run(entries, out, range(conv.batch), weight[None], bias)
        return
    pieces = list(tiles.cut(conv, range(conv.batch), entries))
    if len(pieces) > 1:
        entries.check()  # before anything is written
    if forward:
        for tile in pieces:
            dense = Op(Kind.CONV, tile.conv, op.algorithm, epilogue=Epilogue(bias=True))
            _convolve(run, dense, tile.output(out), tile.input(entries), weight, bias)
        return
    if pieces[0].cells is not None:
        out.fill(0)
    for tile in pieces:
        dense = Op(Kind.GRAD_INPUT, tile.conv, op.algorithm)
        if tile.cells is None:
            _convolve(run, dense, tile.input(out), tile.output(entries), weight)
        else:
            part = tile.new(tile.conv.input_shape, out.dtype)
            _convolve(run, dense, part, tile.output(entries), weight)
            tile.add_to_input(out, part)
    if bias.any():
        np.moveaxis(out, 1, -1)[...] += bias


def by_example(weights: Array, conv: Convolution) -> Array:
    """A stack of weights in their declared layout, as (number, out, in, *kernel)."""
    return weights.transpose(0, *(1 + axis for axis in conv.weight_axes))


def correlate(run: Run, op: Op, grad: Data, x: Data) -> Iterator[tuple[slice, Array]]:
    """Weight gradients along a first axis: the batch's sum, or each example's, a few at a time."""
    conv, each = op.geometry, op.kind is not Kind.GRAD_WEIGHT
    sparse = [a for a in (x, grad) if isinstance(a, Entries)]
    dtype, orders = sparse[0].dtype, [sparse, sparse[::-1]][: len(sparse)]
    offers = [(scheme_for(conv, dtype, order[0] is x, True), order) for order in orders]
    scheme, sparse = min(offers, key=lambda pair: pair[0].cycles(*map(len, pair[1])))

    def from_tiles(examples: range) -> Iterator[Array]:
        kind, axes = Kind.GRAD_WEIGHT_EACH if each else Kind.GRAD_WEIGHT, inverse(conv.data_axes)
        for tile in tiles.cut(conv, examples, *sparse):
            parts = tile.output(grad).transpose(axes), tile.input(x).transpose(axes)
            term = run(Op(kind, tile.conv, op.algorithm), *parts)
            yield by_example(term if each else term[None], conv)

    def from_entries(examples: range) -> Iterator[Array]:
        other, most = grad if scheme.from_input else x, len(examples)
        if other.dtype != dtype:  # converted a few examples at a time
            most = tiles.TILE_BYTES // (prod(other.shape[1:]) * dtype.itemsize)
        for some in tiles.even_runs(examples, most):
            part = other
            if not isinstance(other, Entries):
                part = other[some.start : some.stop].astype(dtype, copy=False)
            term = by_example(empty((len(some) if each else 1, *conv.weight_shape), dtype), conv)
            scheme.run(sparse[0], part, some, term)
            yield term

    # Both routes write a gradient for each example, so those cost neither of them more.
    terms = from_entries if by_entries(scheme, op.algorithm, *sparse) else from_tiles
    # Within a tile's size, a run of several examples is never cut into more than one term.
    elements = max(prod(conv.weight_shape), prod(grad.shape[1:]) + prod(x.shape[1:]))
    most = tiles.TILE_BYTES // (elements * dtype.itemsize) if each else conv.batch
    for examples in tiles.even_runs(range(conv.batch), most):
        total = functools.reduce(functools.partial(np.add, dtype=np.float64), terms(examples))
        yield slice(examples.start, examples.stop), total.astype(dtype, copy=False)
