"""Checking derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.autograd.mode import Mode
from convgrad.autograd.tensor import Tensor, as_array
from convgrad.autograd.walk import grad

Function = Callable[..., Any]


def check_grads(
    function: Function,
    args: Sequence[Any],
    *,
    order: int = 1,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the derivatives of `function` up to `order` are right.

    >>> check_grads(lambda a, b: (a * b).tanh(), ([0.5, 1.0], 2.0), order=3)

    `function` takes one Tensor for each of `args`, as a float64 or complex128 copy, and returns a
    Tensor or several. Along a random direction in each argument, its gradient is compared with a
    central difference of width `step`; then the same check is applied to the gradient.
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"order must be an int of at least 1, not {order!r}")
    if not isinstance(args, list | tuple) or not args:
        raise TypeError("args must be a tuple or list with one item for each argument")
    rng = np.random.default_rng(seed)
    points = [a.astype(complex if a.dtype.kind == "c" else float) for a in map(as_array, args)]
    with Mode(True):
        for level in range(1, order + 1):
            scalar = _projected(function, points, rng)
            # Rules may take a faster path when they are not recorded, so check both.
            gradients = [
                _gradient(scalar, create_graph)(*_variables(points))
                for create_graph in ([False, True] if level < order else [False])
            ]
            for i, point in enumerate(points):
                direction = _random(point, rng)
                ahead, behind = (
                    scalar(*_variables([*points[:i], point + h * direction, *points[i + 1 :]]))
                    for h in (step, -step)
                )
                expected = (ahead.item() - behind.item()) / (2 * step)
                noise = 8 * np.finfo(float).eps * abs(ahead.item()) / step
                for gradient in gradients:
                    actual = np.vdot(gradient[i].numpy(), direction).real
                    if not abs(actual - expected) <= atol + rtol * abs(expected) + noise:
                        raise AssertionError(
                            f"the derivative of order {level} in argument {i} is {actual:.9g} "
                            f"along a random direction, but differences give {expected:.9g}"
                        )
            function = _gradient(scalar, create_graph=True)


def _variables(points: list[Any]) -> list[Tensor]:
    return [Tensor(np.array(point), requires_grad=True) for point in points]


def _random(like: Any, rng: np.random.Generator) -> Any:
    values = rng.standard_normal(like.shape)
    return values + 1j * rng.standard_normal(like.shape) if like.dtype.kind == "c" else values


def _projected(function: Function, points: list[Any], rng: np.random.Generator) -> Function:
    """Return one real number made of all the results, weighted at random."""

    def results(*args: Tensor) -> list[Tensor]:
        result = function(*args)
        found = [
            r for r in (result if isinstance(result, list | tuple) else [result]) if r is not None
        ]
        if not found or not all(isinstance(r, Tensor) for r in found):
            raise TypeError(f"function must return Tensors, not {type(result).__name__}")
        return found

    weights = [_random(result, rng) for result in results(*_variables(points))]
    return lambda *args: sum(
        (result * weight).real.sum() for result, weight in zip(results(*args), weights, strict=True)
    )


def _gradient(scalar: Function, create_graph: bool) -> Function:
    def gradient(*args: Tensor) -> tuple[Tensor, ...]:
        value = scalar(*args)
        if not value.requires_grad:
            return tuple(Tensor(np.zeros_like(arg.data)) for arg in args)
        return grad(value, args, create_graph=create_graph)

    return gradient
