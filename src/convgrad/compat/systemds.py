"""Apache SystemDS's convolution, pooling and bias functions.

Every operand is a matrix, dense or `scipy.sparse`, with one flattened image or filter in each
row: X is N x CHW, F is K x CRS, and outputs and `dout` are N x KPQ. Results are dense float64.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import convgrad as cg
from convgrad.autograd import Tensor
from convgrad.compat._arguments import integers, window_counts
from convgrad.compat._operands import Operand, cast, check_shape, operand, replace, values

__all__ = [
    "avg_pool",
    "avg_pool_backward",
    "bias_add",
    "bias_multiply",
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "max_pool",
    "max_pool_backward",
]

_LOWEST = np.finfo(np.float64).min


def conv2d(
    X: Operand,
    F: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    filter_shape: Sequence[int],
) -> Operand:
    """Cross-correlate the images in X with the filters in F.

    >>> conv2d([[1, 2, 4]], [[-1, 1]], stride=[1, 1], padding=[0, 0],
    ...        input_shape=[1, 1, 1, 3], filter_shape=[1, 1, 1, 2])
    array([[1., 2.]])
    """
    layer = _convolution(stride, padding, input_shape, filter_shape)
    x = _unflatten("X", X, layer.input, keep_sparse=not isinstance(F, Tensor))
    return _flatten(cg.conv(x, _unflatten("F", F, layer.window), **layer.options))


def conv2d_backward_filter(
    X: Operand,
    dout: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    filter_shape: Sequence[int],
) -> Operand:
    """Return the gradient of `conv2d` with respect to F.

    >>> conv2d_backward_filter([[1, 2, 4]], [[1, 1]], stride=[1, 1], padding=[0, 0],
    ...                        input_shape=[1, 1, 1, 3], filter_shape=[1, 1, 1, 2])
    array([[3., 6.]])
    """
    layer = _convolution(stride, padding, input_shape, filter_shape)
    x = _unflatten("X", X, layer.input, keep_sparse=not isinstance(dout, Tensor))
    grad = _unflatten("dout", dout, layer.output, keep_sparse=not isinstance(X, Tensor))
    return _flatten(cg.conv_grad_weight(grad, x, layer.window, **layer.options))


def conv2d_backward_data(
    F: Operand,
    dout: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    filter_shape: Sequence[int],
) -> Operand:
    """Return the gradient of `conv2d` with respect to X.

    >>> conv2d_backward_data([[1, 2]], [[1, 10]], stride=[1, 1], padding=[0, 0],
    ...                      input_shape=[1, 1, 1, 3], filter_shape=[1, 1, 1, 2])
    array([[ 1., 12., 20.]])
    """
    layer = _convolution(stride, padding, input_shape, filter_shape)
    weight = _unflatten("F", F, layer.window)
    grad = _unflatten("dout", dout, layer.output, keep_sparse=not isinstance(F, Tensor))
    return _flatten(cg.conv_grad_input(grad, weight, layer.input, **layer.options))


def max_pool(
    X: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    pool_size: Sequence[int],
) -> Operand:
    """Return each window's maximum. A window wholly in padding gives the lowest finite float.

    >>> max_pool([[1, 9, 2]], stride=[1, 1], padding=[0, 0],
    ...          input_shape=[1, 1, 1, 3], pool_size=[1, 2])
    array([[9., 9.]])
    """
    layer = _pooling(stride, padding, input_shape, pool_size)
    x = _unflatten("X", X, layer.input)
    pooled, winners = cg.max_pool(x, layer.window, return_indices=True, **layer.options)
    return _flatten(replace(pooled, values(winners) < 0, _LOWEST))


def max_pool_backward(
    X: Operand,
    dout: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    pool_size: Sequence[int],
) -> Operand:
    """Credit `dout` to each window's first maximum, never to NaN. Shared maxima add up.

    >>> max_pool_backward([[1, 9, 2]], [[10, 20]], stride=[1, 1], padding=[0, 0],
    ...                   input_shape=[1, 1, 1, 3], pool_size=[1, 2])
    array([[ 0., 30.,  0.]])
    """
    layer = _pooling(stride, padding, input_shape, pool_size)
    x, grad = _unflatten("X", X, layer.input), _unflatten("dout", dout, layer.output)
    nan = np.isnan(values(x))
    if nan.any():
        # Rank NaN below every number, -inf included, so that it wins only among NaNs.
        x = replace(replace(x, np.isneginf(values(x)), _LOWEST), nan, -np.inf)
    return _flatten(replace(cg.max_pool_grad(grad, x, layer.window, **layer.options), nan, 0))


def avg_pool(
    X: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    pool_size: Sequence[int],
) -> Operand:
    """Return each window's mean, counting padding as zeros.

    >>> avg_pool([[2, 4]], stride=[1, 1], padding=[0, 1],
    ...          input_shape=[1, 1, 1, 2], pool_size=[1, 2])
    array([[1., 3., 2.]])
    """
    layer = _pooling(stride, padding, input_shape, pool_size)
    x = _unflatten("X", X, layer.input)
    return _flatten(cg.avg_pool(x, layer.window, count_padding=True, **layer.options))


def avg_pool_backward(
    X: Operand,
    dout: Operand,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    input_shape: Sequence[int],
    pool_size: Sequence[int],
) -> Operand:
    """Return the gradient of `avg_pool`. Only the shape of X is used.

    >>> avg_pool_backward([[0, 0, 0]], [[2, 4]], stride=[1, 1], padding=[0, 0],
    ...                   input_shape=[1, 1, 1, 3], pool_size=[1, 2])
    array([[1., 3., 2.]])
    """
    layer = _pooling(stride, padding, input_shape, pool_size)
    _unflatten("X", X, layer.input, keep_sparse=True)
    grad = _unflatten("dout", dout, layer.output)
    return _flatten(
        cg.avg_pool_grad(grad, layer.input, layer.window, count_padding=True, **layer.options)
    )


def bias_add(X: Operand, b: Operand) -> Operand:
    """Add entry k of the column `b` to the k-th equal block of X's columns.

    >>> bias_add([[1, 2, 3, 4]], [[10], [20]])
    array([[11., 12., 23., 24.]])
    """
    blocks, column = _blocks(X, b)
    return _flatten(blocks + column)


def bias_multiply(X: Operand, b: Operand) -> Operand:
    """Multiply the k-th equal block of X's columns by entry k of the column `b`.

    >>> bias_multiply([[1, 2, 3, 4]], [[10], [-1]])
    array([[10., 20., -3., -4.]])
    """
    blocks, column = _blocks(X, b)
    return _flatten(blocks * column)


class _Layer(NamedTuple):
    """A call's checked lists. `window` is the filters' shape or the pool's size."""

    input: tuple[int, ...]
    window: tuple[int, ...]
    output: tuple[int, ...]
    options: dict[str, Any]


