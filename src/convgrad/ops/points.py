"""Convolution over point clouds. `convgrad.points` is the public face of this module."""

from collections.abc import Collection
from typing import Any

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
)
from convgrad.geometry.coordinates import checked_copy, rank_of
from convgrad.geometry.points import Links, describe_search
from convgrad.ops.convolution import conv_grad_bias
from convgrad.ops.dispatch import call, find
from convgrad.ops.labels import adopt_bare
from convgrad.ops.opaque import opaque


class Pairs:
    """Which input meets which output through which tap. `neighbours` makes it, and any number of
    layers and calls can share it. `len(pairs)` is how many pairs there are."""

    __slots__ = ("_coordinates", "_links", "_spatial_shape", "_table")

    def __init__(self, links: Links, table: Array, coordinates: Array, spatial_shape: Any) -> None:
        self._links, self._table = links, table
        self._coordinates, self._spatial_shape = coordinates, spatial_shape
        coordinates.flags.writeable = False

    @property
    def coordinates(self) -> Array:
        """The outputs', as read-only int64. Except in a submanifold, they are sorted."""
        return self._coordinates

    @property
    def spatial_shape(self) -> tuple[int, ...] | None:
        """That of the outputs' grid, if the inputs' was given."""
        shape: tuple[int, ...] | None = self._spatial_shape
        return shape

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The last axes of a weight that fits these pairs."""
        return self._links.kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self._links, self._table, self._coordinates, self._spatial_shape)

    def __len__(self) -> int:
        return self._links.pairs

    def __repr__(self) -> str:
        inputs, outputs, pairs, kernel, _ = self._links
        return f"<{pairs} pairs from {inputs} points to {outputs}, kernel {kernel}>"


@opaque
def neighbours(
    coordinates: ArrayLike,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    submanifold: bool = False,
    spatial_shape: Ints | None = None,
) -> Pairs:
    """Find a convolution's outputs, and the points that each of them reads.

    >>> neighbours([[0, 4, 4], [0, 5, 5], [0, -1, 4]], 2, stride=2).coordinates
    array([[ 0, -1,  2],
           [ 0,  2,  2]])

    The outputs are the dense convolution's windows that hold at least one point.

    Args:
        coordinates: Distinct rows of integers: an example's number, and then a position.
        kernel_size: An int, or one per spatial axis. So are `stride`, `padding` and `dilation`,
            which mean what they do for `convgrad.conv`.
        submanifold: Centre an odd kernel on each point. The outputs are the inputs, in their order.
        spatial_shape: The grid's size. Without it the grid has no ends, and coordinates may be
            negative.
    """
    from convgrad.cpu.gathering.search import search  # It loads LLVM.

    given = getattr(find([coordinates]), "as_numpy", as_array)("coordinates", coordinates)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    axes = describe_search(rank_of(given), kernel_size, submanifold, spatial_shape, **options)
    found = search(*checked_copy(given, axes), axes, bool(submanifold))
    return Pairs(*found, None if spatial_shape is None else tuple(a.outputs for a in axes))


def _call(kind: Kind, arrays: tuple[Any, ...], pairs: Pairs, **own: Any) -> Any:
    if not isinstance(pairs, Pairs):
        raise TypeError(f"pairs must be a result of neighbours(), not {type(pairs).__name__}")
    return call(kind, (*arrays, pairs._table), (), links=tuple(pairs._links), **own)


@opaque
def conv(
    features: ArrayLike, weight: ArrayLike, pairs: Pairs, bias: ArrayLike | None = None
) -> Any:
    """Convolve the points' features, as if they lay on a grid of zeros.

    >>> pairs = neighbours([[0, 7], [0, 8], [0, 10]], 3, submanifold=True)
    >>> conv([[1.0], [2.0], [4.0]], [[[100.0, 10.0, 1.0]]], pairs)
    array([[ 12.],
           [120.],
           [ 40.]])

    Args:
        features: (points, in), with a row for each row of the coordinates.
        weight: (out, in, *kernel).
        pairs: From `neighbours`.
        bias: One value to add to each output channel.

    Returns:
        (outputs, out), with a row for each row of `pairs.coordinates`.
    """
    return _call(Kind.POINTS, (features, weight, bias), pairs, transposed=False)


@opaque
def conv_transpose(
    features: ArrayLike, weight: ArrayLike, pairs: Pairs, bias: ArrayLike | None = None
) -> Any:
    """Go back from a convolution's outputs to its points: (outputs, out) to (points, in).

    >>> pairs = neighbours([[0, 0], [0, 1], [0, 3]], 2, stride=2)
    >>> conv_transpose([[1.0], [5.0]], [[[1.0, 2.0]]], pairs)
    array([[ 1.],
           [ 2.],
           [10.]])

    The weight and the pairs are those of the convolution being transposed.
    """
    return _call(Kind.POINTS, (features, weight, bias), pairs, transposed=True)


@opaque
def conv_backward(
    grad: ArrayLike,
    features: ArrayLike,
    weight: ArrayLike,
    pairs: Pairs,
    *,
    wrt: str | Collection[str] = GRADIENT_NAMES,
) -> Any:
    """Return the gradients of `conv`, in one sweep over the pairs.

    >>> pairs = neighbours([[0, 0], [0, 1]], 2, stride=2)
    >>> conv_backward([[2.0]], [[1.0], [3.0]], [[[5.0, 7.0]]], pairs, wrt=("weight", "bias"))
    Gradients(input=None, weight=array([[[2., 6.]]]), bias=array([2.]))

    `wrt` names the gradients to compute, from "input", "weight" and "bias"; the others are None.
    """
    names, arrays = parse_wrt(wrt), (grad, features, weight)
    dx, dw = _call(Kind.POINTS_GRADIENTS, arrays, pairs, transposed=False, wrt=names - {"bias"})
    if "bias" not in names:
        return Gradients(dx, dw, None)
    return Gradients(dx, dw, conv_grad_bias(adopt_bare("grad", grad, arrays)[None], layout="NWC"))
