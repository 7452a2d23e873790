"""Sums, extremes and what is built from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from convgrad.autograd.elementwise import conj, exp, log, real, sqrt, where
from convgrad.autograd.precision import wide, widened
from convgrad.autograd.rules import Call, Rule, define
from convgrad.autograd.shapes import broadcast_to, flip, reshape
from convgrad.autograd.tensor import Tensor, as_tensor

Axes = int | Sequence[int] | None


def _axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def _kept(reduced: Tensor, call: Call) -> Tensor:
    """Put back the axes that a reduction removed, with length 1."""
    axes = call.options["axis"]
    return reshape(reduced, [1 if i in axes else n for i, n in enumerate(call.shapes[0])])


def _sum_rule(grad: Tensor, call: Call) -> Tensor:
    return broadcast_to(_kept(grad, call), call.shapes[0])


def _extreme_rule(grad: Tensor, call: Call) -> Tensor:
    x = call.inputs[0].data
    winners = (x == _kept(call.result, call).data) | (x != x)
    ties = winners.sum(axis=call.options["axis"], keepdims=True)
    share = wide(_kept(grad, call))
    return where(winners, share / ties.astype(share.dtype), 0)


def _reduction(name: str, saves: str, rule: Rule) -> Callable[[Any, Axes, bool], Tensor]:
    defined = define(name, lambda x, **options: getattr(x, name)(**options), rule, saves)

    def reduce(x: Any, axis: Axes, keepdims: bool) -> Tensor:
        tensor = as_tensor(x)
        return defined(tensor, axis=_axes(axis, tensor.ndim), keepdims=keepdims)

    return reduce


def _count(shape: tuple[int, ...], axis: Axes) -> int:
    return math.prod(shape[i] for i in _axes(axis, len(shape)))


def _mean_rule(grad: Tensor, call: Call) -> Tensor:
    return _sum_rule(grad * (1 / (_count(call.shapes[0], call.options["axis"]) or 1)), call)


_sum = _reduction("sum", "", _sum_rule)
_mean = _reduction("mean", "", _mean_rule)
_max = _reduction("max", "x result", _extreme_rule)
_min = _reduction("min", "x result", _extreme_rule)


@widened
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Add up the elements along `axis`, or all of them.

    >>> sum([[1.0, 2.0], [3.0, 4.0]], axis=0)
    Tensor([4., 6.])
    """
    return _sum(x, axis, keepdims)


@widened
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Average the elements along `axis`, or all of them."""
    return _mean(x, axis, keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest elements. Ties share the gradient equally."""
    return _max(x, axis, keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest elements. Ties share the gradient equally."""
    return _min(x, axis, keepdims)


@widened
def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Return the variance, dividing by the count less `ddof`."""
    centred = x - mean(x, axis, keepdims=True)
    total = sum(real(centred * conj(centred)), axis, keepdims=keepdims)
    return total / (_count(centred.shape, axis) - ddof)


@widened
def std(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Return the square root of `var`. Where that is zero, so is the gradient."""
    variance = var(x, axis, ddof=ddof, keepdims=keepdims)
    flat = variance == 0
    return where(flat, 0, sqrt(where(flat, 1, variance)))


def _cumsum_rule(grad: Tensor, call: Call) -> Tensor:
    axis = call.options["axis"]
    return flip(cumsum(flip(grad, axis), axis), axis)


_cumsum = define("cumsum", lambda x, axis: x.cumsum(axis), _cumsum_rule, fresh=True)


@widened
def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """Return the running sums along `axis`, or along the flattened Tensor."""
    return _cumsum(reshape(x, -1) if axis is None else x, axis=axis or 0)


def _peak(x: Any, axis: Axes) -> Any:
    """Return a constant to subtract so that `exp` cannot overflow."""
    peak = max(as_tensor(x).detach(), axis, keepdims=True).data
    return as_tensor(np.where(np.isfinite(peak), peak, 0))


@widened
def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` without overflow."""
    peak = _peak(x, axis)
    total = log(sum(exp(x - peak), axis, keepdims=keepdims))
    return total + reshape(peak, total.shape)


@widened
def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    """Return the logarithm of `softmax`, accurate where that is tiny."""
    shifted: Tensor = x - _peak(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


@widened
def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """Return `exp(x)` scaled to add up to 1 along `axis`, without overflow."""
    weights = exp(x - _peak(x, axis))
    return weights / sum(weights, axis, keepdims=True)


def unbroadcast(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum over the axes along which an array of `shape` would be repeated to match `x`."""
    extra = x.ndim - len(shape)
    if extra < 0:
        return x
    ones = [extra + i for i, n in enumerate(shape) if n == 1 and x.shape[extra + i] != 1]
    total = sum(x, [*range(extra), *ones], keepdims=True)
    return reshape(total, total.shape[extra:])
