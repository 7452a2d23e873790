"""Building a Dask graph from tasks that read regions of arrays and add to regions of a result.

Regions need not line up with chunks. Reading gathers a region from the chunks that hold it, and
writing is the adjoint: it adds each piece of a task's block to the chunk that owns those cells.
"""

import math
from bisect import bisect_right
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, product
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from convgrad.dask import blocks
from convgrad.dask.axes import Cuts, Run, Span, ranges
from convgrad.dask.blocks import Box, Move
from convgrad.geometry import Axes, as_array

Lazy: TypeAlias = Any  # a dask.array.Array
Key: TypeAlias = tuple[Any, ...]
Region: TypeAlias = Sequence[Span]
Chunks: TypeAlias = tuple[tuple[int, ...], ...]

# How many whole blocks one task adds up. All of them are in its worker's memory at once.
_FAN_IN = 4


def as_lazy(name: str, value: object, operands: Sequence[object] = ()) -> Lazy:
    """Return a Dask array with known chunks of NumPy arrays. Other arrays become one chunk."""
    if not isinstance(value, da.Array):
        return da.from_array(as_array(name, value), chunks=-1)
    if any(map(math.isnan, value.shape)):
        raise ValueError(
            f"{name} has unknown chunk sizes (its shape is {value.shape}), so its halos cannot be "
            f"found; call {name}.compute_chunk_sizes() first"
        )
    kind = type(da.utils.meta_from_array(value))
    if not issubclass(kind, np.ndarray) or issubclass(kind, np.ma.MaskedArray):
        raise TypeError(
            f"the chunks of {name} must be plain NumPy arrays, not {kind.__name__}; "
            f"convert them with {name}.map_blocks"
        )
    return value


def cuts_of(array: Lazy, axes: Axes) -> list[Cuts]:
    """Return the positions between the chunks of `array.transpose(axes)`."""
    return [list(accumulate(array.chunks[axis][:-1])) for axis in axes]


def region_of(axes: Axes, *spans: Span | range) -> Region:
    """Put spans that are in the order of `array.transpose(axes)` into the array's own."""
    ordered = (spans[axes.index(axis)] for axis in range(len(axes)))
    return [(span,) if isinstance(span, range) else span for span in ordered]


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(sum(map(len, span)) for span in region)


def chunks_of(shape: Sequence[int], axes: Axes, cuts: Sequence[Iterable[int]]) -> Chunks:
    """Return the chunks of an array whose `transpose(axes)` has `cuts`."""
    return tuple(
        tuple(map(len, ranges(cuts[axes.index(axis)], size))) for axis, size in enumerate(shape)
    )


class _Grid:
    """The chunks of an array, which find a region's pieces without visiting the others."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._edges = [[0, *accumulate(sizes)] for sizes in chunks]

    def shape(self, index: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes[i] for sizes, i in zip(self._chunks, index, strict=True))

    def pieces(self, region: Region) -> Iterator[tuple[Any, ...]]:
        """Yield each chunk that a region meets, and the shared cells as each of the two counts."""
        for meeting in product(*map(_along, self._edges, region)):
            yield tuple(zip(*meeting, strict=True))


def _along(edges: list[int], span: Span) -> Iterator[tuple[int, Run, range]]:
    """`_Grid.pieces` for one axis."""
    done = 0
    for run in span:
        for chunk, cells in _split(edges, run):
            yield chunk, cells, range(done, done + len(cells))
            done += len(cells)


def _split(edges: list[int], run: Run) -> Iterator[tuple[int, Run]]:
    """Yield each chunk that a run passes through, and the run's cells counted within it."""
    if isinstance(run, tuple):
        for chunk, cells in groupby(run, lambda cell: bisect_right(edges, cell) - 1):
            yield chunk, tuple(cell - edges[chunk] for cell in cells)
        return
    start = run.start
    while start < run.stop:
        chunk = bisect_right(edges, start) - 1
        stop = min(run.stop, edges[chunk + 1])
        yield chunk, range(start - edges[chunk], stop - edges[chunk])
        start = stop


