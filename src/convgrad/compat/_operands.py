"""What the dialects share: steps that treat NumPy arrays and Tensors alike."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from convgrad import autograd
from convgrad.autograd import Tensor
from convgrad.geometry import Array, as_array
from convgrad.geometry.dtypes import check_dtype

# Anything NumPy reads as an array, or a Tensor. A result is a Tensor if any operand is one.
Operand: TypeAlias = Any


def operand(name: str, value: Operand, ndim: int | None = None) -> Operand:
    """Return a Tensor as it is, so that it stays in its graph, and anything else as an array."""
    array: Operand = value if isinstance(value, Tensor) else as_array(name, value)
    check_dtype(name, array.dtype)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but its shape is {array.shape}")
    return array


def values(array: Operand) -> Array:
    """Return an operand's numbers, for decisions that have no derivative."""
    return np.asarray(array.numpy() if isinstance(array, Tensor) else array)


def replace(array: Operand, mask: Array, value: Any) -> Operand:
    """Return `array` with `value` wherever `mask` is set; those cells pass no gradient."""
    if not mask.any():
        return array
    where: Any = autograd.where if isinstance(array, Tensor) else np.where
    return where(mask, np.asarray(value, array.dtype), array)


def cast(array: Operand, dtype: DTypeLike) -> Operand:
    """Return `array` in `dtype`, copying only if it has another type."""
    return array if array.dtype == dtype else array.astype(dtype)


def contiguous(array: Operand) -> Operand:
    """Put a flipped or transposed result in C order, as the public functions return theirs."""
    return array if isinstance(array, Tensor) else np.ascontiguousarray(array)


def shared_type(**operands: Operand) -> np.dtype[Any]:
    """Return the one element type of the operands, for systems that do not promote."""
    dtypes: dict[str, np.dtype[Any]] = {
        name: np.dtype(array.dtype.type) for name, array in operands.items()
    }
    if len(set(dtypes.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"the operands must have one type, but {found}; convert with .astype")
    return dtypes.popitem()[1]


def check_shape(name: str, array: Operand, shape: tuple[int, ...], meaning: str) -> None:
    """Require a shape before a reshape, which would accept any array of the same size."""
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), not {array.shape}")
