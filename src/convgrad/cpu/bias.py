"""The bias gradient: a sum over everything but the channels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from convgrad.cpu.calls import prepare_grad_weight
from convgrad.cpu.passes import Prepared
from convgrad.cpu.problem import Array
from convgrad.geometry import Axes, describe


def prepare_grad_bias(grad: Array, axes: Axes, out: Array) -> Prepared:
    """`run(grad, out)`. It is the weight gradient of a pointwise convolution of ones."""
    channels = grad.shape[axes[1]]
    if not grad.size:
        return Prepared(lambda grad, out: out.fill(0), 0)
    batch, _, *space = (grad.shape[a] for a in axes)
    conv = describe((batch, 1, *space), (channels, 1) + (1,) * len(space))
    conv = replace(conv, data_axes=tuple(axes))
    real: np.dtype[Any] = np.empty(0, out.dtype).real.dtype
    ones = np.broadcast_to(np.ones((), real), conv.input_shape)
    shape = conv.weight_shape
    plan = prepare_grad_weight(conv, "direct", grad, ones, out.reshape(shape))
    return Prepared(lambda grad, out: plan.run(grad, ones, out.reshape(shape)), plan.nbytes)
