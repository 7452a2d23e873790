"""Calls that a tracer is watching. It cannot see our kernels, so it is shown something else."""

from collections.abc import Sequence
from typing import Any

import torch

from convgrad.geometry import Kind
from convgrad.ops import dispatch
from convgrad.torch import needs


def whole_call(kind: str, operands: Any, shared: Any, own: dict[str, Any]) -> Any:
    """A public call as one node of a graph. Saved `torch.fx` graphs import it by this name."""
    return dispatch.call(Kind[kind], operands, shared, **own)


def is_traced(operands: Sequence[Any]) -> bool:
    """Tell whether the operands may hold no data, or PyTorch's operations are being recorded."""
    if not needs.are_met("functions"):
        return False
    if torch._C._is_tracing():
        raise RuntimeError(
            "convgrad's functions cannot be traced by torch.jit.trace; use torch.export, "
            "or torch.onnx.export with dynamo=True"
        )
    for value in operands:  # A `torch.fx` proxy has every attribute.
        if value is not None and getattr(value, "_python_dispatch", False) is not False:
            return True
    # Under `torch.func`, a wrapper hides what kind of tensor lies inside.
    return (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def record(tracer: Any, kind: Kind, operands: Any, shared: Any, own: dict[str, Any]) -> Any:
    """Add a call to a `torch.fx` graph, whose proxies have no shapes to parse it with."""
    result = tracer.create_proxy(
        "call_function", whole_call, (kind.name, operands, shared, own), {}
    )
    # A proxy does not know its length, so it cannot be spread over `Gradients`.
    return (result[0], result[1], result[2]) if kind is Kind.GRADIENTS else result
