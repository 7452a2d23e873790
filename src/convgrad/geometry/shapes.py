"""The shape rules: from shapes and raw options to a checked `Convolution`."""

from typing import NamedTuple, SupportsIndex, Unpack

from convgrad.geometry.convolution import Convolution
from convgrad.geometry.layout import Layouts, check_rank, parse_layouts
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


class _Request(NamedTuple):
    """Parsed arguments, with the shapes as (N, C, *space) and (O, I, *space)."""

    data: tuple[int, ...]
    weight: tuple[int, ...]
    groups: int
    layouts: Layouts
    axes: list[Sliding]


def describe(input_shape: Shape, weight_shape: Shape, **options: Unpack[Options]) -> Convolution:
    """Check a convolution's shapes and options, and return its description.

    >>> describe((1, 3, 8, 8), (4, 3, 3, 3), stride=2, padding="same").output_shape
    (1, 4, 4, 4)
    """
    request = _parse(input_shape, weight_shape, **options)
    _, channels, *sizes = request.data
    expected = request.weight[1] * request.groups
    if channels != expected:
        raise ValueError(
            f"the input has {channels} channels, but the weight expects {expected} "
            f"({request.weight[1]} per group with groups={request.groups}) "
            f"{_read_as(request)}{_channel_hint(request)}"
        )
    windows = tuple(axis.window(size) for axis, size in zip(request.axes, sizes, strict=True))
    return _assemble(request, windows)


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
    request = _parse(input_shape, weight_shape, **options)
    _, channels, *sizes = request.data
    if channels != request.weight[0]:
        raise ValueError(
            f"the input has {channels} channels, but the weight expects {request.weight[0]} "
            f"{_read_as(request)}; conv_transpose takes the weight of the convolution that it "
            f"transposes, so the input's channels lie on the weight's O axis"
            f"{_layout_hint(request, request.weight[0])}"
        )
    extras = parse_ints("output_padding", output_padding, len(sizes), 0)
    if output_size is None:
        windows = tuple(map(Sliding.transposed_window, request.axes, sizes, extras))
    elif any(extras):
        raise ValueError("pass output_padding or output_size, not both")
    else:
        targets = parse_ints("output_size", output_size, len(sizes), 0)
        windows = tuple(map(Sliding.sized_window, request.axes, sizes, targets))
    return _assemble(request, windows)


def _parse(
    input_shape: Shape,
    weight_shape: Shape,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    **unknown: object,
) -> _Request:
    if unknown:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unknown option {next(iter(unknown))!r}; the options are {known}")
    data = parse_shape("input_shape", input_shape)
    weight = parse_shape("weight_shape", weight_shape)
    check_rank("the input", data)
    if len(weight) != len(data):
        hint = "; a single example needs a batch axis" if len(weight) == len(data) + 1 else ""
        raise ValueError(
            f"the input and the weight must have the same number of axes, but the input "
            f"{data} has {len(data)} and the weight {weight} has {len(weight)}{hint}"
        )
    rank = len(data) - 2
    layouts = parse_layouts(layout, weight_layout, rank)
    data = tuple(data[axis] for axis in layouts.data_axes)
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
    return _Request(data, weight, parse_int("groups", groups, 1), layouts, list(axes))


def _assemble(request: _Request, windows: tuple[Window, ...]) -> Convolution:
    out_channels, group_channels = request.weight[:2]
    if out_channels % request.groups:
        raise ValueError(
            f"groups={request.groups} must divide the weight's {out_channels} output channels "
            f"{_read_as(request)}"
        )
    conv = Convolution(
        batch=request.data[0],
        in_channels=group_channels * request.groups,
        out_channels=out_channels,
        groups=request.groups,
        windows=windows,
        data_axes=request.layouts.data_axes,
        weight_axes=request.layouts.weight_axes,
    )
    check_limits(conv)
    return conv


def _read_as(request: _Request) -> str:
    return f"in layout {request.layouts.data!r} and weight_layout {request.layouts.weight!r}"


def _layout_hint(request: _Request, expected: int) -> str:
    """Suggest the other common layout if it would find `expected` channels."""
    space = request.layouts.space
    first, last = f"NC{space}", f"N{space}C"
    if request.layouts.data == first and request.data[-1] == expected:
        return (
            f"; if the input is channels last, pass layout={last!r} "
            f"with weight_layout={request.layouts.weight!r}"
        )
    if request.layouts.data == last and request.data[2] == expected:
        return f"; if the input is channels first, pass layout={first!r}"
    return ""


def _channel_hint(request: _Request) -> str:
    """Guess why the input's channels do not match the weight's."""
    data, weight, groups, layouts, _ = request
    space, channels = layouts.space, data[1]
    if hint := _layout_hint(request, weight[1] * groups):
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
