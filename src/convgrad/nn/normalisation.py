"""Batch normalisation. Inputs are (batch, channels, *space)."""

from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from convgrad.autograd import Parameter, Tensor, as_tensor, relu
from convgrad.autograd.precision import wide
from convgrad.autograd.residence import shared_device
from convgrad.autograd.tensor import beside
from convgrad.cpu.pointwise import Statistics
from convgrad.geometry import Array
from convgrad.geometry.options import parse_int
from convgrad.nn import fused
from convgrad.nn.arguments import Input, assign, float_type, fraction, not_negative, shaped
from convgrad.nn.module import Module


class _BatchNorm(Module):
    _ndims: ClassVar[tuple[int, ...]]
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        device: str = "cpu",
        dtype: DTypeLike = "float32",
    ) -> None:
        self.num_features = channels = parse_int("num_features", num_features, 1)
        if not eps >= 0:
            raise ValueError(f"eps must be at least 0, not {eps!r}")
        self.eps = float(eps)
        self.momentum = None if momentum is None else fraction("momentum", momentum)
        self.affine, self.track_running_stats = affine, track_running_stats
        ones = np.ones(channels, float_type(dtype))
        self.weight = Parameter(ones.copy()) if affine else None
        self.bias = Parameter(np.zeros_like(ones)) if affine else None
        starts = {"running_mean": np.zeros_like(ones), "running_var": ones}
        for name, start in (starts | {"num_batches_tracked": np.zeros((), np.int64)}).items():
            self.register_buffer(name, start if track_running_stats else None)
        self.to(device)

    def forward(self, x: Input) -> Tensor:
        return self._normalise(x, rectify=False)

    def _normalise(self, x: Input, rectify: bool) -> Tensor:
        x, name, channels = as_tensor(x), type(self).__name__, self.num_features
        if x.ndim not in self._ndims or x.shape[1] != channels:
            raise ValueError(
                f"{name} takes {' or '.join(map(str, self._ndims))} axes, the second with "
                f"{channels} channels, but the input's shape is {x.shape}"
            )
        dtype = np.result_type(x.dtype, 1.0 if self.weight is None else self.weight.dtype)
        x = x.astype(np.promote_types(dtype, np.float32))
        if x.dtype not in (np.float32, np.float64):
            raise TypeError(f"{name} takes real numbers of up to 64 bits, not {dtype}")
        held = [t.data for t in (x, self.weight, self.running_mean) if t is not None]
        if shared_device(name, held) != "cpu" and x.size:
            x = self._unfused(x, rectify)
        elif x.size:
            weight = np.ones(channels) if self.weight is None else self.weight
            bias = np.zeros(channels) if self.bias is None else self.bias
            x = fused.batch_norm(x, weight, bias, stats=self._statistics(x.data), rectify=rectify)
        return as_tensor(x).astype(dtype)

    def _unfused(self, x: Tensor, rectify: bool) -> Tensor:
        """Normalise in Tensor operations, which run on any device."""
        axes, column = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        if not self.training and self.running_mean is not None:
            centred = x - self.running_mean.reshape(column)
            variance = self.running_var.astype(x.dtype)
        else:
            count, pivot = self._count(x.data), x.detach().mean(axes, keepdims=True)
            centred = x - pivot
            offset = centred.mean(axes, keepdims=True)  # What rounding left of the mean.
            centred = centred - offset
            variance = (centred * centred).mean(axes)
            self._track((pivot.data + offset.data).reshape(-1), variance.data, count)
        scale = (variance + self.eps) ** -0.5
        if self.weight is not None:
            scale = scale * self.weight
        y: Tensor = centred * scale.reshape(column)
        if self.bias is not None:
            y = y + self.bias.reshape(column)
        return relu(y) if rectify else y

    def _statistics(self, x: Array) -> Statistics:
        """Return the statistics to normalise by, and in training update the running ones."""
        if not self.training and self.running_mean is not None:
            mean, variance = self.running_mean.numpy(), self.running_var.numpy()
            return Statistics.given(mean.astype(float), variance.astype(float), self.eps, x.dtype)
        count, stats = self._count(x), Statistics.of(x, self.eps)
        pivot, offset, variance, _ = stats.lines
        self._track(pivot + offset, variance, count)
        return stats

    def _count(self, x: Array) -> int:
        count = x.size // self.num_features
        if count < 2:
            raise ValueError(
                f"batch statistics need more than one value in each channel, but the input's "
                f"shape is {x.shape}; use a larger batch, or call eval()"
            )
        return count

    def _track(self, mean: Array, variance: Array, count: int) -> None:
        if self.training and self.track_running_stats:
            seen = assign(self.num_batches_tracked, self.num_batches_tracked.data + 1)
            rate = 1 / seen.item() if self.momentum is None else self.momentum
            unbiased = variance * (count / (count - 1))
            for running, new in (self.running_mean, mean), (self.running_var, unbiased):
                assign(running, (1 - rate) * wide(running.data) + rate * new)


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length). See `BatchNorm2d`."""

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Give each channel of (batch, channels, height, width) a learnt mean and spread.

    >>> BatchNorm2d(1, eps=0)([[[[1.0, 5.0]]]]).numpy()
    array([[[[-1.,  1.]]]])

    Training uses the batch's statistics, and moves the running ones towards them by `momentum`
    (None keeps a plain average). Evaluation uses the running ones.
    """

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of (batch, channels, depth, height, width). See `BatchNorm2d`."""

    _ndims = (5,)


def batch_norm(
    input: Input,
    running_mean: Input | None,
    running_var: Input | None,
    weight: Input | None = None,
    bias: Input | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel. In training, the running statistics are updated in place."""
    x, tracks = as_tensor(input), running_mean is not None
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"batch_norm takes 2 to 5 axes, but the input's shape is {x.shape}")
    if tracks != (running_var is not None) or not (tracks or training):
        raise ValueError("give both running_mean and running_var, or in training both or neither")
    kind = (BatchNorm1d, BatchNorm1d, BatchNorm2d, BatchNorm3d)[x.ndim - 2]
    layer = kind(x.shape[1], not_negative("eps", eps), momentum, False, tracks)
    # The layer borrows the caller's Tensors. A copy of the statistics would lose their update.
    for name, value in ("running_mean", running_mean), ("running_var", running_var):
        if value is not None:
            setattr(layer, name, shaped(name, as_tensor(value), x.shape[1:2]))
    for name, value in ("weight", weight), ("bias", bias):
        if value is not None:
            setattr(layer, name, shaped(name, beside(value, x), x.shape[1:2]))
    return layer.train(bool(training)).forward(x)
