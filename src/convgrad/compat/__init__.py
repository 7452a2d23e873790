"""Other systems' convolution and pooling calls, under their own names and conventions.

>>> import numpy as np
>>> from convgrad.compat import arrayfire
>>> arrayfire.convolve2NN(np.array([1.0, 2.0, 4.0]), np.array([1.0, -1.0]))
array([1., 2.])

Every function also takes Tensors, and is then differentiable to any order.
"""

from convgrad.compat import arrayfire, nets, ngraph, systemds, tensorflow

__all__ = ["arrayfire", "nets", "ngraph", "systemds", "tensorflow"]
