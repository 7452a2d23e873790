"""Convolution with an operand given as a list of entries."""

from convgrad.cpu.sparse.entries import Entries
from convgrad.cpu.sparse.passes import Data, DensePasses, apply, correlate

__all__ = ["Data", "DensePasses", "Entries", "apply", "correlate"]
