"""Convolution and its gradients: from an `Op` to problems, and the algorithms that solve them."""
