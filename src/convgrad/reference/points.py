"""`convgrad.points` by its definition: a dictionary from coordinates to points, and a loop."""

from collections.abc import Collection
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convgrad.geometry import (
    GRADIENT_NAMES,
    Array,
    Gradients,
    Ints,
    Kind,
    Padding,
    as_array,
    parse_wrt,
    result_type,
)
from convgrad.geometry.coordinates import checked_copy, rank_of
from convgrad.geometry.points import Links, describe_search
from convgrad.reference.checks import checked

__all__ = ["conv", "conv_backward", "conv_transpose", "neighbours"]


class _Pairs(NamedTuple):
    coordinates: Array
    links: Links
    by_tap: dict[tuple[int, ...], Array]
    """For each tap, a row of inputs and a row of the outputs that read them."""


def neighbours(
    coordinates: ArrayLike,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    submanifold: bool = False,
    spatial_shape: Ints | None = None,
) -> _Pairs:
    """Find the pairs for this module's functions, as `convgrad.points.neighbours` does."""
    given = as_array("coordinates", coordinates)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    axes = describe_search(rank_of(given), kernel_size, submanifold, spatial_shape, **options)
    points = list(map(tuple, checked_copy(given, axes)[0].tolist()))
    if len(set(points)) < len(points):
        raise ValueError("coordinates must be distinct, but some rows are duplicates")

    def reader(point: tuple[int, ...], tap: tuple[int, ...]) -> tuple[int, ...] | None:
        """The output that reads a point through a tap."""
        output = [point[0]]
        for at, k, axis in zip(point[1:], tap, axes, strict=True):
            place, rest = divmod(at + axis.before - k * axis.dilation, axis.stride)
            if rest or (axis.outputs is not None and not 0 <= place < axis.outputs):
                return None
            output.append(place)
        return tuple(output)

    kernel = tuple(axis.kernel for axis in axes)
    readers = {tap: [reader(p, tap) for p in points] for tap in product(*map(range, kernel))}
    reached = {output for outputs in readers.values() for output in outputs if output}
    numbers: dict[Any, int] = {
        o: n for n, o in enumerate(points if submanifold else sorted(reached))
    }
    by_tap = {}
    for tap, outputs in readers.items():
        pairs = [(i, numbers[output]) for i, output in enumerate(outputs) if output in numbers]
        by_tap[tap] = np.array(pairs, int).reshape(-1, 2).T
    count = sum(pairs.shape[1] for pairs in by_tap.values())
    links = Links(len(points), len(numbers), count, kernel, bool(submanifold))
    return _Pairs(np.array(list(numbers), np.int64).reshape(-1, 1 + len(axes)), links, by_tap)


def _checked(kind: Kind, pairs: _Pairs, *arrays: Any, **options: Any) -> tuple[Any, ...]:
    table = np.broadcast_to(np.int32(0), pairs.links.sides[1].end)
    return checked(kind, *arrays, table, links=pairs.links, **options)[:-1]


def _apply(features: Any, weight: Any, pairs: _Pairs, bias: Any, transposed: bool) -> Array:
    spec, dtype, x, taps, shift = _checked(
        Kind.POINTS, pairs, features, weight, bias, transposed=transposed
    )
    y = np.zeros(spec.output_shape)
    for tap, (inputs, outputs) in pairs.by_tap.items():
        matrix = taps[(..., *tap)].astype(float)
        if transposed:
            y[inputs] += x[outputs].astype(float) @ matrix
        else:
            y[outputs] += x[inputs].astype(float) @ matrix.T
    return (y if shift is None else y + shift.astype(float)).astype(dtype)


def conv(
    features: ArrayLike, weight: ArrayLike, pairs: Any, bias: ArrayLike | None = None
) -> Array:
    """Convolve the points' features, as `convgrad.points.conv` does."""
    return _apply(features, weight, pairs, bias, False)


def conv_transpose(
    features: ArrayLike, weight: ArrayLike, pairs: Any, bias: ArrayLike | None = None
) -> Array:
    """Go back from the outputs to the points, as `convgrad.points.conv_transpose` does."""
    return _apply(features, weight, pairs, bias, True)


def conv_backward(
    grad: ArrayLike,
    features: ArrayLike,
    weight: ArrayLike,
    pairs: Any,
    *,
    wrt: str | Collection[str] = GRADIENT_NAMES,
) -> Gradients:
    """Return the gradients of `conv`, as `convgrad.points.conv_backward` does."""
    names, arrays = parse_wrt(wrt), (grad, features, weight)
    _, dtype, dy, x, taps = _checked(Kind.POINTS_GRADIENTS, pairs, *arrays, transposed=False)
    wide, dw = dy.astype(float), np.zeros(taps.shape)
    for tap, (inputs, outputs) in pairs.by_tap.items():
        dw[(..., *tap)] = wide[outputs].T @ x[inputs].astype(float)
    found = (
        conv_transpose(wide, taps, pairs).astype(dtype),
        dw.astype(dtype),
        wide.sum(0).astype(result_type(grad=dy.dtype)),
    )
    return Gradients(
        *(g if n in names else None for n, g in zip(GRADIENT_NAMES, found, strict=True))
    )
