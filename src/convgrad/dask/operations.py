"""The back end for Dask arrays. Every check runs when the graph is built."""

from collections.abc import Callable
from typing import Any

from convgrad.dask import convolution, pooling
from convgrad.dask.graph import Lazy
from convgrad.dask.graph import as_lazy as adopt
from convgrad.geometry import Kind, Op
from convgrad.geometry.parsing import result_types
from convgrad.ops import dense

__all__ = ["adopt", "run"]


def run(op: Op, *arrays: Lazy) -> Any:
    dense.check_algorithm(op)
    types = result_types(op.kind, *[None if array is None else array.dtype for array in arrays])
    if op.kind is Kind.GRADIENTS:
        return convolution.gradients(op, types, *arrays)
    return _FUNCTIONS[op.kind](op, types[0], *arrays)


_FUNCTIONS: dict[Kind, Callable[..., Any]] = {
    Kind.CONV: convolution.one_pass,
    Kind.TRANSPOSE: convolution.transpose,
    Kind.GRAD_INPUT: convolution.one_pass,
    Kind.GRAD_WEIGHT: convolution.one_pass,
    Kind.GRAD_WEIGHT_EACH: convolution.one_pass,
    Kind.NORMS: convolution.grad_weight_norms,
    Kind.GRAD_BIAS: convolution.grad_bias,
    Kind.EXTREME: pooling.forward,
    Kind.EXTREME_GRAD: pooling.extreme_grad,
    Kind.AVERAGE: pooling.forward,
    Kind.AVERAGE_GRAD: pooling.spread,
    Kind.IM2COL: pooling.forward,
    Kind.COL2IM: pooling.spread,
}
