"""What a chain of layers computes, on arrays that have the axes of PyTorch's tensors.

`forward` returns the result and a memo. `backward` gets the memo, the operands that the step
`saves`, and the result if it `gates`. `plain` is the step in PyTorch's operations, up to the
residual, for gradients that are themselves differentiated.
"""

import functools
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from convgrad.cpu import pointwise
from convgrad.cpu.pointwise import Statistics, normalisation, rows
from convgrad.cpu.pointwise.sweep import Order, channels_last, inverse, order_of
from convgrad.geometry import Array, Epilogue, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.geometry.parsing import interned, parse
from convgrad.torch.compiler.hosts import NOW, Host
from convgrad.torch.host import Tensor

Options = tuple[tuple[str, Any], ...]
Needs = tuple[bool, ...]

_NARROW = 8  # With fewer channels than this on both sides, vectors are better laid along rows.


class Step:
    title = ""
    activation = ""
    gates = False
    has_residual: ClassVar = False
    """Whether the second operand is one."""
    is_contiguous: ClassVar = False
    changes: tuple[int, ...] = ()
    """The operands that it writes."""
    forward: Any
    backward: Any
    plain: Any

    def saves(self, place: int) -> bool:
        return not (self.has_residual and place == 1) and place not in self.changes


def _letters(order: Order) -> dict[str, str]:
    space = "DHW"[5 - len(order) :]
    if order[-1] == 1:
        return {"layout": f"N{space}C", "weight_layout": f"O{space}I"}
    return {"layout": f"NC{space}", "weight_layout": f"OI{space}"}


@functools.lru_cache(maxsize=2048)
def _convolution(options: Options, order: Order, x: Order, weight: Order, ending: Epilogue) -> Op:
    given = dict(options)
    kind = Kind.TRANSPOSE if "output_padding" in given else Kind.CONV
    return interned(parse(kind, (x, weight, None), **given, **_letters(order)).but(epilogue=ending))


