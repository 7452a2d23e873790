"""Pooling, its gradients and patches on Dask arrays."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np

from convgrad.dask.axes import Cuts, finer, input_cuts, output_cuts, parts, ranges
from convgrad.dask.blocks import exact, summing_type, widened
from convgrad.dask.graph import Graph, Lazy, Region, chunks_of, cuts_of, region_of
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import interned
from convgrad.geometry.pooling import Pooling, check_index_range


def forward(op: Op, dtype: np.dtype[Any], x: Lazy) -> Any:
    """Pool, or copy patches."""
    whole, (role,) = op.geometry, op.kind.results
    cuts = _output_cuts(whole, x)
    if op.kind is Kind.IM2COL:
        # Positions are flattened, so only cuts of the first spatial axis give runs of them.
        cuts = cuts[:3]
        scaled = [[cut * n for cut in axis] for axis, n in zip(cuts, _units(whole), strict=True)]
        chunks = chunks_of(whole.columns_shape, (0, 1, 2), scaled)
    else:
        chunks = chunks_of(whole.output_shape, whole.data_axes, cuts)
    graph, values, indices = Graph(op.name, [x], op), [], []
    for part, regions, cells in _tiles(op, cuts):
        key = graph.call(partial(exact, part), (x, regions["input"]))
        if op.indices:
            renumber = partial(_global_indices, cells, _sizes(whole))
            indices.append((graph.task("renumber", renumber, key), regions[role]))
            key = graph.task("values", itemgetter(0), key)
        values.append((key, regions[role]))
    y = graph.result(values, chunks, dtype)
    return (y, graph.result(indices, chunks, np.dtype(np.int64), "indices")) if op.indices else y


def spread(op: Op, dtype: np.dtype[Any], source: Lazy) -> Lazy:
    """The gradient of average pooling, or of patches."""
    whole, (role,) = op.geometry, op.kind.roles
    if op.kind is Kind.COL2IM:
        own = zip(cuts_of(source, (0, 1, 2)), _units(whole), strict=True)
        cuts: list[Cuts] = [[cut // max(unit, 1) for cut in axis] for axis, unit in own]
    else:
        cuts = cuts_of(source, whole.data_axes)
    graph = Graph(op.name, [source], op)
    writes = [
        (graph.call(partial(widened, part, dtype), (source, regions[role])), regions["input"])
        for part, regions, _ in _tiles(op, cuts)
    ]
    space = map(input_cuts, whole.windows, _spatial(whole, cuts))
    chunks = chunks_of(whole.input_shape, whole.data_axes, [*cuts[:2], *space])
    return graph.result(writes, chunks, summing_type(dtype)).astype(dtype)


def extreme_grad(op: Op, dtype: np.dtype[Any], grad: Lazy, x: Lazy, indices: Lazy) -> Lazy:
    whole = op.geometry
    cuts = list(map(finer, cuts_of(grad, whole.data_axes), _output_cuts(whole, x)))
    grad = grad.astype(summing_type(dtype))
    graph = Graph(op.name, [grad, x if indices is None else indices], op, x.chunks)
    writes = []
    for part, regions, cells in _tiles(op, cuts):
        if indices is None:
            kernel, second = partial(exact, part), (x, regions["input"])
        else:
            kernel = partial(_indexed_grad, related(part, Kind.SCATTER), cells, _sizes(whole))
            second = indices, regions["output"]
        writes.append((graph.call(kernel, (grad, regions["output"]), second), regions["input"]))
    return graph.result(writes, x.chunks, grad.dtype).astype(dtype)


def _tiles(op: Op, cuts: Sequence[Cuts]) -> Iterator[tuple[Op, dict[str, Region], list[range]]]:
    """Split a pooling at cuts of its output: each part, its regions by role, and its cells."""
    whole = op.geometry
    space = product(*map(parts, whole.windows, _spatial(whole, cuts)))
    batches, channel_runs = ranges(cuts[0], whole.batch), ranges(cuts[1], whole.channels)
    for batch, channels, axes in product(batches, channel_runs, space):
        pool = Pooling(len(batch), len(channels), tuple(p.window for p in axes), whole.data_axes)
        runs = zip((batch, channels, axes[0].outputs), _units(whole), strict=True)
        regions = {
            "input": region_of(whole.data_axes, batch, channels, *(p.cells for p in axes)),
            "output": region_of(whole.data_axes, batch, channels, *(p.outputs for p in axes)),
            "columns": [(range(run.start * unit, run.stop * unit),) for run, unit in runs],
        }
        cells = [run for part in axes for run in part.cells if isinstance(run, range)]
        yield interned(op.but(geometry=pool)), regions, cells


def _spatial(whole: Pooling, cuts: Sequence[Cuts]) -> list[Cuts]:
    """Return the cuts of each spatial axis. Those left off the end of `cuts` have none."""
    return [*cuts[2:], *[()] * (len(whole.data_axes) - len(cuts))]


def _output_cuts(whole: Pooling, x: Lazy) -> list[Cuts]:
    cuts = cuts_of(x, whole.data_axes)
    return [*cuts[:2], *map(output_cuts, whole.windows, cuts[2:])]


def _units(whole: Pooling) -> tuple[int, int, int]:
    """Return how far the columns' axes move for an example, a channel and a row of outputs."""
    return 1, math.prod(whole.kernel), math.prod(whole.positions[1:])


def _sizes(whole: Pooling) -> tuple[int, ...]:
    return tuple(window.size for window in whole.windows)


def _global_indices(
    cells: Sequence[range], sizes: Sequence[int], pooled: tuple[Array, Array]
) -> Array:
    """Turn a tile's indices, which count its own cells, into positions in the whole input."""
    indices = pooled[1]
    if not all(cells):
        return indices
    local = np.unravel_index(np.maximum(indices, 0).ravel(), list(map(len, cells)))
    shifted = tuple(at + run.start for at, run in zip(local, cells, strict=True))
    return np.where(indices < 0, -1, np.ravel_multi_index(shifted, sizes).reshape(indices.shape))


def _indexed_grad(
    op: Op, cells: Sequence[range], sizes: Sequence[int], grad: Array, indices: Array
) -> Any:
    """Run a tile's gradient from positions in the whole input."""
    check_index_range(indices, math.prod(sizes))
    real = indices >= 0
    local = np.full(indices.shape, -1, np.int64)
    if real.any():
        places = np.unravel_index(indices[real].astype(np.int64), sizes)
        shifted = tuple(at - run.start for at, run in zip(places, cells, strict=True))
        try:
            local[real] = np.ravel_multi_index(shifted, list(map(len, cells)))
        except ValueError:
            raise ValueError(
                "on Dask arrays, indices must be those of the forward call, "
                "but one points outside its window"
            ) from None
    return exact(op, grad, local)
