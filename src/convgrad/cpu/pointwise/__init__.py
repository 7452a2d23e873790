"""Fused, threaded passes for the work between convolutions: normalisation, sums and activations."""

from convgrad.cpu.pointwise import normalisation, rows
from convgrad.cpu.pointwise.normalisation import Statistics
from convgrad.cpu.pointwise.passes import activation_grad, apply, totals
from convgrad.cpu.pointwise.sweep import supports

__all__ = ["Statistics", "activation_grad", "apply", "normalisation", "rows", "supports", "totals"]
