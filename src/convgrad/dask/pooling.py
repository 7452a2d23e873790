"""Pooling, its gradients and patches on Dask arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from convgrad import ops
from convgrad.dask.axes import Cuts, finer, input_cuts, output_cuts, parts, ranges
from convgrad.dask.blocks import summing_type, widened
from convgrad.dask.graph import (
    Chunks,
    Graph,
    Lazy,
    Region,
    as_lazy,
    chunks_of,
    cuts_of,
    region_of,
    shape_of,
)
from convgrad.geometry import Array, Ints, Padding, Shape, result_type
from convgrad.geometry.options import parse_flag
from convgrad.geometry.pooling import (
    Pooling,
    check_index_range,
    check_pooled,
    describe_pooling,
    kept_type,
    lookup_axes,
    ordered_type,
)


class _Tile(NamedTuple):
    """A pooling of one region of the input into one of the output, or of the columns."""

    x: Region
    y: Region
    columns: Region
    cells: tuple[range, ...]
    """The input's cells on each spatial axis."""
    options: dict[str, Any]


def _extreme(
    function: Callable[..., Any], x: Any, window: Ints, *, return_indices: bool = False, **pool: Any
) -> Any:
    x = as_lazy("x", x)
    whole, dtype = describe_pooling(x.shape, window, **pool), ordered_type(x.dtype)
    return_indices = parse_flag("return_indices", return_indices)
    cuts = _output_cuts(whole, x)
    chunks = chunks_of(whole.output_shape, whole.data_axes, cuts)
    graph = Graph(function.__name__, [x], whole, return_indices)
    values, indices = [], []
    for tile in _tiles(whole, cuts, pool):
        kernel = partial(function, return_indices=return_indices, **tile.options)
        key = graph.call(kernel, (x, tile.x))
        if return_indices:
            renumber = partial(_global_indices, tile.cells, _sizes(whole))
            indices.append((graph.task("renumber", renumber, key), tile.y))
            key = graph.task("values", itemgetter(0), key)
        values.append((key, tile.y))
    y = graph.result(values, chunks, dtype)
    if return_indices:
        return y, graph.result(indices, chunks, np.dtype(np.int64), "indices")
    return y


def _extreme_grad(
    function: Callable[..., Any],
    grad: Any,
    x: Any,
    window: Ints,
    *,
    indices: Any = None,
    **pool: Any,
) -> Lazy:
    grad, x = as_lazy("grad", grad), as_lazy("x", x)
    whole, dtype = describe_pooling(x.shape, window, **pool), result_type(grad=grad.dtype)
    check_pooled("grad", grad, whole.output_shape)
    if indices is None:
        ordered_type(x.dtype)
    else:
        indices = as_lazy("indices", indices)
        check_pooled("indices", indices, whole.output_shape)
        lookup_axes(x.shape, indices, pool.get("layout"))
    cuts = list(map(finer, cuts_of(grad, whole.data_axes), _output_cuts(whole, x)))
    grad = grad.astype(summing_type(dtype))
    graph = Graph(function.__name__, [grad, x if indices is None else indices], whole, x.chunks)
    writes = []
    for tile in _tiles(whole, cuts, pool):
        kernel = partial(function, **tile.options)
        if indices is None:
            key = graph.call(kernel, (grad, tile.y), (x, tile.x))
        else:
            kernel = partial(_indexed_grad, kernel, shape_of(tile.x), tile.cells, _sizes(whole))
            key = graph.call(kernel, (grad, tile.y), (indices, tile.y))
        writes.append((key, tile.x))
    return graph.result(writes, x.chunks, grad.dtype).astype(dtype)


max_pool = partial(_extreme, ops.max_pool)
min_pool = partial(_extreme, ops.min_pool)
max_pool_grad = partial(_extreme_grad, ops.max_pool_grad)
min_pool_grad = partial(_extreme_grad, ops.min_pool_grad)


def avg_pool(x: Any, window: Ints, *, count_padding: bool = False, **pool: Any) -> Lazy:
    x = as_lazy("x", x)
    whole, dtype = describe_pooling(x.shape, window, **pool), result_type(x=x.dtype)
    count_padding = parse_flag("count_padding", count_padding)
    function = partial(ops.avg_pool, count_padding=count_padding)
    cuts = _output_cuts(whole, x)
    graph = Graph("avg_pool", [x], whole, count_padding)
    writes = [
        (graph.call(partial(function, **tile.options), (x, tile.x)), tile.y)
        for tile in _tiles(whole, cuts, pool)
    ]
    return graph.result(writes, chunks_of(whole.output_shape, whole.data_axes, cuts), dtype)


