"""TensorFlow's ways of writing strides, windows and padding, as convgrad's options."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from convgrad.compat._arguments import integers
from convgrad.geometry import Window
from convgrad.geometry.options import as_items

Steps: TypeAlias = int | Sequence[int] | None
Padding: TypeAlias = str | Sequence[Sequence[int]]

# The numbers of values that a call accepts. 0 stands for a bare integer or None.
ANY_FORM = (0, 1, 2, 4)
FOUR = (4,)


def spatial_axes(data_format: str) -> tuple[int, int]:
    """Return the positions of the height and the width."""
    if data_format not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format must be 'NHWC' or 'NCHW', not {data_format!r}")
    return data_format.index("H"), data_format.index("W")


def pair(name: str, value: Steps, data_format: str, forms: Sequence[int]) -> tuple[int, ...]:
    """Return a stride, dilation or window as (height, width)."""
    if 0 in forms and as_items(value) is None:
        return integers(name, [1 if value is None else value] * 2, [2], 1)
    items = integers(name, value, [length for length in forms if length], 1)
    if len(items) == 4:
        return _spatial_entries(name, items, data_format, 1)
    return items if len(items) == 2 else items * 2


def options(
    strides: Steps, padding: Padding | None, data_format: str, forms: Sequence[int]
) -> dict[str, Any]:
    """Return the options that convolution and pooling share."""
    spatial_axes(data_format)
    return {
        "stride": pair("strides", strides, data_format, forms),
        "padding": _padding(padding, data_format),
        "layout": data_format,
    }


def conv_options(
    strides: Steps,
    padding: Padding | None,
    data_format: str,
    dilations: Steps,
    forms: Sequence[int],
) -> dict[str, Any]:
    """Return a convolution's options, except for its groups."""
    return options(strides, padding, data_format, forms) | {
        "dilation": pair("dilations", dilations, data_format, forms),
        "weight_layout": "HWIO",
    }


def allow_empty(
    shape: Sequence[int], kernel: Sequence[int], given: dict[str, Any]
) -> tuple[dict[str, Any], tuple[slice, ...]]:
    """Return options that convgrad accepts, and the index that cuts their result to size.

    TensorFlow returns an empty result where the computed size is exactly 0. Padding such an axis
    until one window fits and then slicing it away keeps every check, and a Tensor's graph.
    """
    axes = spatial_axes(given["layout"])
    same = given["padding"] == "same"
    padding: list[str | tuple[int, int]] = []
    index = [slice(None)] * 4
    for i, axis in enumerate(axes):
        before, after = (0, 0) if same else given["padding"][i]
        dilation = given.get("dilation", (1, 1))[i]
        window = Window(shape[axis], kernel[i], given["stride"][i], dilation, 1, before, after)
        if (window.size if same else window.output_size) == 0:
            padding.append((before, after + window.extent - window.padded_size))
            index[axis] = slice(0)
        else:
            padding.append("same" if same else (before, after))
    return given | {"padding": tuple(padding)}, tuple(index)


def _padding(padding: Padding | None, data_format: str) -> str | tuple[Any, ...]:
    items = as_items(padding)
    if items is not None and len(items) == 4:
        pairs = [integers("each entry of padding", item, [2], 0) for item in items]
        return _spatial_entries("padding", pairs, data_format, (0, 0))
    if items is not None or padding not in ("SAME", "VALID"):
        raise ValueError(
            f"padding must be 'SAME', 'VALID' or four [before, after] pairs, not {padding!r}"
        )
    return "same" if padding == "SAME" else ((0, 0), (0, 0))


def _spatial_entries(
    name: str, items: Sequence[Any], data_format: str, neutral: object
) -> tuple[Any, ...]:
    if any(items[data_format.index(letter)] != neutral for letter in "NC"):
        raise ValueError(
            f"{name} must be {neutral} on the batch and channel axes of {data_format}, "
            f"but it is {list(items)}"
        )
    return tuple(items[axis] for axis in spatial_axes(data_format))
