"""Gradient clipping, to be called between `backward` and the optimiser's `step`."""

import math
from collections.abc import Iterable
from numbers import Real

import numpy as np

from convgrad.autograd import Tensor, as_tensor, no_grad
from convgrad.autograd.precision import wide
from convgrad.nn.arguments import not_negative

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(parameters, Iterable):
        raise TypeError(
            "parameters must be Tensors, such as model.parameters(), "
            f"but is {type(parameters).__name__}"
        )
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in listed:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters must hold Tensors, but one is {type(parameter).__name__}")
    return [parameter.grad for parameter in listed if parameter.grad is not None]


def _norm(values: Tensor, order: float) -> float:
    sizes = wide(values).abs()
    largest = float(sizes.max())
    if order == math.inf or not 0 < largest < math.inf:
        return largest
    # Scaled first, since the gradients that need clipping are those whose powers overflow.
    return largest * math.pow(float(((sizes / largest) ** order).sum()), 1 / order)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return the norm before.

    >>> weight = Tensor([0.0, 0.0], requires_grad=True)
    >>> weight.grad = [3.0, 4.0]
    >>> clip_grad_norm_(weight, 1).item(), weight.grad.numpy().round(3).tolist()
    (5.0, [0.6, 0.8])

    `foreach` has no effect.
    """
    limit, order = not_negative("max_norm", max_norm), math.inf if norm_type == "inf" else norm_type
    if not isinstance(order, Real) or not float(order) > 0:
        raise ValueError(f"norm_type must be a positive number or 'inf', not {norm_type!r}")
    grads = [grad for grad in _gradients(parameters) if grad.size]
    with no_grad():
        total = _norm(as_tensor([0.0, *(_norm(g, float(order)) for g in grads)]), float(order))
        if error_if_nonfinite and not math.isfinite(total):
            raise RuntimeError(f"the gradients' norm is {total}, so they cannot be clipped")
        if not (scale := limit / (total + 1e-6)) >= 1:  # NaN spreads, as in PyTorch.
            for grad in grads:
                grad.copy_(wide(grad) * scale)
        dtype = np.result_type(np.float32, *{wide(grad).real.dtype for grad in grads})
    with np.errstate(over="ignore"):
        return as_tensor(np.array(total, dtype))


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Limit each cell of the gradients to within `clip_value` of zero. `foreach` has no effect."""
    limit, grads = not_negative("clip_value", clip_value), _gradients(parameters)
    if any(grad.dtype.kind == "c" for grad in grads):
        raise TypeError("complex gradients have no order to clip by; use clip_grad_norm_")
    with no_grad():
        for grad in grads:
            grad.copy_(wide(grad).clip(-limit, limit))
