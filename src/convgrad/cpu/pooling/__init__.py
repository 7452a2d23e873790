"""Pooling, patches and lookups by index: one walk over windows, with different work in each."""

from convgrad.cpu.pooling.calls import plan

__all__ = ["plan"]
