"""NETS's patch functions, tensors and layers. Images are (batch, channels, height, width)."""

from convgrad.compat.nets.layers import RNN, Conv2d, Linear, MaxPool2d
from convgrad.compat.nets.patches import col2im, im2col, one_hot
from convgrad.compat.nets.tensors import Parameter, Tensor, arange, pad, zeros

__all__ = [
    "RNN",
    "Conv2d",
    "Linear",
    "MaxPool2d",
    "Parameter",
    "Tensor",
    "arange",
    "col2im",
    "im2col",
    "one_hot",
    "pad",
    "zeros",
]
