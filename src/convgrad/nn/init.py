"""Initialisers. Each fills a Tensor in place and returns it; `rng` is a Generator or a seed.

>>> weight = orthogonal_(Tensor(np.empty((2, 5))), rng=0).numpy()
>>> np.allclose(weight @ weight.T, np.eye(2))
True
"""

from math import prod, sqrt

import numpy as np

from convgrad.autograd import Tensor
from convgrad.nn.arguments import Random, assign, one_of

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"sigmoid": 1.0, "tanh": 5 / 3, "relu": sqrt(2)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps variance steady through `nonlinearity`; `param` is a leaky slope."""
    if one_of("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu")) == "leaky_relu":
        return sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return assign(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return assign(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return assign(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, *, rng: Random = None) -> Tensor:
    """Draw uniformly between `a` and `b`."""
    return assign(tensor, np.random.default_rng(rng).uniform(a, b, tensor.shape))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, rng: Random = None) -> Tensor:
    """Draw from a normal distribution."""
    return assign(tensor, np.random.default_rng(rng).normal(mean, std, tensor.shape))


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2 or not tensor.size:
        raise ValueError(f"this initialiser needs two or more non-empty axes, not {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * prod(kernel), "fan_out": outputs * prod(kernel)}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    return calculate_gain(nonlinearity, a) / sqrt(fans[one_of("mode", mode, tuple(fans))])


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    rng: Random = None,
) -> Tensor:
    """Draw normal values of variance `gain**2 / fan`; `a` is the leaky slope."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), rng=rng)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    rng: Random = None,
) -> Tensor:
    """Draw uniform values of variance `gain**2 / fan`; `a` is the leaky slope."""
    bound = sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, rng=rng)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, *, rng: Random = None) -> Tensor:
    """Draw normal values of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0, gain * sqrt(2 / sum(_fans(tensor).values())), rng=rng)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, *, rng: Random = None) -> Tensor:
    """Draw uniform values of variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = gain * sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound, rng=rng)


def orthogonal_(tensor: Tensor, gain: float = 1.0, *, rng: Random = None) -> Tensor:
    """Draw orthonormal rows, or columns if they are fewer. Later axes count as one."""
    columns, rows = _fans(tensor)["fan_in"], tensor.shape[0]
    tall = np.random.default_rng(rng).standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(tall)
    q *= gain * np.sign(r.diagonal())  # without the signs, QR is not uniformly random
    return assign(tensor, (q.T if rows < columns else q).reshape(tensor.shape))