def _layer(stride: object, padding: object, input_shape: object, window: tuple[int, ...]) -> _Layer:
    shape = integers("input_shape", input_shape, [4], 0)
    steps, pads = integers("stride", stride, [2], 1), integers("padding", padding, [2], 0)
    channels = window[0] if len(window) == 4 else shape[1]
    output = (shape[0], channels, *window_counts(shape[2:], window[-2:], steps, pads))
    return _Layer(shape, window, output, {"stride": steps, "padding": pads})


def _convolution(stride: object, padding: object, shape: object, filter_shape: object) -> _Layer:
    layer = _layer(stride, padding, shape, integers("filter_shape", filter_shape, [4], 1))
    # SystemDS holds sums near 1e12 to an absolute 1e-10, which only a direct sum can meet.
    layer.options["algorithm"] = "direct"
    return layer


def _pooling(stride: object, padding: object, shape: object, pool_size: object) -> _Layer:
    return _layer(stride, padding, shape, integers("pool_size", pool_size, [2], 1))


def _matrix(name: str, value: Operand, keep_sparse: bool = False) -> Operand:
    # Imported here so that the other dialects do not wait for SciPy.
    from scipy import sparse

    if not sparse.issparse(value):
        matrix = operand(name, value, 2)
    elif keep_sparse:
        # Only COO can have more than two axes.
        matrix = sparse.coo_array(value)
    else:
        matrix = operand(name, value.toarray(), 2)
    if matrix.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    return cast(matrix, np.float64)


def _unflatten(
    name: str, value: Operand, shape: tuple[int, ...], keep_sparse: bool = False
) -> Operand:
    matrix = _matrix(name, value, keep_sparse)
    check_shape(name, matrix, (shape[0], math.prod(shape[1:])), f"{shape} with flattened rows")
    return matrix.reshape(shape)


def _flatten(array: Operand) -> Operand:
    return array.reshape((array.shape[0], math.prod(array.shape[1:])))


def _blocks(X: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Return X as (N, K, block) and `b` as (K, 1), which broadcast together."""
    matrix, column = _matrix("X", X), _matrix("b", b)
    (rows, width), count = matrix.shape, column.shape[0]
    if column.shape[1] != 1:
        raise ValueError(f"b must be a K x 1 column, but its shape is {column.shape}")
    if count == 0 or width % count:
        raise ValueError(f"the {count} rows of b must divide the {width} columns of X")
    return matrix.reshape((rows, count, width // count)), column