class Graph:
    """The tasks of one call. `settings` holds all that they depend on besides the operands."""

    def __init__(self, label: str, operands: Sequence[Lazy], *settings: object) -> None:
        self._label = label
        self._token = tokenize(label, [operand.name for operand in operands], repr(settings))
        self._operands = {operand.name: operand for operand in operands}
        self._grids = {operand.name: _Grid(operand.chunks) for operand in operands}
        # Query planning may rewrite an array, so its chunks' keys need not carry its own name.
        self._names = {each.name: next(flatten(each.__dask_keys__()))[0] for each in operands}
        self._tasks: dict[Key, Any] = {}
        self._halos: dict[tuple[Key, Box], Key] = {}

    def call(self, function: Callable[..., Any], *reads: tuple[Lazy, Region]) -> Key:
        """Add a task that runs `function` on a region of each array, and return its key."""
        arguments = [self._read(array, region) for array, region in reads]
        return self.task("kernel", partial(blocks.run, function), *arguments)

    def task(self, role: str, function: Callable[..., Any], *arguments: Key) -> Key:
        key = f"{self._label}-{role}-{self._token}", len(self._tasks)
        self._tasks[key] = (function, *arguments)
        return key

    def result(
        self,
        writes: Iterable[tuple[Key, Region]],
        chunks: Chunks,
        dtype: np.dtype[Any],
        role: str = "result",
    ) -> Lazy:
        """Return the sum of tasks' blocks, each in its region. Cells in no region are zero."""
        grid = _Grid(chunks)
        whole: dict[tuple[int, ...], list[Key]] = defaultdict(list)
        parts: dict[tuple[int, ...], list[tuple[Key, Move]]] = defaultdict(list)
        for key, region in writes:
            shape = shape_of(region)
            for index, in_chunk, in_region in grid.pieces(region):
                if grid.shape(index) == shape and in_chunk == _everything(shape):
                    whole[index].append(key)
                else:
                    parts[index].append(self._move(key, shape, in_region, in_chunk))

        name = f"{self._label}-{role}-{self._token}"
        for index in np.ndindex(*map(len, chunks)):
            total = self._sum(whole[index], parts[index], grid.shape(index), dtype)
            self._tasks[name, *index] = total
        return _as_array(name, dict(self._tasks), [*self._operands.values()], chunks, dtype)

    def _read(self, array: Lazy, region: Region) -> Key:
        """Return a nested task, so that the joined copy never outlives the call that needs it."""
        grid, name = self._grids[array.name], self._names[array.name]
        pieces = [
            self._move((name, *index), grid.shape(index), in_chunk, in_region)
            for index, in_chunk, in_region in grid.pieces(region)
        ]
        return _combine(blocks.join, shape_of(region), array.dtype, pieces)

    def _move(self, key: Key, shape: Sequence[int], source: Box, target: Box) -> tuple[Key, Move]:
        """Give a small piece a task of its own, so that it travels without its block."""
        if 2 * math.prod(map(len, source)) > math.prod(shape):
            return key, (source, target)
        if (key, source) not in self._halos:
            self._halos[key, source] = self.task("halo", partial(blocks.halo, source), key)
        return self._halos[key, source], (None, target)

    def _sum(
        self,
        whole: list[Key],
        parts: list[tuple[Key, Move]],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Key:
        """Add up one chunk in a tree that the graph fixes, so that scheduling changes no bit."""
        move = None, _everything(shape)
        while len(whole) > 1:
            branches = (whole[start : start + _FAN_IN] for start in range(0, len(whole), _FAN_IN))
            whole = [
                self.task("sum", *_combine(blocks.add, shape, dtype, [(k, move) for k in keys]))
                for keys in branches
            ]
        if whole and not parts:
            return whole[0]
        return _combine(blocks.add, shape, dtype, [*((key, move) for key in whole), *parts])


class _Tasks(UserDict[Key, Any]):
    """A graph with a name, which spares Dask from hashing every task and the data in it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __dask_tokenize__(self) -> str:
        return self._name


def _as_array(
    name: str, tasks: dict[Key, Any], operands: list[Lazy], chunks: Chunks, dtype: np.dtype[Any]
) -> Lazy:
    """Return the array whose chunks are the tasks `(name, *index)`."""
    if not hasattr(operands[0], "expr"):
        graph = HighLevelGraph.from_collections(name, tasks, operands)
        return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
    # Under query planning, the one public way from a graph to an array is that of `persist`:
    # take an array of the right form, and rebuild it with other tasks under its keys.
    form = da.empty(tuple(map(sum, chunks)), dtype=dtype, chunks=chunks, name=f"{name}-form")
    named = _Tasks(name)
    for operand in operands:
        named.data.update(operand.__dask_graph__())
    named.data.update(tasks)
    named.data.update({key: (name, *key[1:]) for key in flatten(form.__dask_keys__())})
    rebuild, arguments = form.__dask_postpersist__()
    return rebuild(named, *arguments)


def _everything(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def _combine(
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    pieces: Sequence[tuple[Key, Move]],
) -> tuple[Any, ...]:
    moves = [move for _, move in pieces]
    return (partial(function, shape, dtype, moves), *(key for key, _ in pieces))
