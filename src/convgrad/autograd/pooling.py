"""Pooling and patches on Tensors.

Once its winners are known, max or min pooling is a gather. So everything here is linear, and
comes in pairs that are each other's gradient.
"""

from typing import Any

from convgrad import ops
from convgrad.autograd.devices import bridged
from convgrad.autograd.rules import Call, Operation, operation
from convgrad.autograd.tensor import Tensor
from convgrad.geometry.options import without
from convgrad.ops import pooling

_gather = Operation(bridged(pooling.gather))
_scatter = Operation(bridged(pooling.scatter))
max_pool = Operation(bridged(ops.max_pool))
min_pool = Operation(bridged(ops.min_pool))
avg_pool = Operation(bridged(ops.avg_pool))
avg_pool_grad = Operation(bridged(ops.avg_pool_grad))
im2col = Operation(bridged(ops.im2col))
col2im = Operation(bridged(ops.col2im))
_max_pool_grad = bridged(ops.max_pool_grad)


def _pair(forward: Operation, adjoint: Operation) -> None:
    """Make two linear operations each other's rule; the second also takes `input_shape`."""
    forward.rule(saves="", fresh=True)(
        lambda grad, call: adjoint(grad, input_shape=call.shapes[0], **call.options)
    )
    adjoint.rule(saves="", fresh=True)(
        lambda grad, call: forward(grad, **without(call.options, "input_shape"))
    )


_pair(avg_pool, avg_pool_grad)
_pair(im2col, col2im)


@_gather.rule(saves="indices", fresh=True)
def _gather_rule(grad: Tensor, call: Call) -> tuple[Any, None]:
    return _scatter(grad, call.inputs[1], input_shape=call.shapes[0], **call.options), None


@_scatter.rule(saves="indices", fresh=True)
def _scatter_rule(grad: Tensor, call: Call) -> tuple[Any, None]:
    return _gather(grad, call.inputs[1], layout=call.options["layout"]), None


@max_pool.rule(saves="", fresh=True)
@min_pool.rule(saves="", fresh=True)
def _extreme_rule(grad: Tensor, call: Call) -> Any:
    (indices,) = call.extras
    return _scatter(grad, indices, input_shape=call.shapes[0], layout=call.options.get("layout"))


@operation
def extreme_pool_grad(grad: Any, x: Any, indices: Any, **options: Any) -> Any:
    """Return the gradient of max or min pooling, which are alike once the indices are known."""
    return _max_pool_grad(grad, x, indices=indices, **options)


@extreme_pool_grad.rule(saves={"grad": "indices"}, fresh=True)
def _extreme_grad_rule(outer: Tensor, call: Call) -> tuple[Any, None, None]:
    # The result is piecewise constant in x.
    indices, layout = call.inputs[2], call.options.get("layout")
    return _gather(outer, indices, layout=layout) if call.needs[0] else None, None, None
