"""Each example's weight gradient, and its norm."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu import planner
from convgrad.cpu.calls import arithmetic_type, is_empty, prepare_grad_weight
from convgrad.cpu.memory import empty
from convgrad.cpu.passes import Frame, Prepared
from convgrad.cpu.problem import Array
from convgrad.geometry import Convolution
from convgrad.geometry.dtypes import row_norms

_HELD_BYTES = 4 << 20
_CALL_SECONDS = 8e-6


def _examples(conv: Convolution, first: int, count: int, data: Array) -> Array:
    return data[(slice(None),) * conv.data_axes[0] + (slice(first, first + count),)]


def _batch_size(conv: Convolution, algorithm: str, dtype: np.dtype[Any], most: int) -> int:
    """`most`, or 1 where a call for each example is quicker: that has every algorithm and core."""
    real = arithmetic_type(dtype)
    one = Frame(replace(conv, batch=1), real, algorithm).grad_weight()
    many = Frame(replace(conv, batch=most), real, algorithm).gradient_works(per_example=True)
    together = planner.choose(many, algorithm)
    return (
        1
        if isinstance(together, str) or together.score > most * (one.score + _CALL_SECONDS)
        else most
    )


def _prepare_batches(
    conv: Convolution, algorithm: str, grad: Array, x: Array, out: Array, most: int
) -> tuple[int, Prepared]:
    """A batch size, and `run(grad, x, first, out)` for the `len(out)` examples from `first` on."""
    size = _batch_size(conv, algorithm, out.dtype, max(1, min(most, conv.batch)))
    plans = {
        count: prepare_grad_weight(
            replace(conv, batch=count),
            algorithm,
            _examples(conv, 0, count, grad),
            _examples(conv, 0, count, x),
            out[:count] if count > 1 else out[0],
        )
        for count in {size, conv.batch % size} - {0}
    }

    def run(grad: Array, x: Array, first: int, out: Array) -> None:
        count = len(out)
        grad, x = _examples(conv, first, count, grad), _examples(conv, first, count, x)
        plans[count].run(grad, x, out if count > 1 else out[0])

    return size, Prepared(run, sum(plan.nbytes for plan in plans.values()))


def _held(conv: Convolution, dtype: np.dtype[Any]) -> int:
    return max(1, min(conv.batch, _HELD_BYTES // (prod(conv.weight_shape) * dtype.itemsize)))


def prepare_each(conv: Convolution, algorithm: str, grad: Array, x: Array, out: Array) -> Prepared:
    """`run(grad, x, out)`, where `out` is (batch, *weight)."""
    planner.check_name(algorithm)
    if is_empty(conv):
        return Prepared(lambda grad, x, out: out.fill(0), 0)
    # Other types go through real copies of the gradients, so they take a few examples at a time.
    most = conv.batch if out.dtype == arithmetic_type(out.dtype) else _held(conv, out.dtype)
    size, plan = _prepare_batches(conv, algorithm, grad, x, out, most)

    def run(grad: Array, x: Array, out: Array) -> None:
        for first in range(0, conv.batch, size):
            plan.run(grad, x, first, out[first : first + size])

    return Prepared(run, plan.nbytes)


def prepare_norms(
    conv: Convolution, algorithm: str, grad: Array, x: Array, dtype: np.dtype[Any]
) -> Prepared:
    """`run(grad, x, norms)`, for gradients of type `dtype`."""
    planner.check_name(algorithm)
    if is_empty(conv):
        return Prepared(lambda grad, x, out: out.fill(0), 0)
    real = arithmetic_type(dtype)
    wide = dtype if dtype.kind == "c" else real
    shape = (_held(conv, wide), *conv.weight_shape)
    size, plan = _prepare_batches(conv, algorithm, grad, x, empty(shape, wide), shape[0])

    def run(grad: Array, x: Array, norms: Array) -> None:
        held = empty((size, *conv.weight_shape), wide)
        for first in range(0, conv.batch, size):
            some = held[: conv.batch - first]
            plan.run(grad, x, first, some)
            rows = some.reshape(len(some), -1).view(real)
            with np.errstate(all="ignore"):
                norms[first : first + size] = row_norms(rows)

    return Prepared(run, plan.nbytes)
