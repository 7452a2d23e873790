"""Every `Op` on PyTorch tensors that are not on the CPU. It is not public.

Every geometry is lowered to three plain passes, which run on cuDNN or on Triton kernels. All else
is PyTorch's own operations, so `run` works on any device, and can be tested without a GPU.
Importing this package imports PyTorch; Triton is imported when one of its kernels is first run.
"""

from collections.abc import Callable
from typing import Any

from convgrad.geometry import Kind, Op, algebra
from convgrad.geometry.parsing import result_types
from convgrad.gpu import convolution, pooling
from convgrad.gpu.operands import numpy_type, without_autocast
from convgrad.gpu.planner import check_name, explain

__all__ = ["check_name", "explain", "run"]


def run(op: Op, *tensors: Any) -> Any:
    """Return the op's result or results, C-contiguous and in PyTorch's promotion of the types."""
    check_name(op.algorithm)
    result_types(op.kind, *[None if t is None else numpy_type(t.dtype) for t in tensors])
    with without_autocast(tensors[0].device):
        return _FUNCTIONS[op.kind](op, *tensors)


_FUNCTIONS: dict[Kind, Callable[..., Any]] = {
    Kind.CONV: convolution.apply,
    Kind.TRANSPOSE: convolution.apply,
    Kind.GRAD_INPUT: convolution.apply,
    Kind.GRAD_WEIGHT: convolution.correlate,
    Kind.GRAD_WEIGHT_EACH: convolution.correlate,
    Kind.NORMS: convolution.correlate,
    Kind.GRAD_BIAS: convolution.grad_bias,
    Kind.GRADIENTS: lambda op, *tensors: algebra.apart(run, op, *tensors),
    Kind.EXTREME: pooling.extreme,
    Kind.EXTREME_GRAD: pooling.extreme_grad,
    Kind.AVERAGE: pooling.average,
    Kind.AVERAGE_GRAD: pooling.average_grad,
    Kind.IM2COL: pooling.im2col,
    Kind.COL2IM: pooling.col2im,
    Kind.GATHER: pooling.gather,
    Kind.SCATTER: pooling.scatter,
}
