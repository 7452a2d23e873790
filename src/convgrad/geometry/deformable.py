"""Deformable convolution: its shapes and their checks."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from convgrad.geometry.convolution import Convolution
from convgrad.geometry.operands import Array
from convgrad.geometry.shapes import describe

_LONGEST = 2**30  # Kernels hold a position in 32 bits.


class DeformGradients(NamedTuple):
    """The gradients of a deformable convolution; None for those that were not asked for."""

    input: Array | None
    offset: Array | None
    mask: Array | None
    weight: Array | None
    bias: Array | None


DEFORM_NAMES = DeformGradients._fields


@dataclass(frozen=True)
class Deformable:
    """The convolution `conv`, whose taps move apart for each of the input's `offset_groups`."""

    conv: Convolution
    offset_groups: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.conv.input_shape

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.conv.weight_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.conv.output_shape

    @property
    def out_channels(self) -> int:
        return self.conv.out_channels

    @property
    def mask_shape(self) -> tuple[int, ...]:
        batch, _, *space = self.output_shape
        return batch, self.offset_groups * prod(self.weight_shape[2:]), *space

    @property
    def offset_shape(self) -> tuple[int, ...]:
        batch, taps, *space = self.mask_shape
        return batch, 2 * taps, *space


def describe_deformable(
    shapes: dict[str, Any], stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Deformable:
    """Check a call's options and its shapes, which go by their roles."""
    for name, role in (("x", "input"), ("offset", "offset"), ("weight", "weight")):
        if len(shapes[role]) != 4:
            raise ValueError(
                f"deform_conv takes images, so {name} must have 4 axes, but its shape is "
                f"{tuple(shapes[role])}"
            )
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    conv = describe(shapes["input"], shapes["weight"], groups=groups, **steps)
    for w in conv.windows:
        if max(w.size, w.padded_size, abs(w.before), w.stride, w.dilation) > _LONGEST:
            raise ValueError(
                f"the sizes, padding, stride and dilation of deform_conv may be at most 2**30, "
                f"but they are: {conv}"
            )
    taps, planes = prod(conv.weight_shape[2:]), shapes["offset"][1]
    offset_groups = int(planes) // (2 * taps)
    if not offset_groups or planes % (2 * taps) or conv.in_channels % offset_groups:
        raise ValueError(
            f"offset must have 2 * {taps} taps * offset groups channels, where the groups divide "
            f"the input's {conv.in_channels} channels, but it has {planes}"
        )
    deformable = Deformable(conv, offset_groups)
    for name, role in (("offset", "offset"), ("mask", "mask"), ("grad", "output")):
        wanted = getattr(deformable, role + "_shape")
        if shapes.get(role) is not None and tuple(shapes[role]) != wanted:
            raise ValueError(
                f"{name} must have the shape {wanted}, not {tuple(shapes[role])}; its last axes "
                f"are the output's, and the options describe: {conv}"
            )
    return deformable
