"""The first time a pooling call is seen: check it, and have the back end plan it.

`raw` holds the leading arguments of `describe_pooling` that the arrays do not give.
"""

from collections.abc import Callable
from typing import Any, Protocol

from convgrad.geometry import Array, result_type
from convgrad.geometry.options import parse_shape
from convgrad.geometry.pooling import (
    Pooling,
    check_pooled,
    describe_pooling,
    kept_type,
    lookup_axes,
    ordered_type,
)

Raw = tuple[Any, ...]


class Plan(Protocol):
    """`run` takes the arrays that the plan was made for, and returns the call's result."""

    @property
    def run(self) -> Callable[..., object]: ...

    @property
    def nbytes(self) -> int: ...


def _cpu() -> Any:
    from convgrad.cpu import pooling

    return pooling


def _describe(arguments: Raw) -> Pooling:
    return describe_pooling(*arguments)


def extreme(x: Array, raw: Raw, largest: bool, ceil_mode: bool, return_indices: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    return _cpu().extreme(pool, x, ordered_type(x.dtype), largest, return_indices)


def extreme_grad(grad: Array, x: Array, raw: Raw, ceil_mode: bool, largest: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    ordered_type(x.dtype)
    check_pooled("grad", grad, pool.output_shape)
    return _cpu().extreme_grad(pool, grad, x, result_type(grad=grad.dtype), largest)


def indexed_grad(grad: Array, indices: Array, raw: Raw, ceil_mode: bool) -> Any:
    pool = _describe((*raw, ceil_mode))
    check_pooled("grad", grad, pool.output_shape)
    check_pooled("indices", indices, pool.output_shape)
    lookup_axes(pool.input_shape, indices, layout=raw[-1])
    return _cpu().indexed_grad(pool, grad, indices, result_type(grad=grad.dtype))


def average(x: Array, raw: Raw, ceil_mode: bool, count_padding: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    return _cpu().average(pool, x, result_type(x=x.dtype), count_padding)


def average_grad(grad: Array, raw: Raw, ceil_mode: bool, count_padding: bool) -> Any:
    pool = _describe((*raw, ceil_mode))
    check_pooled("grad", grad, pool.output_shape)
    return _cpu().average_grad(pool, grad, result_type(grad=grad.dtype), count_padding)


def im2col(x: Array, raw: Raw) -> Any:
    return _cpu().im2col(describe_pooling(x.shape, *raw), x, kept_type("x", x.dtype))


def col2im(columns: Array, raw: Raw) -> Any:
    pool = describe_pooling(*raw)
    check_pooled("columns", columns, pool.columns_shape)
    return _cpu().col2im(pool, columns, result_type(columns=columns.dtype))


def gather(x: Array, indices: Array, raw: Raw) -> Any:
    axes = lookup_axes(x.shape, indices, *raw)
    return _cpu().gather(x, indices, axes, kept_type("x", x.dtype))


def scatter(values: Array, indices: Array, raw: Raw) -> Any:
    shape = parse_shape("input_shape", raw[0])
    axes = lookup_axes(shape, indices, raw[1])
    if values.shape != indices.shape:
        raise ValueError(f"values must have the indices' shape {indices.shape}, not {values.shape}")
    return _cpu().scatter(values, indices, shape, axes, result_type(values=values.dtype))
