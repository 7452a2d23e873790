"""Every public call in PyTorch's own operations, on sizes that may be symbolic.

Nothing here branches on a batch or spatial size, since a tracer would then fix that size.
"""
