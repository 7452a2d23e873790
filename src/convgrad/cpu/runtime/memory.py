"""Memory for results and scratch.

Fresh pages cost more than a light layer's arithmetic, because the system has to zero them. So
large blocks are kept for reuse when their last user lets go of them, up to a fixed total.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from convgrad.geometry import Array

LINE = 64
IDLE_LIMIT_BYTES = 128 << 20
_SLOT_BYTES = 2 << 20
_KEPT_BYTES = 16 << 20
SMALL_BYTES = 64 << 10
_IDLE_SCRATCH, _SCRATCH_BYTES, _THREAD_BYTES = 4, 16 << 20, 2 << 20


class Block:
    """Bytes that start on a cache line."""

    def __init__(self, size: int, allocate: Callable[..., Array] = np.zeros) -> None:
        """Zeros suit scratch: kernels multiply spare lanes too, and denormals there are slow."""
        self.size = size
        try:
            self._array = allocate(size + LINE, np.uint8)
        except MemoryError:  # under a cap, what is kept for reuse may be all that is in the way
            release()
            self._array = allocate(size + LINE, np.uint8)
        start = self._array.ctypes.data
        self.address: int = start + -start % LINE
        self.bytes = self._array[-start % LINE :][:size]


# Idle blocks, newest first. Python drops a Ctrl-C that lands in a finaliser's bytecode, so the
# deque itself keeps the bound: a block takes slots for its size, and falls off with the last of
# them. Its address fills the others. Each operation is atomic, so there is no lock.
_shelf: deque[Block | int] = deque(maxlen=IDLE_LIMIT_BYTES // _SLOT_BYTES)


def _roomy(size: int) -> int:
    """Up to an eighth more, so that the block can serve the sizes near this one too."""
    unit = 1 << max(size.bit_length() - 4, 0)
    return -(-size // unit) * unit


def _fillers(block: Block) -> list[int]:
    return [block.address] * ((block.size - 1) // _SLOT_BYTES)


def _shelver(block: Block) -> Callable[[], object]:
    """A call that holds the block, and shelves it without running any bytecode."""
    if block.size > IDLE_LIMIT_BYTES:
        return partial(bool, block)
    return partial(_shelf.extendleft, [block, *_fillers(block)])


def _claim(block: Block) -> bool:
    try:
        _shelf.remove(block)
        for filler in _fillers(block):
            _shelf.remove(filler)
    except ValueError:  # another thread took it or pushed it off
        return False
    return True


def _reuse(size: int) -> Block | None:
    """The idle block that fits best, and the newest of those."""
    idle, best = [slot for slot in reversed(_shelf.copy()) if type(slot) is Block], None
    for block in idle:
        if size <= block.size <= (best.size if best else size * 3 // 2):
            best = block
    if best and _claim(best):
        return best
    # Make room for a new one, so that keeping blocks hardly raises the peak.
    excess = min(size // 2, sum(block.size for block in idle) - _KEPT_BYTES)
    for block in idle:
        if excess > 0 and _claim(block):
            excess -= block.size
    return None


class _Lease:
    """The base of a result and of all its views. When they are gone, the block is free."""

    __slots__ = ("__array_interface__", "__del__")  # each lease has its own, built-in finaliser

    def __init__(self, size: int) -> None:
        block = _reuse(size) or Block(_roomy(size), np.empty)
        self.__del__ = _shelver(block)
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (block.address, False),
            "version": 3,
        }


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised C-contiguous result."""
    size = prod(shape) * dtype.itemsize
    if size <= SMALL_BYTES:
        return np.empty(shape, dtype)
    try:
        lease = _Lease(size)
    except (MemoryError, ValueError):
        raise MemoryError(
            f"cannot allocate {size:,} bytes for a {dtype} result of shape {shape}"
        ) from None
    return np.asarray(lease).view(dtype).reshape(shape)


_scratch: list[Block] = []


def take_scratch(size: int) -> Block:
    """A block for one call's use, to be handed back to `give_scratch`."""
    try:
        if (block := _scratch.pop()).size >= size:
            return block
        del block
    except IndexError:
        pass
    return Block(_roomy(size))


def give_scratch(block: Block, threads: int = 1) -> None:
    """One large block is kept, and small ones for a few more callers."""
    most = _SCRATCH_BYTES if _scratch else 3 * _SCRATCH_BYTES + threads * _THREAD_BYTES
    if block.size <= most and len(_scratch) < _IDLE_SCRATCH:
        _scratch.append(block)


releasers: list[Callable[[], None]] = [_shelf.clear, _scratch.clear]


def release() -> None:
    """Let go of all idle memory."""
    for releaser in releasers:
        releaser()
