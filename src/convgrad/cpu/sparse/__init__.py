"""Convolution with an operand given as a list of entries."""

from convgrad.cpu.sparse.entries import Entries
from convgrad.cpu.sparse.passes import Data, DensePasses, apply, by_example, correlate, is_empty

__all__ = ["Data", "DensePasses", "Entries", "apply", "by_example", "correlate", "is_empty"]
