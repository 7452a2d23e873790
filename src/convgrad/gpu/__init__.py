"""The back end for PyTorch tensors that are not on the CPU. It is reached through `convgrad.conv`
and its kin, and is not public. Its functions run on any device, so that they can be tested.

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
from convgrad.gpu.planner import explain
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
