"""Pooling, its gradients, and patches.

As for convolution, a call only builds a key and runs the plan cached under it; the checks are in
`prepare_pooling`. Gather and scatter serve autograd, and are not public.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from convgrad.geometry import Array, Ints, Padding, Shape, as_array
from convgrad.geometry.keys import freeze
from convgrad.geometry.options import parse_flag
from convgrad.ops import prepare_pooling as prepare
from convgrad.ops.cache import Cache
from convgrad.ops.dispatch import dispatched
from convgrad.ops.prepare_pooling import Plan

_plans: Cache[Plan] = Cache(max_entries=1024, max_bytes=32 << 20)


def _call(
    planner: Callable[..., Plan], arrays: tuple[Array, ...], raw: tuple[Any, ...], **flags: bool
) -> Any:
    """Run `planner(*arrays, raw, **flags)` on the arrays, planning it only the first time."""
    for name, flag in flags.items():
        if type(flag) is not bool:
            flags[name] = parse_flag(name, flag)
    forms = [(array.shape, array.strides, array.dtype) for array in arrays]
    key = planner, freeze(raw), *forms, *flags.values()
    plan = _plans.get(key) or _plans.add(key, planner(*arrays, raw, **flags))
    return plan.run(*arrays)


@dispatched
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
    return _call(prepare.extreme, (as_array("x", x),), raw, largest=True, **flags)


@dispatched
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
    return _call(prepare.extreme, (as_array("x", x),), raw, largest=False, **flags)


@dispatched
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
    return _extreme_grad(grad, x, indices, raw, ceil_mode, largest=True)


@dispatched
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
    return _extreme_grad(grad, x, indices, raw, ceil_mode, largest=False)


def _extreme_grad(
    grad: ArrayLike,
    x: ArrayLike,
    indices: ArrayLike | None,
    raw: tuple[Any, ...],
    ceil_mode: bool,
    largest: bool,
) -> Any:
    grad, x = as_array("grad", grad), as_array("x", x)
    if indices is None:
        return _call(prepare.extreme_grad, (grad, x), raw, ceil_mode=ceil_mode, largest=largest)
    arrays = grad, as_array("indices", indices)
    return _call(prepare.indexed_grad, arrays, (x.shape, *raw), ceil_mode=ceil_mode)


@dispatched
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
    flags = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _call(prepare.average, (as_array("x", x),), raw, **flags)


@dispatched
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
    raw = input_shape, window, stride, padding, dilation, layout
    flags = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _call(prepare.average_grad, (as_array("grad", grad),), raw, **flags)


@dispatched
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
    return _call(prepare.im2col, (as_array("x", x),), (window, stride, padding, dilation, layout))


@dispatched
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
    raw = input_shape, window, stride, padding, dilation, layout
    return _call(prepare.col2im, (as_array("columns", columns),), raw)


def gather(x: ArrayLike, indices: ArrayLike, layout: str | None = None) -> Any:
    """Return the cells of `x` at positions in its flattened spatial axes, and 0 for index -1.

    >>> gather([[[1.0, 2.0, 3.0]]], [[[2, -1]]])
    array([[[3., 0.]]])
    """
    return _call(prepare.gather, (as_array("x", x), as_array("indices", indices)), (layout,))


def scatter(
    values: ArrayLike, indices: ArrayLike, input_shape: Shape, layout: str | None = None
) -> Any:
    """Return the sums of `values` at their `indices`. It and `gather` are each other's gradient.

    >>> scatter([[[1.0, 2.0, 4.0]]], [[[1, -1, 1]]], (1, 1, 2))
    array([[[0., 5.]]])
    """
    arrays = as_array("values", values), as_array("indices", indices)
    return _call(prepare.scatter, arrays, (input_shape, layout))
