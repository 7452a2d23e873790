"""A call's geometry for symbolic sizes: checked on the example's, then worked out for any."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from convgrad.geometry import Kind, Op, Window
from convgrad.geometry.options import parse_modes, per_axis
from convgrad.geometry.padding import SAME, AxisPadding, parse_padding, resolve_padding
from convgrad.geometry.parsing import parse
from convgrad.torch.host import Tensor

Size: TypeAlias = Any
"""An int or a `torch.SymInt`."""

_SIZED = {"input_shape", "output_size"}


class Axis(NamedTuple):
    """A spatial axis. Of `window`, which is the example's, only the options hold for all sizes."""

    window: Window
    size: Size
    before: Size
    after: Size
    outputs: Size
    mode: str = "zeros"

    @property
    def dilated_size(self) -> Size:
        return _spread(self.size, self.window)


def parse_example(kind: Kind, tensors: Sequence[Tensor], options: dict[str, Any]) -> Op:
    """Parse a call with the sizes that it is being traced on."""
    sized = {name: _example(options[name]) for name in options.keys() & _SIZED}
    # The kernel's size is built into the result, so `int` tells the tracer to fix it.
    shapes = tuple(
        None if tensor is None else tuple(map(int if role == "weight" else _example, tensor.shape))
        for role, tensor in zip(kind.roles, tensors, strict=True)
    )
    return parse(kind, shapes, **options | sized)


def _example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_example, value))
    return value.node.hint if isinstance(value, torch.SymInt) and value.node.has_hint() else value


def spatial_axes(op: Op, tensors: Sequence[Tensor], options: dict[str, Any]) -> list[Axis]:
    windows, space = op.geometry.windows, op.geometry.data_axes[2:]
    paddings = parse_padding(options["padding"], len(windows))
    if op.kind is Kind.TRANSPOSE:
        outputs = [tensors[0].shape[at] for at in space]
        wanted = per_axis("output_size", options["output_size"], len(windows))
        axes = map(_transposed_axis, windows, paddings, outputs, wanted)
    else:
        roles = op.kind.roles
        shape = tensors[roles.index("input")].shape if "input" in roles else options["input_shape"]
        axes = map(_axis, windows, paddings, [_size(shape[at]) for at in space])
    # A window forgets its mode if the example needs no padding, but other sizes may need some.
    modes = parse_modes(options.get("padding_mode", "zeros"), len(windows))
    return [
        axis._replace(mode=mode if padding in SAME else axis.window.mode)
        for axis, padding, mode in zip(axes, paddings, modes, strict=True)
    ]


def _size(value: Any) -> Size:
    return value if isinstance(value, torch.SymInt) else int(value)


def _spread(size: Size, window: Window) -> Size:
    return (size - 1) * window.input_dilation + 1 if window.size else 0


def _ceil_div(size: Size, step: int) -> Size:
    # ONNX rounds a negative quotient towards zero, so `-(-size // step)` will not do.
    return (size + step - 1) // step


def _padding(window: Window, padding: AxisPadding, size: Size) -> tuple[Size, Size]:
    if padding not in SAME or window.stride == 1:
        return resolve_padding(padding, 1, window.extent, window.stride)
    last = (_spread(size, window) + window.stride - 1) % window.stride + 1
    total = window.extent - last
    if window.extent < window.stride:
        total = torch.sym_max(total, 0)
    half = total // 2
    return (half, total - half) if padding == "same" else (total - half, half)


def _axis(window: Window, padding: AxisPadding, size: Size) -> Axis:
    before, after = _padding(window, padding, size)
    if padding in SAME:
        return Axis(window, size, before, after, _ceil_div(_spread(size, window), window.stride))
    room = _spread(size, window) + before + after - window.extent
    if getattr(window, "ceil_mode", False):
        # The last window may overhang, if it starts inside the input. A symbolic max would say
        # the same, but compilers are very slow to simplify one.
        room += max(min(window.stride, window.extent - max(after, 0)) - 1, 0)
    return Axis(window, size, before, after, room // window.stride + 1)


def _transposed_axis(window: Window, padding: AxisPadding, outputs: Size, wanted: Any) -> Axis:
    if wanted is not None and padding in SAME:
        axis = _axis(window, padding, _size(wanted))
        if axis.outputs == outputs:  # The padding differs by this, so the tracer must check it.
            return axis
    usual = _usual_size(window, padding, outputs)
    if wanted is None:
        size = usual + window.size - _usual_size(window, padding, window.output_size)
    else:
        size = _size(wanted)
    before, after = _padding(window, padding, usual)
    return Axis(window, size, before, after - (size - usual) * window.input_dilation, outputs)


def _usual_size(window: Window, padding: AxisPadding, outputs: Size) -> Size:
    if padding in SAME:
        return _ceil_div(outputs * window.stride, window.input_dilation)
    covered = (outputs - 1) * window.stride + window.extent - sum(_padding(window, padding, 1))
    return _ceil_div(covered - 1, window.input_dilation) + 1
