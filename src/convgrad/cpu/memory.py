"""Memory for results and scratch.

Fresh pages cost more than a light layer's arithmetic, because the system has to zero them. So
large blocks are kept for reuse when their last user lets go of them, up to a fixed total.
"""

from __future__ import annotations

import os
import threading
from math import prod
from typing import Any

import numpy as np

from convgrad.cpu.problem import Array

LINE = 64
IDLE_LIMIT_BYTES = 128 << 20
_KEPT_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10
_IDLE_SCRATCH, _SCRATCH_LIMIT_BYTES = 4, 16 << 20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def skewed(size: int) -> int:
    """An odd number of cache lines, so that rows this far apart spread over the cache's sets."""
    return round_up(size, LINE) | LINE


class Block:
    """Bytes that start on a cache line."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Kernels multiply spare lanes too, and stray bytes there could be slow denormals.
        try:
            self._array = np.zeros(size + LINE, np.uint8)
        except MemoryError:  # under a cap, what is kept for reuse may be all that is in the way
            release()
            self._array = np.zeros(size + LINE, np.uint8)
        start = self._array.ctypes.data
        self.address: int = start + -start % LINE


class _Shelf:
    """Idle blocks, oldest first. It never waits: a finaliser may call it at any moment."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> Block:
        if self._lock.acquire(blocking=False):
            try:
                fitting = [b for b in reversed(self._blocks) if size <= b.size <= size * 3 // 2]
                if fitting:
                    block = min(fitting, key=lambda block: block.size)
                    self._blocks.remove(block)
                    return block
                # Make room first, so that keeping blocks hardly raises the peak.
                idle = sum(block.size for block in self._blocks)
                self._drop_down_to(max(idle - size // 2, _KEPT_BYTES))
            finally:
                self._lock.release()
        return Block(size)

    def give(self, block: Block, limit: int = IDLE_LIMIT_BYTES) -> None:
        if block.size <= limit and self._lock.acquire(blocking=False):
            try:
                self._blocks.append(block)
                self._drop_down_to(limit)
            finally:
                self._lock.release()

    def clear(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._blocks.clear()
            finally:
                self._lock.release()

    def _drop_down_to(self, limit: int) -> None:
        total = sum(block.size for block in self._blocks)
        while self._blocks and (total > limit or len(self._blocks) > 64):
            total -= self._blocks.pop(0).size


_shelf = _Shelf()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shelf.__init__)  # type: ignore[misc]


class _Lease:
    """The base of a result and of all its views. When they are gone, the block is free."""

    _block: Block | None = None

    def __init__(self, size: int) -> None:
        self._shelf = _shelf  # the module's names may be gone before the last result is
        self._block = _shelf.take(size)
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._block.address, False),
            "version": 3,
        }

    def __del__(self) -> None:
        if self._block is not None:
            self._shelf.give(self._block)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised C-contiguous result."""
    size = prod(shape) * dtype.itemsize
    if size <= _SMALL_BYTES:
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
    if size > _SCRATCH_LIMIT_BYTES:
        return _shelf.take(size)
    try:
        block = _scratch.pop()
    except IndexError:
        return Block(size)
    if block.size >= size:
        return block
    del block
    return Block(size)


def give_scratch(block: Block) -> None:
    if block.size <= _SCRATCH_LIMIT_BYTES and len(_scratch) < _IDLE_SCRATCH:
        _scratch.append(block)
    else:
        _shelf.give(block)


def release() -> None:
    """Let go of every idle block."""
    _shelf.clear()
    _scratch.clear()
