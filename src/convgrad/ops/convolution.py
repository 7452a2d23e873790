"""Convolution, its gradients and its transpose. Results are of the operands' kind of array."""

from collections.abc import Collection
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from convgrad.geometry import GRADIENT_NAMES, Array, Gradients, Ints, Kind, Modes, Padding, Shape
from convgrad.ops.dispatch import call


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    out: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Any:
    """Slide `weight` over `x` (cross-correlation), along one to four spatial axes.

    >>> conv([[[1.0, 2.0, 4.0, 8.0]]], [[[-1.0, 1.0]]], padding="causal")
    array([[[1., 1., 2., 4.]]])

    The first two axes are the batch and the channels, so three axes are a batch of 1-D signals. To
    filter a bare signal, image or volume, use `convgrad.signal` or `convgrad.ndimage`.

    Args:
        x: The input, (batch, channels, *space) unless `layout` says otherwise.
        weight: The filters, (out, in / groups, *kernel) unless a layout says otherwise.
        bias: One value to add to each output channel.
        out: Where to write: C-contiguous, of the result's shape and type, overlapping no operand.
        stride: The step between windows; an int, or one per spatial axis.
        padding: An int; per axis an int or a (before, after) pair, negative to crop; or "valid",
            "same", "same_lower", "full" or "causal".
        dilation: The step between the kernel's taps.
        input_dilation: The step between the input's cells, with zeros between them.
        padding_mode: "zeros", "circular", "reflect", "symmetric" or "replicate", or one per axis.
        groups: The number of independent blocks of channels.
        layout: The axes of `x` and the result, such as "NCHW" or "NHWC".
        weight_layout: The axes of `weight`. By default it is like "HWIO" when `layout` ends in
            C, and like "OIHW" otherwise.
        algorithm: "auto", "direct", or a name that `explain` prints.

    Returns:
        A C-contiguous array in `layout`. Its type is NumPy's promotion of `x` and `weight`,
        or float64 where that is an integer or boolean type.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    return call(Kind.CONV, (x, weight, bias), (*raw, algorithm), out)


def conv_grad_input(
    grad: ArrayLike,
    weight: ArrayLike,
    input_shape: Shape,
    *,
    out: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Any:
    """Return the gradient of `conv` with respect to its input.

    >>> conv_grad_input([[[1.0, 10.0]]], [[[1.0, 2.0]]], (1, 1, 5), stride=2)
    array([[[ 1.,  2., 10., 20.,  0.]]])

    `grad` is the gradient of the output, and the options are those of the forward call.
    `input_shape` is needed because several sizes give the same strided output.
    A complex weight is conjugated.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    return call(Kind.GRAD_INPUT, (grad, weight), (*raw, algorithm), out, input_shape=input_shape)


def conv_grad_weight(
    grad: ArrayLike,
    x: ArrayLike,
    weight_shape: Shape,
    *,
    per_example: bool = False,
    out: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Any:
    """Return the gradient of `conv` with respect to its weight, summed over the batch.

    >>> conv_grad_weight([[[1.0, 1.0]]], [[[1.0, 2.0, 4.0]]], (1, 1, 2))
    array([[[3., 6.]]])

    `grad` is the gradient of the output, and the options are those of the forward call.
    A complex input is conjugated. With `per_example` nothing is summed over the batch, which
    comes before the weight's axes in the result.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    own = {"weight_shape": weight_shape, "per_example": per_example}
    return call(Kind.GRAD_WEIGHT, (grad, x), (*raw, algorithm), out, **own)


def conv_grad_weight_norms(
    grad: ArrayLike,
    x: ArrayLike,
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
    algorithm: str = "auto",
) -> Any:
    """Return the L2 norm of each example's weight gradient, as an array of shape (batch,).

    >>> conv_grad_weight_norms([[[1.0]], [[2.0]]], [[[3.0, 4.0]], [[3.0, 4.0]]], (1, 1, 2))
    array([ 5., 10.])

    Only a few megabytes of gradients exist at a time, or one example's if that is more.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    return call(Kind.NORMS, (grad, x), (*raw, algorithm), weight_shape=weight_shape)


def conv_grad_bias(grad: ArrayLike, *, layout: str | None = None) -> Any:
    """Return the gradient of `conv` with respect to its bias: each channel's sum.

    >>> conv_grad_bias([[[1.0, 2.0], [3.0, 4.0]]])
    array([3., 7.])
    """
    return call(Kind.GRAD_BIAS, (grad,), (), layout=layout)


def conv_backward(
    grad: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    wrt: str | Collection[str] = GRADIENT_NAMES,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Any:
    """Return several gradients of `conv` at once, sharing work between them.

    >>> conv_backward([[[1.0, 1.0]]], [[[1.0, 2.0, 4.0]]], [[[5.0, 7.0]]], wrt=("weight", "bias"))
    Gradients(input=None, weight=array([[[3., 6.]]]), bias=array([2.]))

    `wrt` names the gradients to compute, from "input", "weight" and "bias"; the others are None.
    The options are those of the forward call.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    return Gradients(*call(Kind.GRADIENTS, (grad, x, weight), (*raw, algorithm), wrt=wrt))


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    input_dilation: Ints = 1,
    padding_mode: Modes = "zeros",
    groups: SupportsIndex = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    algorithm: str = "auto",
) -> Any:
    """Apply the transpose of a convolution: spread each cell of `x` through the kernel.

    >>> conv_transpose([[[1.0, 3.0]]], [[[1.0, 1.0]]], stride=2)
    array([[[1., 1., 3., 3.]]])

    The weight and the options are those of the convolution being transposed, so the weight is
    (channels of x, channels of the result / groups, *kernel). It is not conjugated.
    `padding="same"` multiplies each size by the stride.

    Args:
        output_padding: Cells to add at the end of each axis, taken off the padding after.
        output_size: The result's spatial size, as an alternative to `output_padding`.
    """
    raw = stride, padding, dilation, input_dilation, padding_mode, groups, layout, weight_layout
    own = {"output_padding": output_padding, "output_size": output_size}
    return call(Kind.TRANSPOSE, (x, weight, bias), (*raw, algorithm), **own)
