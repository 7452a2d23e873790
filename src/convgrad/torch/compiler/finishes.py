"""The steps that normalise or scale channels, add a residual and apply an activation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from convgrad.cpu import pointwise
from convgrad.cpu.pointwise import Statistics, normalisation
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.passes import sloped, sloped_grad
from convgrad.cpu.pointwise.sweep import can_sweep, channels_last, inverse, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler.steps import Needs, Step, dense, swept
from convgrad.torch.host import Tensor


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

    def table(
        self, host: Host, x: Array, sums: Any, weight: Any, bias: Any, *running: Any
    ) -> list[Any]:
        """For `x` with its channels on the second axis. The statistics' lines come with it."""
        if not self.normalises:
            lines = [None if a is None else self.line(a, x.ndim) for a in (None, weight, bias)]
            each = any(line is not None and len(line) > 1 for line in lines)
            table = host.new((3, len(x) if each else 1, x.shape[1]), x.dtype)
            for target, line in zip(table, lines, strict=True):
                assign(host, target, 0 if line is None else line)
            return [table if each else table[:, 0], None]
        mean, variance = running
        if not self.measures:
            stats = Statistics.given(mean, variance, self.eps, x.dtype, host)
        else:
            stats = Statistics.of(x, self.eps, self.groups, host, sums)
            if mean is not None:
                stats.track(mean, variance, self.momentum, x.size // x.shape[1], host)
        return [stats.table(weight, bias, host), stats.lines]

    def statistics(self, x: Array, lines: Array) -> Statistics:
        size = x.shape[1] // (self.groups or x.shape[1])
        return Statistics(lines, x.dtype, self.eps, self.measures, size)


@dataclass(eq=False)
class Finish(Step):
    """`activation(affine(x) + residual)`. The weight, bias, mean and variance follow those two."""

    affine: Affine | None
    activation: str = field()  # not the default that `Step` has
    gates: bool = field()
    kept_for: tuple[int, ...] = ()
    """If its table lasts from call to call, the shape of one cell's channels in an input."""

    has_residual, keeps = True, 2

    def __post_init__(self) -> None:
        self.gates &= bool(self.activation)
        self.is_kept = bool(self.kept_for)
        self.changes = (4, 5) if self.affine and self.affine.measures else ()

    @property
    def measures_batch(self) -> bool:
        return bool(self.affine and self.affine.measures and not self.affine.groups)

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

    def forward(
        self,
        host: Host,
        x: Array,
        residual: Any,
        *lines: Any,
        sums: Any = None,
        table: Any = None,
        out: Array | None = None,
    ) -> list[Any]:
        """The result goes to `out`, if the pass can write there."""
        x, residual, out = map(self._second, (x, residual, out))
        x = swept(host, x, order := order_of(x))
        residual = None if residual is None else swept(host, residual, order)
        stats = None
        if self.affine and table is None:
            table, stats = self.affine.table(host, x, sums, *lines)
        out = out if out is not None and can_sweep(out, order) else None
        y = pointwise.apply(x, table, residual, self.activation, out, host)
        return [self._back(y), table, stats]

    def repeated(self, host: Host, x: Array, table: Any) -> Any:
        """The result again, if there was no residual."""
        x = self._second(x)
        x = dense(host, x, order_of(x))
        return self._back(pointwise.apply(x, table, None, self.activation, host=host))

    def backward(self, host: Host, needs: Needs, grad: Array, y: Any, *saved: Any) -> list[Any]:
        if not (self.affine or self.activation):
            return [grad, grad]
        x, _, *lines, table, kept = saved
        x, y = self._second(y if x is None else x), self._second(y)
        x = dense(host, x, order := order_of(x))
        grad = swept(host, self._second(grad), order)
        if not self.affine:
            return [pointwise.activation_grad(grad, x, self.activation, host=host)[0]] * 2
        stats = None if kept is None else self.affine.statistics(x, kept)
        y = None if y is None else dense(host, y, order)
        found = normalisation.backward(grad, x, table, stats, self.activation, y, needs[0], host)
        sums = [
            self._summed(host, total, line, x) if need else None
            for total, line, need in zip(found[1:3], lines, needs[2:], strict=False)
        ]
        return [self._back(found.input), self._back(found.residual), *sums, None, None]

    def _summed(self, host: Host, total: Array, line: Array, x: Array) -> Array:
        """From the shape of the table's lines to that of a weight or a bias."""
        assert self.affine
        result = host.new(line.shape, x.dtype)
        target, total = self.affine.line(result, x.ndim), total if total.ndim == 2 else total[None]
        kept = [axis for axis in (0, 1) if target.shape[axis] > 1]
        order = sorted((0, 1), key=lambda axis: axis not in kept)
        assign(host, target.reshape([target.shape[a] for a in kept]), total.transpose(order))
        return result

    def plain(self, x: Tensor, _: None, *lines: Tensor) -> Tensor:
        if not (affine := self.affine):
            return x
        weight, bias, mean, variance = lines
        if not affine.normalises:
            return x * weight if bias is None else x * weight + bias
        if affine.groups:
            return F.group_norm(x.contiguous(), affine.groups, weight, bias, affine.eps)
        # PyTorch's batch norm has wrong gradients for some strides of axes of size 1.
        if affine.measures:
            variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
        column = -1, *[1] * (x.ndim - 2)
        x = (x - mean.reshape(column)) * (variance.reshape(column) + affine.eps).rsqrt()
        x = x if weight is None else x * weight.reshape(column)
        return x if bias is None else x + bias.reshape(column)


class Slopes(Step):
    """PReLU. Its second operand has a slope for each channel, or one for all."""

    def _table(self, host: Host, x: Array, slopes: Array) -> Array:
        return assign(host, host.new((1, x.shape[1]), x.dtype), slopes)

    def forward(self, host: Host, x: Array, slopes: Array) -> list[Array]:
        return [sloped(swept(host, x, order_of(x)), self._table(host, x, slopes), host)]

    def backward(self, host: Host, needs: Needs, grad: Array, _: None, *saved: Array) -> list[Any]:
        x, slopes = saved
        x = dense(host, x, order := order_of(x))
        dx, sums = sloped_grad(swept(host, grad, order), x, self._table(host, x, slopes), host)
        return [dx, assign(host, host.new(slopes.shape, x.dtype), sums.reshape(len(slopes), -1))]

    def plain(self, x: Tensor, slopes: Tensor) -> Tensor:
        return F.prelu(x, slopes)
