"""The share of an input gradient that comes back through circular, mirrored or repeated padding.

The padded gradient's interior is written straight to the result. Its border is computed in blocks
of bounded size, and each block is added to the cells that its padding was copied from.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from convgrad.cpu import planner
from convgrad.cpu.boxes import fit
from convgrad.cpu.kernels.transfer import REPLICATE, extension
from convgrad.cpu.passes import NOTHING, Frame, Prepared, bind_apply
from convgrad.cpu.problem import Array, Axis, Operand, Operands

BLOCK_BYTES = 8 << 20
_KEPT_PLANS = 16


def _border(frame: Frame) -> Iterator[list[range]]:
    """Disjoint slabs of the padded input, over the batch and space, that make up its border."""
    axes, folded = frame.problem.axes, frame.folded_axes
    spans = [range(axis.source) for axis in axes]
    for a in folded:
        read = range(
            -axes[a].before,
            (axes[a].target - 1) * axes[a].stride + axes[a].reach + 1 - axes[a].before,
        )
        for side in (
            range(read.start, min(read.stop, 0)),
            range(max(read.start, axes[a].source), read.stop),
        ):
            if side:
                yield [range(frame.problem.batch), *spans[:a], side, *spans[a + 1 :]]
        spans[a] = range(min(read.start, 0), max(read.stop, axes[a].source))


def _copies(axis: Axis, span: range) -> Iterator[tuple[slice, slice | int]]:
    """Runs of the span, each with the cells that it copies: as many, or one for all."""
    period, mirror = extension(axis.mode, axis.source)
    at, size = span.start, axis.source
    while at < span.stop:
        cells: slice | int
        if 0 <= at < size or period != REPLICATE:
            m = at if 0 <= at < size else at % period
            count = min((size if m < size else period) - m, span.stop - at)
            last = mirror - m - count
            cells = (
                slice(m, m + count)
                if m < size
                else slice(mirror - m, last if last >= 0 else None, -1)
            )
        else:
            count = (min(span.stop, 0) if at < 0 else span.stop) - at
            cells = 0 if at < 0 else size - 1
        yield slice(at - span.start, at - span.start + count), cells
        at += count


def _add(block: Array, result: Array, axes: tuple[Axis, ...], spans: list[range]) -> None:
    everything = (slice(None),) * 2
    for runs in product(*map(_copies, axes, spans)):
        part = block[(*everything, *(run for run, _ in runs))]
        repeated = tuple(2 + a for a, (_, cells) in enumerate(runs) if isinstance(cells, int))
        if repeated:
            part = part.sum(repeated, np.float64)
        cells = result[(*everything, *(cells for _, cells in runs))]
        np.add(cells, part, out=cells, casting="unsafe")


def prepare(frame: Frame, weight: Operand, grad: Operand, result: Operand) -> Prepared:
    """`run(grad, weight, result)` adds the border's share to the result."""
    back, channels = frame.backward(), result.shape[1]
    request = frame.algorithm if frame.algorithm == "auto" else "direct"
    plans: dict[object, Prepared] = {}

    def compute(examples: Array, weights: Array, spans: list[range]) -> Array:
        shape = (len(examples), channels, *map(len, spans))
        block = np.empty(shape, frame.dtype)
        if frame.work(back).channels_last:
            block = np.moveaxis(block.reshape(shape[0], *shape[2:], channels), -1, 1)
        key = (shape[0], *spans)
        plan = plans.get(key)
        if plan is None:
            axes = [
                axis._replace(target=len(span), before=axis.before - span.start * axis.stride)
                for axis, span in zip(back.axes, spans, strict=True)
            ]
            work = frame.work(replace(back, batch=shape[0], axes=tuple(axes)), apply=True)
            source, target = (Operand.of(a, range(a.ndim)) for a in (examples, block))
            plan = bind_apply(
                planner.require((work,), request), Operands(source, weight, None, target)
            )
            if len(plans) < _KEPT_PLANS:
                plans[key] = plan
        plan.run(examples, weights, NOTHING, block, NOTHING, NOTHING)
        return block

    def run(grads: Array, weights: Array, results: Array) -> None:
        grads, results = grad.view(grads), result.view(results)
        most = BLOCK_BYTES // (channels * frame.dtype.itemsize)
        for slab in _border(frame):
            box = fit([len(s) for s in slab], [0] + [1] * len(back.axes), lambda b: prod(b) <= most)
            cuts = (
                [s[i : i + n] for i in range(0, len(s), n)] for s, n in zip(slab, box, strict=True)
            )
            for batch, *spans in product(*cuts):
                examples = slice(batch.start, batch.stop)
                block = compute(grads[examples], weights, spans)
                with np.errstate(all="ignore"):
                    _add(block, results[examples], frame.problem.axes, spans)

    return Prepared(run, _KEPT_PLANS << 16)
