"""What a convolution would run, found without compiling anything."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.conv import calls
from convgrad.cpu.runtime.plan import outline
from convgrad.cpu.runtime.sizes import shown
from convgrad.geometry import Array, Convolution, Kind, Op


class Report(NamedTuple):
    algorithm: str
    scratch_bytes: int
    declined: dict[str, str]
    program: str = ""
    cycles: float = 0
    """The estimate, for one core."""


def contiguous(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array's shape and strides, with no memory behind them."""
    strides = [prod(shape[a + 1 :]) * dtype.itemsize for a in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(0, dtype), shape, strides, writeable=False)


def report(op: Op, dtype: np.dtype[Any]) -> Report:
    """For contiguous arrays of one type, and no bias."""
    shapes = [None if role == "bias" else op.shape_of(role) for role in op.kind.roles]
    arrays = [shape and contiguous(shape, dtype) for shape in (*shapes, *op.shapes)]
    program, choices = outline(calls.write, *calls.describe(op, arrays))  # type: ignore[arg-type]
    names = " and ".join(dict.fromkeys(choice.algorithm.name for choice in choices)) or "direct"
    ways = [f"{choice.algorithm.name}: {choice.offer.name}" for choice in choices]
    return Report(
        names if op.algorithm == "auto" else op.algorithm,
        shown(program.scratch_bytes) if choices else 0,
        choices[-1].declined if choices else {},
        "\n".join([*ways, str(program)]).strip(),
        shown(program.cycles),
    )


def explain(conv: Convolution, dtype: np.dtype[Any], algorithm: str) -> list[Report]:
    """The forward pass, the input gradient, the weight gradient, and both gradients in one call."""
    ops = [Op(kind, conv, algorithm) for kind in (Kind.CONV, Kind.GRAD_INPUT, Kind.GRAD_WEIGHT)]
    ops.append(Op(Kind.GRADIENTS, conv, algorithm, frozenset(("input", "weight"))))
    return [report(op, dtype) for op in ops]
