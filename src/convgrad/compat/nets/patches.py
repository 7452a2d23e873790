"""NETS's patch matrices and one-hot labels."""

import math
from collections.abc import Sequence

import numpy as np

import convgrad as cg
from convgrad import autograd
from convgrad.compat._arguments import integers, window_counts
from convgrad.compat._operands import Operand, cast, check_shape, contiguous, operand, values
from convgrad.compat.nets.tensors import Tensor
from convgrad.geometry.options import parse_int


def im2col(
    input_data: Operand, filter_h: int, filter_w: int, stride: int = 1, pad: int = 0
) -> Operand:
    """Lay each window of (N, C, H, W) images out as a float64 row.

    >>> im2col([[[[1, 2, 4]]]], 1, 2)
    array([[1., 2.],
           [2., 4.]])

    Rows run over (example, output row, output column), and columns over (channel, filter row,
    filter column).
    """
    x = cast(operand("input_data", input_data, 4), np.float64)
    window, stride, pad = _window(filter_h, filter_w, stride, pad)
    columns = cg.im2col(x, window, stride=stride, padding=pad)
    batch, cells, count = columns.shape
    return contiguous(columns.transpose((0, 2, 1)).reshape((batch * count, cells)))


def col2im(
    col: Operand,
    input_shape: Sequence[int],
    filter_h: int,
    filter_w: int,
    stride: int = 1,
    pad: int = 0,
) -> Operand:
    """Add rows of windows back into images: the adjoint of `im2col`.

    >>> col2im([[1, 2], [2, 4]], (1, 1, 1, 3), 1, 2)
    array([[[[1., 4., 4.]]]])
    """
    rows = cast(operand("col", col), np.float64)
    shape = integers("input_shape", input_shape, [4], 0)
    window, stride, pad = _window(filter_h, filter_w, stride, pad)
    count = math.prod(window_counts(shape[2:], window, (stride, stride), (pad, pad)))
    batch, cells = shape[0], shape[1] * math.prod(window)
    check_shape("col", rows, (batch * count, cells), "one row for each window")
    columns = rows.reshape((batch, count, cells)).transpose((0, 2, 1))
    return cg.col2im(columns, shape, window, stride=stride, padding=pad)


def one_hot(Y: Operand, num_classes: int) -> Operand:
    """Turn N integer labels into an int64 (N, num_classes) matrix. Negative labels wrap.

    >>> one_hot([0, -1], 3)
    array([[1, 0, 0],
           [0, 0, 1]])
    """
    labels = values(operand("Y", Y, 1))
    classes = parse_int("num_classes", num_classes, 0)
    if labels.dtype.kind not in "iu":
        raise IndexError(f"Y must hold integer labels, not {labels.dtype}")
    outside = labels[(labels < -classes) | (labels >= classes)]
    if outside.size:
        raise IndexError(f"label {outside[0]} is out of range for {classes} classes")
    result = np.zeros((len(labels), classes), np.int64)
    result[np.arange(len(labels)), labels] = 1
    return Tensor(result) if isinstance(Y, autograd.Tensor) else result


def _window(
    filter_h: int, filter_w: int, stride: int, pad: int
) -> tuple[tuple[int, int], int, int]:
    window = parse_int("filter_h", filter_h, 1), parse_int("filter_w", filter_w, 1)
    return window, parse_int("stride", stride, 1), parse_int("pad", pad, 0)
