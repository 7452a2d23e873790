"""Pooling and patches, one tap of the window at a time, on (N, C, *space) arrays."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convgrad.geometry import Array, Ints, Kind, Padding, Shape
from convgrad.geometry.options import parse_flag
from convgrad.geometry.pooling import Pooling, check_index_range, ordered_type, worst_value
from convgrad.reference.checks import checked


def max_pool(
    x: ArrayLike,
    window: Ints,
    *,
    return_indices: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array | tuple[Array, Array]:
    """Return the largest cell of each window. See `convgrad.max_pool`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    pool, _, data = checked(Kind.EXTREME, x, **options)
    found = _winners(pool, data, largest=True)
    return found if parse_flag("return_indices", return_indices) else found[0]


def min_pool(
    x: ArrayLike,
    window: Ints,
    *,
    return_indices: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array | tuple[Array, Array]:
    """Return the smallest cell of each window. See `convgrad.min_pool`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    pool, _, data = checked(Kind.EXTREME, x, **options)
    found = _winners(pool, data, largest=False)
    return found if parse_flag("return_indices", return_indices) else found[0]


def max_pool_grad(
    grad: ArrayLike,
    x: ArrayLike,
    window: Ints,
    *,
    indices: ArrayLike | None = None,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array:
    """Return the gradient of `max_pool`. See `convgrad.max_pool_grad`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    return _credit(True, *checked(Kind.EXTREME_GRAD, grad, x, indices, **options))


def min_pool_grad(
    grad: ArrayLike,
    x: ArrayLike,
    window: Ints,
    *,
    indices: ArrayLike | None = None,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array:
    """Return the gradient of `min_pool`. See `convgrad.min_pool_grad`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    return _credit(False, *checked(Kind.EXTREME_GRAD, grad, x, indices, **options))


def avg_pool(
    x: ArrayLike,
    window: Ints,
    *,
    count_padding: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array:
    """Return the mean of each window. See `convgrad.avg_pool`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    pool, dtype, data = checked(Kind.AVERAGE, x, **options)
    planes: Array = _planes(pool, data).astype(_wide(dtype))
    total = np.zeros((pool.batch, pool.channels, prod(pool.positions)), planes.dtype)
    for outputs, cells in _taps(pool):
        total[..., outputs] += planes[..., cells]
    return _declared(pool, total / _divisors(pool, count_padding), pool.output_shape, dtype)


def avg_pool_grad(
    grad: ArrayLike,
    input_shape: Shape,
    window: Ints,
    *,
    count_padding: bool = False,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Array:
    """Return the gradient of `avg_pool`. See `convgrad.avg_pool_grad`."""
    options = _options(window, stride, padding, dilation, layout, ceil_mode)
    pool, dtype, dy = checked(Kind.AVERAGE_GRAD, grad, input_shape=input_shape, **options)
    shares = _planes(pool, dy).astype(_wide(dtype)) / _divisors(pool, count_padding)
    dx = _zero_planes(pool, dtype)
    for outputs, cells in _taps(pool):
        dx[..., cells] += shares[..., outputs]
    return _declared(pool, dx, pool.input_shape, dtype)


def im2col(
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Array:
    """Return each window as a column. See `convgrad.im2col`."""
    options = _options(window, stride, padding, dilation, layout)
    pool, dtype, data = checked(Kind.IM2COL, x, **options)
    columns, planes = np.zeros(_by_tap(pool), dtype), _planes(pool, data)
    for tap, (outputs, cells) in enumerate(_taps(pool)):
        columns[:, :, tap, outputs] = planes[..., cells]
    return columns.reshape(pool.columns_shape)


def col2im(
    columns: ArrayLike,
    input_shape: Shape,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Array:
    """Add each column back where `im2col` took it from. See `convgrad.col2im`."""
    options = _options(window, stride, padding, dilation, layout)
    pool, dtype, patches = checked(Kind.COL2IM, columns, input_shape=input_shape, **options)
    patches = patches.reshape(_by_tap(pool)).astype(_wide(dtype))
    x = _zero_planes(pool, dtype)
    for tap, (outputs, cells) in enumerate(_taps(pool)):
        x[..., cells] += patches[:, :, tap, outputs]
    return _declared(pool, x, pool.input_shape, dtype)


def _options(*values: Any) -> dict[str, Any]:
    names = "window", "stride", "padding", "dilation", "layout", "ceil_mode"
    return dict(zip(names, values, strict=False))


def _winners(pool: Pooling, x: Array, largest: bool) -> tuple[Array, Array]:
    dtype = ordered_type(x.dtype)
    planes = _planes(pool, x)
    shape = pool.batch, pool.channels, prod(pool.positions)
    best, indices = np.full(shape, worst_value(dtype, largest), dtype), np.full(shape, -1)
    for outputs, cells in _taps(pool):
        new, old = planes[..., cells], best[..., outputs]
        with np.errstate(invalid="ignore"):
            wins = (new > old if largest else new < old) | ((new != new) & (old == old))
        wins |= indices[..., outputs] < 0
        best[..., outputs] = np.where(wins, new, old)
        indices[..., outputs] = np.where(wins, cells, indices[..., outputs])
    return (
        _declared(pool, best, pool.output_shape, dtype),
        _declared(pool, indices, pool.output_shape, np.dtype(np.int64)),
    )


def _credit(
    largest: bool, pool: Pooling, dtype: np.dtype[Any], grad: Array, x: Array, indices: Array | None
) -> Array:
    indices = _winners(pool, x, largest)[1] if indices is None else indices
    dx = _zero_planes(pool, dtype)
    check_index_range(indices, dx.shape[2])
    grad, indices = _planes(pool, grad).astype(dx.dtype), _planes(pool, indices)
    n, c, output = np.nonzero(indices >= 0)
    np.add.at(dx, (n, c, indices[n, c, output]), grad[n, c, output])
    return _declared(pool, dx, pool.input_shape, dtype)


def _places(pool: Pooling) -> Iterator[list[Array]]:
    """Yield, for each tap, its place along each axis for every output."""
    outputs = np.indices(pool.positions).reshape(len(pool.windows), prod(pool.positions))
    for tap in np.ndindex(*pool.kernel):
        axes = zip(outputs, tap, pool.windows, strict=True)
        yield [o * w.stride + k * w.dilation - w.before for o, k, w in axes]


def _taps(pool: Pooling) -> Iterator[tuple[Array, Array]]:
    """Yield, for each tap, the outputs at which it meets a real cell, and those cells."""
    for places in _places(pool):
        real, cells = np.ones_like(places[0], bool), np.zeros_like(places[0])
        for place, window in zip(places, pool.windows, strict=True):
            real &= (place >= 0) & (place < window.real_end)
            cells = cells * window.size + place
        yield np.flatnonzero(real), cells[real]


def _divisors(pool: Pooling, count_padding: bool) -> Array:
    counts = np.zeros(prod(pool.positions))
    if parse_flag("count_padding", count_padding):
        ends = np.array([[window.size + window.after] for window in pool.windows])
        for places in _places(pool):
            counts += (np.array(places) < ends).all(axis=0)
    else:
        for outputs, _ in _taps(pool):
            counts[outputs] += 1
    return np.maximum(counts, 1)


def _by_tap(pool: Pooling) -> tuple[int, ...]:
    return pool.batch, pool.channels, prod(pool.kernel), prod(pool.positions)


def _wide(dtype: np.dtype[Any]) -> type:
    return np.complex128 if dtype.kind == "c" else np.float64


def _planes(pool: Pooling, array: Array) -> Array:
    """Return the array as (N, C, flattened space)."""
    array = array.transpose(pool.data_axes)
    return array.reshape(*array.shape[:2], prod(array.shape[2:]))


def _zero_planes(pool: Pooling, dtype: np.dtype[Any]) -> Array:
    return _planes(pool, np.zeros(pool.input_shape, _wide(dtype)))


def _declared(pool: Pooling, planes: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Undo `_planes`."""
    result = np.empty(shape, dtype)
    view = result.transpose(pool.data_axes)
    view[...] = planes.reshape(view.shape)
    return result
