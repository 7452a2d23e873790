"""ArrayFire's convolution and patch calls.

Signals are (d0, d1, channels, batch) and kernels (k0, k1, channels, filters). Missing trailing
axes count as 1, and results drop theirs. The kernel is flipped: this is true convolution.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import convgrad as cg
from convgrad.compat._arguments import integers, window_counts
from convgrad.compat._operands import Operand, cast, check_shape, contiguous, operand
from convgrad.geometry import describe

__all__ = ["CONV_GRADIENT", "convolve2GradientNN", "convolve2NN", "unwrap", "wrap"]


class CONV_GRADIENT(enum.IntEnum):
    """Which gradient `convolve2GradientNN` returns. DEFAULT is DATA."""

    DEFAULT = 0
    FILTER = 1
    DATA = 2
    BIAS = 3


class ArrayFireError(RuntimeError, ValueError):
    """Bad input: callers from ArrayFire catch RuntimeError, and convgrad's catch ValueError."""


@contextmanager
def _arrayfire_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ArrayFireError(str(error)) from None


@_arrayfire_errors()
def convolve2NN(
    signal: Operand,
    kernel: Operand,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
) -> Operand:
    """Convolve a signal with flipped kernels, giving (o0, o1, filters, batch).

    >>> convolve2NN([[1.0, 2.0, 4.0]], [[1.0, -1.0]])
    array([[1., 2.]])
    """
    signal, kernel = _floats(signal=signal, kernel=kernel)
    return _trim(cg.conv(signal, kernel[::-1, ::-1], **_options(stride, padding, dilation)))


@_arrayfire_errors()
def convolve2GradientNN(
    incoming_gradient: Operand,
    original_signal: Operand,
    original_kernel: Operand,
    convolved_output: Operand,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    gradType: CONV_GRADIENT = CONV_GRADIENT.DEFAULT,
) -> Operand:
    """Return the gradient of `convolve2NN` for its signal, its kernel or a bias (1, 1, filters).

    >>> signal, kernel = [[1.0, 2.0, 4.0]], [[1.0, -1.0]]
    >>> y = convolve2NN(signal, kernel)
    >>> convolve2GradientNN(y, signal, kernel, y, gradType=CONV_GRADIENT.FILTER)
    array([[10.,  5.]])

    Only the shape of `convolved_output` is used.
    """
    wanted = CONV_GRADIENT(gradType)
    grad, signal, kernel = _floats(
        incoming_gradient=incoming_gradient,
        original_signal=original_signal,
        original_kernel=original_kernel,
    )
    options = _options(stride, padding, dilation)
    shape = describe(signal.shape, kernel.shape, **options).output_shape
    check_shape("incoming_gradient", grad, shape, "that of the convolution's result")
    output = _four_axes("convolved_output", convolved_output)
    check_shape("convolved_output", output, shape, "that of incoming_gradient")
    if wanted is CONV_GRADIENT.FILTER:
        return _trim(cg.conv_grad_weight(grad, signal, kernel.shape, **options)[::-1, ::-1])
    if wanted is CONV_GRADIENT.BIAS:
        return _trim(cg.conv_grad_bias(grad, layout="HWCN").reshape((1, 1, shape[2])))
    return _trim(cg.conv_grad_input(grad, kernel[::-1, ::-1], signal.shape, **options))


@_arrayfire_errors()
def unwrap(
    image: Operand,
    wx: int,
    wy: int,
    sx: int,
    sy: int,
    px: int = 0,
    py: int = 0,
    is_column: bool = True,
) -> Operand:
    """Lay each window out as a column (or a row), giving (wx * wy, windows, channels, batch).

    >>> unwrap([1.0, 2.0, 4.0], 2, 1, 1, 1)
    array([[1., 2.],
           [2., 4.]])

    "x" is axis 0, which varies fastest both within a window and from window to window.
    """
    # With its axes reversed the image is NCHW, and C order runs along ArrayFire's axis 0.
    image = _four_axes("image", image).transpose((3, 2, 1, 0))
    window, stride, padding = _patches(wx, wy, sx, sy, px, py)
    columns = cg.im2col(image, window, stride=stride, padding=padding)
    columns = columns.reshape((*image.shape[:2], math.prod(window), columns.shape[2]))
    columns = columns.transpose((2, 3, 1, 0) if is_column else (3, 2, 1, 0))
    return _trim(cast(columns, image.dtype))


@_arrayfire_errors()
def wrap(
    a: Operand,
    ox: int,
    oy: int,
    wx: int,
    wy: int,
    sx: int,
    sy: int,
    px: int = 0,
    py: int = 0,
    is_column: bool = True,
) -> Operand:
    """Add windows back into an image (ox, oy, channels, batch): the adjoint of `unwrap`.

    >>> wrap([[1.0, 2.0], [2.0, 4.0]], 3, 1, 2, 1, 1, 1)
    array([1., 4., 4.])
    """
    a = _four_axes("a", a)
    sizes = integers("(ox, oy)", (ox, oy), [2], 1)[::-1]
    window, stride, padding = _patches(wx, wy, sx, sy, px, py)
    taps, count = math.prod(window), math.prod(window_counts(sizes, window, stride, padding))
    channels, batch = a.shape[2:]
    matrix = (taps, count) if is_column else (count, taps)
    check_shape("a", a, (*matrix, channels, batch), f"{count} windows of {taps} cells")
    columns = a.transpose((3, 2, 0, 1) if is_column else (3, 2, 1, 0))
    columns = columns.reshape((batch, channels * taps, count))
    image = cg.col2im(columns, (batch, channels, *sizes), window, stride=stride, padding=padding)
    return _trim(cast(image.transpose((3, 2, 1, 0)), a.dtype))


def _four_axes(name: str, value: Operand) -> Operand:
    array = operand(name, value)
    if array.ndim > 4:
        raise ValueError(f"{name} can have at most 4 axes, but its shape is {array.shape}")
    return array.reshape((*array.shape, 1, 1, 1, 1)[:4])


def _trim(array: Operand) -> Operand:
    shape = tuple(array.shape)
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return contiguous(array.reshape(shape))


def _floats(**named: Operand) -> list[Operand]:
    arrays = [_four_axes(name, value) for name, value in named.items()]
    types = [array.dtype.name for array in arrays]
    if set(types) not in ({"float16"}, {"float32"}, {"float64"}):
        found = ", ".join(f"{name} is {kind}" for name, kind in zip(named, types, strict=True))
        raise ValueError(f"the arrays must be all float16, all float32 or all float64, but {found}")
    return arrays


def _options(stride: object, padding: object, dilation: object) -> dict[str, Any]:
    return {
        "stride": integers("stride", stride, [2], 1),
        "padding": integers("padding", padding, [2], 0),
        "dilation": integers("dilation", dilation, [2], 1),
        "layout": "HWCN",
        "weight_layout": "HWIO",
    }


def _patches(wx: int, wy: int, sx: int, sy: int, px: int, py: int) -> list[tuple[int, ...]]:
    """Return the window, the stride and the padding, each as (y, x)."""
    window = integers("(wx, wy)", (wx, wy), [2], 1)
    stride = integers("(sx, sy)", (sx, sy), [2], 1)
    padding = integers("(px, py)", (px, py), [2], 0)
    if px >= wx or py >= wy:
        raise ValueError(f"(px, py) = {padding} must be smaller than (wx, wy) = {window}")
    return [window[::-1], stride[::-1], padding[::-1]]
