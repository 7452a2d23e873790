"""Vector loops over plain memory, for the sparse kernels to emit."""

from collections.abc import Iterator

from convgrad.jit.control import loop
from convgrad.jit.machine import prefetch, vector
from convgrad.jit.values import I64, Pointer, Type, Value, transpose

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
        outer = planes + (channel * step + cell * real.size)
        return outer, tile + (cell * pitch + channel * real.size)

    def singly(channel: Value, start: Value | int) -> None:
        for cell in loop(cells, start):
            source, target = ends(channel, cell)[:: 1 if inward else -1]
            target.store(source.load(real))

    for channel in loop(squares, step=lanes):
        for cell in loop(whole, step=lanes):
            first, corner = ends(channel, cell)
            outer = [first + n * step for n in range(lanes)]
            inner = [corner + n * pitch for n in range(lanes)]
            for plane in outer:
                prefetch(plane + _PREFETCH_BYTES)
            sources, targets = (outer, inner) if inward else (inner, outer)
            lines = transpose([source.load(wide) for source in sources])
            for target, line in zip(targets, lines, strict=True):
                target.store(line)
    for channel in loop(squares):
        singly(channel, whole)
    for channel in loop(channels, squares):
        singly(channel, 0)
