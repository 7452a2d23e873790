"""Convolution and its gradients on Dask arrays. Every check runs when the graph is built."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from convgrad import geometry, ops
from convgrad.cpu.conv.planner import check_name
from convgrad.dask.axes import input_cuts, ranges
from convgrad.dask.blocks import norms, summing_type, widened
from convgrad.dask.graph import Graph, Lazy, as_lazy, chunks_of, cuts_of, region_of, shape_of
from convgrad.dask.tiles import Tile, Tiling
from convgrad.geometry import GRADIENT_NAMES, Array, Convolution, Gradients, Ints, Shape
from convgrad.geometry.options import parse_flag

# The most elements of per-example gradients that a task makes on the way to their norms.
_NORM_ELEMENTS = 1 << 22


def conv(x: Any, weight: Any, bias: Any = None, *, out: None = None, **options: Any) -> Lazy:
    _refuse_out(out)
    x, weight = as_lazy("x", x), as_lazy("weight", weight)
    dtype = geometry.result_type(x=x.dtype, weight=weight.dtype)
    shared = _shared(options)
    whole = geometry.describe(x.shape, weight.shape, **options)
    biases = [] if bias is None else [_as_bias(bias, whole.out_channels, dtype)]

    graph = Graph("conv", [x, weight, *biases], whole, shared)
    tiling = Tiling(whole, x=x, weight=weight)
    writes = []
    for tile in tiling:
        reads = [(x, tile.x), (weight, tile.weight)]
        if biases and tile.bias is not None:
            reads.append((biases[0], [(tile.bias,)]))
        writes.append((graph.call(_kernel(ops.conv, dtype, tile, shared), *reads), tile.y))
    cuts = [tiling.batch, tiling.outputs, *tiling.space]
    chunks = chunks_of(whole.output_shape, whole.data_axes, cuts)
    return graph.result(writes, chunks, summing_type(dtype)).astype(dtype)


def conv_grad_input(
    grad: Any, weight: Any, input_shape: Shape, *, out: None = None, **options: Any
) -> Lazy:
    _refuse_out(out)
    grad, weight = as_lazy("grad", grad), as_lazy("weight", weight)
    dtype = geometry.result_type(grad=grad.dtype, weight=weight.dtype)
    whole, shared = _describe(grad, input_shape, weight.shape, options)
    return _grad_input(whole, shared, dtype, grad, weight).astype(dtype)


def conv_grad_weight(
    grad: Any,
    x: Any,
    weight_shape: Shape,
    *,
    per_example: bool = False,
    out: None = None,
    **options: Any,
) -> Lazy:
    _refuse_out(out)
    per_example = parse_flag("per_example", per_example)
    grad, x = as_lazy("grad", grad), as_lazy("x", x)
    dtype = geometry.result_type(grad=grad.dtype, x=x.dtype)
    whole, shared = _describe(grad, x.shape, weight_shape, options)
    tiling = Tiling(whole, x=x, y=grad)
    return _grad_weight(whole, shared, dtype, grad, x, tiling, per_example).astype(dtype)


def conv_grad_weight_norms(grad: Any, x: Any, weight_shape: Shape, **options: Any) -> Lazy:
    grad, x = as_lazy("grad", grad), as_lazy("x", x)
    dtype = geometry.result_type(grad=grad.dtype, x=x.dtype)
    whole, shared = _describe(grad, x.shape, weight_shape, options)
    # An example's gradient must be summed over its tiles before it is squared, so it has to exist.
    tiling = Tiling(whole, x=x, y=grad)
    step = max(_NORM_ELEMENTS // max(math.prod(whole.weight_shape), 1), 1)
    tiling.batch = [cut for run in ranges(tiling.batch, whole.batch) for cut in run[::step]]
    each = _grad_weight(whole, shared, dtype, grad, x, tiling, per_example=True)
    graph, own = Graph("conv_grad_weight_norms", [each]), tuple(range(each.ndim))
    batches, *runs = map(ranges, cuts_of(each, own), each.shape)
    writes = []
    for batch in filter(None, batches):
        parts = [graph.call(norms, (each, region_of(own, batch, *box))) for box in product(*runs)]
        writes.append((graph.task("norms", norms, *parts), [(batch,)]))
    result = graph.result(writes, (tuple(map(len, batches)),), np.dtype(np.float64))
    return result.astype(np.empty(0, dtype).real.dtype)


def conv_grad_bias(grad: Any, *, layout: str | None = None) -> Lazy:
    grad = as_lazy("grad", grad)
    dtype = geometry.result_type(grad=grad.dtype)
    channels = geometry.grad_axes(grad.shape, layout)[1]
    kernel = partial(widened, ops.conv_grad_bias, dtype, layout=layout)
    own = tuple(range(grad.ndim))
    runs = list(map(ranges, cuts_of(grad, own), grad.shape))

    graph = Graph("conv_grad_bias", [grad], channels, layout)
    regions = (region_of(own, *box) for box in product(*runs))
    writes = [(graph.call(kernel, (grad, region)), [region[channels]]) for region in regions]
    chunks = (tuple(map(len, runs[channels])),)
    return graph.result(writes, chunks, summing_type(dtype)).astype(dtype)


def conv_backward(
    grad: Any, x: Any, weight: Any, *, wrt: object = GRADIENT_NAMES, **options: Any
) -> Gradients:
    wanted = geometry.parse_wrt(wrt)
    grad, x, weight = as_lazy("grad", grad), as_lazy("x", x), as_lazy("weight", weight)
    input_type = geometry.result_type(grad=grad.dtype, weight=weight.dtype)
    weight_type = geometry.result_type(grad=grad.dtype, x=x.dtype)
    whole, shared = _describe(grad, x.shape, weight.shape, options)
    dx = dw = db = None
    if "input" in wanted:
        dx = _grad_input(whole, shared, input_type, grad, weight, x).astype(input_type)
    if "weight" in wanted:
        tiling = Tiling(whole, x, weight, grad)
        dw = _grad_weight(whole, shared, weight_type, grad, x, tiling, False).astype(weight_type)
    if "bias" in wanted:
        db = conv_grad_bias(grad, layout=shared["layout"])
    return Gradients(dx, dw, db)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    **options: Any,
) -> Lazy:
    x, weight = as_lazy("x", x), as_lazy("weight", weight)
    dtype = geometry.result_type(x=x.dtype, weight=weight.dtype)
    shared = _shared(options)
    whole = geometry.describe_transposed(
        x.shape, weight.shape, output_padding=output_padding, output_size=output_size, **options
    )
    # The input gradient conjugates the weight, and the transpose must not.
    y = _grad_input(whole, shared, dtype, x, weight.conj() if dtype.kind == "c" else weight)
    if bias is not None:
        bias = _as_bias(bias, whole.in_channels, dtype).astype(y.dtype)
        channels = whole.data_axes[1]
        index = tuple(slice(None) if axis == channels else None for axis in range(y.ndim))
        y = y + bias.rechunk((y.chunks[channels],))[index]
    return y.astype(dtype)


def _grad_input(
    whole: Convolution,
    shared: dict[str, Any],
    dtype: np.dtype[Any],
    grad: Lazy,
    weight: Lazy,
    x: Lazy | None = None,
) -> Lazy:
    """Each tile's gradient covers its halo too, and is added where the tiles overlap."""
    tiling = Tiling(whole, x, weight, grad)
    cuts = [tiling.batch, tiling.inputs, *map(input_cuts, whole.windows, tiling.space)]
    chunks = chunks_of(whole.input_shape, whole.data_axes, cuts) if x is None else x.chunks
    graph = Graph("conv_grad_input", [grad, weight], whole, shared, tiling.cuts, chunks)
    writes = []
    for tile in tiling:
        kernel = _kernel(ops.conv_grad_input, dtype, tile, shared, input_shape=shape_of(tile.x))
        writes.append((graph.call(kernel, (grad, tile.y), (weight, tile.weight)), tile.x))
    return graph.result(writes, chunks, summing_type(dtype))


