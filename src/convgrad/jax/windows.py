"""Pooling and patches defined by lookups, which JAX can differentiate, map and run anywhere.

An index is a position in the flattened spatial axes, or -1 for no cell.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from convgrad.geometry.pooling import Pooling, worst_value


def widened(array: Any) -> Any:
    """Return 16-bit floats as float32, in which to sum them.

    Use it too before repeating cells, since the derivative of a repetition is a sum.
    """
    return array.astype(jnp.float32) if array.dtype.name in ("float16", "bfloat16") else array


def planes(pool: Pooling, array: Any) -> Any:
    """Return the array as (N, C, flattened space)."""
    array = array.transpose(pool.data_axes)
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def declared(pool: Pooling, flat: Any, shape: tuple[int, ...]) -> Any:
    """Undo `planes`."""
    return flat.reshape([shape[a] for a in pool.data_axes]).transpose(np.argsort(pool.data_axes))


def gather(pool: Pooling, x: Any, indices: Any, fill: float = 0) -> Any:
    """Look up `indices`, which broadcast to (N, C, count), in each plane of `x`."""
    flat = planes(pool, x)
    # Index -1 reads this extra cell.
    flat = jnp.concatenate([flat, jnp.full((*flat.shape[:2], 1), np.array(fill, x.dtype))], 2)
    return jnp.take_along_axis(widened(flat), indices, 2).astype(x.dtype)


def scatter(pool: Pooling, values: Any, indices: Any) -> Any:
    """Sum (N, C, count) values into an input at `indices`: the transpose of `gather`."""
    cells = math.prod(window.size for window in pool.windows)
    batch, channels = np.ogrid[: pool.batch, : pool.channels]
    wide, indices = widened(values), indices.astype(int)
    indices = jnp.where(indices < 0, cells, indices)  # Past the end, and so dropped.
    sums = jnp.zeros((pool.batch, pool.channels, cells), wide.dtype)
    sums = sums.at[batch[..., None], channels[..., None], indices].add(wide, mode="drop")
    return declared(pool, sums.astype(values.dtype), pool.input_shape)


def columns(pool: Pooling, x: Any) -> Any:
    return gather(pool, x, _cells(pool).ravel()[None, None]).reshape(pool.columns_shape)


def column_sums(pool: Pooling, values: Any) -> Any:
    cells = _cells(pool).ravel()[None, None]
    return scatter(pool, values.reshape(pool.batch, pool.channels, cells.size), cells)


def extremes(pool: Pooling, x: Any, largest: bool) -> tuple[Any, Any]:
    """Return each window's extreme, and its index."""
    indices = _winners(pool, lax.stop_gradient(x), largest)
    return picked(pool, x, indices, worst_value(x.dtype, largest)), indices


def picked(pool: Pooling, x: Any, indices: Any, fill: float = 0) -> Any:
    """Look up indices that have the output's shape."""
    return declared(pool, gather(pool, x, planes(pool, indices), fill), pool.output_shape)


def credited(pool: Pooling, values: Any, indices: Any) -> Any:
    """The transpose of `picked`."""
    return scatter(pool, planes(pool, values), planes(pool, indices))


def _winners(pool: Pooling, x: Any, largest: bool) -> Any:
    """Return the index of each window's first extreme cell, where NaN beats every number."""
    cells = _cells(pool)
    values = gather(pool, x, cells.ravel()[None, None], worst_value(x.dtype, largest))
    values = values.reshape(pool.batch, pool.channels, *cells.shape)
    best = (jnp.max if largest else jnp.min)(values, 2, keepdims=True)
    taps = jnp.argmax(((values == best) | (values != values)) & (cells >= 0)[None, None], 2)
    return declared(pool, cells[taps, jnp.arange(cells.shape[1])], pool.output_shape)


def means(pool: Pooling, x: Any, count_padding: bool) -> Any:
    values = columns(pool, widened(x)).reshape(pool.batch, pool.channels, *_cells(pool).shape)
    result = values.sum(2) / _divisors(pool, count_padding, values.dtype)
    return declared(pool, result.astype(x.dtype), pool.output_shape)


def shares(pool: Pooling, grad: Any, count_padding: bool) -> Any:
    """The transpose of `means`."""
    wide = widened(grad)
    share = planes(pool, wide) / _divisors(pool, count_padding, wide.dtype)
    return column_sums(pool, jnp.tile(share, (1, 1, math.prod(pool.kernel)))).astype(grad.dtype)


def _places(pool: Pooling) -> list[Any]:
    """Return, for each axis, where every tap of every window lies on it, as (taps, positions)."""
    rank = len(pool.windows)
    taps = jnp.indices(pool.kernel, int).reshape(rank, math.prod(pool.kernel), 1)
    outputs = jnp.indices(pool.positions, int).reshape(rank, 1, math.prod(pool.positions))
    return [
        outputs[a] * w.stride + taps[a] * w.dilation - w.before for a, w in enumerate(pool.windows)
    ]


def _cells(pool: Pooling) -> Any:
    real, cells = True, 0
    for place, window in zip(_places(pool), pool.windows, strict=True):
        real &= (place >= 0) & (place < window.real_end)
        cells = cells * window.size + place
    return jnp.where(real, cells, -1)


def _divisors(pool: Pooling, count_padding: bool, dtype: Any) -> Any:
    if count_padding:
        axes = zip(_places(pool), pool.windows, strict=True)
        counted = jnp.stack([place < window.size + window.after for place, window in axes]).all(0)
    else:
        counted = _cells(pool) >= 0
    return jnp.maximum(counted.sum(0), 1).astype(dtype)[None, None]
