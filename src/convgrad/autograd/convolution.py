"""The convolution functions on Tensors.

`Re <conv(x, w), g>` is linear in each of `x`, `w` and `g`, and its three partial derivatives are
`conv_grad_input`, `conv_grad_weight` and `conv`. So each one's rule is made of the other two.
"""

from typing import Any

from convgrad import ops
from convgrad.autograd.rules import Call, Operation
from convgrad.autograd.tensor import Tensor
from convgrad.geometry import GRADIENT_NAMES

_conv = Operation(ops.conv)
_grad_input = Operation(ops.conv_grad_input)


def conv(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    """Run `convgrad.conv` on Tensors."""
    return _conv(x, weight, bias, **options)


@_conv.rule(saves="x weight", fresh=True)
def _conv_rule(grad: Tensor, call: Call) -> Any:
    x, weight, _ = call.inputs
    wrt = tuple(name for name, need in zip(GRADIENT_NAMES, call.needs, strict=True) if need)
    return ops.conv_backward(grad.data, x.data, weight.data, wrt=wrt, **call.options)
