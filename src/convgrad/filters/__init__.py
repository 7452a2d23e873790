"""What `convgrad.signal` and `convgrad.ndimage` share: bare arrays and kernels as `Op`s."""
