"""The first time a pooling call is seen: check it, and have the back end plan it.

`raw` holds the leading arguments of `describe_pooling` that the arrays do not give.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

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


def _plan(name: str, arguments: Callable[..., Raw], arrays: Raw, *results: Raw) -> Any:
    """`arguments` puts the operands and the results in the order that the planner takes."""
    from convgrad import cpu
    from convgrad.cpu import pooling

    inner = getattr(pooling, name)(*arguments(*arrays, *(cpu.empty(*r) for r in results)))

    def run(*arrays: Array) -> object:
        made = [cpu.empty(*result) for result in results]
        inner.run(*arrays, *made)
        return made[0] if len(made) == 1 else tuple(made)

    return cpu.Plan(run, inner.nbytes)


def _describe(arguments: Raw) -> Pooling:
    return describe_pooling(*arguments)


def extreme(x: Array, raw: Raw, largest: bool, ceil_mode: bool, return_indices: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    results = [(pool.output_shape, t) for t in (ordered_type(x.dtype), np.dtype(np.int64))]
    return _plan("extreme", lambda *a: (pool, largest, *a), (x,), *results[: 1 + return_indices])


def extreme_grad(grad: Array, x: Array, raw: Raw, ceil_mode: bool, largest: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    ordered_type(x.dtype)
    check_pooled("grad", grad, pool.output_shape)
    dx = pool.input_shape, result_type(grad=grad.dtype)
    return _plan("extreme_grad", lambda *a: (pool, *a, largest), (grad, x), dx)


def indexed_grad(grad: Array, indices: Array, raw: Raw, ceil_mode: bool) -> Any:
    pool = _describe((*raw, ceil_mode))
    check_pooled("grad", grad, pool.output_shape)
    check_pooled("indices", indices, pool.output_shape)
    lookup_axes(pool.input_shape, indices, layout=raw[-1])
    dx = pool.input_shape, result_type(grad=grad.dtype)
    return _plan("indexed_grad", lambda *a: (pool, *a), (grad, indices), dx)


def average(x: Array, raw: Raw, ceil_mode: bool, count_padding: bool) -> Any:
    pool = _describe((x.shape, *raw, ceil_mode))
    y = pool.output_shape, result_type(x=x.dtype)
    return _plan("average", lambda *a: (pool, *a, count_padding), (x,), y)


def average_grad(grad: Array, raw: Raw, ceil_mode: bool, count_padding: bool) -> Any:
    pool = _describe((*raw, ceil_mode))
    check_pooled("grad", grad, pool.output_shape)
    dx = pool.input_shape, result_type(grad=grad.dtype)
    return _plan("average_grad", lambda *a: (pool, *a, count_padding), (grad,), dx)


def im2col(x: Array, raw: Raw) -> Any:
    pool = describe_pooling(x.shape, *raw)
    columns = pool.columns_shape, kept_type("x", x.dtype)
    return _plan("im2col", lambda *a: (pool, *a), (x,), columns)


def col2im(columns: Array, raw: Raw) -> Any:
    pool = describe_pooling(*raw)
    check_pooled("columns", columns, pool.columns_shape)
    dx = pool.input_shape, result_type(columns=columns.dtype)
    return _plan("col2im", lambda *a: (pool, *a), (columns,), dx)


def gather(x: Array, indices: Array, raw: Raw) -> Any:
    axes = lookup_axes(x.shape, indices, *raw)
    y = indices.shape, kept_type("x", x.dtype)
    return _plan("gather", lambda *a: (*a, axes), (x, indices), y)


def scatter(values: Array, indices: Array, raw: Raw) -> Any:
    shape = parse_shape("input_shape", raw[0])
    axes = lookup_axes(shape, indices, raw[1])
    if values.shape != indices.shape:
        raise ValueError(f"values must have the indices' shape {indices.shape}, not {values.shape}")
    dx = shape, result_type(values=values.dtype)
    return _plan("scatter", lambda *a: (*a, axes), (values, indices), dx)
