"""The public functions on PyTorch tensors of any device, differentiable by PyTorch's autograd.

Every geometry is lowered to three plain passes, which run on cuDNN or on Triton kernels.
Importing this package imports PyTorch; Triton is imported when one of its kernels is first run.
"""

from convgrad.gpu.convolution import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.gpu.planner import ALGORITHM_NAMES, explain
from convgrad.gpu.pooling import (
    avg_pool,
    avg_pool_grad,
    col2im,
    gather,
    im2col,
    max_pool,
    max_pool_grad,
    min_pool,
    min_pool_grad,
    scatter,
)

__all__ = [
    "ALGORITHM_NAMES",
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
    "gather",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
    "scatter",
]
