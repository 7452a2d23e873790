"""The primitive for the ops that gather. JAX has no operation of its own that could stand in.

Its operands are the op's that are not None, and `places` says which those are. A deformable
convolution's tangent is a call with `moving` places, whose changes follow the operands. That
can only be transposed, which gives all its gradients in one sweep.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convgrad.geometry import Kind, Op, gathering
from convgrad.jax import host, needs
from convgrad.jax.defining import define

Arrays = Sequence[Any]
Places = tuple[int, ...]


def run(op: Op, *arrays: Any) -> Any:
    """Compute an op from operands of one type."""
    if op.kind is Kind.GRAD_BIAS:
        batch, _, *space = op.geometry.data_axes
        return arrays[0].sum((batch, *space))
    if op.kind is Kind.POINTS_GRADIENTS:
        return gathering.apart(run, op, *arrays)
    places = tuple(place for place, array in enumerate(arrays) if array is not None)
    given = [arrays[place] for place in places]
    if host.is_left_to_jax(*given):
        raise _elsewhere(op)
    found = iter(_primitive.bind(*given, op=op, places=places, moving=()))
    results = tuple(None if shape is None else next(found) for shape in op.shapes)
    return results if len(results) > 1 else results[0]


def _elsewhere(op: Op) -> NotImplementedError:
    return NotImplementedError(
        f"{op.name} runs only on this process's CPU, with a version of JAX that convgrad knows: "
        "it cannot be exported, sharded over a mesh, or run on another device"
    )


def _placed(op: Op, values: Arrays, places: Places) -> list[Any]:
    return list(map(dict(zip(places, values, strict=False)).get, range(len(op.kind.roles))))


def _result_types(first: Any, *others: Any, op: Op, **_: Places) -> list[Any]:
    return [jax.core.ShapedArray(shape, first.dtype) for shape in op.shapes if shape is not None]


def _on_cpu(*arrays: Any, op: Op, places: Places) -> Any:
    operands, results = _placed(op, arrays, places), _result_types(*arrays, op=op)
    if all(array.size for array in (*arrays, *results)):
        wanted = iter(results)
        return host.call_kernel(op, [shape and next(wanted) for shape in op.shapes], *operands)
    bias = dict(zip(op.kind.roles, operands, strict=True)).get("bias")
    if bias is not None:
        return [lax.broadcast_in_dim(bias, results[0].shape, (1,))]
    return [jnp.zeros(result.shape, result.dtype) for result in results]


def _lower(context: Any, *operands: Any, op: Op, places: Places, moving: Places) -> Any:
    if moving:
        raise gathering.refusal(op)
    if not host.runs_here(context):
        raise _elsewhere(op)
    return mlir.lower_fun(_on_cpu, multiple_results=True)(context, *operands, op=op, places=places)


def _jvp(arrays: Arrays, tangents: Arrays, *, op: Op, places: Places, moving: Places) -> Any:
    if moving or op.kind is Kind.DEFORM_GRADIENTS:
        raise gathering.refusal(op.but(kind=Kind.DEFORM_GRADIENTS))
    results = _primitive.bind(*arrays, op=op, places=places, moving=())
    changes = {at: t for at, t in zip(places, tangents, strict=True) if type(t) is not ad.Zero}
    if not changes:
        return results, [ad.Zero(jax.typeof(results[0]).to_tangent_aval())]
    if op.kind is Kind.DEFORM:
        operands = *arrays, *changes.values()
        return results, _primitive.bind(*operands, op=op, places=places, moving=tuple(changes))
    inputs, moved = _placed(op, arrays, places), _placed(op, [*changes.values()], (*changes,))
    return results, [gathering.tangent(run, jnp.broadcast_to, op, inputs, moved)]


def _transpose(cotangents: Arrays, *operands: Any, op: Op, places: Places, moving: Places) -> Any:
    if type(cotangents[0]) is ad.Zero:
        return [None] * len(operands)
    unknown = [ad.is_undefined_primal(operand) for operand in operands]
    if op.kind is Kind.DEFORM and not moving:
        raise NotImplementedError("deform_conv cannot be transposed as it stands; use jax.vjp")
    spots = list(zip((*places, *moving), unknown, strict=True))
    known = _placed(op, [None if u else a for a, u in zip(operands, unknown, strict=True)], places)
    needed = [(place, True) in spots for place in range(len(known))]
    gradients = gathering.adjoint(run, op, cotangents[0], known, needed)
    return [gradients[place] if is_unknown else None for place, is_unknown in spots]


def _batch(arrays: Arrays, axes: Arrays, **parameters: Any) -> tuple[Any, Any]:
    """There is no wider op, so this is a loop."""
    pairs = enumerate(zip(arrays, axes, strict=True))
    mapped = {n: jnp.moveaxis(array, at, 0) for n, (array, at) in pairs if at is not None}

    def one(slices: dict[int, Any]) -> Any:
        return _primitive.bind(*[slices.get(*each) for each in enumerate(arrays)], **parameters)

    results = lax.map(one, mapped)
    return results, [0] * len(results)


if needs.ARE_MET:
    from jax.interpreters import ad, mlir

    _primitive = define("convgrad_gathering", _result_types, _lower, _jvp, _transpose, _batch)
