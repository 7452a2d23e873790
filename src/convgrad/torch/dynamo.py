"""What `torch.compile` records for a call, in place of reading the parser.

It is a module apart because it loads the compiler, which eager calls should not wait for.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from convgrad.geometry import Kind
from convgrad.ops import dispatch
from convgrad.torch import operations, operators, tracing

torch.compiler.allow_in_graph(tracing.whole_call)


def record(kind: Kind, operands: Any, shared: Any, own: dict[str, Any]) -> Any:
    if isinstance(own.get("wrt"), (set, frozenset)):
        own = {"wrt": tuple(own["wrt"])}
    tensors = all(t is None or isinstance(t, torch.Tensor) for t in operands)
    if not (tensors and _is_literal((shared, tuple(own.values())))):
        return operations.serve(operations, kind, operands, shared, None, own)  # a graph break
    if kind is Kind.CONV and all(t is None or _is_ordinary(t) for t in operands):
        return _conv(operands, shared)
    return tracing.whole_call(kind.name, operands, shared, own)


def _is_literal(value: Any) -> bool:
    """Tell whether a graph can hold an option."""
    if isinstance(value, (tuple, list)):
        return all(_is_literal(item) for item in value)
    return value is None or isinstance(value, (int, str, torch.SymInt))


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type == "cpu"


def _conv(operands: Any, shared: Any) -> Any:
    """Keep a convolution on our kernels, where a custom operator can stand for it."""
    # An operator has no rules for `torch.func` or forward mode, and an export must stand alone.
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or torch.compiler.is_exporting() or not tracing.is_traced(operands):
        return dispatch.call(Kind.CONV, operands, shared)
    options = dispatch.named_options(Kind.CONV, shared, {})
    _, tensors = operations.parse_traced(Kind.CONV, operands, options)
    return operators.conv(*tensors, operators.encode(shared))


torch.compiler.allow_in_graph(_conv)
