"""The functions that `ops.dispatch` looks up by name when an operand is a Dask array."""

from convgrad.dask.convolution import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.dask.pooling import (
    avg_pool,
    avg_pool_grad,
    col2im,
    im2col,
    max_pool,
    max_pool_grad,
    min_pool,
    min_pool_grad,
)

__all__ = [
    "avg_pool",
    "avg_pool_grad",
    "col2im",
    "conv",
    "conv_backward",
    "conv_grad_bias",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_grad_weight_norms",
    "conv_transpose",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
]
