"""The back end for Tensors: the public functions, under their own names."""

from convgrad.autograd.convolution import conv

__all__ = ["conv"]
