"""Convolution and its gradients: from an `Op` to problems, the choice of algorithm, the algorithms."""
