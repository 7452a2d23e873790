"""Overlap-save convolution through `scipy.fft`, for long and large kernels.

Each block is a dense circular correlation: spacing and dilation insert zeros, and stride drops
results. Channels are mixed by elementwise products, as BLAS might change bits with its threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from convgrad.cpu.conv.fft import tasks as fft_tasks
from convgrad.cpu.conv.fft.tasks import Cut, Plan, even_step, pieces, run_tasks
from convgrad.cpu.parts.problem import Array, Axis, Problem

_THREAD_SECONDS = 3e-4  # The least work that pays for starting a thread.
_SHORT_SUM = 256  # Partial spectra that single precision can add without visible drift.


def decline(problem: Problem) -> str | None:
    """Why this algorithm cannot serve the problem, or None if it can."""
    if any(axis.spacing > 1 and axis.mode != "zeros" for axis in problem.axes):
        return "a dilated input can only be padded with zeros"
    if problem.sources > fft_tasks.LONGEST_SUM:
        return f"a group sums over more than {fft_tasks.LONGEST_SUM} channels"
    if (cells := fft_tasks.smallest_block(problem)) > fft_tasks.BLOCK_CELLS:
        return f"one block would hold {cells} cells, over the limit of {fft_tasks.BLOCK_CELLS}"
    return None


def estimate(problem: Problem, dtype: DTypeLike, correlate: bool) -> tuple[float, int, int]:
    """Seconds on one thread, bytes of shared scratch and bytes of scratch per thread."""
    plan = fft_tasks.plan(problem, np.dtype(dtype).itemsize, correlate)
    return plan.seconds, plan.shared_bytes, plan.thread_bytes


def apply(
    problem: Problem,
    dtype: DTypeLike,
    source: Array,
    weight: Array,
    bias: Array | None,
    target: Array,
    accumulate: bool,
    threads: int,
) -> bool:
    """Write the result to `target`, or add it. False means that the work must be redone directly.

    When adding, False also means that `target` is untouched.
    """
    plan = fft_tasks.plan(problem, np.dtype(dtype).itemsize, False)
    if accumulate and not _stays_finite(problem, plan, source, weight):
        return False
    source, target = _grouped(source, problem), _grouped(target, problem)
    if bias is not None:
        bias = bias.reshape(problem.groups, problem.targets, *[1] * len(problem.axes))
    for groups, targets in _parts(problem, plan):
        part = _Part(problem, plan, dtype, source[:, groups], target[:, groups, targets], threads)
        part_bias = None if bias is None else bias[groups, targets]
        if not part.apply(weight[groups, targets], part_bias, accumulate):
            return False
    return True


def correlate(
    problem: Problem,
    dtype: DTypeLike,
    source: Array,
    target: Array,
    weight_out: Array,
    threads: int,
) -> bool:
    """Write the weight gradient. False means that the work must be redone directly."""
    plan = fft_tasks.plan(problem, np.dtype(dtype).itemsize, True)
    source, target = _grouped(source, problem), _grouped(target, problem)
    for groups, targets in _parts(problem, plan):
        part = _Part(problem, plan, dtype, source[:, groups], target[:, groups, targets], threads)
        if not part.correlate(weight_out[groups, targets]):
            return False
    return True


def _stays_finite(problem: Problem, plan: Plan, source: Array, weight: Array) -> bool:
    """Whether no intermediate value can overflow: needed up front, as adding cannot be undone."""
    bound = 4.0 * prod(cut.length for cut in plan.cuts) ** 2 * problem.sources * problem.taps
    with np.errstate(all="ignore"):
        for array in (source, weight):
            bound *= 1 + abs(float(array.min())) + abs(float(array.max()))
    return bound < float(np.finfo(weight.dtype).max)


def _grouped(data: Array, problem: Problem) -> Array:
    """A (batch, group, channel, *space) view: splitting one axis never copies."""
    return data.reshape(problem.batch, problem.groups, -1, *data.shape[2:])


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _parts(problem: Problem, plan: Plan) -> Iterator[tuple[slice, slice]]:
    return product(
        _slices(problem.groups, plan.held_groups), _slices(problem.targets, plan.targets)
    )


class _Task(NamedTuple):
    batch: slice
    groups: slice
    origins: list[list[int]]  # Each block's first target cell.


class _Part:
    """Some groups and targets, few enough to hold the spectra of their weights."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        dtype: DTypeLike,
        source: Array,
        target: Array,
        threads: int,
    ) -> None:
        self.axes, self.plan, self.source, self.target = problem.axes, plan, source, target
        self.dtype = np.dtype(dtype)
        self.complex = np.result_type(self.dtype, np.complex64)
        batch, groups, targets = target.shape[:3]
        self.lengths = [cut.length for cut in plan.cuts]
        self.bins = (*self.lengths[:-1], self.lengths[-1] // 2 + 1)
        self.channels = (groups, targets, problem.sources)
        self.taps = [slice(0, axis.reach + 1, axis.dilation) for axis in self.axes]
        self.blocks = prod(cut.blocks for cut in plan.cuts)
        self.runs = pieces(self.blocks, plan.blocks)
        self.group_tasks = pieces(groups, plan.groups)
        self.tasks = pieces(batch, plan.batch) * self.runs * self.group_tasks
        seconds = plan.seconds * groups * targets / (problem.groups * problem.targets)
        self.threads = min(threads, int(seconds / _THREAD_SECONDS))

    def apply(self, weight: Array, bias: Array | None, accumulate: bool) -> bool:
        spectra = np.empty((*self.channels, *self.bins), self.complex)
        chunks = self._weight_chunks()
        extents = [axis.reach + 1 for axis in self.axes[:-1]]
        kept = [
            slice(0, (cut.step - 1) * axis.stride + 1, axis.stride)
            for axis, cut in zip(self.axes, self.plan.cuts, strict=True)
        ]

        def transform_weight(index: int) -> bool:
            kernels = weight[chunks[index]]
            dense = np.zeros((*kernels.shape[:3], *extents, self.lengths[-1]), self.dtype)
            dense[(slice(None),) * 3 + tuple(self.taps)] = kernels
            np.conjugate(_forward(dense, self.lengths), out=spectra[chunks[index]])
            return True

        def convolve(index: int) -> bool:
            task = self._task(index)
            mixed = _mix(_forward(self._pack_source(task), self.lengths), spectra[task.groups])
            result = _inverse(mixed, self.lengths, kept)
            if not np.isfinite(result).all():
                return False
            if bias is not None:
                result += bias[task.groups]
            for block, origin in zip(result, task.origins, strict=True):
                out = self._target_block(task, origin)
                values = block[tuple(slice(size) for size in out.shape)]
                if accumulate:
                    np.add(out, values, out=out, casting="unsafe")
                else:
                    out[...] = values
            return True

        run_tasks(len(chunks), self.threads, transform_weight)
        return run_tasks(self.tasks, self.threads, convolve)

    def correlate(self, weight_out: Array) -> bool:
        short = self.tasks <= _SHORT_SUM * self.group_tasks
        total = np.empty((*self.channels, *self.bins), self.complex if short else np.complex128)
        chunks = self._weight_chunks()

        def multiply(index: int) -> Array:
            task = self._task(index)
            sources = _forward(self._pack_source(task), self.lengths)
            targets = _forward(self._pack_target(task), self.lengths)
            return _outer_sum(np.conjugate(targets, out=targets), sources)

        def add(index: int, partial: Array) -> None:
            start = index % self.group_tasks * self.plan.groups
            out = total[start : start + self.plan.groups]
            if index < self.group_tasks:
                out[...] = partial
            else:
                out += partial

        def finish(index: int) -> bool:
            spectra = total[chunks[index]].astype(self.complex, copy=False)
            kernels = _inverse(spectra, self.lengths, self.taps)
            weight_out[chunks[index]] = kernels
            return bool(np.isfinite(kernels).all())

        run_tasks(self.tasks, self.threads, multiply, add)
        return run_tasks(len(chunks), self.threads, finish)

    def _weight_chunks(self) -> list[tuple[slice, ...]]:
        room = fft_tasks.TASK_BYTES // (prod(self.bins) * self.complex.itemsize)
        slices: list[list[slice]] = []
        for size in reversed(self.channels):
            slices.insert(0, _slices(size, even_step(size, room)))
            room //= size
        return list(product(*slices))

    def _task(self, index: int) -> _Task:
        plan = self.plan
        index, group = divmod(index, self.group_tasks)
        example, run = divmod(index, self.runs)
        origins = []
        for block in range(run * plan.blocks, min((run + 1) * plan.blocks, self.blocks)):
            origin: list[int] = []
            rest = block
            for cut in reversed(plan.cuts):
                rest, position = divmod(rest, cut.blocks)
                origin.insert(0, position * cut.step)
            origins.append(origin)
        batch = slice(example * plan.batch, (example + 1) * plan.batch)
        return _Task(batch, slice(group * plan.groups, (group + 1) * plan.groups), origins)

    def _target_block(self, task: _Task, origin: list[int]) -> Array:
        cells = [slice(o, o + cut.step) for o, cut in zip(origin, self.plan.cuts, strict=True)]
        return self.target[(task.batch, task.groups, slice(None), *cells)]

    def _pack_source(self, task: _Task) -> Array:
        """The task's padded source, as (block, batch, group, source, *lengths)."""
        source = self.source[task.batch, task.groups]
        packed = np.zeros((len(task.origins), *source.shape[:3], *self.lengths), self.dtype)
        for block, origin in zip(packed, task.origins, strict=True):
            for copy in product(*map(_copies, self.axes, self.plan.cuts, origin)):
                to, cells = zip(*copy, strict=True)
                block[(..., *to)] = source[(..., *cells)]
        return packed

    def _pack_target(self, task: _Task) -> Array:
        blocks = [self._target_block(task, origin) for origin in task.origins]
        packed = np.zeros((len(blocks), *blocks[0].shape[:3], *self.lengths), self.dtype)
        for out, block in zip(packed, blocks, strict=True):
            sizes = zip(block.shape[3:], self.axes, strict=True)
            out[(..., *[slice(0, n * axis.stride, axis.stride) for n, axis in sizes])] = block
        return packed


def _copies(axis: Axis, cut: Cut, origin: int) -> Iterator[tuple[slice, slice]]:
    """The (block, source) slices that fill one axis of the block at target cell `origin`."""
    size, gap = axis.source, axis.spacing
    start = origin * axis.stride - axis.before
    outputs = min(cut.step, axis.target - origin)
    stop = start + min(cut.length, (outputs - 1) * axis.stride + axis.reach + 1)
    if axis.mode == "zeros":
        first, end = max(pieces(start, gap), 0), min(pieces(stop, gap), size)
        if first < end:
            yield slice(first * gap - start, end * gap - start - gap + 1, gap), slice(first, end)
        return
    period = {"reflect": 2 * size - 2, "symmetric": 2 * size}.get(axis.mode, size)
    at = start
    while at < stop:
        count = stop - at
        if size == 1 or (axis.mode == "replicate" and at >= size):
            cells = slice(size - 1, size)
        elif axis.mode == "replicate" and at < 0:
            count, cells = min(count, -at), slice(0, 1)
        elif (phase := at % period) < size:
            count = min(count, size - phase)
            cells = slice(phase, phase + count)
        else:
            count = min(count, period - phase)
            top = period - phase - (axis.mode == "symmetric")
            cells = slice(top, top - count if top >= count else None, -1)
        yield slice(at - start, at - start + count), cells
        at += count


def _scipy_fft() -> Any:
    import scipy.fft  # Slow to import, and most programs never need it.

    return scipy.fft


def _forward(blocks: Array, lengths: list[int]) -> Array:
    """The spectra. Leading axes are padded only in their turn, which skips rows of zeros."""
    fft = _scipy_fft()
    spectra: Array = fft.rfft(blocks, workers=1)
    for axis in range(-2, -len(lengths) - 1, -1):
        spectra = fft.fft(spectra, lengths[axis], axis, overwrite_x=True, workers=1)
    return spectra


def _inverse(spectra: Array, lengths: list[int], kept: list[slice]) -> Array:
    """The `kept` cells, cropped axis by axis to spare later transforms. Destroys `spectra`."""
    fft = _scipy_fft()
    for axis in range(-len(lengths), -1):
        spectra = fft.ifft(spectra, axis=axis, overwrite_x=True, workers=1)
        spectra = spectra[(..., kept[axis], *[slice(None)] * (-axis - 1))]
    blocks: Array = fft.irfft(spectra, lengths[-1], workers=1)
    return blocks[..., kept[-1]]


def _mix(data: Array, weight: Array) -> Array:
    """(block, batch, group, source) by (group, target, source), bin by bin. Destroys `data`."""
    targets, sources = weight.shape[1:3]
    if sources == targets == 1:
        data *= weight[:, 0]
        return data
    out = np.empty((*data.shape[:3], targets, *data.shape[4:]), data.dtype)
    # Python loops over the shorter channel axis, so that each NumPy call is large.
    if targets < sources:
        term = np.empty_like(data)
        for t in range(targets):
            np.multiply(data, weight[:, t], out=term).sum(axis=3, out=out[:, :, :, t])
    else:
        term = np.empty_like(out)
        np.multiply(data[:, :, :, :1], weight[:, :, 0], out=out)
        for s in range(1, sources):
            out += np.multiply(data[:, :, :, s : s + 1], weight[:, :, s], out=term)
    return out


def _outer_sum(left: Array, right: Array) -> Array:
    """The (group, left, right) products summed over blocks and batch. Destroys its operands."""
    if left.shape[3] > right.shape[3]:
        return _outer_sum(right, left).swapaxes(1, 2)
    out = np.empty((*left.shape[2:4], *right.shape[3:]), left.dtype)
    term = right if left.shape[3] == 1 else np.empty_like(right)
    for i in range(left.shape[3]):
        np.multiply(right, left[:, :, :, i : i + 1], out=term).sum(axis=(0, 1), out=out[:, i])
    return out
