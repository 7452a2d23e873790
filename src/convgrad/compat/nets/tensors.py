"""NETS's tensors, parameters and initialisers."""

import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from convgrad import autograd
from convgrad.compat._arguments import integers
from convgrad.compat._operands import Operand
from convgrad.geometry.options import parse_int
from convgrad.nn import init

Size: TypeAlias = int | Sequence[int]


class Tensor(autograd.Tensor):
    """A `convgrad.Tensor` whose gradient starts as zeros, and returns to zeros when cleared.

    >>> x = Tensor([1, 2], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.zero_grad()
    >>> x.grad.tolist()
    [0.0, 0.0]
    """

    def __init__(self, data: Operand, requires_grad: bool = False, device: str = "cpu") -> None:
        super().__init__(data, requires_grad, device)
        if requires_grad:
            self.zero_grad()

    def zero_grad(self) -> None:
        """Set `.grad` to zeros."""
        self.grad = np.zeros(self.shape, self.dtype)


class Parameter(Tensor, autograd.Parameter):
    """A trainable Tensor holding `data`, or standard normal values in `shape`.

    >>> Parameter.uniform((2, 3)).shape
    (2, 3)

    As in NETS, `numpy.random.seed` makes the random values repeatable.
    """

    def __init__(self, data: Operand = None, shape: Size | None = None) -> None:
        if data is None:
            if shape is None:
                raise ValueError("a Parameter needs data or a shape")
            data = _generator().standard_normal(shape)
        super().__init__(data, requires_grad=True)

    @classmethod
    def zeros(cls, shape: Size) -> Self:
        """Return zeros."""
        return cls(np.zeros(shape))

    @classmethod
    def uniform(cls, shape: Size, low: float = -1, high: float = 1) -> Self:
        """Draw uniformly between `low` and `high`."""
        return cls(_generator().uniform(low, high, shape))

    @classmethod
    def normal(cls, shape: Size, mu: float = 0, sigma: float = 1) -> Self:
        """Draw from a normal distribution with mean `mu` and standard deviation `sigma`."""
        return cls(_generator().normal(mu, sigma, shape))

    @classmethod
    def orthogonal(cls, shape: Sequence[int]) -> Self:
        """Draw a matrix with orthonormal rows, or columns if they are fewer."""
        parameter = cls.zeros(integers("shape", shape, [2], 1))
        init.orthogonal_(parameter, rng=_generator())
        return parameter

    @classmethod
    def scaled_weight(cls, input_dim: int, output_dim: int) -> Self:
        """Draw an (input_dim, output_dim) matrix of normal values with variance 2 / input_dim."""
        shape = parse_int("input_dim", input_dim, 1), parse_int("output_dim", output_dim, 1)
        return cls.normal(shape, sigma=math.sqrt(2 / input_dim))


def zeros(shape: Size, requires_grad: bool = False, device: str = "cpu") -> Tensor:
    """Return a float64 Tensor of zeros.

    >>> zeros((1, 2))
    Tensor([[0., 0.]])
    """
    return Tensor(np.zeros(shape), requires_grad, device)


def arange(*args: Any, requires_grad: bool = False, device: str = "cpu") -> Tensor:
    """Return `numpy.arange(*args)` as a Tensor.

    >>> arange(1, 7, 2)
    Tensor([1, 3, 5])
    """
    return Tensor(np.arange(*args), requires_grad, device)


def pad(t: Operand, padding: Any, constant_values: float = 0) -> autograd.Tensor:
    """Surround `t` with a constant. `padding` takes the forms of `numpy.pad`'s widths.

    >>> pad([1.0, 2.0], (1, 2))
    Tensor([0., 1., 2., 0., 0.])
    """
    return autograd.pad(t, padding, constant_values=constant_values)


def _generator() -> np.random.Generator:
    # NETS programs seed NumPy's global state, so the seed must come from there.
    return np.random.default_rng(np.random.randint(2**31, size=4))  # noqa: NPY002
