"""Convolution with every gradient, on SIMD kernels generated for this CPU.

>>> import convgrad as cg
>>> x, weight = [[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]]
>>> y = cg.conv(x, weight)
>>> y
array([[[1., 2.]]])
>>> cg.conv_backward(y, x, weight).weight
array([[[ 5., 10.]]])
"""

from convgrad import reference
from convgrad.ops import (
    avg_pool,
    avg_pool_grad,
    col2im,
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose,
    explain,
    get_num_threads,
    im2col,
    max_pool,
    max_pool_grad,
    min_pool,
    min_pool_grad,
    set_num_threads,
)

__version__ = "0.1.0"

__all__ = [
    "avg_pool",
    "avg_pool_grad",
    "col2im",
    "conv",
    "conv_backward",
    "conv_grad_bias",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
    "explain",
    "get_num_threads",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
    "reference",
    "set_num_threads",
]
