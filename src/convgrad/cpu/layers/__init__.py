"""Fused, threaded passes for the layers that sit between convolutions."""

from convgrad.cpu.layers.passes import (
    gradient_sums,
    input_gradient,
    moments,
    normalise,
    relu,
    relu_grad,
)
from convgrad.cpu.layers.sweep import supports

__all__ = [
    "gradient_sums",
    "input_gradient",
    "moments",
    "normalise",
    "relu",
    "relu_grad",
    "supports",
]
