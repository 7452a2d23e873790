"""Convolution with an operand given as a list of entries."""
