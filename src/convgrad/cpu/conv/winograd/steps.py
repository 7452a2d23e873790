"""The step that applies a transform to tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.kernels.transform import TRANSFORM, Matrix, transform
from convgrad.cpu.runtime.program import Program, Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size
from convgrad.geometry import Array, Epilogue
from convgrad.jit.values import Type


class End(NamedTuple):
    """One side of a transform: where tiles start, and the strides within one."""

    ref: Ref
    strides: Sequence[Size]


def records(*columns: Array | int) -> Array:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def transform_step(
    program: Program,
    scalar: Type,
    matrices: Sequence[Matrix],
    ends: Sequence[End],
    tiles: Table,
    vectors: Table,
    final: Epilogue | None = None,
    **fields: Any,
) -> Step:
    """From the first end to the second, for the tables that `TRANSFORM` describes."""
    (source, out), unused = ends, [0] * (4 - len(matrices))
    words = TRANSFORM.pack(
        source=source.ref.words,
        out=out.ref.words,
        source_strides=[*source.strides, *unused],
        out_strides=[*out.strides, *unused],
        tiles=tiles.address,
        tile_count=tiles.length,
        vectors=vectors.address,
        vector_count=vectors.length,
        **fields,
    )
    return program.step(transform, words, scalar=scalar, matrices=tuple(matrices), final=final)
