"""What the planner would do with a convolution, found without compiling anything."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu import folding, planner
from convgrad.cpu.calls import arithmetic_type, is_empty
from convgrad.cpu.passes import Frame
from convgrad.cpu.planner import Choice
from convgrad.cpu.problem import Array, Operands
from convgrad.geometry import Convolution
from convgrad.jit import get_num_threads


class Report(NamedTuple):
    algorithm: str
    scratch_bytes: int
    declined: dict[str, str]


def _outline(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A C-contiguous array's shape and strides, with no memory behind them."""
    strides = [prod(shape[a + 1 :]) * dtype.itemsize for a in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(0, dtype), shape, strides, writeable=False)


def explain(conv: Convolution, dtype: np.dtype[Any], algorithm: str) -> list[Report]:
    """The forward pass, the input gradient and the weight gradient."""
    planner.check_name(algorithm)
    if is_empty(conv):
        return [Report("direct" if algorithm == "auto" else algorithm, 0, {})] * 3
    frame = Frame(conv, arithmetic_type(dtype), algorithm)
    x, y = (frame.data(_outline(s, dtype).real) for s in (conv.input_shape, conv.output_shape))
    weight = frame.weight(_outline(conv.weight_shape, frame.dtype))
    # Other types go through real copies of the weight or its gradient.
    copies = 0 if dtype == frame.dtype else 3 * prod(weight.shape) * frame.dtype.itemsize

    def report(choice: Choice, straight: bool, extra: int = 0) -> Report:
        source, target, taps = (x, y, weight) if straight else (y, x, weight.transposed())
        runner = choice.offer.build(Operands(source, taps, None, target, target, taps), True)
        scratch = runner.shared_bytes + get_num_threads() * runner.thread_bytes + copies + extra
        name = choice.algorithm.name if algorithm == "auto" else algorithm
        return Report(name, scratch, dict(choice.declined))

    for_weight = frame.grad_weight()
    return [
        report(frame.forward(), True),
        report(frame.grad_input(), False, folding.BLOCK_BYTES if frame.folded_axes else 0),
        report(for_weight, for_weight.work.problem == frame.problem),
    ]
