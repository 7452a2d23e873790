"""Any call and its adjoint as custom operators, by which compiled graphs reach our kernels."""

import ast
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from convgrad.geometry import Kind, Op, algebra
from convgrad.geometry.parsing import parse
from convgrad.gpu.operands import without_autocast
from convgrad.ops import dispatch
from convgrad.torch import primitive
from convgrad.torch.host import Tensor

_SIZE = "#"


def encode(kind: Kind, shared: Any, own: dict[str, Any]) -> tuple[str, list[Any] | None]:
    """Write a call as text, since an operator's arguments each have one type. The symbolic sizes
    among its options come apart from that."""
    sizes = []

    def plain(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return _SIZE
        return tuple(map(plain, value)) if isinstance(value, tuple | list) else value

    text = repr(plain((kind.name, shared, tuple(own.items()))))
    return text, sizes or None  # Autograd would take an empty list for one of tensors.


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _decode(text: str, sizes: Sequence[Any] | None) -> tuple[Kind, Any, dict[str, Any]]:
    left = iter(sizes or ())

    def filled(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(filled, value))
        return next(left) if value == _SIZE else value

    name, shared, own = filled(_literal(text)) if sizes else _literal(text)
    return Kind[name], shared, dict(own)


def _run(first: Tensor, second: Tensor, third: Tensor, text: str, sizes: Any) -> list[Tensor]:
    kind, shared, own = _decode(text, sizes)
    with without_autocast(first.device):  # The graph holds the casts.
        found = dispatch.call(kind, (first, second, third)[: len(kind.operands)], shared, **own)
    return [t for t in (found if isinstance(found, tuple) else [found]) if t is not None]


def _empty_results(*arguments: Any) -> list[Tensor]:
    """On fake tensors a call is PyTorch's own operations, of which only the shapes are kept."""
    return [result.new_empty(result.shape) for result in _run(*arguments)]


@functools.lru_cache(maxsize=1024)
def _op(text: str, sizes: tuple[int, ...], shapes: tuple[Any, ...]) -> Op:
    kind, shared, own = _decode(text, sizes)
    return parse(kind, shapes[: len(kind.operands)], **dispatch.named_options(kind, shared, own))


def _adjoint(outer: Tensor, kept: Tensor, *arguments: Any) -> list[Tensor]:
    *operands, text, sizes, needs = arguments
    op = _op(
        text, tuple(sizes or ()), tuple(None if t is None else tuple(t.shape) for t in operands)
    )
    count = len(op.kind.operands)
    with without_autocast(outer.device):
        found = algebra.adjoint(primitive.LIBRARY, op, outer, operands[:count], needs[:count], kept)
    return [gradient.resolve_conj().contiguous() for gradient in compress(found, needs)]


def _empty_gradients(outer: Tensor, kept: Tensor, *arguments: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in compress(arguments[:3], arguments[-1])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:  # PyTorch passes by name.
    *operands, ctx.text, ctx.sizes = inputs
    is_read = len(output) > 1 or _literal(ctx.text)[0] == Kind.NORMS.name
    ctx.save_for_backward(output[-1] if is_read else None, *operands)


def _backward(context: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    needs = [bool(need) for need in context.needs_input_grad[:3]]
    found = iter(adjoint(grads[0], *context.saved_tensors, context.text, context.sizes, needs))
    return *(next(found) if need else None for need in needs), None, None


_CALL = "Tensor first, Tensor? second, Tensor? third, str text, SymInt[]? sizes"
run = torch.library.custom_op(
    "convgrad::run", _run, mutates_args=(), schema=f"({_CALL}) -> Tensor[]"
)
adjoint = torch.library.custom_op(
    "convgrad::adjoint",
    _adjoint,
    mutates_args=(),
    schema=f"(Tensor outer, Tensor? kept, {_CALL}, bool[] needs) -> Tensor[]",
)
run.register_fake(_empty_results)
run.register_autograd(_backward, setup_context=_save)
adjoint.register_fake(_empty_gradients)
