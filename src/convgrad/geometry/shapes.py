"""The shape rules: from shapes and raw options to a checked `Convolution`."""

from typing import NamedTuple, SupportsIndex, Unpack

from convgrad.geometry.convolution import Convolution
from convgrad.geometry.keys import remembered
from convgrad.geometry.layout import BARE, Axes, Layouts, check_rank, parse_layouts
from convgrad.geometry.limits import check_limits
from convgrad.geometry.options import (
    Ints,
    Modes,
    Options,
    Padding,
    Shape,
    parse_int,
    parse_ints,
    parse_modes,
    parse_shape,
)
from convgrad.geometry.padding import parse_padding
from convgrad.geometry.sliding import Sliding
from convgrad.geometry.window import Window


class Layer(NamedTuple):
    """All of a call that does not depend on the input's sizes. `weight` is (O, I, *space)."""

    weight: tuple[int, ...]
    groups: int
    layouts: Layouts
    axes: list[Sliding]
    data_axes: Axes
    weight_axes: Axes


def describe(input_shape: Shape, weight_shape: Shape, **options: Unpack[Options]) -> Convolution:
    """Check a convolution's shapes and options, and return its description.

    >>> describe((1, 3, 8, 8), (4, 3, 3, 3), stride=2, padding="same").output_shape
    (1, 4, 4, 4)
    """
    data, layer = _parse(input_shape, weight_shape, options)
    batch, channels, *sizes = data
    expected = layer.weight[1] * layer.groups
    if channels != expected:
        raise ValueError(
            f"the input has {channels} channels, but the weight expects {expected} "
            f"({layer.weight[1]} per group with groups={layer.groups}) "
            f"{_read_as(layer)}{_channel_hint(layer, data)}{_bare_hint(data)}"
        )
    windows = tuple(map(Sliding.window, layer.axes, sizes))
    return _assemble(layer, batch, windows)


def describe_layer(weight_shape: tuple[int, ...], options: Options) -> Layer:
    """Check a weight's shape and the options, before any input is known."""
    if not 3 <= len(weight_shape) <= 6:
        raise ValueError(
            f"the weight must have 3 to 6 axes (outputs, inputs and 1 to 4 of the kernel), but its "
            f"shape is {weight_shape}; add the first two to a bare kernel with [None, None]. "
            f"{BARE}"
        )
    layer = _layer(*weight_shape, **options)
    _check_groups(layer)
    return layer


def describe_transposed(
    input_shape: Shape,
    weight_shape: Shape,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    **options: Unpack[Options],
) -> Convolution:
    """Return the convolution whose output has `input_shape`: the one being transposed.

    >>> describe_transposed((1, 4, 5), (4, 3, 3), stride=2, padding="same").input_shape
    (1, 3, 10)
    """
    data, layer = _parse(input_shape, weight_shape, options)
    batch, channels, *sizes = data
    if channels != layer.weight[0]:
        raise ValueError(
            f"the input has {channels} channels, but the weight expects {layer.weight[0]} "
            f"{_read_as(layer)}; conv_transpose takes the weight of the convolution that it "
            f"transposes, so the input's channels lie on the weight's O axis"
            f"{_layout_hint(layer, data, layer.weight[0])}"
        )
    extras = parse_ints("output_padding", output_padding, len(sizes), 0)
    if output_size is None:
        windows = tuple(map(Sliding.transposed_window, layer.axes, sizes, extras))
    elif any(extras):
        raise ValueError("pass output_padding or output_size, not both")
    else:
        targets = parse_ints("output_size", output_size, len(sizes), 0)
        windows = tuple(map(Sliding.sized_window, layer.axes, sizes, targets))
    return _assemble(layer, batch, windows)


def pointwise(shape: tuple[int, ...], axes: Axes) -> Convolution:
    """Return the simplest convolution whose output has this shape, for a bias's gradient."""
    batch, channels, *sizes = (shape[axis] for axis in axes)
    return Convolution(batch, 1, channels, 1, tuple(Window(n, 1) for n in sizes), axes, axes)


