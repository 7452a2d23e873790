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
    if op.kind.gathers and any(t is not None and t.device != "cpu" for t in tensors):
        raise TypeError(f"{op.name} does not take Tensors on a GPU; use .to('cpu')")
    if recording.get() and algebra.needs_steps(op, tensors) and any(map(is_tracked, tensors)):
        return algebra.in_steps(run, op, *tensors)
    if operation := _OPERATIONS.get(op.name):
        return operation(*tensors, op=op)
    # Several gradients at once.
    arrays = [None if tensor is None else tensor._data for tensor in tensors]
    if not type(arrays[0]) is type(arrays[1]) is type(arrays[2]) is np.ndarray:
        shared_device(op.name, arrays)
    found = compute(op, *arrays)
    if op.kind is Kind.DEFORM_GRADIENTS:  # Left unrecorded, they would pass for constants.
        return tuple([None if a is None else _last_order(*tensors, op=op, found=a) for a in found])
    return tuple([None if array is None else wrap(array) for array in found])


_LIBRARY = algebra.Library(run, moveaxis, broadcast_to)


def _rule(grad: Tensor, call: Call) -> Any:
    op = call.options["op"]
    kept = call.result if op.kind is Kind.NORMS else call.extras[0] if call.extras else None
    return algebra.adjoint(_LIBRARY, op, grad, call.inputs, call.needs, kept)


def _operation(kind: Kind, name: str) -> Callable[..., Any]:
    count = len(kind.operands)

    def forward(
        a: Any, b: Any = None, c: Any = None, d: Any = None, e: Any = None, *, op: Op
    ) -> Any:
        return compute(op, *(a, b, c, d, e)[:count])

    read = " ".join("abcde"[place] for place in algebra.reads(kind))
    saves: str | dict[str, str] = read
    if kind is Kind.NORMS:
        saves = f"{read} result"
    elif read == "a b":
        saves = {"a": "b", "b": "a"}
    return define(name, forward, _rule, saves, fresh=kind is not Kind.GRAD_BIAS)


_last_order = define(Kind.DEFORM_GRADIENTS.function, lambda *_, op, found: found, _rule)
_OPERATIONS = {
    name: _operation(kind, name)
    for kind in Kind
    if len(kind.results) == 1
    for name in {kind.function, kind.function.replace("max", "min")}
}
