"""The derivatives of the ops that gather, for any kind of array.

A point convolution is linear in its features and in its weight, so as in `algebra` its passes give
every order. A deformable one is not linear in its offsets. It has one op for its gradients, and
the derivatives that would need more are refused.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from convgrad.geometry.op import Kind, Op
from convgrad.geometry.parsing import interned
from convgrad.geometry.shapes import pointwise

Arrays = Sequence[Any]
Run = Callable[..., Any]


def refusal(op: Op) -> NotImplementedError:
    """Return the error for a derivative that a deformable op lacks."""
    if op.kind is Kind.DEFORM:
        return NotImplementedError("deform_conv has no forward-mode derivative; use reverse mode")
    return NotImplementedError(
        "deform_conv has first derivatives only, so its gradients cannot be differentiated again"
    )


def _pass(run: Run, op: Op, role: str, known: dict[str, Any]) -> Any:
    """Compute one array of a point convolution from the other two."""
    conv, table = op.geometry, known["table"]
    if role == "weight":
        return run(interned(Op(Kind.POINTS_WEIGHT, conv)), known["output"], known["input"], table)
    conv, source = (conv, "input") if role == "output" else (conv.turned(), "output")
    return run(interned(Op(Kind.POINTS, conv)), known[source], known["weight"], None, table)


def apart(run: Run, op: Op, *arrays: Any) -> tuple[Any, ...]:
    """Run `POINTS_GRADIENTS` as one op for each gradient."""
    known = dict(zip(op.kind.roles, arrays, strict=True))
    return tuple(_pass(run, op, r, known) if r in op.wrt else None for r in op.kind.results)


def _jointly(run: Run, op: Op, wrt: Collection[str], known: dict[str, Any]) -> dict[str, Any]:
    kind = Kind.DEFORM_GRADIENTS if op.kind is Kind.DEFORM else Kind.POINTS_GRADIENTS
    if not (wanted := frozenset(kind.results).intersection(wrt)):
        return {}
    found = run(interned(Op(kind, op.geometry, wrt=wanted)), *[known[r] for r in kind.roles])
    return dict(zip(kind.results, found, strict=True))


def _bias_gradient(run: Run, op: Op, outer: Any) -> Any:
    shape, axes = op.shapes[0], (0, 1, 2, 3)
    assert shape is not None
    if op.kind is Kind.POINTS:  # one example, with its channels last
        outer, shape, axes = outer[None], (1, *shape), (0, 2, 1)  # type: ignore[assignment]
    return run(interned(Op(Kind.GRAD_BIAS, pointwise(shape, axes))), outer)


def adjoint(run: Run, op: Op, outer: Any, inputs: Arrays, needs: Sequence[bool]) -> Arrays:
    """Return the gradient of each operand that `needs` one, given `outer`, that of the result."""
    kind = op.kind
    if kind is Kind.DEFORM_GRADIENTS:
        raise refusal(op)
    known = dict(zip(kind.roles, inputs, strict=True)) | {kind.results[0]: outer}
    wrt = [role for role, need in zip(kind.roles, needs, strict=True) if need]
    if kind is Kind.DEFORM or {"input", "weight"} <= {*wrt}:  # one sweep serves them all
        found = _jointly(run, op, wrt, known)
    else:
        found = {role: _pass(run, op, role, known) for role in wrt if role != "bias"}
    if "bias" in wrt:
        found["bias"] = _bias_gradient(run, op, outer)
    return tuple(map(found.get, kind.roles))


def tangent(run: Run, broadcast_to: Run, op: Op, inputs: Arrays, tangents: Arrays) -> Any:
    """Return the result's change for the operands' changes. None stands for zero."""
    kind, terms = op.kind, []
    if kind in (Kind.DEFORM, Kind.DEFORM_GRADIENTS):
        raise refusal(op)
    known = dict(zip(kind.roles, inputs, strict=True))
    for role, change in zip(kind.roles, tangents, strict=True):
        if change is not None and role == "bias":
            terms.append(broadcast_to(change, op.shapes[0]))
        elif change is not None and role != "table":
            terms.append(_pass(run, op, kind.results[0], known | {role: change}))
    return sum(terms[1:], terms[0]) if terms else None