class Affine(NamedTuple):
    """A weight and a bias for each channel, after a normalisation if it `normalises`."""

    normalises: bool
    axis: int
    measures: bool = False
    eps: float = 0.0
    momentum: float = 0.0
    groups: int = 0

    def line(self, array: Array, ndim: int) -> Array:
        """A weight or a bias as (examples or 1, channels or 1)."""
        if self.normalises:
            return array[None]
        shape = (1,) * (ndim - array.ndim) + array.shape
        return array.reshape(shape[0] if self.axis else 1, shape[self.axis])

    def table(self, x: Array, weight: Any, bias: Any, mean: Any, variance: Any) -> tuple[Any, Any]:
        """For `x` with its channels on the second axis. The statistics come with it."""
        if not self.normalises:
            lines = [None if a is None else self.line(a, x.ndim) for a in (weight, bias)]
            each = any(line is not None and len(line) > 1 for line in lines)
            table = np.zeros((3, len(x) if each else 1, x.shape[1]), x.dtype)
            table[1], table[2] = lines[0], 0 if bias is None else lines[1]
            return table if each else table[:, 0], None
        if not self.measures:
            stats = Statistics.given(mean, variance, self.eps, x.dtype)
        else:
            stats = Statistics.of(x, self.eps, self.groups)
            if mean is not None:
                self._track(stats, x.size // x.shape[1], mean, variance)
        return stats.table(weight, bias), stats

    @np.errstate(all="ignore")
    def _track(self, stats: Statistics, count: int, mean: Array, variance: Array) -> None:
        rate, rest = self.momentum, np.float64(1 - self.momentum)
        mean[...] = rest * mean + rate * (stats.pivot + stats.offset)
        variance[...] = rest * variance + (rate * count / (count - 1)) * stats.variance


@dataclass(eq=False)
class Conv(Step):
    """Its operands are the input, a residual, the weight and the bias.

    If the weight is kept packed, the four lines of each `folded` layer follow.
    """

    options: Options
    activation: str = field()  # not the default that `Step` has
    axes: Order
    """Takes the result, which may have been permuted since, back to the layer's own."""
    folded: tuple[Affine, ...] | None

    has_residual = True

    def __post_init__(self) -> None:
        self.gates = bool(self.activation)

    def _order(self, x: Array, weight: Array) -> Order:
        is_narrow = max(x.shape[1], *weight.shape[:2]) < _NARROW
        return order_of(x) if is_narrow else channels_last(x.ndim)

    def _enter(self, host: Host, data: Array) -> Array:
        return data

    def _leave(self, data: Array, like: Array) -> Array:
        return data

    def _filters(self, weight: Array) -> Array:
        return weight

    def forward(
        self, host: Host, x: Array, residual: Any, weight: Array, bias: Any, *kept: Any
    ) -> tuple[Array, Any]:
        """`kept` is the scale, and a function from the weight's view to its packed forms."""
        scale, packed = kept or (None, None)
        source, weight = self._enter(host, x), self._filters(weight)
        order = self._order(source, weight)
        source, weight = source.transpose(order), weight.transpose(order)
        extras = [] if scale is None else [scale]
        if residual is not None:
            extras.append(self._enter(host, residual.transpose(self.axes)).transpose(order))
        ending = Epilogue(
            bias is not None, scale is not None, residual is not None, self.activation
        )
        op = _convolution(self.options, order, source.shape, weight.shape, ending)
        y = host.new(op.shapes[0] or (), x.dtype)
        host.run(op, source, weight, bias, *extras, y, kept=packed and packed(weight))
        return self._leave(y.transpose(inverse(order)), x).transpose(inverse(self.axes)), (
            op,
            order,
        )

    def backward(
        self, grad: Array, memo: Any, needs: Needs, y: Any, x: Array, _: None, weight: Array, b: Any
    ) -> list[Any]:
        (op, order), dx, dw, db = memo, None, None, None
        g, source, filters = self._enter(NOW, grad), self._enter(NOW, x), self._filters(weight)
        g = NOW.dense(g, order)
        if self.activation:
            g, db = pointwise.activation_grad(g, self._enter(NOW, y), self.activation, needs[3])
        elif needs[3]:
            db = pointwise.totals(g)
        if needs[0]:
            dx = NOW.new(source.shape, x.dtype, order_of(source))
        if needs[2]:  # In the weight's layout, or autograd would copy it.
            dw = NOW.new(weight.shape, x.dtype, order_of(weight))
        arrays = g, source, filters, dx, None if dw is None else self._filters(dw)
        g_, x_, weight_, dx_, dw_ = [None if a is None else a.transpose(order) for a in arrays]
        if op.kind is Kind.CONV and (wrt := _WRT[needs[0], needs[2]]):
            NOW.run(related(op, Kind.GRADIENTS, wrt=wrt), g_, x_, weight_, dx_, dw_, None)
        elif op.kind is Kind.TRANSPOSE:  # The input and the gradient exchange their roles.
            if needs[0]:
                NOW.run(related(op, Kind.CONV), g_, weight_, None, dx_)
            if needs[2]:
                NOW.run(related(op, Kind.GRAD_WEIGHT), x_, g_, dw_)
        db = None if db is None else db.astype(x.dtype).ravel()
        return [None if dx is None else self._leave(dx, x), self._leave(g, x), dw, db]

    def plain(self, x: Tensor, _: None, weight: Tensor, bias: Tensor) -> Tensor:
        options = {name: value for name, value in self.options if name != "algorithm"}
        name = "conv_transpose" if "output_padding" in options else "conv"
        return getattr(F, f"{name}{x.ndim - 2}d")(x, weight, bias, **options)

    def channels(self, weight: Array) -> int:
        """How many the result has."""
        options = dict(self.options)
        return int(
            weight.shape[1] * options["groups"] if "output_padding" in options else len(weight)
        )


_WRT = {
    (x, weight): frozenset(["input"] * x + ["weight"] * weight)
    for x in (False, True)
    for weight in (False, True)
}


class Linear(Conv):
    """A convolution of one tap along the rows."""

    def _order(self, x: Array, weight: Array) -> Order:
        return channels_last(3)

    def _enter(self, host: Host, data: Array) -> Array:
        return host.dense(data).reshape(1, -1, data.shape[-1]).transpose(0, 2, 1)

    def _leave(self, data: Array, like: Array) -> Array:
        return data.transpose(0, 2, 1).reshape(*like.shape[:-1], -1)

    def _filters(self, weight: Array) -> Array:
        return weight[..., None]

    def plain(self, x: Tensor, _: None, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias)


@dataclass(eq=False)
class Finish(Step):
    """`activation(affine(x) + residual)`. The weight, bias, mean and variance follow those two."""

    affine: Affine | None
    activation: str = field()  # not the default that `Step` has
    gates: bool = field()

    has_residual = True

    def __post_init__(self) -> None:
        self.gates &= bool(self.activation)
        self.changes = (4, 5) if self.affine and self.affine.measures else ()

    def saves(self, place: int) -> bool:
        if self.affine is None:
            return place == 0 and bool(self.activation) and not self.gates
        return super().saves(place)

    def _second(self, data: Any) -> Any:
        """With the channels on the second axis, or the reverse of that."""
        moves = data is not None and self.affine and self.affine.axis != 1
        return data.transpose(inverse(channels_last(data.ndim))) if moves else data

    def _back(self, data: Any) -> Any:
        moves = data is not None and self.affine and self.affine.axis != 1
        return data.transpose(channels_last(data.ndim)) if moves else data

    def forward(self, host: Host, x: Array, residual: Any, *lines: Any) -> tuple[Array, Any]:
        x, residual = self._second(x), self._second(residual)
        x = host.dense(x, order := order_of(x))
        residual = None if residual is None else host.dense(residual, order)
        y = host.new(x.shape, x.dtype, order)
        return self._back(y), host.call(self._apply, x, residual, y, *lines)

    def _apply(self, x: Array, residual: Any, y: Array, *lines: Any) -> Any:
        table, stats = self.affine.table(x, *lines) if self.affine else (None, None)
        pointwise.apply(x, table, residual, self.activation, y)
        return table, stats

    def backward(
        self, grad: Array, memo: Any, needs: Needs, y: Any, x: Any, _: None, *lines: Any
    ) -> list[Any]:
        if not (self.affine or self.activation):
            return [grad, grad]
        x, y = self._second(y if x is None else x), self._second(y)
        x = NOW.dense(x, order := order_of(x))
        grad = NOW.dense(self._second(grad), order)
        if not self.affine:
            return [pointwise.activation_grad(grad, x, self.activation)[0]] * 2
        table, stats = memo
        found = normalisation.backward(grad, x, table, stats, self.activation, y, needs[0])
        sums = [
            self._summed(total, line, x) if need else None
            for total, line, need in zip(found[1:3], lines, needs[2:], strict=False)
        ]
        return [self._back(found.input), self._back(found.residual), *sums, None, None]

    @np.errstate(all="ignore")
    def _summed(self, total: Array, line: Array, x: Array) -> Array:
        """From the shape of the table's lines to that of a weight or a bias."""
        assert self.affine
        if total.size != line.size:
            total, shape = total.reshape(-1, x.shape[1]), self.affine.line(line, x.ndim).shape
            total = total.sum(tuple(axis for axis in (0, 1) if shape[axis] == 1))
        return total.astype(x.dtype).reshape(line.shape)

    def plain(self, x: Tensor, _: None, *lines: Tensor) -> Tensor:
        if not (affine := self.affine):
            return x
        weight, bias, mean, variance = lines
        if not affine.normalises:
            return x * weight if bias is None else x * weight + bias
        if affine.groups:
            return F.group_norm(x.contiguous(), affine.groups, weight, bias, affine.eps)
        return F.batch_norm(x, mean, variance, weight, bias, affine.measures, 0.0, affine.eps)


@dataclass(eq=False)
class LayerNorm(Step):
    shape: tuple[int, ...]
    eps: float

    is_contiguous = True

    def _flat(self, host: Host, *arrays: Any) -> list[Any]:
        """Data as a matrix, and a weight or a bias as one row."""
        shapes = [(-1, prod(self.shape)), (-1,), (-1,)]
        pairs = zip(arrays, shapes, strict=False)
        return [None if a is None else host.dense(a).reshape(shape) for a, shape in pairs]

    def forward(self, host: Host, x: Array, weight: Any, bias: Any) -> tuple[Array, Any]:
        matrix, weight, bias = self._flat(host, x, weight, bias)
        y, kept = host.new(matrix.shape, x.dtype), host.new((len(matrix), rows.KEPT), x.dtype)
        host.call(functools.partial(rows.normalise, eps=self.eps), matrix, weight, bias, y, kept)
        return y.reshape(x.shape), kept

    def backward(
        self, grad: Array, kept: Array, needs: Needs, y: None, x: Array, weight: Any, bias: Any
    ) -> list[Any]:
        (grad,), (matrix, weight) = self._flat(NOW, grad), self._flat(NOW, x, weight)
        dx, *lines = rows.backward(grad, matrix, weight, kept)
        return [dx.reshape(x.shape), *(line.reshape(self.shape) for line in lines)]

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, self.shape, weight, bias, self.eps)


