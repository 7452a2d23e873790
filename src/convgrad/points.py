"""Convolution over point clouds and sparse voxels. Its cost follows the points, not the grid.

>>> import numpy as np
>>> from convgrad import points
>>> pairs = points.neighbours([[0, 5, 5], [0, 5, 6], [0, -90, 7]], 3, submanifold=True)
>>> points.conv(np.ones((3, 1)), np.ones((1, 1, 3, 3)), pairs)
array([[2.],
       [2.],
       [1.]])
"""

from convgrad.ops.points import Pairs, conv, conv_backward, conv_transpose, neighbours

__all__ = ["Pairs", "conv", "conv_backward", "conv_transpose", "neighbours"]
