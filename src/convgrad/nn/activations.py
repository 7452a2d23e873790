"""Activation functions as modules. None overflows on large inputs."""

import math
from typing import Any

import numpy as np

from convgrad import autograd
from convgrad.autograd import Call, Tensor, as_tensor, operation
from convgrad.autograd.precision import rounded, wide
from convgrad.geometry.options import parse_int
from convgrad.nn import fused
from convgrad.nn.arguments import Input, one_of
from convgrad.nn.inplace import Overwriting
from convgrad.nn.module import Module


@operation
def softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


softplus.rule(saves="x", fresh=True)(lambda grad, call: grad * autograd.sigmoid(call.inputs[0]))


_FLAT = 40  # Beyond this the normal density is 0 in float64. Clipping keeps powers finite.


@operation
def _normal_cdf(x: Any) -> Any:
    from scipy.special import ndtr  # Slow to import, and most models never need it.

    return ndtr(x)


@_normal_cdf.rule(saves="x", fresh=True)
def _normal_cdf_rule(grad: Tensor, call: Call) -> Any:
    x = call.inputs[0].clip(-_FLAT, _FLAT)
    return grad * autograd.exp(x * x * -0.5 - math.log(math.tau) / 2)


def _approximate_gelu(x: Tensor) -> Tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which keeps its digits in the lower tail.
    near = x.clip(-_FLAT, _FLAT)
    return x * autograd.sigmoid(near * (1 + 0.044715 * near * near) * math.sqrt(8 / math.pi))


class ReLU(Overwriting):
    """`max(x, 0)`.

    >>> ReLU()([-1.0, 2.0]).numpy()
    array([0., 2.])
    """

    def forward(self, x: Input) -> Tensor:
        return self._deliver(x, fused.relu(as_tensor(x)))


class LeakyReLU(Overwriting):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = float(negative_slope)

    def forward(self, x: Input) -> Tensor:
        return self._deliver(x, autograd.leaky_relu(x, self.negative_slope))


class ELU(Overwriting):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = float(alpha)

    def forward(self, x: Input) -> Tensor:
        given = as_tensor(x)
        below = self.alpha * autograd.expm1(given.clip(max=0))
        return self._deliver(x, autograd.where(given > 0, given, below))


class SiLU(Overwriting):
    """`x * sigmoid(x)`."""

    def forward(self, x: Input) -> Tensor:
        kept = autograd.copy(x) if self.inplace else x  # The gradient needs the old values.
        y = fused.activated(as_tensor(kept), "silu", lambda x: autograd.sigmoid(x) * x)
        return self._deliver(x, y)


class GELU(Module):
    """`x` times the normal distribution function of `x`, or of its "tanh" approximation.

    >>> GELU()([0.0, 1.0]).numpy().round(4)
    array([0.    , 0.8413])
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = one_of("approximate", approximate, ("none", "tanh"))

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        if x.dtype.kind == "c":
            raise TypeError(f"GELU takes real numbers, not {x.dtype}")
        dtype, x = x.dtype, x.astype(float) if x.dtype.kind in "biu" else wide(x)
        if self.approximate == "none":
            return rounded(fused.activated(x, "gelu", lambda x: x * _normal_cdf(x)), dtype)
        return rounded(fused.activated(x, "gelu_tanh", _approximate_gelu), dtype)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = float(beta), float(threshold)

    def forward(self, x: Input) -> Tensor:
        scaled = as_tensor(x) * self.beta
        return autograd.where(scaled > self.threshold, x, softplus(scaled) / self.beta)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Input) -> Tensor:
        return autograd.sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Input) -> Tensor:
        return autograd.tanh(x)


class Softmax(Module):
    """`exp(x)`, scaled to add up to 1 along axis `dim`."""

    def __init__(self, dim: int) -> None:
        self.dim = parse_int("dim", dim)

    def forward(self, x: Input) -> Tensor:
        return autograd.softmax(x, self.dim)


class LogSoftmax(Module):
    """The logarithm of `Softmax`, accurate where that is tiny."""

    def __init__(self, dim: int) -> None:
        self.dim = parse_int("dim", dim)

    def forward(self, x: Input) -> Tensor:
        return autograd.log_softmax(x, self.dim)