def _grad_weight(
    whole: Convolution,
    shared: dict[str, Any],
    dtype: np.dtype[Any],
    grad: Lazy,
    x: Lazy,
    tiling: Tiling,
    per_example: bool,
) -> Lazy:
    chunks = chunks_of(whole.weight_shape, whole.weight_axes, tiling.weight_cuts)
    if per_example:
        chunks = (tuple(map(len, ranges(tiling.batch, whole.batch))), *chunks)
    graph = Graph("conv_grad_weight", [grad, x], whole, shared, tiling.cuts, per_example)
    function = partial(ops.conv_grad_weight, per_example=per_example)
    writes = []
    for tile in tiling:
        kernel = _kernel(function, dtype, tile, shared, weight_shape=shape_of(tile.weight))
        region = [(tile.batch,), *tile.weight] if per_example else tile.weight
        writes.append((graph.call(kernel, (grad, tile.y), (x, tile.x)), region))
    return graph.result(writes, chunks, summing_type(dtype))


def _shared(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that every tile takes unchanged, and remove the one not of geometry."""
    algorithm = geometry.parse_algorithm(options.pop("algorithm", "auto"))
    check_name(algorithm)
    return {
        "algorithm": algorithm,
        "layout": options.get("layout"),
        "weight_layout": options.get("weight_layout"),
    }


def _describe(
    grad: Lazy, input_shape: Shape, weight_shape: Shape, options: dict[str, Any]
) -> tuple[Convolution, dict[str, Any]]:
    shared = _shared(options)
    whole = geometry.describe(input_shape, weight_shape, **options)
    geometry.check_grad(grad, whole)
    return whole, shared


def _kernel(
    function: Callable[..., Array],
    dtype: np.dtype[Any],
    tile: Tile,
    shared: dict[str, Any],
    **shapes: Shape,
) -> Callable[..., Array]:
    return partial(widened, function, dtype, **tile.options, **shared, **shapes)


def _as_bias(bias: object, channels: int, dtype: np.dtype[Any]) -> Lazy:
    lazy = as_lazy("bias", bias)
    geometry.check_bias(lazy, channels, dtype)
    return lazy.astype(dtype)


def _refuse_out(out: object) -> None:
    if out is not None:
        raise TypeError("out cannot be used with Dask arrays; write the result with .store(out)")
