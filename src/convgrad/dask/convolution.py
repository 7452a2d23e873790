"""Convolution and its gradients on Dask arrays. `dtype` is the type of the result."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from convgrad.dask.axes import input_cuts, ranges
from convgrad.dask.blocks import norms, summing_type, widened
from convgrad.dask.graph import Chunks, Graph, Lazy, chunks_of, cuts_of, region_of, shape_of
from convgrad.dask.tiles import Tiling
from convgrad.geometry import Epilogue, Kind, Op, result_type
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import DType, interned
from convgrad.geometry.shapes import pointwise

# The most elements of per-example gradients that a task makes on the way to their norms.
_NORM_ELEMENTS = 1 << 22


def one_pass(op: Op, dtype: DType, *operands: Lazy) -> Lazy:
    arrays = _by_role(op, operands)
    if "bias" in arrays:
        arrays["bias"] = arrays["bias"].astype(dtype)
    return _summed(op, dtype, arrays, Tiling(op.geometry, arrays)).astype(dtype)


def transpose(op: Op, dtype: DType, x: Lazy, weight: Lazy, bias: Lazy) -> Lazy:
    """Tiles overlap in the result, so the bias is added to their sum."""
    arrays = {"output": x, "weight": weight}
    y = _summed(op, dtype, arrays, Tiling(op.geometry, arrays))
    if bias is not None:
        channels = op.geometry.data_axes[1]
        index = tuple(slice(None) if axis == channels else None for axis in range(y.ndim))
        y = y + bias.astype(dtype).astype(y.dtype).rechunk((y.chunks[channels],))[index]
    return y.astype(dtype)


def gradients(op: Op, types: Sequence[DType], *operands: Lazy) -> tuple[Lazy, ...]:
    """All three operands decide the tiles, and the input's gradient has the input's chunks."""
    arrays, results = _by_role(op, operands), dict.fromkeys(op.kind.results)
    tiling = Tiling(op.geometry, arrays)
    for kind, dtype in zip((Kind.GRAD_INPUT, Kind.GRAD_WEIGHT), types, strict=False):
        if (role := kind.results[0]) in op.wrt:
            results[role] = _summed(related(op, kind), dtype, arrays, tiling).astype(dtype)
    if "bias" in op.wrt:
        results["bias"] = grad_bias(related(op, Kind.GRAD_BIAS), types[2], operands[0])
    return tuple(results.values())


def grad_weight_norms(op: Op, dtype: DType, grad: Lazy, x: Lazy) -> Lazy:
    # An example's gradient must be summed over its tiles before it is squared, so it has to exist.
    arrays, whole = _by_role(op, (grad, x)), op.geometry
    tiling = Tiling(whole, arrays)
    step = max(_NORM_ELEMENTS // max(math.prod(whole.weight_shape), 1), 1)
    tiling.batch = [cut for run in ranges(tiling.batch, whole.batch) for cut in run[::step]]
    terms = result_type(grad=grad.dtype, x=x.dtype)
    each = _summed(related(op, Kind.GRAD_WEIGHT_EACH), terms, arrays, tiling)
    graph, own = Graph(op.name, [each]), tuple(range(each.ndim))
    batches, *runs = map(ranges, cuts_of(each, own), each.shape)
    writes = []
    for batch in filter(None, batches):
        parts = [graph.call(norms, (each, region_of(own, batch, *box))) for box in product(*runs)]
        writes.append((graph.task("norms", norms, *parts), [(batch,)]))
    return graph.result(writes, (tuple(map(len, batches)),), np.dtype(np.float64)).astype(dtype)


def grad_bias(op: Op, dtype: DType, grad: Lazy) -> Lazy:
    axes, own = op.geometry.data_axes, tuple(range(grad.ndim))
    runs = list(map(ranges, cuts_of(grad, own), grad.shape))
    graph, writes = Graph(op.name, [grad], op), []
    for region in (region_of(own, *box) for box in product(*runs)):
        part = interned(op.but(geometry=pointwise(shape_of(region), axes)))
        key = graph.call(partial(widened, part, dtype), (grad, region))
        writes.append((key, [region[axes[1]]]))
    chunks = (tuple(map(len, runs[axes[1]])),)
    return graph.result(writes, chunks, summing_type(dtype)).astype(dtype)


def _by_role(op: Op, operands: Sequence[Lazy]) -> dict[str, Lazy]:
    return {role: a for role, a in zip(op.kind.roles, operands, strict=True) if a is not None}


def _summed(op: Op, dtype: DType, arrays: dict[str, Lazy], tiling: Tiling) -> Lazy:
    """Run a pass on each tile, and add the results where they overlap, in the summing type."""
    roles = [role for role in op.kind.roles if role in arrays]
    chunks = _chunks(op, arrays, tiling)
    graph, writes = Graph(op.name, [arrays[r] for r in roles], op, tiling.cuts, chunks), []
    for geometry, regions in tiling:
        reads = [(arrays[role], regions[role]) for role in roles if role in regions]
        part = interned(op.but(geometry=geometry, epilogue=Epilogue(bias=len(reads) > 2)))
        key = graph.call(partial(widened, part, dtype), *reads)
        writes.append((key, regions[op.kind.results[0]]))
    return graph.result(writes, chunks, summing_type(dtype))


def _chunks(op: Op, arrays: dict[str, Lazy], tiling: Tiling) -> Chunks:
    whole, (role,) = op.geometry, op.kind.results
    if role == "output":
        cuts = [tiling.batch, tiling.outputs, *tiling.space]
        return chunks_of(whole.output_shape, whole.data_axes, cuts)
    if role == "input":
        cuts = [tiling.batch, tiling.inputs, *map(input_cuts, whole.windows, tiling.space)]
        own = chunks_of(whole.input_shape, whole.data_axes, cuts)
        return tuple(arrays[role].chunks) if role in arrays else own
    chunks = chunks_of(whole.weight_shape, whole.weight_axes, tiling.weight_cuts)
    examples = tuple(map(len, ranges(tiling.batch, whole.batch)))
    return (examples, *chunks) if role == "weights" else chunks
