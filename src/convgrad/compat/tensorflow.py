"""TensorFlow's 2-D convolution and pooling, from `tf.nn` and `tf.compat.v1.nn`.

Images are NHWC or NCHW. In both, filters are (height, width, in / groups, out), and depthwise
filters are (height, width, channels, multiplier). `name` and `use_cudnn_on_gpu` have no effect.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import convgrad as cg
from convgrad.compat._arguments import either, integers
from convgrad.compat._operands import Operand, cast, operand, replace, shared_type, values
from convgrad.compat._tensorflow_options import (
    ANY_FORM,
    FOUR,
    Padding,
    Steps,
    allow_empty,
    conv_options,
    options,
    pair,
)

__all__ = [
    "avg_pool2d",
    "conv2d",
    "conv2d_backprop_filter",
    "conv2d_backprop_input",
    "conv2d_transpose",
    "depthwise_conv2d",
    "depthwise_conv2d_backprop_filter",
    "depthwise_conv2d_backprop_input",
    "max_pool2d",
]


def conv2d(
    input: Operand,
    filters: Operand,
    strides: Steps,
    padding: Padding,
    data_format: str = "NHWC",
    dilations: Steps = None,
    name: str | None = None,
) -> Operand:
    """Cross-correlate images, which may have several leading batch axes, with filters.

    >>> conv2d(np.ones((8, 7, 7, 3)), np.ones((3, 3, 3, 16)), 2, "SAME").shape
    (8, 4, 4, 16)
    """
    x, weight = operand("input", input), operand("filters", filters, 4)
    if x.ndim < 4:
        raise ValueError(f"input must have at least 4 axes, but its shape is {x.shape}")
    given = conv_options(strides, padding, data_format, dilations, ANY_FORM)
    batch = x.shape[:-3]
    x = x.reshape((math.prod(batch), *x.shape[-3:]))
    y = _forward(x, weight, _grouped(x.shape, weight.shape, given))
    return y.reshape((*batch, *y.shape[1:]))


def conv2d_transpose(
    input: Operand,
    filters: Operand,
    output_shape: Sequence[int],
    strides: Steps,
    padding: Padding = "SAME",
    data_format: str = "NHWC",
    dilations: Steps = None,
    name: str | None = None,
) -> Operand:
    """Transpose the `conv2d` that maps `output_shape` to the shape of `input`.

    >>> conv2d_transpose(np.ones((8, 4, 4, 16)), np.ones((3, 3, 3, 16)), (8, 7, 7, 3), 2).shape
    (8, 7, 7, 3)
    """
    y, weight = operand("input", input, 4), operand("filters", filters, 4)
    shape = integers("output_shape", output_shape, FOUR, 0)
    given = conv_options(strides, padding, data_format, dilations, ANY_FORM)
    return _grad_input(y, weight, shape, _grouped(shape, weight.shape, given))


def conv2d_backprop_input(
    input_sizes: Sequence[int],
    filter: Operand = None,
    out_backprop: Operand = None,
    strides: Sequence[int] | None = None,
    padding: Padding | None = None,
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
    name: str | None = None,
    filters: Operand = None,
) -> Operand:
    """Return the gradient of `conv2d` for its input. `input_sizes` may be just (height, width).

    >>> weight, grad = np.ones((3, 3, 3, 16)), np.ones((8, 5, 5, 16))
    >>> conv2d_backprop_input((7, 7), weight, grad, [1, 1, 1, 1], "VALID").shape
    (8, 7, 7, 3)

    The first five arguments are required; `filters` is another name for `filter`.
    """
    weight = operand("filter", either(filter=filter, filters=filters), 4)
    grad = operand("out_backprop", out_backprop, 4)
    given = conv_options(strides, padding, data_format, dilations, FOUR)
    shape = integers("input_sizes", input_sizes, [2, 4], 0)
    if len(shape) == 2:
        sizes = {"N": grad.shape[0], "C": weight.shape[2], "H": shape[0], "W": shape[1]}
        shape = tuple(sizes[letter] for letter in data_format)
    return _grad_input(grad, weight, shape, _grouped(shape, weight.shape, given))


def conv2d_backprop_filter(
    input: Operand,
    filter_sizes: Sequence[int],
    out_backprop: Operand,
    strides: Sequence[int],
    padding: Padding,
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
    name: str | None = None,
) -> Operand:
    """Return the gradient of `conv2d` for its filters.

    >>> x, grad = np.ones((8, 7, 7, 3)), np.ones((8, 5, 5, 16))
    >>> conv2d_backprop_filter(x, (3, 3, 3, 16), grad, [1, 1, 1, 1], "VALID").shape
    (3, 3, 3, 16)
    """
    x, grad = operand("input", input, 4), operand("out_backprop", out_backprop, 4)
    shape = integers("filter_sizes", filter_sizes, FOUR, 0)
    given = conv_options(strides, padding, data_format, dilations, FOUR)
    return _grad_weight(grad, x, shape, _grouped(x.shape, shape, given))


def depthwise_conv2d(
    input: Operand,
    filter: Operand,
    strides: Sequence[int],
    padding: Padding,
    data_format: str | None = None,
    dilations: Sequence[int] | None = None,
    name: str | None = None,
) -> Operand:
    """Filter each channel alone: output channel `c * multiplier + m` comes from channel `c`.

    >>> depthwise_conv2d(np.ones((8, 7, 7, 3)), np.ones((3, 3, 3, 2)), [1, 1, 1, 1], "SAME").shape
    (8, 7, 7, 6)

    `strides` has four values, and `dilations` two.
    """
    x, weight = operand("input", input, 4), operand("filter", filter, 4)
    data_format = "NHWC" if data_format is None else data_format
    given = conv_options(strides, padding, data_format, (1, 1, 1, 1), FOUR)
    given["dilation"] = pair("dilations", dilations, data_format, (0, 1, 2))
    given["groups"] = weight.shape[2]
    return _forward(x, weight.reshape(_as_groups(weight.shape)), given)


def depthwise_conv2d_backprop_input(
    input_sizes: Sequence[int],
    filter: Operand,
    out_backprop: Operand,
    strides: Sequence[int],
    padding: Padding,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
    name: str | None = None,
) -> Operand:
    """Return the gradient of `depthwise_conv2d` for its input.

    >>> weight, grad = np.ones((3, 3, 3, 2)), np.ones((8, 7, 7, 6))
    >>> depthwise_conv2d_backprop_input((8, 7, 7, 3), weight, grad, [1, 1, 1, 1], "SAME").shape
    (8, 7, 7, 3)
    """
    weight, grad = operand("filter", filter, 4), operand("out_backprop", out_backprop, 4)
    shape = integers("input_sizes", input_sizes, FOUR, 0)
    given = conv_options(strides, padding, data_format, dilations, FOUR)
    given["groups"] = weight.shape[2]
    return _grad_input(grad, weight.reshape(_as_groups(weight.shape)), shape, given)


def depthwise_conv2d_backprop_filter(
    input: Operand,
    filter_sizes: Sequence[int],
    out_backprop: Operand,
    strides: Sequence[int],
    padding: Padding,
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
    name: str | None = None,
) -> Operand:
    """Return the gradient of `depthwise_conv2d` for its filter.

    >>> x, grad = np.ones((8, 7, 7, 3)), np.ones((8, 7, 7, 6))
    >>> depthwise_conv2d_backprop_filter(x, (3, 3, 3, 2), grad, [1, 1, 1, 1], "SAME").shape
    (3, 3, 3, 2)
    """
    x, grad = operand("input", input, 4), operand("out_backprop", out_backprop, 4)
    shape = integers("filter_sizes", filter_sizes, FOUR, 0)
    given = conv_options(strides, padding, data_format, dilations, FOUR)
    given["groups"] = shape[2]
    return _grad_weight(grad, x, _as_groups(shape), given).reshape(shape)


def max_pool2d(
    input: Operand,
    ksize: Steps,
    strides: Steps,
    padding: Padding,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Operand:
    """Return each window's maximum, skipping NaN and never going below the lowest finite value.

    >>> max_pool2d([[[[1.0], [np.nan], [3.0]]]], (1, 2), 1, "VALID").ravel()
    array([1., 3.])
    """
    x = operand("input", input, 4)
    given = options(strides, padding, data_format, ANY_FORM)
    window = pair("ksize", ksize, data_format, ANY_FORM)
    if not isinstance(padding, str) and any(
        max(pads) >= size for pads, size in zip(given["padding"], window, strict=True)
    ):
        raise ValueError(f"padding {given['padding']} must be smaller than ksize {window}")
    given, index = allow_empty(x.shape, window, given)
    if x.dtype.kind in "biu":
        return cg.max_pool(x, window, **given)[index]
    y = cg.max_pool(replace(x, np.isnan(values(x)), -np.inf), window, **given)[index]
    lowest = np.nextafter(np.array(-np.inf, x.dtype), np.array(0, x.dtype))
    return replace(y, values(y) < lowest, lowest)


def avg_pool2d(
    input: Operand,
    ksize: Steps,
    strides: Steps,
    padding: str,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Operand:
    """Return the mean of each window's real cells; padding is never counted.

    >>> avg_pool2d([[[[1.0], [2.0], [4.0]]]], (1, 2), 2, "SAME").ravel()
    array([1.5, 4. ])
    """
    x = operand("input", input, 4)
    if not isinstance(padding, str):
        raise ValueError(f"avg_pool2d takes padding 'SAME' or 'VALID', not {padding!r}")
    given = options(strides, padding, data_format, ANY_FORM)
    window = pair("ksize", ksize, data_format, ANY_FORM)
    given, index = allow_empty(x.shape, window, given)
    return cg.avg_pool(x, window, **given)[index]


def _grouped(shape: Sequence[int], filters: Sequence[int], given: dict[str, Any]) -> dict[str, Any]:
    """Add the group count, which TensorFlow infers from the channels."""
    channels = shape[given["layout"].index("C")]
    if filters[2] == 0 or channels % filters[2]:
        raise ValueError(
            f"the {channels} channels of {tuple(shape)} in {given['layout']} must be a multiple "
            f"of the {filters[2]} input channels of the filters {tuple(filters)}"
        )
    return given | {"groups": channels // filters[2]}


def _as_groups(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a depthwise filter when each channel is a group."""
    height, width, channels, multiplier = shape
    return height, width, 1, channels * multiplier


