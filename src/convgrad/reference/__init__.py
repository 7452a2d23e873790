"""The array functions in plain NumPy: slow, and easy to check against the definition.

They take the same arguments as the fast ones, sum in double precision, and ignore `algorithm`.
"""

from convgrad.reference import points
from convgrad.reference.deformable import deform_conv, deform_conv_backward
from convgrad.reference.functions import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.reference.pooling import (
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
    "deform_conv",
    "deform_conv_backward",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
    "points",
]
