"""Pooling, its gradients, and patches. Results are of the operands' kind of array."""

from typing import Any

from numpy.typing import ArrayLike

from convgrad.geometry import Ints, Kind, Padding, Shape
from convgrad.ops.dispatch import call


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
) -> Any:
    """Return the largest cell of each window, along one to four spatial axes.

    >>> max_pool([[[1, 5, 2, 2]]], 2, return_indices=True)
    (array([[[5, 2]]]), array([[[1, 2]]]))

    Padding never wins and NaN always does. Of equal cells, the first in row-major order wins.
    A window with no real cell gives -inf (the lowest value of an integer type) and index -1.

    Args:
        x: The input, (batch, channels, *space) unless `layout` says otherwise.
        window: The number of taps; an int, or one per spatial axis.
        return_indices: Also return each winner's int64 position in the flattened spatial axes.
        stride: The step between windows. By default it is `window`.
        padding: As for `conv`.
        dilation: The step between a window's taps.
        ceil_mode: Keep a last window that hangs over the end, unless it starts past the input.
        layout: The axes of `x` and the result, such as "NCHW" or "NHWC".

    Returns:
        A C-contiguous array of the type of `x`; with `return_indices`, that and the indices.
    """
    raw = window, stride, padding, dilation, layout
    flags = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return call(Kind.EXTREME, (x,), raw, largest=True, **flags)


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
) -> Any:
    """Return the smallest cell of each window. The rules and options are those of `max_pool`.

    >>> min_pool([[[1, 5, 2, 3]]], 2)
    array([[[1, 2]]])
    """
    raw = window, stride, padding, dilation, layout
    flags = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return call(Kind.EXTREME, (x,), raw, largest=False, **flags)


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
) -> Any:
    """Return the gradient of `max_pool`: each element of `grad` goes to its window's winner.

    >>> max_pool_grad([[[10.0, 20.0]]], [[[1, 5, 2, 2]]], 2)
    array([[[ 0., 10., 20.,  0.]]])

    With the forward call's `indices`, only the shape of `x` is used. The result has the type of
    `grad`, or float64 where that is an integer or boolean type.
    """
    raw = window, stride, padding, dilation, layout
    return call(Kind.EXTREME_GRAD, (grad, x, indices), raw, largest=True, ceil_mode=ceil_mode)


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
) -> Any:
    """Return the gradient of `min_pool`, as `max_pool_grad` does for `max_pool`.

    >>> min_pool_grad([[[10.0, 20.0]]], [[[1, 5, 3, 2]]], 2)
    array([[[10.,  0.,  0., 20.]]])
    """
    raw = window, stride, padding, dilation, layout
    return call(Kind.EXTREME_GRAD, (grad, x, indices), raw, largest=False, ceil_mode=ceil_mode)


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
) -> Any:
    """Return the mean of each window. The other options are those of `max_pool`.

    >>> avg_pool([[[1, 2, 3, 4, 5]]], 2, ceil_mode=True)
    array([[[1.5, 3.5, 5. ]]])

    With `count_padding`, padded cells count as zeros; what `ceil_mode` adds past the padding
    never counts. A window with no real cell gives 0. Integers and booleans give float64.
    """
    raw = window, stride, padding, dilation, layout
    return call(Kind.AVERAGE, (x,), raw, ceil_mode=ceil_mode, count_padding=count_padding)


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
) -> Any:
    """Return the gradient of `avg_pool`: each window's cells share its element of `grad`.

    >>> avg_pool_grad([[[2.0, 6.0]]], (1, 1, 5), 2)
    array([[[1., 1., 3., 3., 0.]]])
    """
    raw = window, stride, padding, dilation, layout
    flags = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return call(Kind.AVERAGE_GRAD, (grad,), raw, input_shape=input_shape, **flags)


def im2col(
    x: ArrayLike,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Any:
    """Copy each window into a column, as PyTorch's `unfold` does.

    >>> im2col([[[1, 2, 3, 4]]], 2)
    array([[[1, 2, 3],
            [2, 3, 4]]])

    Whatever the layout of `x`, the result is (batch, channels * taps, positions), with taps and
    positions in row-major order. Padding is zeros, and the type of `x` is kept.
    """
    return call(Kind.IM2COL, (x,), (window, stride, padding, dilation, layout))


def col2im(
    columns: ArrayLike,
    input_shape: Shape,
    window: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str | None = None,
) -> Any:
    """Add each column back where `im2col` took it from. This is the gradient of `im2col`.

    >>> col2im([[[1, 2, 3], [2, 3, 4]]], (1, 1, 4), 2)
    array([[[1., 4., 6., 4.]]])
    """
    raw = window, stride, padding, dilation, layout
    return call(Kind.COL2IM, (columns,), raw, input_shape=input_shape)
