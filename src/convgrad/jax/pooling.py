"""The pooling and patch functions on JAX arrays.

Values come from the NumPy functions on a CPU, and everything else from `windows`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax

from convgrad import ops
from convgrad.geometry import Array
from convgrad.geometry.layout import SPATIAL_LETTERS, declared_order
from convgrad.geometry.options import parse_flag
from convgrad.geometry.pooling import (
    Pooling,
    check_pooled,
    describe_pooling,
    lookup_axes,
    ordered_type,
    worst_value,
)
from convgrad.jax import host, windows
from convgrad.jax.operands import as_jax, promoted


class _Call(NamedTuple):
    """A definition from `windows`, and the flag that it takes, if any."""

    definition: Callable[..., Any]
    pool: Pooling
    flags: tuple[bool, ...]


def _run(definition: Callable[..., Any], pool: Pooling, array: Any, *flags: bool) -> Any:
    return host.shortcut(_defined, _kernel, _Call(definition, pool, flags), array)


def _defined(call: _Call, array: Any) -> Any:
    return call.definition(call.pool, array, *call.flags)


@functools.lru_cache(maxsize=1024)
def _options(pool: Pooling) -> dict[str, Any]:
    letters = "NC" + SPATIAL_LETTERS[-len(pool.windows) :]
    return {
        "window": pool.kernel,
        "stride": tuple(window.stride for window in pool.windows),
        "padding": tuple((window.before, window.after) for window in pool.windows),
        "dilation": tuple(window.dilation for window in pool.windows),
        "layout": "".join(letters[i] for i in declared_order(range(len(letters)), pool.data_axes)),
    }


def _kernel(call: _Call, array: Array, *, out: Array) -> None:
    definition, pool, flags = call
    options = _options(pool)
    pooling = {**options, "ceil_mode": pool.windows[0].ceil_mode}
    if definition is windows.winners:
        extreme = ops.max_pool if flags[0] else ops.min_pool
        out[...] = extreme(array, return_indices=True, **pooling)[1]
    elif definition is windows.means:
        out[...] = ops.avg_pool(array, count_padding=flags[0], **pooling)
    elif definition is windows.shares:
        out[...] = ops.avg_pool_grad(array, pool.input_shape, count_padding=flags[0], **pooling)
    elif definition is windows.columns:
        out[...] = ops.im2col(array, **options)
    else:
        out[...] = ops.col2im(array, pool.input_shape, **options)


def _winners(pool: Pooling, x: Any, largest: bool) -> Any:
    ordered_type(x.dtype)
    return _run(windows.winners, pool, lax.stop_gradient(x), largest)


def _extreme(
    largest: bool, /, x: Any, window: Any, *, return_indices: Any = False, **options: Any
) -> Any:
    x = as_jax("x", x)
    pool = describe_pooling(x.shape, window, **options)
    indices = _winners(pool, x, largest)
    values = windows.gather(pool, x, windows.planes(pool, indices), worst_value(x.dtype, largest))
    values = windows.declared(pool, values, pool.output_shape)
    return (values, indices) if parse_flag("return_indices", return_indices) else values


def _extreme_grad(
    largest: bool, /, grad: Any, x: Any, window: Any, *, indices: Any = None, **options: Any
) -> Any:
    (grad,), x = promoted(grad=grad), as_jax("x", x)
    pool = describe_pooling(x.shape, window, **options)
    indices = _winners(pool, x, largest) if indices is None else as_jax("indices", indices)
    check_pooled("grad", grad, pool.output_shape)
    check_pooled("indices", indices, pool.output_shape)
    lookup_axes(x.shape, indices, options.get("layout"))
    return windows.scatter(pool, windows.planes(pool, grad), windows.planes(pool, indices))


max_pool = functools.partial(_extreme, True)
min_pool = functools.partial(_extreme, False)
max_pool_grad = functools.partial(_extreme_grad, True)
min_pool_grad = functools.partial(_extreme_grad, False)


def avg_pool(x: Any, window: Any, *, count_padding: Any = False, **options: Any) -> Any:
    (x,) = promoted(x=x)
    pool = describe_pooling(x.shape, window, **options)
    return _run(windows.means, pool, x, parse_flag("count_padding", count_padding))


def avg_pool_grad(
    grad: Any, input_shape: Any, window: Any, *, count_padding: Any = False, **options: Any
) -> Any:
    (grad,) = promoted(grad=grad)
    pool = describe_pooling(input_shape, window, **options)
    check_pooled("grad", grad, pool.output_shape)
    return _run(windows.shares, pool, grad, parse_flag("count_padding", count_padding))


def _patches(
    shape: Any,
    window: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    layout: Any = None,
) -> Pooling:
    return describe_pooling(shape, window, stride, padding, dilation, layout)


def im2col(x: Any, window: Any, **options: Any) -> Any:
    x = as_jax("x", x)
    return _run(windows.columns, _patches(x.shape, window, **options), x)


def col2im(columns: Any, input_shape: Any, window: Any, **options: Any) -> Any:
    (columns,) = promoted(columns=columns)
    pool = _patches(input_shape, window, **options)
    check_pooled("columns", columns, pool.columns_shape)
    return _run(windows.column_sums, pool, columns)
