"""The back end for JAX arrays: each public function, under its own name."""

from convgrad.jax.convolution import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.jax.pooling import (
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
