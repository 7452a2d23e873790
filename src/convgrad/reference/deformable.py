"""Deformable convolution by its definition, with every sample held at once."""

from collections.abc import Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convgrad.geometry import Array, Kind, parse_wrt, result_type
from convgrad.geometry.deformable import DEFORM_NAMES, Deformable, DeformGradients
from convgrad.reference.checks import checked


class _Corner(NamedTuple):
    """One of the four cells around each sample. Arrays are (batch, channel, tap, *output)."""

    cells: tuple[Array, ...]
    real: Array
    values: Array
    shares: list[Array]  # of the sample, along each axis
    signs: tuple[int, ...]  # of those shares' slopes


def _per_channel(spec: Deformable, array: Array) -> Array:
    """From (batch, offset groups * taps, *output) to (batch, channel, tap, *output)."""
    batch, planes, *space = array.shape
    split = array.reshape(batch, spec.offset_groups, planes // spec.offset_groups, *space)
    return split.repeat(spec.conv.in_channels // spec.offset_groups, 1)


def _per_group(spec: Deformable, array: Array) -> Array:
    """The reverse, which sums."""
    batch, channels, *rest = array.shape
    split = array.reshape(batch, spec.offset_groups, channels // spec.offset_groups, *rest)
    return split.sum(2).reshape(spec.mask_shape)  # type: ignore[no-any-return]


def _corners(spec: Deformable, x: Array, offset: Array, dtype: np.dtype[Any]) -> Iterator[_Corner]:
    # A position is rounded as torchvision's is, since the offsets' gradient jumps at each cell.
    working = np.float64 if dtype == np.float64 else np.float32
    taps, cells = np.indices(spec.weight_shape[2:]), np.indices(spec.output_shape[2:])
    inside, unknown, positions = np.True_, np.False_, []
    for axis, w in enumerate(spec.conv.windows):
        plain = cells[axis] * w.stride - w.before + taps[axis].reshape(-1, 1, 1) * w.dilation
        moved = plain.astype(working) + _per_channel(spec, offset[:, axis::2]).astype(working)
        inside, unknown = inside & (moved >= -1) & (moved < w.size), unknown | np.isnan(moved)
        positions.append(moved.astype(float))
    floors = [np.floor(np.where(inside, p, 0)).astype(int) for p in positions]
    outside = np.where(unknown, np.nan, 0)
    fractions = [np.where(inside, p - f, outside) for p, f in zip(positions, floors, strict=True)]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 2), (1, 2)])
    leading = np.indices(floors[0].shape, sparse=True)[:2]
    for steps in product((0, 1), repeat=2):
        index = (*leading, *(floor + step + 1 for floor, step in zip(floors, steps, strict=True)))
        shares = [f if step else 1 - f for f, step in zip(fractions, steps, strict=True)]
        signs = tuple(2 * step - 1 for step in steps)
        yield _Corner(index, np.asarray(inside), np.where(inside, padded[index], 0), shares, signs)


def _grouped(spec: Deformable, array: Array, axis: int) -> Array:
    groups, shape = spec.conv.groups, array.shape
    return array.astype(float).reshape(
        *shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]
    )


def _taps(spec: Deformable, weight: Array) -> Array:
    *channels, rows, columns = weight.shape
    return _grouped(spec, weight.reshape(*channels, rows * columns), 0)


@np.errstate(all="ignore")
def deform_conv(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    **options: Any,
) -> Array:
    """Convolve with moved taps, as `convgrad.deform_conv` does."""
    spec, dtype, data, moves, factors, taps, shift = checked(
        Kind.DEFORM, x, offset, mask, weight, bias, **options
    )
    samples: Any = sum(
        c.values * c.shares[0] * c.shares[1] for c in _corners(spec, data, moves, dtype)
    )
    if factors is not None:
        samples *= _per_channel(spec, factors)
    y = np.einsum("ngcthw,goct->ngohw", _grouped(spec, samples, 1), _taps(spec, taps))
    y = y.reshape(spec.output_shape)
    return np.asarray(y if shift is None else y + shift.astype(float)[:, None, None], dtype, "C")


@np.errstate(all="ignore")
def deform_conv_backward(
    grad: ArrayLike,
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    wrt: str | Collection[str] = DEFORM_NAMES,
    **options: Any,
) -> DeformGradients:
    """Return the gradients of `deform_conv`, as `convgrad.deform_conv_backward` does."""
    names = parse_wrt(wrt, DEFORM_NAMES)
    spec, dtype, dy, data, moves, factors, taps = checked(
        Kind.DEFORM_GRADIENTS, grad, x, offset, mask, weight, **options
    )
    corners = list(_corners(spec, data, moves, dtype))
    samples: Any = sum(c.values * c.shares[0] * c.shares[1] for c in corners)
    factor = 1 if factors is None else _per_channel(spec, factors).astype(float)
    outer = _grouped(spec, dy, 1)
    changes = np.einsum("ngohw,goct->ngcthw", outer, _taps(spec, taps)).reshape(samples.shape)
    dw = np.einsum("ngohw,ngcthw->goct", outer, _grouped(spec, samples * factor, 1))
    dx, slopes = np.zeros(np.add(data.shape, (0, 0, 3, 3))), np.zeros(moves.shape)
    for c in corners:
        np.add.at(dx, c.cells, np.where(c.real, changes * factor * c.shares[0] * c.shares[1], 0))
        for axis in (0, 1):
            slope = c.values * c.signs[axis] * c.shares[1 - axis]
            slopes[:, axis::2] += _per_group(spec, changes * factor * slope)
    found = (
        dx[..., 1:-2, 1:-2].astype(dtype),
        slopes.astype(dtype),
        None if factors is None else _per_group(spec, changes * samples).astype(dtype),
        dw.reshape(taps.shape).astype(dtype),
        dy.astype(float).sum((0, 2, 3)).astype(result_type(grad=dy.dtype)),
    )
    return DeformGradients(
        *(g if n in names else None for n, g in zip(DEFORM_NAMES, found, strict=True))
    )