@functools.lru_cache(maxsize=512)
def _pooling(options: Options, order: Order, shape: Order) -> Op:
    given = dict(options)
    kind = Kind.AVERAGE if "count_padding" in given else Kind.EXTREME
    return parse(kind, (shape,), **given, layout=_letters(order)["layout"])


@dataclass(eq=False)
class Pool(Step):
    options: Options

    def forward(self, host: Host, x: Array) -> tuple[Array, Any]:
        x = x.transpose(order := order_of(x))
        op = _pooling(self.options, order, x.shape)
        host.run(op, x, y := host.new(op.shapes[0] or (), x.dtype))
        return y.transpose(inverse(order)), (op, order)

    def backward(self, grad: Array, memo: Any, needs: Needs, y: None, x: Array) -> list[Any]:
        op, order = memo
        grad, x = NOW.dense(grad, order).transpose(order), x.transpose(order)
        dx = NOW.new(x.shape, x.dtype)
        if op.kind is Kind.AVERAGE:
            NOW.run(related(op, Kind.AVERAGE_GRAD), grad, dx)
        else:
            NOW.run(related(op, Kind.EXTREME_GRAD), grad, x, None, dx)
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

    keeps: bool

    is_contiguous = True

    def saves(self, place: int) -> bool:
        return False

    def forward(self, host: Host, x: Array) -> tuple[Array, Any]:
        host.call(self._apply, host.dense(x, order_of(x)), y := host.new(x.shape[:2], x.dtype))
        return y.reshape(*y.shape, *[1] * (x.ndim - 2) * self.keeps), x.shape

    @np.errstate(all="ignore")
    def _apply(self, x: Array, y: Array) -> None:
        np.multiply(pointwise.totals(x, each=True), y.size / x.size, y, casting="same_kind")

    def backward(self, grad: Array, shape: Any, needs: Needs, y: None, x: None) -> list[Any]:
        share = np.ascontiguousarray(grad).reshape(shape[:2]) / prod(shape[2:])
        return [np.ndarray(shape, share.dtype, share, 0, share.strides + (0,) * len(shape[2:]))]

    def plain(self, x: Tensor) -> Tensor:
        return torch.mean(x, tuple(range(2, x.ndim)), self.keeps)


@dataclass(eq=False)
class Permute(Step):
    """Only within a region, so that a view does not cut that in two."""

    order: Order

    def forward(self, host: Host, x: Array) -> tuple[Array, Any]:
        return x.transpose(self.order), None
