"""Sums of 16-bit floats are taken in float32 and rounded once.

In its own type a sum of ones stops at 256 in bfloat16 and at 2,048 in float16.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from convgrad.autograd.tensor import Tensor, as_tensor

F = TypeVar("F", bound=Callable[..., Tensor])


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Return whether a type that a Tensor can hold is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def wide(x: Any) -> Any:
    """Return an array or Tensor of 16-bit floats in float32, and any other as it is."""
    return x.astype(np.float32) if is_narrow(x.dtype) else x


def rounded(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Undo `wide`, for a result that would otherwise have had this type."""
    return x.astype(dtype) if is_narrow(dtype) else x


def widened(function: F) -> F:
    """Let a function of a Tensor `x`, and so its gradient, work in at least float32."""

    @functools.wraps(function)
    def wrapper(x: Any, *args: Any, **options: Any) -> Tensor:
        tensor = as_tensor(x)
        return rounded(function(wide(tensor), *args, **options), tensor.dtype)

    return cast(F, wrapper)


def refined(array: Any, unrounded: Any) -> Any:
    """Return a 16-bit array in float32, from `unrounded` wherever it still rounds to that."""
    return np.where(unrounded.astype(array.dtype) == array, unrounded, wide(array))