def _forward(x: Operand, weight: Operand, given: dict[str, Any]) -> Operand:
    shared_type(input=x, filters=weight)
    given, index = allow_empty(x.shape, weight.shape[:2], given)
    return _in_type(cg.conv, x, weight, None, given)[index]


def _grad_input(
    grad: Operand, weight: Operand, shape: Sequence[int], given: dict[str, Any]
) -> Operand:
    shared_type(out_backprop=grad, filters=weight)
    return _backprop(cg.conv_grad_input, grad, weight, shape, shape, weight.shape, given)


def _grad_weight(grad: Operand, x: Operand, shape: Sequence[int], given: dict[str, Any]) -> Operand:
    shared_type(out_backprop=grad, input=x)
    return _backprop(cg.conv_grad_weight, grad, x, shape, x.shape, shape, given)


def _backprop(
    function: Callable[..., Any],
    grad: Operand,
    other: Operand,
    shape: Sequence[int],
    input_shape: Sequence[int],
    filter_shape: Sequence[int],
    given: dict[str, Any],
) -> Operand:
    """Run a gradient pass, which gives zeros if the forward result is empty."""
    given, index = allow_empty(input_shape, filter_shape[:2], given)
    empty = tuple(axis for axis, cut in enumerate(index) if cut.stop == 0)
    if not empty:
        return _in_type(function, grad, other, shape, given)
    if any(grad.shape[axis] for axis in empty):
        raise ValueError(
            f"the convolution's result is empty along axes {empty}, but its gradient has shape "
            f"{grad.shape}"
        )
    # The sum is the zero gradient of the one window that was added, and stays in the graph.
    zeros = cast(grad.sum(axis=empty, keepdims=True), grad.dtype.type)
    result = _in_type(function, zeros, other, shape, given)
    return replace(result, np.isnan(values(result)), 0)


def _in_type(
    function: Callable[..., Any], a: Operand, b: Operand, third: object, given: dict[str, Any]
) -> Operand:
    """Run one pass and return the operands' type. Only direct sums keep integers whole."""
    algorithm = "direct" if a.dtype.kind in "biu" else "auto"
    return cast(function(a, b, third, algorithm=algorithm, **given), a.dtype.type)
