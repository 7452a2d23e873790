"""Calls that only move cells about, such as a reshape, a slice or a shuffle of channels.

Between two steps of a region, one is a view of an array if it can be, and else a copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from math import prod
from typing import Any

import numpy as np
import torch

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import Order, channels_last, new_in, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler.calls import Call, checked
from convgrad.torch.compiler.nodes import Left, Node, example, literal, own_name, same
from convgrad.torch.compiler.steps import Step, dense

Mover = Callable[[Host, Array], Array]

SPLITS = ("chunk", "split")


@dataclass(eq=False)
class Move(Step):
    """Only within a region. It acts as a copy, since no step writes to its operands."""

    mover: Mover

    def forward(self, host: Host, x: Array) -> list[Array]:
        return [self.mover(host, x)]


def _view(x: Array, shape: Order) -> Array | None:
    return view if np.may_share_memory(view := x.reshape(shape), x) else None


def _reshaped(host: Host, x: Array, shape: Order) -> Array:
    if (view := _view(x, shape)) is not None:
        return view
    if len(shape) > 2:
        result = new_in(host, shape, x.dtype, channels_last(len(shape)))
        if (view := _view(result, x.shape)) is not None:
            copy(host, view, x)
            return result
    return dense(host, x).reshape(shape)


def _reshape(source: Node, node: Node) -> Mover:
    """A size that varies has to be one of the input's, or the only one that is not."""
    old, new = example(source).shape, example(node).shape
    axes = [next((a for a, own in enumerate(old) if same([own], [size])), None) for size in new]
    sizes = [size if type(size) is int else -1 for size in new]
    if list(zip(axes, sizes, strict=True)).count((None, -1)) > 1:
        raise Left("several of its sizes vary")

    def mover(host: Host, x: Array) -> Array:
        shape = [size if a is None else x.shape[a] for a, size in zip(axes, sizes, strict=True)]
        return _reshaped(host, x, tuple(x.size // -prod(shape) if n < 0 else n for n in shape))

    return mover


def _is_plain(index: Any) -> bool:
    if isinstance(index, slice):
        return {*map(type, (index.start, index.stop, index.step))} <= {int, type(None)}
    return index is None or index is ... or type(index) is int


def _index(input: Node, index: Any) -> Mover:
    index = index if type(index) is tuple else (index,)
    if not all(map(_is_plain, index)):
        raise Left("no kernel")
    index += (...,) * (... not in index)  # or NumPy would read a lone cell
    return lambda host, x: x[index]


def _piece(number: int, is_chunk: bool, input: Node, sizes: Any, dim: Any = 0) -> Mover:
    sizes, axis = literal(sizes), literal(dim) % example(input).ndim

    def mover(host: Host, x: Array) -> Array:
        if isinstance(sizes, tuple):
            edges = list(accumulate(sizes, initial=0))
        else:
            edges = [*range(0, x.shape[axis], -(-x.shape[axis] // sizes) if is_chunk else sizes)]
            edges.append(x.shape[axis])
        return x[*[slice(None)] * axis, slice(edges[:-1][number], edges[1:][number])]

    return mover


def _channel_shuffle(input: Node, groups: Any) -> Mover:
    count = literal(groups)

    def mover(host: Host, x: Array) -> Array:
        parts = x.reshape(len(x), count, -1, *x.shape[2:])
        return _reshaped(host, parts.swapaxes(1, 2), x.shape)

    return mover


def _pixel_shuffle(input: Node, upscale_factor: Any) -> Mover:
    if example(input).ndim != 4:
        raise Left("unusual shapes")
    side = literal(upscale_factor)

    def mover(host: Host, x: Array) -> Array:
        batch, channels, height, width = x.shape
        cells = x.reshape(batch, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
        return _reshaped(host, cells, (batch, channels // side**2, height * side, width * side))

    return mover


def _nearest(
    node: Node,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    *_: Any,
    **__: Any,
) -> Mover:
    """By a power of two, since PyTorch finds each cell with a rounded reciprocal."""
    old, new = example(input).shape[2:], example(node).shape[2:]
    fitting = (n for n in (2, 4, 8) if same(new, [length * n for length in old]))
    factor, given = next(fitting, 0), literal(scale_factor)
    is_exact = {*(given if isinstance(given, tuple) else [given])} <= {None, factor}
    if mode not in ("nearest", "nearest-exact") or not (factor and is_exact):
        raise Left("no kernel")

    def mover(host: Host, x: Array) -> Array:
        cells = x[:, :, *(slice(None), None) * len(old)]
        shape = *x.shape[:2], *chain(*((length, factor) for length in x.shape[2:]))
        result = *x.shape[:2], *(length * factor for length in x.shape[2:])
        return _reshaped(host, np.broadcast_to(cells, shape), result)

    return mover


def padder(pairs: Sequence[tuple[int, int]], value: float) -> Mover:
    """`pairs` are the cells before and after each axis of space."""

    def mover(host: Host, x: Array) -> Array:
        sides = list(zip(x.shape[2:], pairs, strict=True))
        shape = *x.shape[:2], *(size + sum(pair) for size, pair in sides)
        inside = result = new_in(host, shape, x.dtype, order_of(x))
        filling = host.constant(np.full(1, value, x.dtype))
        for axis, (size, (before, _)) in enumerate(sides, 2):
            low, inside, high = np.split(inside, [before, before + size], axis)
            for margin in low, high:
                copy(host, margin, np.broadcast_to(filling, margin.shape))
        copy(host, inside, x)
        return result

    return mover


_RESHAPES = (
    "contiguous",
    "clone",
    "flatten",
    "reshape",
    "squeeze",
    "unflatten",
    "unsqueeze",
    "view",
)
_SHUFFLES = {"channel_shuffle": _channel_shuffle, "pixel_shuffle": _pixel_shuffle}


def _mover(node: Node) -> tuple[Node, Mover]:
    name, source = own_name(node), node.args[0]
    if name == "getitem" and (split := own_name(source)) in SPLITS:
        given = *source.args, *(value for key, value in source.kwargs.items() if key != "dim")
        dim = {key: value for key, value in source.kwargs.items() if key == "dim"}
        return given[0], _piece(literal(node.args[1]), split == "chunk", *given, **dim)
    if not torch.is_tensor(example(source)):
        raise Left("no kernel")
    if name in _RESHAPES:
        return source, _reshape(source, node)
    readers: dict[str, Any] = {
        "getitem": _index,
        "interpolate": partial(_nearest, node),
        **_SHUFFLES,
    }
    return source, readers[name](*node.args, **node.kwargs)


def is_move(node: Node) -> bool:
    is_named = own_name(node) in (*_RESHAPES, *_SHUFFLES, "getitem", "interpolate")
    return is_named and torch.is_tensor(example(node))


def read(node: Node) -> Call:
    """Understand a node that `is_move`, or raise `Left`."""
    try:
        source, mover = _mover(node)
    except (TypeError, IndexError):
        raise Left("unusual arguments") from None
    return checked(node, Call("move", (source,), {"mover": mover}))
