"""The public functions, their dispatch, and the back ends for NumPy and SciPy."""

from convgrad.ops.convolution import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.ops.explanation import Explanation, explain
from convgrad.ops.pooling import (
    avg_pool,
    avg_pool_grad,
    col2im,
    im2col,
    max_pool,
    max_pool_grad,
    min_pool,
    min_pool_grad,
)
from convgrad.ops.prepared import prepare
from convgrad.ops.threads import get_num_threads, set_num_threads

__all__ = [
    "Explanation",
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
    "explain",
    "get_num_threads",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
    "prepare",
    "set_num_threads",
]