def _parse(input_shape: Shape, weight_shape: Shape, options: Options) -> tuple[list[int], Layer]:
    """Return the input's shape as (N, C, *space), and the layer."""
    data = parse_shape("input_shape", input_shape)
    weight = parse_shape("weight_shape", weight_shape)
    check_rank("the input", data)
    if len(weight) != len(data):
        hint = "; a single example needs a batch axis" if len(weight) > len(data) else f". {BARE}"
        raise ValueError(
            f"the input and the weight must have the same number of axes, but the input "
            f"{data} has {len(data)} and the weight {weight} has {len(weight)}{hint}"
        )
    layer = _layer(*weight, **options)
    return [data[axis] for axis in layer.data_axes], layer


@remembered
def _layer(
    *weight: int,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    **unknown: object,
) -> Layer:
    if unknown:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unknown option {next(iter(unknown))!r}; the options are {known}")
    rank = len(weight) - 2
    layouts = parse_layouts(layout, weight_layout, rank)
    weight = tuple(weight[axis] for axis in layouts.weight_axes)
    if 0 in weight[2:]:
        raise ValueError(f"the weight's kernel needs a tap on every axis, but it is {weight[2:]}")
    axes = map(
        Sliding,
        layouts.space,
        weight[2:],
        parse_ints("stride", stride, rank, 1),
        parse_ints("dilation", dilation, rank, 1),
        parse_ints("input_dilation", input_dilation, rank, 1),
        parse_padding(padding, rank),
        parse_modes(padding_mode, rank),
    )
    groups = parse_int("groups", groups, 1)
    return Layer(weight, groups, layouts, list(axes), layouts.data_axes, layouts.weight_axes)


def _check_groups(layer: Layer) -> None:
    if layer.weight[0] % layer.groups:
        raise ValueError(
            f"groups={layer.groups} must divide the weight's {layer.weight[0]} output channels "
            f"{_read_as(layer)}"
        )


def _assemble(layer: Layer, batch: int, windows: tuple[Window, ...]) -> Convolution:
    _check_groups(layer)
    out_channels, group_channels = layer.weight[:2]
    conv = Convolution(
        batch=batch,
        in_channels=group_channels * layer.groups,
        out_channels=out_channels,
        groups=layer.groups,
        windows=windows,
        data_axes=layer.data_axes,
        weight_axes=layer.weight_axes,
    )
    check_limits(conv)
    return conv


def _read_as(layer: Layer) -> str:
    return f"in layout {layer.layouts.data!r} and weight_layout {layer.layouts.weight!r}"


def _bare_hint(data: list[int]) -> str:
    """A volume has as many axes as a batch of signals."""
    return f". {BARE}" if len(data) == 3 else ""


def _layout_hint(layer: Layer, data: list[int], expected: int) -> str:
    """Suggest the other common layout if it would find `expected` channels."""
    space = layer.layouts.space
    first, last = f"NC{space}", f"N{space}C"
    if layer.layouts.data == first and data[-1] == expected:
        return (
            f"; if the input is channels last, pass layout={last!r} "
            f"with weight_layout={layer.layouts.weight!r}"
        )
    if layer.layouts.data == last and data[2] == expected:
        return f"; if the input is channels first, pass layout={first!r}"
    return ""


def _channel_hint(layer: Layer, data: list[int]) -> str:
    """Guess why the input's channels do not match the weight's."""
    weight, groups, layouts, *_ = layer
    space, channels = layouts.space, data[1]
    if hint := _layout_hint(layer, data, weight[1] * groups):
        return hint
    if layouts == (f"NC{space}", f"OI{space}") and data[-1] == weight[-2] * groups:
        return f"; if both arrays are channels last, pass layout='N{space}C'"
    if layouts.weight == f"{space}IO":
        declared = (*weight[2:], weight[1], weight[0])
        if channels == declared[1] * groups:
            return f"; if the weight is (out, in, *kernel), pass weight_layout='OI{space}'"
    if channels % groups:
        return f"; groups={groups} must also divide the input's channels"
    if channels and weight[1] and channels % weight[1] == 0:
        fitting = channels // weight[1]
        if weight[0] % fitting == 0:
            return f"; groups={fitting} would fit"
    return ""
