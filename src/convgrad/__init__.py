"""Convolution and pooling with every gradient, on SIMD kernels generated for this CPU.

>>> import convgrad as cg
>>> x, weight = [[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]]
>>> y = cg.conv(x, weight)
>>> y
array([[[1., 2.]]])
>>> cg.conv_backward(y, x, weight).weight
array([[[ 5., 10.]]])
"""

import importlib
from typing import TYPE_CHECKING

from convgrad import points, process, reference  # noqa: F401  # `process` guards the lazy imports.
from convgrad.ops.convolution import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_grad_weight_norms,
    conv_transpose,
)
from convgrad.ops.deformable import deform_conv, deform_conv_backward
from convgrad.ops.explanation import explain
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

if TYPE_CHECKING:
    from convgrad.autograd import Tensor, check_grads, grad, no_grad

__version__ = "0.1.0"

__all__ = [
    "Tensor",
    "avg_pool",
    "avg_pool_grad",
    "check_grads",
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
    "explain",
    "get_num_threads",
    "grad",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "min_pool",
    "min_pool_grad",
    "no_grad",
    "points",
    "prepare",
    "reference",
    "set_num_threads",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would take it as leave to use any name

    def __getattr__(name: str) -> object:
        """Load autograd on first use, so that users of plain arrays do not wait for it."""
        if name not in __all__:
            raise AttributeError(f"module 'convgrad' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module("convgrad.autograd"), name)
        return value
