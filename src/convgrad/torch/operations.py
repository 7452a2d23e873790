"""The back end for PyTorch tensors. It settles the device and the types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convgrad import gpu
from convgrad.cpu.conv.planner import check_name
from convgrad.geometry import Array, Kind, Op, algebra, as_array
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.parsing import result_types
from convgrad.gpu.operands import check_devices, check_tensor, product_type, result_type
from convgrad.ops import dispatch
from convgrad.torch import needs, primitive, tracing
from convgrad.torch.host import Tensor, numpy_type, to_tensor, untraced
from convgrad.torch.portable import sizes


@untraced
def serve(
    back_end: Any, kind: Kind, operands: Sequence[Any], shared: Any, out: Any, own: dict[str, Any]
) -> Any:
    """Run a call on our kernels, unless a tracer is watching."""
    if not tracing.is_traced(operands):
        return dispatch.serve(back_end, kind, operands, shared, out, own)
    if kind.gathers:
        raise TypeError(
            f"{kind.function} needs tensors that hold data, so it cannot be exported or traced"
        )
    for value in operands:
        if isinstance(value, torch.fx.Proxy):
            return tracing.record(value.tracer, kind, operands, shared, own)
    from convgrad.torch.portable import calls  # It loads SymPy, which is slow.

    options = dispatch.named_options(kind, shared, own)
    return calls.run(*parse_traced(kind, operands, options), options)


def parse_traced(
    kind: Kind, operands: Sequence[Any], options: dict[str, Any]
) -> tuple[Op, Sequence[Tensor]]:
    """Check a call on the sizes that it is being traced with, and promote its operands."""
    named = zip(kind.operands, operands, strict=True)
    tensors = [None if value is None else adopt(name, value, operands) for name, value in named]
    op = sizes.parse_example(kind, tensors, options)
    _check_devices(op, tensors)
    (check_name if primitive.is_on_host(tensors[0]) else gpu.check_name)(op.algorithm)
    return op, _prepared(op, tensors)


def adopt(name: str, value: Any, operands: Sequence[Any]) -> Tensor:
    if isinstance(value, torch.Tensor):
        check_tensor(name, value)
        return value
    array = as_array(name, value)
    check_dtype(name, array.dtype)
    device = next(other.device for other in operands if isinstance(other, torch.Tensor))
    if name == "pairs":  # It is ours, and large.
        return to_tensor(array).to(device)
    # A copy, since PyTorch has no read-only, reversed or byte-swapped tensors.
    return to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C")).to(device)


def as_numpy(name: str, tensor: Tensor) -> Array:
    """Copy a tensor's values, from any device."""
    check_tensor(name, tensor)
    dtype = numpy_type(tensor.dtype)
    readable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor.clone()
    return np.asarray(readable.numpy(force=True), dtype)


def run(op: Op, *tensors: Tensor) -> Any:
    _check_devices(op, tensors)
    on_host = primitive.is_on_host(tensors[0])
    if op.kind.gathers:
        return _gathered(op, tensors)
    if op.kind is Kind.GRADIENTS and not on_host:  # No work is shared, so each has its own type.
        gpu.check_name(op.algorithm)
        return algebra.apart(run, op, *tensors)
    if on_host and not needs.are_met("functions"):
        return gpu.run(op, *_prepared(op, tensors))
    return primitive.apply(op, *_prepared(op, tensors))


def _gathered(op: Op, tensors: Sequence[Tensor]) -> Any:
    """These have no other kernels to fall back on. Autocast leaves them their types."""
    if not primitive.is_on_host(tensors[0]):
        raise TypeError(f"{op.name} does not take tensors on {tensors[0].device}; use .cpu()")
    if not needs.are_met("functions"):
        raise RuntimeError(f"{op.name} cannot run on this version of PyTorch")
    result_types(op.kind, *[None if t is None else numpy_type(t.dtype) for t in tensors])
    named = list(zip(op.kind.roles, tensors, strict=True))
    dtype = result_type(*[t for role, t in named if t is not None and role != "bias"])
    cast = [t if t is None or role == "table" else t.to(dtype) for role, t in named]
    return primitive.apply(op, *cast)


def _check_devices(op: Op, tensors: Sequence[Tensor]) -> None:
    named = zip(op.kind.operands, tensors, strict=True)
    check_devices({name: tensor.device for name, tensor in named if tensor is not None})


def _prepared(op: Op, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if op.kind is Kind.EXTREME_GRAD:  # The result is piecewise constant in x.
        return tensors[0], tensors[1].detach(), tensors[2]
    return tensors if op.kind.pools or op.kind is Kind.GRAD_BIAS else _promoted(op, tensors)


def _promoted(op: Op, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Cast the operands to one type, by PyTorch's promotion and its rule for autocast."""
    factors = tensors[:2] if "bias" in op.kind.operands else tensors
    dtype = product_type(*factors)
    # A cast would drop the imaginary part of a complex bias, so let that be refused.
    return tuple(
        t if t is None or t.dtype == dtype or t.is_complex() > dtype.is_complex else t.to(dtype)
        for t in tensors
    )
