"""Script steps that pack weights and an epilogue's rows into panels, and unpack a gradient."""

from typing import Any

import numpy as np

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.panels import ABSENT, PANELS, pack, unpack
from convgrad.cpu.parts.problem import Operand, Partials, scalar_of
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Program, Ref, Step
from convgrad.cpu.runtime.sizes import Size, round_up
from convgrad.geometry import Array
from convgrad.jit.values import Type

_EXACT = Format("f", 8)
_RUN_BYTES = 4 * LINE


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


def _run_by_run(rows: Array) -> Array:
    """An order of the rows that finishes a few cache lines of the weight once they are begun.

    Then they are read as vectors, and taps a power of two apart cannot push each other out.
    """
    _, first, run = np.unique(rows // _RUN_BYTES, return_index=True, return_inverse=True)
    return np.lexsort((rows, first[run]))


def row_fields(program: Program, rows: Array, for_packing: bool) -> dict[str, Any]:
    """The fields of a step that tell where each row of the panels lies in the weight."""
    rows, fields = rows.ravel(), {}
    if for_packing:
        places = _run_by_run(rows)
        rows, fields = rows[places], {"places": program.constant(places).address}
    return fields | {"rows": program.constant(rows).address, "row_count": len(rows)}


def pack_step(
    program: Program,
    unit: Type,
    weight: Operand,
    panels: Ref,
    rounded: Format | None = None,
    *,
    places: Size,
    **fields: Any,
) -> Step:
    words = PANELS.pack(weight=weight.ref.words, panels=panels.words, places=places, **fields)
    # Wider formats would only repeat the kernel.
    rounded = rounded if rounded and rounded.size == 2 else _EXACT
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
