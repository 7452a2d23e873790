"""The three partial derivatives of <conv(x, weight), grad>, one kernel tap at a time.

Data is (N, C, *space) and weights are (O, I, *kernel). In the sums, n is the example, g the
group, o and i the output and input channels within a group, and "..." the position.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from convgrad.geometry import Array, Convolution, Window
from convgrad.geometry.window import NUMPY_MODES

# The index that stands for a padded or inserted zero.
_ZERO = -1

_Index = tuple[Any, ...]


def forward(conv: Convolution, x: Array, weight: Array) -> Array:
    x, weight = _split(x, conv.groups, axis=1), _split(weight, conv.groups, axis=0)
    sizes = [window.output_size for window in conv.windows]
    y = np.zeros((conv.batch, *weight.shape[:2], *sizes), np.result_type(x, weight))
    for tap, outputs, cells in _taps(conv):
        y[outputs] += np.einsum("ngi...,goi->ngo...", x[cells], weight[tap])
    return _join(y, axis=1)


def grad_input(conv: Convolution, grad: Array, weight: Array) -> Array:
    grad, weight = _split(grad, conv.groups, axis=1), _split(weight, conv.groups, axis=0)
    sizes = [window.size for window in conv.windows]
    dx = np.zeros((conv.batch, conv.groups, weight.shape[2], *sizes), np.result_type(grad, weight))
    for tap, outputs, cells in _taps(conv):
        # Padding modes read a cell more than once, and `+=` would count it only once.
        np.add.at(dx, cells, np.einsum("ngo...,goi->ngi...", grad[outputs], weight[tap]))
    return _join(dx, axis=1)


def grad_weight(conv: Convolution, grad: Array, x: Array) -> Array:
    grad, x = _split(grad, conv.groups, axis=1), _split(x, conv.groups, axis=1)
    kernel = [window.kernel for window in conv.windows]
    dw = np.zeros((*grad.shape[1:3], x.shape[2], *kernel), np.result_type(grad, x))
    space = "tdhw"[: len(kernel)]
    for tap, outputs, cells in _taps(conv):
        dw[tap] = np.einsum(f"ngo{space},ngi{space}->goi", grad[outputs], x[cells])
    return _join(dw, axis=0)


def _sources(window: Window) -> Array:
    """Return the input cell at each place of the dilated, padded and cropped axis."""
    cells = np.full(window.dilated_size, _ZERO)
    cells[:: window.input_dilation] = np.arange(window.size)
    widths = max(window.before, 0), max(window.after, 0)
    if window.mode == "zeros":
        cells = np.pad(cells, widths, constant_values=_ZERO)
    else:
        cells = np.pad(cells, widths, mode=NUMPY_MODES[window.mode])
    start = max(-window.before, 0)
    return cells[start : start + window.padded_size]


def _taps(conv: Convolution) -> Iterator[tuple[_Index, _Index, _Index]]:
    """Yield each tap, the outputs at which it meets a real input cell, and those cells."""
    sources = [_sources(window) for window in conv.windows]
    for tap in np.ndindex(*(window.kernel for window in conv.windows)):
        outputs, cells = [], []
        for k, window, source in zip(tap, conv.windows, sources, strict=True):
            read = source[np.arange(window.output_size) * window.stride + k * window.dilation]
            outputs.append(np.flatnonzero(read != _ZERO))
            cells.append(read[read != _ZERO])
        yield (..., *tap), (..., *np.ix_(*outputs)), (..., *np.ix_(*cells))


def _split(array: Array, groups: int, axis: int) -> Array:
    """Split a channel axis into (group, channel within the group)."""
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _join(array: Array, axis: int) -> Array:
    shape = array.shape
    return array.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
