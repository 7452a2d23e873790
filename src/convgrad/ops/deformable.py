"""Deformable convolution and its gradients, in torchvision's convention."""

from collections.abc import Collection
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from convgrad.geometry import Ints, Kind, Padding, parse_wrt
from convgrad.geometry.deformable import DEFORM_NAMES, DeformGradients
from convgrad.ops.convolution import conv_grad_bias
from convgrad.ops.dispatch import call
from convgrad.ops.labels import adopt_bare
from convgrad.ops.opaque import opaque


@opaque
def deform_conv(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
) -> Any:
    """Convolve images with taps that each move by their own offset, for each output.

    >>> deform_conv([[[[1.0, 3.0]]]], [[[[0.0, 0.0]], [[0.5, 0.5]]]], [[[[10.0]]]])
    array([[[[20., 15.]]]])

    A tap between cells reads them bilinearly, and cells outside the image are zeros.

    Args:
        x: (batch, channels, height, width).
        offset: (batch, offset groups * taps * 2, *the output's size): for each group and tap, how
            far down and then how far right. The groups share out the input's channels.
        weight: (out, channels / groups, *kernel).
        bias: One value to add to each output channel.
        mask: (batch, offset groups * taps, *the output's size): a factor for each sample.
        stride: As for `conv`. So are `padding`, `dilation` and `groups`.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return call(Kind.DEFORM, (x, offset, mask, weight, bias), (), None, **options)


@opaque
def deform_conv_backward(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    wrt: str | Collection[str] = DEFORM_NAMES,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: SupportsIndex = 1,
) -> Any:
    """Return the gradients of `deform_conv`, in one sweep over the samples.

    >>> x, offset = [[[[1.0, 3.0]]]], [[[[0.0, 0.0]], [[0.5, 0.5]]]]
    >>> deform_conv_backward([[[[1.0, 1.0]]]], x, offset, [[[[10.0]]]]).offset[0, 1]
    array([[ 20., -30.]])

    `wrt` names the gradients to compute, from "input", "offset", "mask", "weight" and "bias". The
    others are None, and so is the mask's without a mask. On a cell, an offset's gradient is the
    slope towards the next cell.
    """
    names, arrays = parse_wrt(wrt, DEFORM_NAMES), (grad, x, offset, mask, weight)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    swept = names - {"bias", "mask"} if mask is None else names - {"bias"}
    found = call(Kind.DEFORM_GRADIENTS, arrays, (), None, wrt=swept, **options)
    bias = conv_grad_bias(adopt_bare("grad", grad, arrays)) if "bias" in names else None
    return DeformGradients._make((*found, bias))
