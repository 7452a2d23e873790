"""Checks on the arrays of a call, shared by the public functions and the reference."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convgrad.geometry.options import as_items

Array: TypeAlias = NDArray[Any]


class Gradients(NamedTuple):
    """The gradients of a convolution; None for those that were not asked for."""

    input: Array | None
    weight: Array | None
    bias: Array | None


GRADIENT_NAMES = ("input", "weight", "bias")

OUT_WATCHERS: list[Callable[[Array], None]] = []
"""Each is told of every `out` that is about to be written. Importing autograd adds one."""


def as_array(name: str, value: object) -> Array:
    """View `value` as a plain array, refusing kinds that would lose their meaning."""
    if type(value) is np.ndarray:
        return value
    if value is None:
        raise TypeError(f"{name} must be an array, not None")
    if _is_masked(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled(0)")
    if is_sparse(value):
        raise TypeError(f"{name} is a scipy.sparse array, which is not supported; use .toarray()")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None


def check_out(
    out: object, shape: tuple[int, ...], dtype: np.dtype[Any], *operands: Array | None
) -> Array:
    """Return `out` as a plain array, if a result can safely be written to it."""
    if type(out) is not np.ndarray:
        if not isinstance(out, np.ndarray) or _is_masked(out):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        out = np.asarray(out)
    check_form(out, shape, dtype)
    if not out.flags.writeable:
        raise ValueError("out must be writable, but it is read-only")
    for operand in operands:
        if operand is not None and _overlap(out, operand):
            raise ValueError("out must not overlap an operand, which is read while out is written")
    for watcher in OUT_WATCHERS:
        watcher(out)
    return out


def check_form(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Require `out` to be like the result, and C-contiguous."""
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape {shape}, not {out.shape}")
    if out.dtype != dtype:
        raise TypeError(f"out must have the result's dtype {dtype}, not {out.dtype}")
    if not out.flags.c_contiguous:
        raise ValueError(f"out must be C-contiguous, but its strides are {out.strides}")


def parse_wrt(wrt: object, known: tuple[str, ...] = GRADIENT_NAMES) -> frozenset[str]:
    """Return the names of the gradients that `wrt` asks for."""
    names = list(wrt) if isinstance(wrt, set | frozenset) else as_items(wrt, "wrt")
    if names is None:
        names = [wrt]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"wrt takes names from {known}, not {name!r}")
        if name.lower() not in known:
            raise ValueError(f"wrt takes names from {known}, not {name!r}")
    return frozenset(name.lower() for name in names)


def is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def _is_masked(value: object) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def _overlap(first: Array, second: Array) -> bool:
    # The exact test can take exponential time, so it gives up and assumes the worst.
    try:
        return bool(np.shares_memory(first, second, 100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
