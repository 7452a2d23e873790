"""The back end for PyTorch tensors. It settles the device and the types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from convgrad import gpu
from convgrad.geometry import Array, Kind, Op, algebra, as_array
from convgrad.geometry.dtypes import check_dtype
from convgrad.gpu.operands import check_devices, check_tensor, product_type
from convgrad.ops import dispatch
from convgrad.torch import needs, primitive
from convgrad.torch.host import Tensor, numpy_type, to_tensor, untraced


@untraced
def serve(*call: Any) -> Any:
    """Keep `torch.compile` out of the parser too."""
    return dispatch.serve(*call)


def adopt(name: str, value: Any, operands: Sequence[Any]) -> Tensor:
    if isinstance(value, torch.Tensor):
        check_tensor(name, value)
        return value
    array = as_array(name, value)
    check_dtype(name, array.dtype)
    device = next(other.device for other in operands if isinstance(other, torch.Tensor))
    # A copy, since PyTorch has no read-only, reversed or byte-swapped tensors.
    return to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C")).to(device)


def as_numpy(name: str, tensor: Tensor) -> Array:
    """Copy a tensor's values, from any device."""
    check_tensor(name, tensor)
    dtype = numpy_type(tensor.dtype)
    readable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor.clone()
    return np.asarray(readable.numpy(force=True), dtype)


def run(op: Op, *tensors: Tensor) -> Any:
    named = zip(op.kind.operands, tensors, strict=True)
    check_devices({name: tensor.device for name, tensor in named if tensor is not None})
    on_host = primitive.is_on_host(tensors[0])
    if op.kind is Kind.GRADIENTS and not on_host:  # No work is shared, so each has its own type.
        gpu.check_name(op.algorithm)
        return algebra.apart(run, op, *tensors)
    if op.kind is Kind.EXTREME_GRAD:  # The result is piecewise constant in x.
        tensors = tensors[0], tensors[1].detach(), tensors[2]
    elif not op.kind.pools and op.kind is not Kind.GRAD_BIAS:
        tensors = _promoted(op, tensors)
    if on_host:
        if not needs.are_met("functions"):
            return gpu.run(op, *tensors)
        _check_eager(op, tensors)
    return primitive.apply(op, *tensors)


def _promoted(op: Op, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Cast the operands to one type, by PyTorch's promotion and its rule for autocast."""
    factors = tensors[:2] if "bias" in op.kind.operands else tensors
    dtype = product_type(*factors)
    # A cast would drop the imaginary part of a complex bias, so let that be refused.
    return tuple(
        t if t is None or t.dtype == dtype or t.is_complex() > dtype.is_complex else t.to(dtype)
        for t in tensors
    )


def _check_eager(op: Op, tensors: Sequence[Tensor]) -> None:
    """A tracer cannot see our kernels, and would record their result as a constant."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if proxies is not None or torch._C._is_tracing():
        raise RuntimeError(
            f"convgrad.{op.name} cannot be traced or exported; use PyTorch's own function, "
            f"which convgrad.torch.enable() speeds up"
        )
    for tensor in tensors:
        if tensor is not None and tensor._python_dispatch:
            raise TypeError(
                f"convgrad.{op.name} needs tensors that hold their own data, "
                f"not a {type(tensor).__name__}"
            )
