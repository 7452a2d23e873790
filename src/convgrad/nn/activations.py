"""Activation functions as modules. None overflows on large inputs."""

from typing import Any

import numpy as np

from convgrad import autograd
from convgrad.autograd import Tensor, as_tensor, operation
from convgrad.geometry.options import parse_int
from convgrad.nn import fused
from convgrad.nn.arguments import Input
from convgrad.nn.module import Module


@operation
def softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


softplus.rule(saves="x", fresh=True)(lambda grad, call: grad * autograd.sigmoid(call.inputs[0]))


class ReLU(Module):
    """`max(x, 0)`.

    >>> ReLU()([-1.0, 2.0]).numpy()
    array([0., 2.])
    """

    def forward(self, x: Input) -> Tensor:
        return fused.relu(as_tensor(x))


class LeakyReLU(Module):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = float(negative_slope)

    def forward(self, x: Input) -> Tensor:
        return autograd.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = float(alpha)

    def forward(self, x: Input) -> Tensor:
        x = as_tensor(x)
        return autograd.where(x > 0, x, self.alpha * autograd.expm1(x.clip(max=0)))


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def forward(self, x: Input) -> Tensor:
        return autograd.sigmoid(x) * x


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
