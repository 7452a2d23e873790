"""Script steps that pack weights and an epilogue's rows into panels, and unpack a gradient."""

from typing import Any

import numpy as np

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.panels import ABSENT, PANELS, pack, unpack
from convgrad.cpu.parts.problem import Operand, Partials, scalar_of
from convgrad.cpu.runtime.program import Program, Ref, Step
from convgrad.cpu.runtime.sizes import round_up
from convgrad.geometry import Array
from convgrad.jit.values import Type

_EXACT = Format("f", 8)


def outer_sum(*offsets: Array) -> Array:
    """Every sum of one entry from each array, in row-major order."""
    total = offsets[0]
    for offset in offsets[1:]:
        total = np.add.outer(total, offset).ravel()
    return total


def padded(table: Array, axis: int, unit: int, for_packing: bool) -> Array:
    """A column table rounded up to whole panels.

    Packing repeats the last real column, so that the spare results are harmless numbers.
    """
    size = table.shape[axis]
    result = table.take(np.arange(round_up(size, unit)), axis, mode="clip")
    if not for_packing:
        np.moveaxis(result, axis, 0)[size:] = ABSENT
    return result


def pack_step(
    program: Program,
    unit: Type,
    weight: Operand,
    panels: Ref,
    rounded: Format | None = None,
    **fields: Any,
) -> Step:
    words = PANELS.pack(weight=weight.ref.words, panels=panels.words, **fields)
    rounded = (
        rounded if rounded and rounded.size == 2 else _EXACT
    )  # wider ones would only repeat the kernel
    return program.step(pack, words, unit=unit, read=weight.format, rounded=rounded)


def unpack_step(
    program: Program,
    partials: Partials,
    panels: Ref,
    sum_lanes: bool = False,
    **fields: Any,
) -> Step:
    dtype = partials.weight.dtype
    unit = scalar_of(dtype).times(program.machine.lanes(dtype))
    words = PANELS.pack(
        weight=partials.weight.ref.words, panels=panels.words, check=int(partials.checked), **fields
    )
    return program.step(unpack, words, unit=unit, sum_lanes=sum_lanes)
