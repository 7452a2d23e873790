"""The `inplace` option of activations and dropout."""

import numpy as np

from convgrad.autograd import Tensor
from convgrad.nn.arguments import Input
from convgrad.nn.module import Module


class Overwriting(Module):
    """A layer that can leave its result in its input."""

    inplace: bool = False

    def __init__(self, inplace: bool = False) -> None:
        if not isinstance(inplace, int | np.bool_):
            raise TypeError(f"inplace must be True or False, not {inplace!r}")
        if inplace:  # Otherwise it stays out of the repr.
            self.inplace = True

    def _deliver(self, x: Input, result: Tensor) -> Tensor:
        """A plain array is left alone: it may be the caller's data set."""
        if not self.inplace or not isinstance(x, Tensor):
            return result
        if x.dtype.kind in "biu" and result.dtype != x.dtype:
            raise TypeError(f"inplace=True cannot store {result.dtype} in a Tensor of {x.dtype}")
        return x.copy_(result)
