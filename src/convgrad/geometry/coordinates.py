"""The checks on a point cloud's coordinates, shared by `neighbours` and the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.geometry.operands import Array
from convgrad.geometry.options import AXIS_LIMIT
from convgrad.geometry.points import MOST_POINTS, Reach

_JOINED = 256


def rank_of(coordinates: Array) -> int:
    """Check the shape and the type, and return the number of spatial axes."""
    if coordinates.ndim != 2 or not 2 <= coordinates.shape[1] <= 5:
        raise ValueError(
            "coordinates must have a row for each point, holding its example's number and 1 to 4 "
            f"positions, but their shape is {coordinates.shape}"
        )
    if len(coordinates) > MOST_POINTS:
        raise ValueError(f"there are {len(coordinates):,} coordinates, past 2**31 - 1")
    if coordinates.dtype.kind not in "iuf":
        raise TypeError(f"coordinates must hold integers, not {coordinates.dtype}")
    return int(coordinates.shape[1]) - 1


def _extremes(rows: Array, reduce: Callable[..., Any]) -> list[Any]:
    """Return each column's. NumPy is slow down short rows, so many are joined first."""
    whole, width = len(rows) // _JOINED * _JOINED, rows.shape[1]
    if whole:
        lanes = reduce(rows[:whole].reshape(-1, _JOINED * width), 0)
        rows = np.concatenate([lanes.reshape(-1, width), rows[whole:]])
    return list(reduce(rows, 0).tolist()) if len(rows) else [0] * width


def checked_copy(coordinates: Array, axes: Sequence[Reach]) -> tuple[Array, list[tuple[int, int]]]:
    """Return the coordinates as new int64, and the least and the greatest in each column."""

    def refuse(rule: str, wrong: Array, hint: str = "") -> ValueError:
        row = int(wrong.argmax())
        return ValueError(
            f"coordinates must {rule}, but row {row} is {coordinates[row].tolist()}{hint}"
        )

    own = np.array(coordinates, order="C")  # What is checked cannot change afterwards.
    if own.dtype.kind == "f" and (wrong := (own != np.floor(own)).any(1)).any():
        hint = "; to put fractional positions in voxels, use np.floor(positions / size)"
        raise refuse("be integers", wrong, hint)
    bounds, sizes = [], tuple(axis.inputs for axis in axes)
    ends = _extremes(own, np.min), _extremes(own, np.max)
    for column, size, low, high in zip(own.T, (AXIS_LIMIT, *sizes), *ends, strict=True):
        if max(-low, high) > AXIS_LIMIT:
            raise refuse(
                "lie in the range from -2**48 to 2**48", abs(column.astype(float)) > AXIS_LIMIT
            )
        if None not in sizes and size is not None and not 0 <= low <= high < size:
            rule = f"not be negative, and lie within the range of spatial_shape {sizes}"
            raise refuse(rule, (column < 0) | (column.astype(float) >= size))
        bounds.append((int(low), int(high)))
    return own.astype(np.int64, copy=False), bounds
