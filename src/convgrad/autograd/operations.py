"""The back end for Tensors. Each op is a recorded operation, whose rule is `algebra.adjoint`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.autograd.devices import compute
from convgrad.autograd.mode import recording
from convgrad.autograd.residence import shared_device
from convgrad.autograd.rules import Call, define
from convgrad.autograd.shapes import broadcast_to, moveaxis
from convgrad.autograd.tensor import Tensor, beside, is_tracked, wrap
from convgrad.geometry import Kind, Op, algebra
from convgrad.geometry.operands import is_sparse


def adopt(name: str, value: Any, operands: Sequence[Any]) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if is_sparse(value):
        raise TypeError(
            f"{name} is a scipy.sparse array, which cannot join a Tensor; use {name}.toarray(), or "
            f"pass the Tensor's .data and take the gradients with conv_backward"
        )
    return beside(value, next(other for other in operands if isinstance(other, Tensor)))


def run(op: Op, *tensors: Any) -> Any:
    if recording.get() and algebra.needs_steps(op, tensors) and any(map(is_tracked, tensors)):
        return algebra.in_steps(run, op, *tensors)
    if operation := _OPERATIONS.get(op.name):
        return operation(*tensors, op=op)
    # Several gradients at once, and none recorded.
    grad, x, weight = arrays = [tensor._data for tensor in tensors]
    if not type(grad) is type(x) is type(weight) is np.ndarray:
        shared_device(op.name, arrays)
    return tuple([None if array is None else wrap(array) for array in compute(op, *arrays)])


_LIBRARY = algebra.Library(run, moveaxis, broadcast_to)


def _rule(grad: Tensor, call: Call) -> Any:
    op = call.options["op"]
    kept = call.result if op.kind is Kind.NORMS else call.extras[0] if call.extras else None
    return algebra.adjoint(_LIBRARY, op, grad, call.inputs, call.needs, kept)


def _operation(kind: Kind, name: str) -> Callable[..., Any]:
    count = len(kind.operands)

    def forward(first: Any, second: Any = None, third: Any = None, *, op: Op) -> Any:
        return compute(op, *(first, second, third)[:count])

    read = " ".join(("first", "second", "third")[place] for place in algebra.reads(kind))
    saves: str | dict[str, str] = read
    if kind is Kind.NORMS:
        saves = f"{read} result"
    elif read == "first second":
        saves = {"first": "second", "second": "first"}
    return define(name, forward, _rule, saves, fresh=kind is not Kind.GRAD_BIAS)


_OPERATIONS = {
    name: _operation(kind, name)
    for kind in Kind
    if kind is not Kind.GRADIENTS
    for name in {kind.function, kind.function.replace("max", "min")}
}
