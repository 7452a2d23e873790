"""The array functions in plain NumPy: slow, and easy to check against the definition.

They take the same arguments as the fast ones, sum in double precision, and ignore `algorithm`.
"""

from convgrad.reference.functions import (
    conv,
    conv_backward,
    conv_grad_bias,
    conv_grad_input,
    conv_grad_weight,
    conv_transpose,
)

__all__ = [
    "conv",
    "conv_backward",
    "conv_grad_bias",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_transpose",
]
