"""Group and layer normalisation, which take their statistics from each example alone."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from convgrad.autograd import Parameter, Tensor, as_tensor
from convgrad.autograd.residence import shared_device
from convgrad.autograd.tensor import beside
from convgrad.cpu import pointwise
from convgrad.cpu.pointwise import Statistics
from convgrad.cpu.pointwise.rows import WIDEST
from convgrad.geometry.options import parse_int
from convgrad.nn import fused
from convgrad.nn.arguments import Input, float_type, not_negative, shaped
from convgrad.nn.module import Module


def _standardised(x: Tensor, rows: int, eps: float) -> Tensor:
    """Give each of `rows` equal runs of cells mean 0 and variance 1."""
    lines = x.reshape(1, rows, -1)  # As channels of one example, they suit batch norm's kernels.
    if pointwise.supports(x.data):
        stats = Statistics.of(lines.data, eps)
        ones = np.ones(rows, x.dtype)
        lines = fused.batch_norm(lines, ones, np.zeros_like(ones), stats=stats, rectify=False)
    else:
        lines = lines - lines.detach().mean(2, keepdims=True)
        lines = lines - lines.mean(2, keepdims=True)  # What rounding left of the mean.
        lines = lines * ((lines * lines).mean(2, keepdims=True) + eps) ** -0.5
    return lines.reshape(x.shape)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale and shift each channel of (batch, channels, cells)."""
    if weight is not None and bias is not None and pointwise.supports(x.data):
        zeros = np.zeros(x.shape[1])
        unit = Statistics.given(zeros, zeros + 1, 0.0, x.dtype)
        y = fused.batch_norm(x, weight.ravel(), bias.ravel(), stats=unit, rectify=False)
        return as_tensor(y)
    x = x if weight is None else x * weight.reshape(-1, 1)
    return x if bias is None else x + bias.reshape(-1, 1)


def _normalise(
    name: str,
    x: Tensor,
    shape: tuple[int, ...],
    groups: int,
    examples: int,
    weight: Input | None,
    bias: Input | None,
    eps: float,
) -> Tensor:
    """`x` holds `examples`, whose leading axes have the `shape` of the weight and bias."""
    eps = not_negative("eps", eps)
    scale = None if weight is None else shaped("weight", beside(weight, x), shape)
    shift = None if bias is None else shaped("bias", beside(bias, x), shape)
    held = [t for t in (x, scale, shift) if t is not None]
    shared_device(name, [t.data for t in held])
    dtype = np.result_type(*(t.dtype for t in held))
    dtype = np.dtype(float) if dtype.kind in "biu" else dtype
    y = x.astype(np.promote_types(dtype, np.float32))
    if y.dtype not in (np.float32, np.float64):
        raise TypeError(f"{name} takes real numbers of up to 64 bits, not {dtype}")

    def plain(y: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        z = _standardised(y, examples * groups, eps).reshape(examples, prod(shape), -1)
        return _scaled(z, scale, shift).reshape(y.shape)

    width = prod(shape)
    if (
        pointwise.supports(y.data)
        and groups == 1
        and y.size == examples * width <= examples * WIDEST
    ):
        lines = [
            np.full(width, value, y.dtype) if t is None else t.astype(y.dtype).ravel()
            for t, value in ((scale, 1), (shift, 0))
        ]
        y = fused.layer_norm(y.reshape(-1, width), *lines, eps=eps, plain=plain)[0]
        y = y.reshape(x.shape)
    elif y.size:
        y = plain(y, scale, shift)
    return y.astype(dtype)


def _groups(num_groups: int, channels: int) -> int:
    groups = parse_int("num_groups", num_groups, 1)
    if channels % groups:
        raise ValueError(f"num_groups ({groups}) must divide the number of channels ({channels})")
    return groups


def _shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if not sizes:
        raise ValueError("normalized_shape must have at least one size")
    return tuple(parse_int("normalized_shape", size, 1) for size in sizes)


def group_norm(
    input: Input,
    num_groups: int,
    weight: Input | None = None,
    bias: Input | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels in each example. See `GroupNorm`."""
    x = as_tensor(input)
    if x.ndim < 2:
        raise ValueError(f"group_norm takes (batch, channels, *space), not the shape {x.shape}")
    groups = _groups(num_groups, x.shape[1])
    return _normalise("group_norm", x, x.shape[1:2], groups, len(x), weight, bias, eps)


def layer_norm(
    input: Input,
    normalized_shape: int | Sequence[int],
    weight: Input | None = None,
    bias: Input | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last axes. See `LayerNorm`."""
    x, shape = as_tensor(input), _shape(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input's shape {x.shape} must end in normalized_shape {shape}")
    return _normalise("layer_norm", x, shape, 1, x.size // prod(shape), weight, bias, eps)


class GroupNorm(Module):
    """Normalise groups of channels of (batch, channels, *space), then scale and shift each channel.

    >>> GroupNorm(1, 2, eps=0)([[1.0, 5.0]]).numpy()
    array([[-1.,  1.]])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = "float32",
    ) -> None:
        channels = parse_int("num_channels", num_channels, 1)
        self.num_groups, self.num_channels = _groups(num_groups, channels), channels
        self.eps, self.affine = not_negative("eps", eps), affine
        ones = np.ones(channels, float_type(dtype))
        self.weight = Parameter(ones) if affine else None
        self.bias = Parameter(np.zeros_like(ones)) if affine and bias else None
        self.to(device)

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        if self.affine and x.shape[1:2] != (self.num_channels,):
            raise ValueError(
                f"GroupNorm takes {self.num_channels} channels on the second axis, "
                f"but the input's shape is {x.shape}"
            )
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(Module):
    """Normalise over the last axes, of `normalized_shape`, then scale and shift each cell of them.

    >>> LayerNorm(2, eps=0)([1.0, 5.0]).numpy()
    array([-1.,  1.])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: str = "cpu",
        dtype: DTypeLike = "float32",
    ) -> None:
        self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = not_negative("eps", eps), elementwise_affine
        ones = np.ones(self.normalized_shape, float_type(dtype))
        self.weight = Parameter(ones) if elementwise_affine else None
        self.bias = Parameter(np.zeros_like(ones)) if elementwise_affine and bias else None
        self.to(device)

    def forward(self, x: Input) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
