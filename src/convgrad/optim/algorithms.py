"""The update rules, with PyTorch's names, defaults and arithmetic."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from convgrad.geometry import Array
from convgrad.optim.optimizer import Optimizer, Options, Params, number


def _descend(weight: Array, direction: Array, rate: float, scale: Array, eps: float) -> None:
    """`weight -= rate * direction / (scale + eps)`, using up `scale`."""
    scale += eps
    np.divide(direction, scale, out=scale)
    scale *= rate
    weight -= scale


def _blend(average: Array, fresh: Array, keep: float) -> None:
    """Move a running average towards `fresh`."""
    average *= keep
    average += (1 - keep) * fresh


def _with_decay(grad: Array, weight: Array, options: Options) -> Array:
    """The gradient of the loss plus an L2 penalty."""
    if not options["weight_decay"]:
        return grad
    total: Array = options["weight_decay"] * weight
    total += grad
    return total


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum.

    >>> from convgrad.autograd import Parameter
    >>> weight = Parameter([1.0, -2.0])
    >>> optimizer = SGD([weight], lr=0.25, momentum=0.9)
    >>> (weight * weight).sum().backward()
    >>> optimizer.step()
    >>> weight.numpy().tolist()
    [0.5, -1.0]
    """

    elementwise = True
    _counts_without_buffers = False  # The first step with momentum is not damped.

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def check_options(self, options: Options) -> dict[str, Any]:
        options = super().check_options(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ValueError(
                "nesterov needs a positive momentum and no dampening, but momentum is "
                f"{options['momentum']} and dampening is {options['dampening']}"
            )
        return options

    def buffers(self, options: Options) -> Mapping[str, float]:
        return {"momentum_buffer": 0} if options["momentum"] else {}

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        grad = _with_decay(grad, weight, options)
        if options["momentum"]:
            velocity = buffers["momentum_buffer"]
            velocity *= options["momentum"]
            damped = options["dampening"] and step > 1
            velocity += (1 - options["dampening"]) * grad if damped else grad
            grad = grad + options["momentum"] * velocity if options["nesterov"] else velocity
        weight -= options["lr"] * grad


class Adam(Optimizer):
    """Adam: steps scaled by running averages of the gradient and of its square.

    >>> from convgrad.autograd import Parameter
    >>> weight = Parameter([1.0, -2.0])
    >>> optimizer = Adam([weight], lr=0.25, eps=0)
    >>> (weight * weight).sum().backward()
    >>> optimizer.step()
    >>> weight.numpy().round(4).tolist()
    [0.75, -1.75]

    `weight_decay` is added to the gradient, unless `decoupled_weight_decay` makes this `AdamW`.
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def check_options(self, options: Options) -> dict[str, Any]:
        if np.shape(options["betas"]) != (2,):
            raise ValueError(f"betas must be a pair of numbers, but is {options['betas']!r}")
        betas = tuple(number("each of betas", beta, below=1) for beta in options["betas"])
        return super().check_options({**options, "betas": betas})

    def buffers(self, options: Options) -> Mapping[str, float]:
        averages = {"exp_avg": 0, "exp_avg_sq": 0}
        return {**averages, "max_exp_avg_sq": 0} if options["amsgrad"] else averages

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        if options["decoupled_weight_decay"]:
            weight *= 1 - options["lr"] * options["weight_decay"]
        else:
            grad = _with_decay(grad, weight, options)
        first, second = options["betas"]
        mean, square = buffers["exp_avg"], buffers["exp_avg_sq"]
        _blend(mean, grad, first)
        _blend(square, grad * grad, second)
        if options["amsgrad"]:
            square = np.maximum(square, buffers["max_exp_avg_sq"], out=buffers["max_exp_avg_sq"])
        # Both averages start from zero. Their corrections are folded into the two scalars.
        correction = math.sqrt(1 - second**step)
        rate = options["lr"] * correction / (1 - first**step)
        _descend(weight, mean, rate, np.sqrt(square), options["eps"] * correction)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, by `lr * weight_decay` a step.

    >>> from convgrad.autograd import Parameter
    >>> weight = Parameter([1.0, -2.0])
    >>> optimizer = AdamW([weight], lr=0.5, weight_decay=0.5)
    >>> (0 * weight).sum().backward()
    >>> optimizer.step()
    >>> weight.numpy().tolist()
    [0.75, -1.5]
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True)


class RMSprop(Optimizer):
    """Steps divided by the gradient's running root mean square.

    >>> from convgrad.autograd import Parameter
    >>> weight = Parameter([1.0, -2.0])
    >>> optimizer = RMSprop([weight], lr=0.25, alpha=0.75, eps=0)
    >>> (weight * weight).sum().backward()
    >>> optimizer.step()
    >>> weight.numpy().tolist()
    [0.5, -1.5]

    `centered` divides by its running standard deviation instead.
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def check_options(self, options: Options) -> dict[str, Any]:
        alpha = number("alpha", options["alpha"], below=1)
        return super().check_options({**options, "alpha": alpha})

    def buffers(self, options: Options) -> Mapping[str, float]:
        optional = {"momentum_buffer": options["momentum"], "grad_avg": options["centered"]}
        return {"square_avg": 0} | {name: 0 for name, wanted in optional.items() if wanted}

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        grad = _with_decay(grad, weight, options)
        square = buffers["square_avg"]
        _blend(square, grad * grad, options["alpha"])
        if options["centered"]:
            _blend(buffers["grad_avg"], grad, options["alpha"])
            square = square - np.square(buffers["grad_avg"])
        if options["momentum"]:
            velocity = buffers["momentum_buffer"]
            velocity *= options["momentum"]
            velocity += grad / (np.sqrt(square) + options["eps"])
            weight -= options["lr"] * velocity
        else:
            _descend(weight, grad, options["lr"], np.sqrt(square), options["eps"])


class Adagrad(Optimizer):
    """Steps divided by the root of the sum of all squared gradients so far.

    >>> from convgrad.autograd import Parameter
    >>> weight = Parameter([1.0, -2.0])
    >>> optimizer = Adagrad([weight], lr=0.25, eps=0)
    >>> (weight * weight).sum().backward()
    >>> optimizer.step()
    >>> weight.numpy().tolist()
    [0.75, -1.75]
    """

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def buffers(self, options: Options) -> Mapping[str, float]:
        return {"sum": options["initial_accumulator_value"]}

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        grad = _with_decay(grad, weight, options)
        total = buffers["sum"]
        total += grad * grad
        rate = options["lr"] / (1 + (step - 1) * options["lr_decay"])
        _descend(weight, grad, rate, np.sqrt(total), options["eps"])


class Adadelta(Optimizer):
    """Steps scaled by the ratio of the recent steps' size to the recent gradients'."""

    elementwise = True

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def check_options(self, options: Options) -> dict[str, Any]:
        if (rho := number("rho", options["rho"])) > 1:
            raise ValueError(f"rho must be from 0 to 1, but is {rho}")
        return super().check_options({**options, "rho": rho})

    def buffers(self, options: Options) -> Mapping[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    def update(
        self, weight: Array, grad: Array, buffers: Mapping[str, Array], options: Options, step: int
    ) -> None:
        grad, eps = _with_decay(grad, weight, options), options["eps"]
        _blend(buffers["square_avg"], grad * grad, options["rho"])
        delta = np.sqrt(buffers["acc_delta"] + eps) / np.sqrt(buffers["square_avg"] + eps) * grad
        _blend(buffers["acc_delta"], delta * delta, options["rho"])
        weight -= options["lr"] * delta
