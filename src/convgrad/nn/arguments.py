"""Checks and conversions that the layers share."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from convgrad.autograd import Parameter, Tensor, no_grad

Input: TypeAlias = Tensor | ArrayLike
Random: TypeAlias = np.random.Generator | int | None


@no_grad
def assign(tensor: Tensor, values: ArrayLike) -> Tensor:
    """Write through the Tensor, so that a graph which saved the old values notices."""
    tensor[...] = values
    return tensor


def float_type(dtype: DTypeLike) -> np.dtype[Any]:
    parsed = np.dtype(dtype)
    if parsed.kind != "f":
        raise TypeError(f"dtype must be a real floating type such as 'float32', not {parsed}")
    return parsed


def uniform_parameter(
    shape: tuple[int, ...], fan_in: int, dtype: DTypeLike, rng: np.random.Generator
) -> Parameter:
    """PyTorch's default for weights and biases alike: uniform within 1 / sqrt(fan_in)."""
    bound = fan_in**-0.5
    return Parameter(rng.uniform(-bound, bound, shape).astype(float_type(dtype)))


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")
    return float(value)


def not_negative(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0, not {value!r}")
    return float(value)


def shaped(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tensor.shape}")
    return tensor


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return value


def is_batched(name: str, x: Tensor, rank: int) -> bool:
    """Whether `x` has a batch axis before its channels and `rank` spatial axes."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{name} takes (batch, channels) and {rank} spatial axes, with or "
            f"without the batch, but the input's shape is {x.shape}"
        )
    return x.ndim == rank + 2
