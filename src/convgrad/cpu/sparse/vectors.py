"""Vector loops over plain memory, for the sparse kernels to emit."""

from __future__ import annotations

from collections.abc import Iterator

from convgrad.jit.control import loop
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.values import I64, Pointer, Type, Value, shuffle

_UNROLLED_VECTORS = 16
_PREFETCH_BYTES = 128


def pieces(width: int, real: Type) -> Iterator[tuple[Value, Type]]:
    """The first lane and the type of each vector in a run of `width` numbers."""
    wide = vector(real)
    whole = width - width % wide.lanes
    if whole > _UNROLLED_VECTORS * wide.lanes:
        for lane in loop(whole, step=wide.lanes):
            yield lane, wide
    else:
        yield from ((I64(lane), wide) for lane in range(0, whole, wide.lanes))
    for bit in reversed(range(wide.lanes.bit_length() - 1)):
        if width & (1 << bit):
            yield I64(whole), real.times(1 << bit)
            whole += 1 << bit


def _run(size: Value, real: Type) -> Iterator[tuple[Value, Type]]:
    """The offset and the type of each vector in `size` bytes."""
    wide = vector(real)
    whole = size - size % wide.size
    for offset in loop(whole, step=wide.size):
        yield offset, wide
    for offset in loop(size, whole, real.size):
        yield offset, real


def clear(start: Pointer, size: Value, real: Type) -> None:
    for offset, kind in _run(size, real):
        (start + offset).store(kind(0))


def add(totals: Pointer, terms: Pointer, size: Value, real: Type) -> None:
    for offset, kind in _run(size, real):
        (totals + offset).store((totals + offset).load(kind) + (terms + offset).load(kind))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, transposed by swapping ever larger corners."""
    lanes, size = len(rows), 1
    while size < lanes:
        low = [n + (lanes - size if n & size else 0) for n in range(lanes)]
        high = [n + (lanes if n & size else size) for n in range(lanes)]
        rows = [
            shuffle(rows[n & ~size], rows[n | size], high if n & size else low)
            for n in range(lanes)
        ]
        size *= 2
    return rows


def exchange(
    planes: Pointer,
    step: Value,
    tile: Pointer,
    cells: Value,
    real: Type,
    channels: int,
    inward: bool,
) -> None:
    """Copy channels that lie `step` bytes apart into a channels-last tile, or back out."""
    wide = vector(real)
    lanes, pitch = wide.lanes, channels * real.size
    squares, whole = channels - channels % lanes, cells - cells % lanes

    def ends(channel: Value, cell: Value) -> tuple[Pointer, Pointer]:
        return planes + (channel * step + cell * real.size), tile + (
            cell * pitch + channel * real.size
        )

    def singly(channel: Value, start: Value | int) -> None:
        for cell in loop(cells, start):
            source, target = ends(channel, cell)[:: 1 if inward else -1]
            target.store(source.load(real))

    for channel in loop(squares, step=lanes):
        for cell in loop(whole, step=lanes):
            outer, inner = ends(channel, cell)
            sides = (
                [outer + n * step for n in range(lanes)],
                [inner + n * pitch for n in range(lanes)],
            )
            for plane in sides[0]:
                prefetch(plane + _PREFETCH_BYTES)
            sources, targets = sides if inward else sides[::-1]
            for target, line in zip(
                targets, _transposed([s.load(wide) for s in sources]), strict=True
            ):
                target.store(line)
    for channel in loop(squares):
        singly(channel, whole)
    for channel in loop(channels, squares):
        singly(channel, 0)
