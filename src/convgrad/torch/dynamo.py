"""What `torch.compile` records for a call, in place of reading the parser.

It is a module apart because it loads the compiler, which eager calls should not wait for.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from convgrad.geometry import GRADIENT_NAMES, Kind, Op, algebra
from convgrad.ops import dispatch
from convgrad.torch import operations, operators, tracing

torch.compiler.allow_in_graph(tracing.whole_call)


def record(kind: Kind, operands: Any, shared: Any, own: dict[str, Any]) -> Any:
    if isinstance(own.get("wrt"), (set, frozenset)):
        own = {"wrt": tuple(own["wrt"])}
    tensors = all(t is None or isinstance(t, torch.Tensor) for t in operands)
    if not (tensors and _is_literal((shared, tuple(own.values())))):
        return operations.serve(operations, kind, operands, shared, None, own)  # a graph break
    if all(t is None or _is_ordinary(t) for t in operands):
        return _on_kernels(kind.name, operands, shared, own)
    return tracing.whole_call(kind.name, operands, shared, own)


def _is_literal(value: Any) -> bool:
    """Tell whether a graph can hold an option."""
    if isinstance(value, (tuple, list)):
        return all(_is_literal(item) for item in value)
    return value is None or isinstance(value, (int, str, torch.SymInt))


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type == "cpu"


def _on_kernels(name: str, operands: Any, shared: Any, own: dict[str, Any]) -> Any:
    """Keep a call on our kernels, where a custom operator can stand for it."""
    # An operator has no rules for `torch.func` or forward mode, and an export must stand alone.
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    kind, is_apart = Kind[name], transformed or torch.compiler.is_exporting()
    if is_apart or kind is Kind.GRAD_BIAS or not tracing.is_traced(operands):
        return dispatch.call(kind, operands, shared, **own)
    op, tensors = operations.parse_traced(kind, operands, dispatch.named_options(kind, shared, own))
    is_recorded = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in tensors
    )
    if is_recorded and algebra.needs_steps(op, tensors):
        return _in_steps(op, tensors, shared, own)
    results = iter(operators.run(*(*tensors, None, None)[:3], *operators.encode(kind, shared, own)))
    if kind is Kind.GRADIENTS:
        return tuple(next(results) if role in op.wrt else None for role in GRADIENT_NAMES)
    return tuple(results) if op.indices else next(results)


def _in_steps(op: Op, tensors: Any, shared: Any, own: dict[str, Any]) -> Any:
    """The same for a call that has derivatives only by way of others."""
    if op.kind is Kind.GRADIENTS:
        grad, x, weight = tensors
        calls: tuple[Any, ...] = (
            (Kind.GRAD_INPUT.name, (grad, weight), shared, {"input_shape": tuple(x.shape)}),
            (
                Kind.GRAD_WEIGHT.name,
                (grad, x),
                shared,
                {"weight_shape": tuple(map(int, weight.shape)), "per_example": False},
            ),
            (
                Kind.GRAD_BIAS.name,
                (grad,),
                (),
                {"layout": dispatch.named_options(op.kind, shared, own)["layout"]},
            ),
        )
        pairs = zip(GRADIENT_NAMES, calls, strict=True)
        return tuple(_on_kernels(*call) if role in op.wrt else None for role, call in pairs)
    x = tensors[op.kind is Kind.EXTREME_GRAD]
    best, indices = _on_kernels(Kind.EXTREME.name, (x,), shared, own | {"return_indices": True})
    if op.kind is Kind.EXTREME:
        return best
    return _on_kernels(op.kind.name, (tensors[0], x, indices), shared, own)


torch.compiler.allow_in_graph(_on_kernels)
