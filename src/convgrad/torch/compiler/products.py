"""The steps that begin with a convolution or a linear layer."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch.nn.functional as F

from convgrad.cpu import pointwise
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import Order, channels_last, inverse, new_in, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array, Convolution, Epilogue, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import interned, parse
from convgrad.ops.dense import plan
from convgrad.torch.compiler import exchanged
from convgrad.torch.compiler.finishes import Affine
from convgrad.torch.compiler.steps import (
    Needs,
    Options,
    Parts,
    Step,
    dense,
    letters,
    perform,
    stretches,
    swept,
)
from convgrad.torch.host import Tensor

NARROW = 8  # With fewer channels than this on both sides, vectors are better laid along rows.
_LONGEST_KERNEL, _FEW_CHANNELS = 7, 4
_MANY_POSITIONS, _MANY_CELLS = 256, 1 << 16  # less gains nothing over a second pass


@functools.lru_cache(maxsize=2048)
def _convolution(options: Options, order: Order, x: Order, weight: Order, ending: Epilogue) -> Op:
    given = dict(options)
    kind = Kind.TRANSPOSE if "output_padding" in given else Kind.CONV
    return interned(parse(kind, (x, weight, None), **given, **letters(order)).but(epilogue=ending))


def is_grouped(conv: Convolution, widths: Collection[int]) -> bool:
    """Whether it keeps its channels, in groups of one of these widths. 1 means depthwise."""
    width = conv.in_channels // conv.groups
    return conv.in_channels == conv.out_channels and conv.groups > 1 and width in widths


def is_pointwise(conv: Convolution) -> bool:
    return conv.groups == 1 and all(w.kernel == w.stride == 1 for w in conv.windows)


def is_light(op: Op, widths: Collection[int] = (1,)) -> bool:
    """Whether it has little arithmetic for each result, so that direct sums suit it."""
    conv = op.geometry
    if op.kind is not Kind.CONV or op.algorithm not in ("auto", "direct"):
        return False
    is_stem = conv.groups == 1 and conv.in_channels <= _FEW_CHANNELS
    is_short = all(window.kernel <= _LONGEST_KERNEL for window in conv.windows)
    return is_short and (is_grouped(conv, widths) or is_pointwise(conv) or is_stem)


def _matrices(op: Op, *arrays: Array | None) -> list[Any]:
    """Its arrays as matrices, if it is a product in which data and weight should change roles."""
    conv = op.geometry
    if (
        op.kind is not Kind.CONV
        or not is_pointwise(conv)
        or any(w.before or w.after for w in conv.windows)
    ):
        return []
    rows = conv.batch * prod(window.size for window in conv.windows)
    if not exchanged.suits(rows, conv.in_channels * conv.out_channels):
        return []
    if not all(a is None or a.flags.c_contiguous for a in arrays):
        return []
    return [None if a is None else a.reshape(-1, a.shape[-1]) for a in arrays]


@dataclass(eq=False)
class Conv(Step):
    """Its operands are the input, a residual, the weight and the bias.

    If the weight is kept packed, its lengths follow, and the four lines of each `folded` layer.
    """

    options: Options
    activation: str = field()  # not the default that `Step` has
    axes: Order
    """Takes the result, which may have been permuted since, back to the layer's own."""
    folded: tuple[Affine, ...] | None = None
    normed: int | None = None
    """Under weight normalisation, the axis along which a kept weight has its lengths."""

    has_residual = True

    def __post_init__(self) -> None:
        self.gates, self.is_kept = bool(self.activation), self.folded is not None

    def op(self, x: Order, weight: Order, ending: Epilogue, **changes: Any) -> Op:
        """For shapes that have their channels last, and with some of the options changed."""
        options = tuple((dict(self.options) | changes).items())
        return _convolution(options, channels_last(len(x)), x, weight, ending)

    def _order(self, x: Array, weight: Array) -> Order:
        is_narrow = max(x.shape[1], *weight.shape[:2]) < NARROW
        return order_of(x) if is_narrow else channels_last(x.ndim)

    def _enter(self, host: Host, data: Array) -> Array:
        return data

    def _leave(self, data: Array, like: Array) -> Array:
        return data

    def _filters(self, weight: Array) -> Array:
        return weight

    def forward(
        self,
        host: Host,
        x: Array,
        residual: Any,
        weight: Array,
        bias: Any,
        scale: Array | None = None,
        packed: Callable[[Array], Any] | None = None,
        place: Callable[[Order], Array] | None = None,
    ) -> list[Array]:
        """`packed` gives the forms of a view of the weight, and `place` a result of a shape."""
        source, weight = self._enter(host, x), self._filters(weight)
        order = self._order(source, weight)
        source, weight = source.transpose(order), weight.transpose(order)
        arrays = [source, weight, bias] + ([] if scale is None else [scale])
        if residual is not None:
            arrays.append(self._enter(host, residual.transpose(self.axes)).transpose(order))
        ending = Epilogue(
            bias is not None, scale is not None, residual is not None, self.activation
        )
        op = _convolution(self.options, order, source.shape, weight.shape, ending)
        shape = op.shapes[0] or ()
        if place:
            y = place(tuple(shape[axis] for axis in inverse(order))).transpose(order)
        else:
            y = host.new(shape, x.dtype)
        arrays.append(y)
        if packed:
            host.run(plan(op, *arrays, kept=packed(weight)), *arrays)
        elif residual is None and (found := _matrices(op, source, weight, y)):
            exchanged.forward(host, found[0], found[1], bias, self.activation, found[2])
        else:
            perform(host, op, *arrays)
        return [self._leave(y.transpose(inverse(order)), x).transpose(inverse(self.axes))]

    def measured(self, host: Host, x: Array, _: None, weight: Array, bias: Any) -> list[Any]:
        """The result and each channel's moments, or nothing if a pass of their own is as good."""
        order, ending = channels_last(x.ndim), Epilogue(bias is not None, moments=True)
        x, weight = x.transpose(order), weight.transpose(order)
        op = self.op(x.shape, weight.shape, ending)
        conv, shape = op.geometry, op.shapes[0] or ()
        is_large = prod(shape[:-1]) >= _MANY_POSITIONS and prod(shape) >= _MANY_CELLS
        if x.dtype.char != "f" or len(weight) < NARROW or not (is_large and is_light(op)):
            return []
        sums, y = host.new((2, conv.out_channels), float), host.new(shape, x.dtype)
        perform(host, op, x, weight, bias, sums, y)
        return [y.transpose(inverse(order)), sums]

    def backward(self, host: Host, needs: Needs, grad: Array, y: Any, *saved: Any) -> list[Any]:
        """If it `splits`, the input may come in `Parts`. Its gradient then leaves in them."""
        (x, _, weight, _), db, is_split = saved, None, isinstance(saved[0], Parts)
        parts = x if is_split else [x]
        g, sources = self._enter(host, grad), [self._enter(host, part) for part in parts]
        g = swept(host, g, order := self._order(sources[0], self._filters(weight)))
        if self.activation:
            y = dense(host, self._enter(host, y), order)
            g, db = pointwise.activation_grad(g, y, self.activation, needs[3], host)
        elif needs[3]:
            db = pointwise.totals(g, host=host)
        if db is not None:
            db = assign(host, host.new([db.size], g.dtype), db.reshape(-1))
        if is_split:
            dx, dw = self._in_parts(host, needs, order, g, sources, weight)
        else:
            dx, dw = self._gradients(host, needs, order, g, sources[0], weight)
            dx = None if dx is None else self._leave(dx, x)
        return [dx, self._leave(g, parts[0]), dw, db]

    @property
    def splits(self) -> bool:
        """Whether a slice of the input's channels has a slice of the weight's to itself."""
        options = dict(self.options)
        return options.get("groups") == 1 and "output_padding" not in options

    def _in_parts(
        self, host: Host, needs: Needs, order: Order, g: Array, parts: list[Array], weight: Array
    ) -> list[Any]:
        dxs, dw = [], new_in(host, weight.shape, g.dtype, order_of(weight))
        for part, (first, stop) in zip(parts, stretches(p.shape[1] for p in parts), strict=True):
            dx, some = self._gradients(host, needs, order, g, part, weight[:, first:stop])
            dxs.append(dx)
            if needs[2]:
                copy(host, dw[:, first:stop], some)
        return [Parts(dxs), dw]

    def _gradients(
        self, host: Host, needs: Needs, order: Order, g: Array, source: Array, weight: Array
    ) -> list[Any]:
        dx, dw = None, None
        if needs[0]:
            dx = new_in(host, source.shape, g.dtype, order_of(source))
        if needs[2]:  # In the weight's layout, or autograd would copy it.
            dw = new_in(host, weight.shape, g.dtype, order_of(weight))
        arrays = g, source, self._filters(weight), dx, None if dw is None else self._filters(dw)
        views: list[Any] = [None if a is None else a.transpose(order) for a in arrays]
        g_, x_, w_, dx_, dw_ = views
        op = _convolution(self.options, order, x_.shape, w_.shape, Epilogue())
        wrt = frozenset(["input"] * needs[0] + ["weight"] * needs[2])
        if found := _matrices(op, *views):
            exchanged.backward(host, *found)
        elif op.kind is Kind.CONV and wrt:
            perform(host, related(op, Kind.GRADIENTS, wrt=wrt), *views, None)
        elif op.kind is Kind.TRANSPOSE:  # The input and the gradient exchange their roles.
            if needs[0]:
                perform(host, related(op, Kind.CONV), g_, w_, None, dx_)
            if needs[2]:
                perform(host, related(op, Kind.GRAD_WEIGHT), x_, g_, dw_)
        return [dx, dw]

    def plain(self, x: Tensor, _: None, weight: Tensor, bias: Tensor) -> Tensor:
        options = {name: value for name, value in self.options if name != "algorithm"}
        if mode := options.pop("padding_mode", None):
            sides = [side for pair in options.pop("padding")[::-1] for side in pair]
            x = F.pad(x, sides, mode.replace("zeros", "constant"))
        name = "conv_transpose" if "output_padding" in options else "conv"
        return getattr(F, f"{name}{x.ndim - 2}d")(x, weight, bias, **options)

    def channels(self, weight: Array) -> int:
        """How many the result has."""
        options = dict(self.options)
        return int(
            weight.shape[1] * options["groups"] if "output_padding" in options else len(weight)
        )


class Linear(Conv):
    """A convolution of one tap along the rows."""

    def _order(self, x: Array, weight: Array) -> Order:
        return channels_last(3)

    def _enter(self, host: Host, data: Array) -> Array:
        return dense(host, data).reshape(1, -1, data.shape[-1]).transpose(0, 2, 1)

    def _leave(self, data: Array, like: Array) -> Array:
        return data.transpose(0, 2, 1).reshape(*like.shape[:-1], -1)

    def _filters(self, weight: Array) -> Array:
        return weight[..., None]

    def plain(self, x: Tensor, _: None, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias)
