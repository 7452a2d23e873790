"""nGraph's convolution and its two gradients.

Data is (batch, channels, *space) and filters are (out, in, *window). Each attribute has one value
per spatial axis. The data is dilated, then padded (negative padding crops), then correlated.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import convgrad as cg
from convgrad.compat._arguments import either, integers
from convgrad.compat._operands import Operand, cast, operand, shared_type
from convgrad.geometry import Shape
from convgrad.geometry.layout import check_rank
from convgrad.geometry.options import AXIS_LIMIT, parse_shape

__all__ = ["convolution", "convolution_backprop_data", "convolution_backprop_filters"]

Attribute: TypeAlias = Sequence[int] | None


def convolution(
    data: Operand,
    filters: Operand,
    window_strides: Attribute = None,
    window_dilation: Attribute = None,
    padding_below: Attribute = None,
    padding_above: Attribute = None,
    data_dilation: Attribute = None,
    *,
    filter_strides: Attribute = None,
    filter_dilation_strides: Attribute = None,
    data_dilation_strides: Attribute = None,
) -> Operand:
    """Compute the `Convolution` operation.

    >>> convolution([[[1.0, 2.0]]], [[[1.0, 10.0]]], data_dilation=[2])
    array([[[ 1., 20.]]])

    Strides and dilations default to 1, and padding to 0. The last three parameters are what
    nGraph's Python function calls `window_strides`, `window_dilation` and `data_dilation`.
    """
    data, filters = operand("data", data), operand("filters", filters)
    dtype = shared_type(data=data, filters=filters)
    options = _options(
        data.shape,
        either(window_strides=window_strides, filter_strides=filter_strides),
        either(window_dilation=window_dilation, filter_dilation_strides=filter_dilation_strides),
        padding_below,
        padding_above,
        either(data_dilation=data_dilation, data_dilation_strides=data_dilation_strides),
    )
    return cast(cg.conv(data, filters, **options), dtype)


def convolution_backprop_data(
    data_shape: Shape,
    filters: Operand,
    delta: Operand,
    window_strides: Attribute = None,
    window_dilation: Attribute = None,
    padding_below: Attribute = None,
    padding_above: Attribute = None,
    data_dilation: Attribute = None,
) -> Operand:
    """Compute `ConvolutionBackpropData`, given the attributes of the forward pass.

    >>> convolution_backprop_data((1, 1, 4), [[[1.0, 2.0]]], [[[1.0, 10.0]]], [2])
    array([[[ 1.,  2., 10., 20.]]])
    """
    filters, delta = operand("filters", filters), operand("delta", delta)
    dtype = shared_type(filters=filters, delta=delta)
    shape = parse_shape("data_shape", data_shape)
    options = _options(
        shape, window_strides, window_dilation, padding_below, padding_above, data_dilation
    )
    return cast(cg.conv_grad_input(delta, filters, shape, **options), dtype)


def convolution_backprop_filters(
    data: Operand,
    filters_shape: Shape,
    delta: Operand,
    window_strides: Attribute,
    window_dilation: Attribute,
    padding_below: Attribute,
    padding_above: Attribute,
    data_dilation: Attribute,
) -> Operand:
    """Compute `ConvolutionBackpropFilters`, given all five attributes of the forward pass.

    >>> data, delta = [[[1.0, 2.0, 4.0]]], [[[1.0, 1.0]]]
    >>> convolution_backprop_filters(data, (1, 1, 2), delta, [1], [1], [0], [0], [1])
    array([[[3., 6.]]])
    """
    data, delta = operand("data", data), operand("delta", delta)
    dtype = shared_type(data=data, delta=delta)
    options = _options(
        data.shape, window_strides, window_dilation, padding_below, padding_above, data_dilation
    )
    return cast(cg.conv_grad_weight(delta, data, filters_shape, **options), dtype)


def _options(data_shape: tuple[int, ...], *attributes: Attribute) -> dict[str, Any]:
    window_strides, window_dilation, padding_below, padding_above, data_dilation = attributes
    check_rank("data", data_shape)
    if data_shape[0] == 0:
        raise ValueError(f"data must hold at least one example, but its shape is {data_shape}")
    rank = len(data_shape) - 2

    def attribute(name: str, value: Attribute, default: int, minimum: int) -> tuple[int, ...]:
        return (default,) * rank if value is None else integers(name, value, [rank], minimum)

    below = attribute("padding_below", padding_below, 0, -AXIS_LIMIT)
    above = attribute("padding_above", padding_above, 0, -AXIS_LIMIT)
    return {
        "stride": attribute("window_strides", window_strides, 1, 1),
        "dilation": attribute("window_dilation", window_dilation, 1, 1),
        "padding": tuple(zip(below, above, strict=True)),
        "input_dilation": attribute("data_dilation", data_dilation, 1, 1),
        # nGraph's published results are exact on whole numbers; Winograd's and FFT's are not.
        "algorithm": "direct",
    }
