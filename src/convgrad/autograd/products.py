"""Matrix products."""

from typing import Any

from convgrad.autograd.elementwise import conj, multiply
from convgrad.autograd.rules import Call, define
from convgrad.autograd.shapes import moveaxis, reshape, squeeze, swapaxes, transpose
from convgrad.autograd.tensor import Tensor, beside
from convgrad.ops.convolution import conv

# Multiply-adds from which BLAS may start threads. They would spin against ours afterwards, and
# make the bits depend on their number, so such products run on the convolution's tile.
_LARGE = 1 << 18


def _matmul_rule(grad: Tensor, call: Call) -> tuple[Any, Any]:
    a, b = call.inputs
    return (
        matmul(grad, swapaxes(conj(b), -1, -2)) if call.needs[0] else None,
        matmul(swapaxes(conj(a), -1, -2), grad) if call.needs[1] else None,
    )


_matmul = define(
    "matmul", lambda a, b: a @ b, _matmul_rule, {"a": "b", "b": "a"}, broadcasts=True, fresh=True
)


def _suits_tile(a: Tensor, b: Tensor) -> bool:
    large = b.ndim == 2 and a.size * b.shape[1] >= _LARGE
    return large and all(t.device == "cpu" and t.dtype.char in "fd" for t in (a, b))


def _on_tile(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as a convolution with one tap, along the rows of `a`."""
    rows = reshape(a, (1, -1, b.shape[0]))
    # The weight's gradient comes in the declared layout: make that the order in memory.
    if b.data.flags.f_contiguous:
        weight, layout = reshape(transpose(b), (1, *b.shape[::-1])), "WOI"
    else:
        weight, layout = reshape(b, (1, *b.shape)), "WIO"
    product = conv(rows, weight, layout="NWC", weight_layout=layout)
    return reshape(product, (*a.shape[:-1], b.shape[1]))


def matmul(a: Any, b: Any) -> Tensor:
    """Multiply matrices, stacks of them or vectors, as `numpy.matmul` does.

    >>> matmul([[1.0, 2.0]], [3.0, 4.0])
    Tensor([11.])
    """
    a, b = beside(a, b), beside(b, a)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return squeeze(matmul(a, b[:, None]), -1)
    if a.ndim == 1:
        return squeeze(matmul(a[None], b), -2)
    return _on_tile(a, b) if _suits_tile(a, b) else _matmul(a, b)


def dot(a: Any, b: Any) -> Tensor:
    """Sum over the last axis of `a` and the last but one of `b`, as `numpy.dot` does."""
    first, second = beside(a, b), beside(b, a)
    if not first.ndim or not second.ndim:
        return multiply(a, b)
    if second.ndim <= 2:
        return matmul(first, second)
    second = moveaxis(second, -2, 0)
    return reshape(matmul(first, second.flatten(1)), (*first.shape[:-1], *second.shape[1:]))
