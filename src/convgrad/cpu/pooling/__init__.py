"""Pooling, patches and lookups by index: one walk over windows, with different work in each."""

from convgrad.cpu.pooling.calls import (
    average,
    average_grad,
    col2im,
    extreme,
    extreme_grad,
    gather,
    im2col,
    indexed_grad,
    scatter,
)

__all__ = [
    "average",
    "average_grad",
    "col2im",
    "extreme",
    "extreme_grad",
    "gather",
    "im2col",
    "indexed_grad",
    "scatter",
]
