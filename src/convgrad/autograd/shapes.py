"""Functions that move, repeat and join elements."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from convgrad.autograd.rules import Call, define
from convgrad.autograd.tensor import Tensor, as_tensor


def _reshape_rule(grad: Tensor, call: Call) -> Tensor:
    return _reshape(grad, shape=call.shapes[0])


def _transpose_rule(grad: Tensor, call: Call) -> Tensor:
    axes = call.options["axes"]
    return _transpose(grad, axes=[axes.index(i) for i in range(len(axes))])


def _concatenate_rule(grad: Tensor, call: Call) -> list[Tensor | None]:
    axis = call.options["axis"] % grad.ndim
    edges = [0, *itertools.accumulate(shape[axis] for shape in call.shapes)]
    return [
        grad[_along(axis, slice(edges[i], edges[i + 1]))] if need else None
        for i, need in enumerate(call.needs)
    ]


def _pad_rule(grad: Tensor, call: Call) -> Tensor:
    spans = zip(call.options["widths"], call.shapes[0], strict=True)
    return grad[tuple(slice(before, before + size) for (before, _), size in spans)]


_reshape = define("reshape", lambda x, shape: x.reshape(shape), _reshape_rule, fresh=True)
_transpose = define("transpose", lambda x, axes: x.transpose(axes), _transpose_rule, fresh=True)
_broadcast_to = define("broadcast_to", np.broadcast_to, lambda grad, _: grad, broadcasts=True)
_concatenate = define(
    "concatenate", lambda *arrays, axis: np.concatenate(arrays, axis), _concatenate_rule, fresh=True
)
_pad = define("pad", lambda x, widths, **fill: np.pad(x, widths, **fill), _pad_rule, fresh=True)


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _stand_in(x: Tensor) -> Any:
    """Return an array of the same shape that takes no memory, to borrow NumPy's shape rules."""
    return np.broadcast_to(False, x.shape)


def reshape(x: Any, shape: Any) -> Tensor:
    """Return the elements in another shape, as a view where possible.

    >>> reshape([1.0, 2.0], (-1, 1)).shape
    (2, 1)
    """
    return _reshape(as_tensor(x), shape=shape)


def transpose(x: Any, axes: Any = None) -> Tensor:
    """Permute the axes; by default, reverse them."""
    x = as_tensor(x)
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    return _transpose(x, axes=tuple(order))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """Return a read-only view that repeats `x` to fill `shape`."""
    return _broadcast_to(x, shape=shape)


def concatenate(tensors: Iterable[Any], axis: int | None = 0) -> Tensor:
    """Join Tensors along an existing axis; with None, flatten them first."""
    return _concatenate(*(map(ravel, tensors) if axis is None else tensors), axis=axis or 0)


def stack(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """Join Tensors of one shape along a new axis."""
    return concatenate([expand_dims(x, axis) for x in tensors], axis)


def append(x: Any, values: Any, axis: int | None = None) -> Tensor:
    """Join `values` to the end of `x`; without `axis`, both are flattened first."""
    return concatenate([x, values], axis)


def ravel(x: Any) -> Tensor:
    """Return the elements along one axis."""
    return reshape(x, -1)


def flatten(x: Any, start_axis: int = 0) -> Tensor:
    """Merge the axes from `start_axis` on."""
    x = as_tensor(x)
    start = normalize_axis_index(start_axis, x.ndim or 1)
    return reshape(x, (*x.shape[:start], int(np.prod(x.shape[start:]))))


def expand_dims(x: Any, axis: Any) -> Tensor:
    """Insert axes of length 1."""
    x = as_tensor(x)
    return reshape(x, np.expand_dims(_stand_in(x), axis).shape)


def squeeze(x: Any, axis: Any = None) -> Tensor:
    """Remove axes of length 1."""
    x = as_tensor(x)
    return reshape(x, _stand_in(x).squeeze(axis).shape)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    a, b = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    return transpose(x, [{a: b, b: a}.get(i, i) for i in range(x.ndim)])


def moveaxis(x: Any, source: Any, destination: Any) -> Tensor:
    """Move axes to new places, keeping the others in order."""
    x = as_tensor(x)
    # Each axis of this array has its own number as its length.
    numbered = np.broadcast_to(False, range(x.ndim))
    return transpose(x, np.moveaxis(numbered, source, destination).shape)


def flip(x: Any, axis: Any = None) -> Tensor:
    """Reverse the order along some axes, or all."""
    tensor = as_tensor(x)
    every = range(tensor.ndim)
    axes = every if axis is None else normalize_axis_tuple(axis, tensor.ndim)
    return tensor[tuple(slice(None, None, -1 if i in axes else 1) for i in every)]


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Pad as `numpy.pad` does, in the mode "constant", "edge", "reflect", "symmetric" or "wrap".

    >>> pad([1.0, 2.0, 3.0], (2, 1), "reflect")
    Tensor([3., 2., 1., 2., 3., 2.])
    """
    result = as_tensor(x)
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    if mode not in modes:
        raise ValueError(f"mode must be one of {modes}, not {mode!r}")
    widths = np.broadcast_to(pad_width, (result.ndim, 2)).tolist()
    if mode == "constant":
        return _pad(result, widths=widths, constant_values=constant_values)
    pad_cells: Any = np.pad
    for axis, width in enumerate(widths):
        if any(width):
            result = result[_along(axis, pad_cells(np.arange(result.shape[axis]), width, mode))]
    return result
