"""Convolution and its gradients as custom operators, by which compiled graphs reach our kernels."""

import ast
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from convgrad.geometry import GRADIENT_NAMES, Kind
from convgrad.geometry.keys import freeze
from convgrad.gpu.operands import without_autocast
from convgrad.ops import dispatch
from convgrad.torch.host import Tensor


def encode(shared: Sequence[Any]) -> str:
    """Write checked options as text, since an operator's arguments each have one type."""
    return repr(freeze(shared))


_decode = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _conv(x: Tensor, weight: Tensor, bias: Tensor, options: str) -> Tensor:
    with without_autocast(x.device):  # The graph holds the casts.
        return dispatch.call(Kind.CONV, (x, weight, bias), _decode(options))


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, options: str, needs: list[bool]) -> Any:
    wrt = tuple(compress(GRADIENT_NAMES, needs))
    with without_autocast(x.device):
        found = dispatch.call(Kind.GRADIENTS, (grad, x, weight), _decode(options), wrt=wrt)
    return list(compress(found, needs))


def _empty_gradients(grad: Tensor, x: Tensor, weight: Tensor, options: str, needs: Any) -> Any:
    bias = dispatch.call(Kind.GRAD_BIAS, (grad,), (), layout=_layout(options))
    return [grad.new_empty(like.shape) for like in compress((x, weight, bias), needs)]


def _layout(options: str) -> Any:
    return dispatch.named_options(Kind.CONV, _decode(options), {})["layout"]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # PyTorch passes by name.
    x, weight, _, ctx.options = inputs
    ctx.save_for_backward(x, weight)


def _backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:
    needs = list(context.needs_input_grad[:3])
    found = iter(gradients(grad, *context.saved_tensors, context.options, needs))
    return *(next(found) if need else None for need in needs), None


conv = torch.library.custom_op(
    "convgrad::conv",
    _conv,
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, str options) -> Tensor",
)
gradients = torch.library.custom_op(
    "convgrad::conv_backward",
    _gradients,
    mutates_args=(),
    schema="(Tensor grad, Tensor x, Tensor weight, str options, bool[] needs) -> Tensor[]",
)
conv.register_fake(_conv)  # On fake tensors, a call is PyTorch's own operations.
conv.register_autograd(_backward, setup_context=_save)
gradients.register_fake(_empty_gradients)
