"""The layers and losses as functions, under PyTorch's names. Each runs its layer's own code.

>>> import convgrad.nn.functional as F
>>> F.max_pool1d(F.relu([[-1.0, -2.0, 3.0, 1.0]]), 2).numpy()
array([[0., 3.]])
"""

from typing import Any

from convgrad.autograd import Tensor, as_tensor
from convgrad.autograd.tensor import beside
from convgrad.geometry import Ints, Padding
from convgrad.nn import activations, basic, losses, pooling
from convgrad.nn.arguments import Input, Random, shaped
from convgrad.nn.convolution import convolve
from convgrad.nn.example_norms import group_norm, layer_norm
from convgrad.nn.losses import one_hot
from convgrad.nn.normalisation import batch_norm
from convgrad.nn.upsampling import interpolate
from convgrad.ops.convolution import conv, conv_transpose

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "group_norm",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def linear(input: Input, weight: Input, bias: Input | None = None) -> Tensor:
    """See `Linear`."""
    x = as_tensor(input)
    matrix = beside(weight, x)
    if matrix.ndim != 2:
        raise ValueError(f"weight must be (out_features, in_features), not {matrix.shape}")
    shift = None if bias is None else shaped("bias", beside(bias, x), matrix.shape[:1])
    return basic.linear(x, matrix, shift)


def _conv(rank: int, x: Input, weight: Input, bias: Input | None, *values: Any) -> Tensor:
    options = dict(zip(("stride", "padding", "dilation", "groups"), values, strict=True))
    return convolve(f"conv{rank}d", rank, conv, x, weight, bias, **options)


def _transpose(rank: int, x: Input, weight: Input, bias: Input | None, *values: Any) -> Tensor:
    names = "stride", "padding", "output_padding", "groups", "dilation"
    options = dict(zip(names, values, strict=True))
    return convolve(f"conv_transpose{rank}d", rank, conv_transpose, x, weight, bias, **options)


def conv1d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """See `Conv1d`."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """See `Conv2d`."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """See `Conv3d`."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """See `ConvTranspose1d`."""
    return _transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """See `ConvTranspose2d`."""
    return _transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """See `ConvTranspose3d`."""
    return _transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def max_pool1d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """See `MaxPool1d`."""
    layer = pooling.MaxPool1d(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
    return layer.forward(input)


def max_pool2d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """See `MaxPool2d`."""
    layer = pooling.MaxPool2d(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
    return layer.forward(input)


def max_pool3d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """See `MaxPool3d`."""
    layer = pooling.MaxPool3d(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
    return layer.forward(input)


def avg_pool1d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """See `AvgPool1d`."""
    layer = pooling.AvgPool1d(kernel_size, stride, padding, ceil_mode, count_include_pad)
    return as_tensor(layer.forward(input))


def avg_pool2d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """See `AvgPool2d`."""
    layer = pooling.AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad)
    return as_tensor(layer.forward(input))


def avg_pool3d(
    input: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """See `AvgPool3d`."""
    layer = pooling.AvgPool3d(kernel_size, stride, padding, ceil_mode, count_include_pad)
    return as_tensor(layer.forward(input))


def adaptive_max_pool1d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveMaxPool1d`."""
    return pooling.AdaptiveMaxPool1d(output_size).forward(input)


def adaptive_max_pool2d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveMaxPool2d`."""
    return pooling.AdaptiveMaxPool2d(output_size).forward(input)


def adaptive_max_pool3d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveMaxPool3d`."""
    return pooling.AdaptiveMaxPool3d(output_size).forward(input)


def adaptive_avg_pool1d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveAvgPool1d`."""
    return pooling.AdaptiveAvgPool1d(output_size).forward(input)


def adaptive_avg_pool2d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveAvgPool2d`."""
    return pooling.AdaptiveAvgPool2d(output_size).forward(input)


def adaptive_avg_pool3d(input: Input, output_size: Ints | tuple[int | None, ...]) -> Tensor:
    """See `AdaptiveAvgPool3d`."""
    return pooling.AdaptiveAvgPool3d(output_size).forward(input)


def relu(input: Input, inplace: bool = False) -> Tensor:
    """See `ReLU`."""
    return activations.ReLU(inplace).forward(input)


def leaky_relu(input: Input, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """See `LeakyReLU`."""
    return activations.LeakyReLU(negative_slope, inplace).forward(input)


def elu(input: Input, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """See `ELU`."""
    return activations.ELU(alpha, inplace).forward(input)


def silu(input: Input, inplace: bool = False) -> Tensor:
    """See `SiLU`."""
    return activations.SiLU(inplace).forward(input)


def gelu(input: Input, approximate: str = "none") -> Tensor:
    """See `GELU`."""
    return activations.GELU(approximate).forward(input)


def softplus(input: Input, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """See `Softplus`."""
    return activations.Softplus(beta, threshold).forward(input)


def sigmoid(input: Input) -> Tensor:
    """See `Sigmoid`."""
    return activations.Sigmoid().forward(input)


def tanh(input: Input) -> Tensor:
    """See `Tanh`."""
    return activations.Tanh().forward(input)


def softmax(input: Input, dim: int) -> Tensor:
    """See `Softmax`."""
    return activations.Softmax(dim).forward(input)


def log_softmax(input: Input, dim: int) -> Tensor:
    """See `LogSoftmax`."""
    return activations.LogSoftmax(dim).forward(input)


def dropout(
    input: Input,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: Random = None,
) -> Tensor:
    """See `Dropout`."""
    return basic.Dropout(p, inplace, rng=rng).train(bool(training)).forward(input)


def nll_loss(
    input: Input,
    target: Input,
    weight: Input | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """See `NLLLoss`."""
    loss = losses.NLLLoss(weight, ignore_index=ignore_index, reduction=reduction)
    return loss.forward(input, target)


def cross_entropy(
    input: Input,
    target: Input,
    weight: Input | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """See `CrossEntropyLoss`."""
    loss = losses.CrossEntropyLoss(
        weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    return loss.forward(input, target)


def mse_loss(input: Input, target: Input, *, reduction: str = "mean") -> Tensor:
    """See `MSELoss`."""
    return losses.MSELoss(reduction=reduction).forward(input, target)


def l1_loss(input: Input, target: Input, *, reduction: str = "mean") -> Tensor:
    """See `L1Loss`."""
    return losses.L1Loss(reduction=reduction).forward(input, target)


def binary_cross_entropy_with_logits(
    input: Input, target: Input, *, reduction: str = "mean"
) -> Tensor:
    """See `BCEWithLogitsLoss`."""
    return losses.BCEWithLogitsLoss(reduction=reduction).forward(input, target)
