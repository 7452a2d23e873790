"""What a chain of layers computes, on arrays that have the axes of PyTorch's tensors.

`forward` takes a host and the operands, and returns the result and whatever else it keeps.
`backward` takes a host, which gradients are needed, the result's gradient, the result if the step
`gates`, the operands that it `saves`, and what was kept. `plain` is the step in PyTorch's
operations, up to the residual, for gradients that are themselves differentiated.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from convgrad.cpu.pointwise import rows, totals
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import Order, can_sweep, inverse, new_in, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import parse
from convgrad.ops.dense import shared_plan
from convgrad.torch.host import Tensor

Options = tuple[tuple[str, Any], ...]
Needs = tuple[bool, ...]


class Step:
    title = ""
    activation = ""
    gates = False
    is_kept = False
    """Whether its operands after the first two last from call to call, and are made ready once."""
    inputs = 1
    """How many of its operands are data, not counting a residual."""
    has_residual: ClassVar = False
    """Whether the second operand is one."""
    is_contiguous: ClassVar = False
    keeps: ClassVar = 0
    """How many arrays follow its result."""
    changes: tuple[int, ...] = ()
    """The operands that it writes."""
    forward: Any
    backward: Any
    plain: Any

    def saves(self, place: int) -> bool:
        return not (self.has_residual and place == 1) and place not in self.changes


class Line(NamedTuple):
    """One of several steps, and the numbers of its operands among their inputs and results."""

    step: Step
    operands: list[int | None]


def activated(x: Tensor, activation: str) -> Tensor:
    name, *numbers = activation.split(" ")
    if name == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, name.replace("clamp", "hardtanh"))(x, *map(float, numbers)) if name else x


def dense(host: Host, x: Array, order: Order | None = None) -> Array:
    """`x`, or a copy of it, with no gaps and its axes in this order."""
    order = order or tuple(range(x.ndim))
    if x.transpose(order).flags.c_contiguous:
        return x
    return copy(host, new_in(host, x.shape, x.dtype, order), x)


def swept(host: Host, x: Array, order: Order) -> Array:
    """The same for a pointwise pass, which can skip the gaps beside some of the channels."""
    return x if can_sweep(x, order) else dense(host, x, order)


class Parts(tuple[Array, ...]):
    """An array that was never put together, as the parts of its channels."""


def stretches(widths: Iterable[int], first: int = 0) -> list[tuple[int, int]]:
    """Where each of some parts begins and ends, if they follow each other."""
    return list(pairwise(accumulate(widths, initial=first)))


def perform(host: Host, op: Op, *arrays: Array | None) -> None:
    host.run(shared_plan(op, *arrays), *arrays)


def letters(order: Order) -> dict[str, str]:
    space = "DHW"[5 - len(order) :]
    if order[-1] == 1:
        return {"layout": f"N{space}C", "weight_layout": f"O{space}I"}
    return {"layout": f"NC{space}", "weight_layout": f"OI{space}"}


@dataclass(eq=False)
class LayerNorm(Step):
    shape: tuple[int, ...]
    eps: float

    is_contiguous, keeps = True, 1

    def _flat(self, host: Host, *arrays: Any) -> list[Any]:
        """Data as a matrix, and a weight or a bias as one row."""
        shapes = [(-1, prod(self.shape)), (-1,), (-1,)]
        pairs = zip(arrays, shapes, strict=False)
        return [None if a is None else dense(host, a).reshape(shape) for a, shape in pairs]

    def forward(self, host: Host, x: Array, weight: Any, bias: Any) -> list[Array]:
        matrix, weight, bias = self._flat(host, x, weight, bias)
        y, kept = rows.normalise(matrix, weight, bias, self.eps, host)
        return [y.reshape(x.shape), kept]

    def backward(self, host: Host, needs: Needs, grad: Array, y: None, *saved: Any) -> list[Any]:
        (grad,), (matrix, weight) = self._flat(host, grad), self._flat(host, *saved[:2])
        dx, *lines = rows.backward(grad, matrix, weight, dense(host, saved[-1]), host)
        return [dx.reshape(saved[0].shape), *(line.reshape(self.shape) for line in lines)]

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, self.shape, weight, bias, self.eps)


@functools.lru_cache(maxsize=512)
def _pooling(options: Options, order: Order, shape: Order) -> Op:
    given = dict(options)
    kind = Kind.AVERAGE if "count_padding" in given else Kind.EXTREME
    return parse(kind, (shape,), **given, layout=letters(order)["layout"])


@dataclass(eq=False)
class Pool(Step):
    options: Options

    def forward(self, host: Host, x: Array) -> list[Array]:
        x = x.transpose(order := order_of(x))
        op = _pooling(self.options, order, x.shape)
        perform(host, op, x, y := host.new(op.shapes[0] or (), x.dtype))
        return [y.transpose(inverse(order))]

    def backward(self, host: Host, needs: Needs, grad: Array, y: None, x: Array) -> list[Any]:
        order = order_of(x)
        grad, x = dense(host, grad, order).transpose(order), x.transpose(order)
        op, dx = _pooling(self.options, order, x.shape), host.new(x.shape, x.dtype)
        if op.kind is Kind.AVERAGE:
            perform(host, related(op, Kind.AVERAGE_GRAD), grad, dx)
        else:
            perform(host, related(op, Kind.EXTREME_GRAD), grad, x, None, dx)
        return [dx.transpose(inverse(order))]

    def plain(self, x: Tensor) -> Tensor:
        options = dict(self.options)
        if "count_padding" in options:
            options["count_include_pad"] = options.pop("count_padding")
        name = "max" if "dilation" in options else "avg"
        return getattr(F, f"{name}_pool{x.ndim - 2}d")(x, options.pop("window"), **options)


@dataclass(eq=False)
class Mean(Step):
    """Over all of space."""

    keeps_axes: bool

    is_contiguous, keeps = True, 1

    def saves(self, place: int) -> bool:
        return False

    def forward(self, host: Host, x: Array) -> list[Array]:
        """Of the input it keeps only the shape."""
        sums = totals(swept(host, x, order_of(x)), True, host)
        y = assign(host, host.new(sums.shape, x.dtype), sums, sums.size / x.size)
        shape = np.broadcast_to(host.new((), x.dtype), x.shape)
        return [y.reshape(*y.shape, *[1] * (x.ndim - 2) * self.keeps_axes), shape]

    def backward(self, host: Host, needs: Needs, grad: Array, *saved: Any) -> list[Any]:
        shape = saved[-1].shape
        share = host.new(shape[:2], grad.dtype)
        assign(host, share, grad.reshape(shape[:2]), 1 / prod(shape[2:]))
        return [np.broadcast_to(share[:, :, *[None] * len(shape[2:])], shape)]

    def plain(self, x: Tensor) -> Tensor:
        return torch.mean(x, tuple(range(2, x.ndim)), self.keeps_axes)


@dataclass(eq=False)
class Peak(Step):
    """The maximum over all of space. Only within a region."""

    keeps_axes: bool

    def forward(self, host: Host, x: Array) -> list[Array]:
        (y,) = Pool((("window", x.shape[2:]),)).forward(host, x)
        return [y if self.keeps_axes else y.reshape(x.shape[:2])]


@dataclass(eq=False)
class Permute(Step):
    """Only within a region, so that a view does not cut that in two."""

    order: Order

    def forward(self, host: Host, x: Array) -> list[Array]:
        return [x.transpose(self.order)]