def avg_pool_grad(
    grad: Any, input_shape: Shape, window: Ints, *, count_padding: bool = False, **pool: Any
) -> Lazy:
    grad = as_lazy("grad", grad)
    whole, dtype = describe_pooling(input_shape, window, **pool), result_type(grad=grad.dtype)
    check_pooled("grad", grad, whole.output_shape)
    count_padding = parse_flag("count_padding", count_padding)
    function = partial(widened, ops.avg_pool_grad, dtype, count_padding=count_padding)
    cuts = cuts_of(grad, whole.data_axes)
    graph = Graph("avg_pool_grad", [grad], whole, count_padding)
    writes = []
    for tile in _tiles(whole, cuts, pool):
        kernel = partial(function, input_shape=shape_of(tile.x), **tile.options)
        writes.append((graph.call(kernel, (grad, tile.y)), tile.x))
    return graph.result(writes, _input_chunks(whole, cuts), summing_type(dtype)).astype(dtype)


def im2col(
    x: Any,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Lazy:
    x = as_lazy("x", x)
    whole = describe_pooling(x.shape, window, stride, padding, dilation, layout)
    # Positions are flattened, so only cuts of the first spatial axis give runs of them.
    cuts = _output_cuts(whole, x)[:3]
    graph = Graph("im2col", [x], whole)
    writes = [
        (graph.call(partial(ops.im2col, **tile.options), (x, tile.x)), tile.columns)
        for tile in _tiles(whole, cuts, {"layout": layout})
    ]
    scaled = [[cut * unit for cut in axis] for axis, unit in zip(cuts, _units(whole), strict=True)]
    chunks = chunks_of(whole.columns_shape, (0, 1, 2), scaled)
    return graph.result(writes, chunks, kept_type("x", x.dtype))


def col2im(
    columns: Any,
    input_shape: Shape,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Lazy:
    columns = as_lazy("columns", columns)
    whole = describe_pooling(input_shape, window, stride, padding, dilation, layout)
    check_pooled("columns", columns, whole.columns_shape)
    dtype = result_type(columns=columns.dtype)
    own = zip(cuts_of(columns, (0, 1, 2)), _units(whole), strict=True)
    cuts: list[Cuts] = [[cut // unit for cut in axis] for axis, unit in own]
    graph = Graph("col2im", [columns], whole)
    writes = []
    for tile in _tiles(whole, cuts, {"layout": layout}):
        kernel = partial(widened, ops.col2im, dtype, input_shape=shape_of(tile.x), **tile.options)
        writes.append((graph.call(kernel, (columns, tile.columns)), tile.x))
    return graph.result(writes, _input_chunks(whole, cuts), summing_type(dtype)).astype(dtype)


def _tiles(whole: Pooling, cuts: Sequence[Cuts], pool: dict[str, Any]) -> Iterator[_Tile]:
    """Split a pooling at cuts of its output. `pool` holds the call's own options."""
    space = product(*map(parts, whole.windows, _spatial(whole, cuts)))
    batches, channel_runs = ranges(cuts[0], whole.batch), ranges(cuts[1], whole.channels)
    for batch, channels, axes in product(batches, channel_runs, space):
        windows = [part.window for part in axes]
        options = pool | {
            "window": whole.kernel,
            "stride": tuple(window.stride for window in windows),
            "dilation": tuple(window.dilation for window in windows),
            "padding": tuple((window.before, window.after) for window in windows),
        }
        runs = zip((batch, channels, axes[0].outputs), _units(whole), strict=True)
        yield _Tile(
            region_of(whole.data_axes, batch, channels, *(part.cells for part in axes)),
            region_of(whole.data_axes, batch, channels, *(part.outputs for part in axes)),
            [(range(run.start * unit, run.stop * unit),) for run, unit in runs],
            tuple(run for part in axes for run in part.cells if isinstance(run, range)),
            options,
        )


def _spatial(whole: Pooling, cuts: Sequence[Cuts]) -> list[Cuts]:
    """Return the cuts of each spatial axis. Those left off the end of `cuts` have none."""
    return [*cuts[2:], *[()] * (len(whole.data_axes) - len(cuts))]


def _output_cuts(whole: Pooling, x: Lazy) -> list[Cuts]:
    cuts = cuts_of(x, whole.data_axes)
    return [*cuts[:2], *map(output_cuts, whole.windows, cuts[2:])]


def _input_chunks(whole: Pooling, cuts: Sequence[Cuts]) -> Chunks:
    space = map(input_cuts, whole.windows, _spatial(whole, cuts))
    return chunks_of(whole.input_shape, whole.data_axes, [*cuts[:2], *space])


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
    function: Callable[..., Array],
    shape: tuple[int, ...],
    cells: Sequence[range],
    sizes: Sequence[int],
    grad: Array,
    indices: Array,
) -> Array:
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
    return function(grad, np.broadcast_to(np.float32(0), shape), indices=local)
