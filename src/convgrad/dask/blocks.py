"""What tasks do with NumPy blocks: cut them, join them, add them and run a kernel on them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convgrad.dask.axes import Run
from convgrad.geometry import Array, Op
from convgrad.geometry.dtypes import row_norms
from convgrad.jit.threads import borrowing
from convgrad.ops import dense

# One run for each axis of a block.
Box: TypeAlias = tuple[Run, ...]
# The cells to take from a block, and where they go. None takes a block that is already cut.
Move: TypeAlias = tuple[Box | None, Box]


def run(function: Callable[..., Any], *blocks: Array) -> Any:
    """Call `function` on one thread, since Dask already runs a task for each core."""
    with borrowing(1):
        return function(*blocks)


def summing_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type of partial results: as in the kernels, half precision sums in float32."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def widened(op: Op, dtype: np.dtype[Any], *blocks: Array) -> Any:
    """Run an op whose result would be of `dtype`, so that it is of the summing type."""
    if (wide := summing_type(dtype)) != dtype:
        blocks = tuple(block.astype(wide) for block in blocks)
    return exact(op, *blocks)


def exact(op: Op, *blocks: Array) -> Any:
    """Run an op on its first operands, with None for the rest."""
    return dense.run(op, *blocks, *[None] * (len(op.kind.operands) - len(blocks)))


def take(box: Box | None, block: Array) -> Array:
    """Return the cells in `box`, as a view where that is possible."""
    if box is None:
        return block
    block = block[_slices(box)]
    for axis, cells in enumerate(box):
        if isinstance(cells, tuple):
            block = block.take(cells, axis)
    return block


def halo(box: Box, block: Array) -> Array:
    """Return the cells in `box`, copied so that they do not keep the whole block in memory."""
    piece = take(box, block)
    # Dask copies such small slices of what it computes, so this base was in memory to begin with.
    resident = isinstance(block.base, np.ndarray) and block.base.nbytes >= 2 * block.nbytes
    return piece if resident else piece.copy()


def join(
    shape: tuple[int, ...], dtype: np.dtype[Any], moves: Sequence[Move], *blocks: Array
) -> Array:
    """Return the array that pieces of `blocks` fill exactly."""
    pieces = [take(source, block) for (source, _), block in zip(moves, blocks, strict=True)]
    if len(pieces) == 1:
        return pieces[0]
    targets = [_slices(target) for _, target in moves]
    if pieces and _in_place(pieces, targets):
        return as_strided(pieces[0], shape, pieces[0].strides, writeable=False)
    joined = np.empty(shape, dtype)
    for target, piece in zip(targets, pieces, strict=True):
        joined[target] = piece
    return joined


def _in_place(pieces: Sequence[Array], targets: Sequence[tuple[slice, ...]]) -> bool:
    """Tell whether the pieces already lie side by side in one array, as `from_array`'s do."""
    first = pieces[0]

    def origin(piece: Array, target: tuple[slice, ...]) -> int:
        offset = sum(cells.start * step for cells, step in zip(target, piece.strides, strict=True))
        return int(piece.ctypes.data - offset)

    return first.base is not None and all(
        piece.base is first.base
        and (piece.dtype, piece.strides) == (first.dtype, first.strides)
        and origin(piece, target) == first.ctypes.data
        for piece, target in zip(pieces, targets, strict=True)
    )


def add(
    shape: tuple[int, ...], dtype: np.dtype[Any], moves: Sequence[Move], *blocks: Array
) -> Array:
    """Return the sum of pieces of `blocks`, taken in the order given."""
    total = np.zeros(shape, dtype)
    # The kernels pass on infinities and NaN without a warning.
    with np.errstate(invalid="ignore", over="ignore"):
        for (source, target), block in zip(moves, blocks, strict=True):
            if all(isinstance(cells, range) for cells in target):
                total[_slices(target)] += take(source, block)
            else:  # Padding repeats cells, and `+=` would count each only once.
                np.add.at(total, np.ix_(*target), take(source, block))
    return total


def norms(*blocks: Array) -> Array:
    """Return the norm of each row, which runs through all the blocks."""
    return row_norms(np.hstack([abs(block).reshape(len(block), -1) for block in blocks]))


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(
        slice(cells.start, cells.stop) if isinstance(cells, range) else slice(None) for cells in box
    )
