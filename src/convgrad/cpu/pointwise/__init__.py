"""Fused, threaded passes for the layers that sit between convolutions."""

from convgrad.cpu.pointwise.passes import (
    gradient_sums,
    input_gradient,
    moments,
    normalise,
    relu,
    relu_grad,
)
from convgrad.cpu.pointwise.sweep import supports

__all__ = [
    "gradient_sums",
    "input_gradient",
    "moments",
    "normalise",
    "relu",
    "relu_grad",
    "supports",
]
