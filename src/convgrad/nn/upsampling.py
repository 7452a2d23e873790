"""Resizing (batch, channels, *space), one axis at a time, on PyTorch's grids."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from convgrad.autograd import Call, Tensor, as_tensor, broadcast_to, expand_dims, operation
from convgrad.autograd.precision import rounded, wide
from convgrad.geometry import Array, Ints
from convgrad.geometry.options import parse_ints
from convgrad.nn.arguments import Input, one_of
from convgrad.nn.module import Module
from convgrad.nn.pooling import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d

Scales = float | Sequence[float] | None

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)
_AREAS = AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d


@operation
def _mix(x: Array, *, matrix: Any, axis: int) -> Any:
    """Apply a sparse matrix along one axis."""
    lines = np.moveaxis(x, axis, 0)
    mixed = matrix @ lines.reshape(len(lines), -1)
    return np.ascontiguousarray(np.moveaxis(mixed.reshape(-1, *lines.shape[1:]), 0, axis))


@_mix.rule(saves="", fresh=True)
def _mix_rule(grad: Tensor, call: Call) -> Any:
    return _mix(grad, matrix=call.options["matrix"].T, axis=call.options["axis"])


def _nearest(x: Tensor, axis: int, count: int, step: float, exact: bool) -> Tensor:
    size = x.shape[axis]
    # PyTorch rounds in float32, which decides the cell at a boundary.
    places = (np.arange(count, dtype=np.float32) + (0.5 if exact else 0)) * np.float32(step)
    cells = np.minimum(places.astype(np.intp), size - 1)
    if np.array_equal(cells, np.arange(size).repeat(count // size)):
        # The gradient of a repeat is a sum, where that of an index is a slow scatter.
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        spread = broadcast_to(expand_dims(x, axis + 1), (*before, size, count // size, *after))
        return spread.copy().reshape(*before, count, *after)
    return x[(slice(None),) * axis + (cells,)]


def _taps(size: int, count: int, step: float, cubic: bool, corners: bool) -> tuple[Array, Array]:
    """The cells that each result reads, and their weights, both as (count, taps)."""
    places = np.linspace(0, size - 1, count) if corners else (np.arange(count) + 0.5) * step - 0.5
    cells = np.floor(places)[:, None] + (np.arange(-1, 3) if cubic else np.arange(2))
    distance = np.abs(cells - places[:, None])
    weights = 1 - distance
    if cubic:  # Keys's kernel with a = -0.75.
        near = (1.25 * distance - 2.25) * distance**2 + 1
        weights = np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)
    return cells.clip(0, size - 1).astype(np.intp), weights


def _blended(x: Tensor, axis: int, cells: Array, weights: Array) -> Tensor:
    weights = weights.astype(x.dtype)
    if x.device != "cpu" or not x.size:
        taps = x[(slice(None),) * axis + (cells,)]
        return (taps * weights.reshape(*cells.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)
    from scipy.sparse import csr_array  # Slow to import, and most models never need it.

    starts = np.arange(0, cells.size + 1, cells.shape[1])
    matrix = csr_array((weights.ravel(), cells.ravel(), starts), (len(cells), x.shape[axis]))
    return as_tensor(_mix(x, matrix=matrix, axis=axis))


def _check(size: object, scales: Scales, mode: str, corners: object, recompute: object) -> None:
    one_of("mode", mode, _MODES)
    if (size is None) == (scales is None):
        raise ValueError(f"give one of size and scale_factor, but they are {size} and {scales}")
    if corners is not None and mode not in _RANKS:
        raise ValueError(f"align_corners is for the modes {tuple(_RANKS)}, not {mode!r}")
    if recompute and size is not None:
        raise ValueError("recompute_scale_factor needs scale_factor, but size was given")


def _scales(given: Any, rank: int) -> list[float]:
    scales = list(given) if np.ndim(given) else [given] * rank
    if len(scales) != rank or not all(
        isinstance(scale, Real) and 0 < float(scale) < math.inf for scale in scales
    ):
        raise ValueError(f"scale_factor must be a positive number or {rank} of them, not {given!r}")
    return [float(scale) for scale in scales]


def interpolate(
    input: Input,
    size: Ints | None = None,
    scale_factor: Scales = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the spatial axes to `size`, or by `scale_factor`. See `Upsample`."""
    _check(size, scale_factor, mode, align_corners, recompute_scale_factor)
    x = as_tensor(input)
    rank, sizes, dtype = x.ndim - 2, x.shape[2:], x.dtype
    if rank not in (1, 2, 3) or rank != _RANKS.get(mode, rank) or 0 in sizes:
        raise ValueError(
            f"mode {mode!r} takes (batch, channels) and {_RANKS.get(mode, '1 to 3')} spatial "
            f"axes that are not empty, but the input's shape is {x.shape}"
        )
    if size is None:
        scales = _scales(scale_factor, rank)
        counts = [int(n * scale) for n, scale in zip(sizes, scales, strict=True)]
        if 0 in counts:
            raise ValueError(f"scale_factor {scale_factor} leaves nothing of the size {sizes}")
    else:
        counts = list(parse_ints("size", size, rank, 1))
    if mode == "area":
        return _AREAS[rank - 1](tuple(counts)).forward(x)
    if mode in _RANKS:
        x = x.astype(float) if dtype.kind in "biu" else wide(x)
    for axis in reversed(range(2, x.ndim)):  # The costly last axis goes while the array is small.
        length, count = x.shape[axis], counts[axis - 2]
        step = (
            1 / scales[axis - 2] if size is None and not recompute_scale_factor else length / count
        )
        if mode not in _RANKS:
            x = _nearest(x, axis, count, step, mode == "nearest-exact")
        else:
            cubic = mode == "bicubic"
            step = 1 if count == length and not cubic else step  # As in PyTorch.
            x = _blended(x, axis, *_taps(length, count, step, cubic, bool(align_corners)))
    return rounded(x, dtype)


class Upsample(Module):
    """Resize (batch, channels, *space) to `size`, or by `scale_factor`.

    >>> Upsample(scale_factor=2, mode="linear")([[[0.0, 4.0]]]).numpy()
    array([[[0., 1., 3., 4.]]])

    `mode` is "nearest", "nearest-exact" or "area" for one to three spatial axes, "linear" for one,
    "bilinear" or "bicubic" for two, or "trilinear" for three.
    """

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Scales = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check(size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Input) -> Tensor:
        grid = self.align_corners, self.recompute_scale_factor
        return interpolate(x, self.size, self.scale_factor, self.mode, *grid)
