"""Memory for a training step, which frees nearly all that it has and then asks for it again.

Zeroing fresh pages would take a tenth of a light network's step. Here the pages stay, and free
neighbours join, so that gradients can take the place of activations of other sizes. So the heap
is as large as the step's peak. What lies unused for a while goes back to the system.
"""

import mmap
import os
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from functools import partial

import numpy as np

from convgrad.cpu.runtime.memory import SMALL_BYTES, releasers
from convgrad.geometry import Array

PATIENCE_SECONDS = 30.0  # beyond most pauses: a virtual machine takes 0.5 s to get a GiB back
_PAGE = max(16 << 10, mmap.PAGESIZE)
_FIRST_PAGES = (256 << 20) // _PAGE
HUGE_BYTES = 32 << 20
"""From this size on, malloc maps fresh pages for every request."""
_BYTE = np.dtype(np.uint8)


class Life(Enum):
    """How long memory is wanted."""

    SAVED = auto()  # from the forward pass to the backward pass
    BRIEF = auto()
    LASTING = auto()  # beyond the step, as a weight's gradient is


class _Segment:
    """`taken` has a byte for each page. So a search is one `find`, and freeing is one step."""

    def __init__(self, pages: int) -> None:
        self._map = mmap.mmap(-1, pages * _PAGE, access=mmap.ACCESS_COPY)  # a fork's is its own
        self.address: int = np.frombuffer(self._map, _BYTE).ctypes.data
        self.taken = bytearray(pages)
        self.saved_pages = self.needed_pages = 0
        """How far saved values have reached, and lately anything that could not go elsewhere."""
        self._advise("MADV_HUGEPAGE", 0, pages)

    def _advise(self, name: str, first: int, stop: int) -> None:
        with suppress(AttributeError, OSError):  # not every system takes advice
            self._map.madvise(getattr(mmap, name), first * _PAGE, (stop - first) * _PAGE)

    def give_back(self, stop: int) -> None:
        """The free pages from this one on."""
        self.saved_pages, self.needed_pages = min(self.saved_pages, stop), 0
        while (first := self.taken.find(0, stop)) >= 0:
            stop = max(self.taken.find(1, first), 0) or len(self.taken)
            self._advise("MADV_DONTNEED", first, stop)


class _Lease:
    """The base of an array. Its finaliser is built in, since Python drops a Ctrl-C in any other."""

    __slots__ = ("__array_interface__", "__del__", "_segment")

    def __init__(self, segment: _Segment, first: int, pages: int, size: int) -> None:
        data, own = (segment.address + first * _PAGE, False), slice(first, first + pages)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}
        self._segment = segment
        free = partial(segment.taken.__setitem__, own, bytes(pages))
        segment.taken[own], self.__del__ = b"\1" * pages, free  # No signal lands between the two.


class Heap:
    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._lock, self._is_watched = threading.Lock(), False

    def _lowest(self, pages: int) -> tuple[_Segment, int]:
        gap = bytes(pages)
        for segment in self._segments:
            free = max(segment.taken.find(0), 0)  # one byte is found much sooner than a run
            if (first := segment.taken.find(gap, free)) >= 0:
                return segment, first
        so_far = sum(len(each.taken) for each in self._segments)
        self._segments.append(segment := _Segment(max(pages, so_far, _FIRST_PAGES)))
        return segment, 0

    def _highest(self, pages: int) -> tuple[_Segment, int] | None:
        """Only where saved values have been. Beyond that, the host may have idle memory too."""
        for segment in reversed(self._segments):
            if (first := segment.taken.rfind(bytes(pages), 0, segment.saved_pages)) >= 0:
                return segment, first
        return None

    def take(self, size: int, life: Life = Life.BRIEF) -> Array | None:
        """Uninitialised bytes, unless they are better taken elsewhere."""
        # A signal handler would wait for ever on the lock of the call that it interrupted.
        if size <= SMALL_BYTES or self._lock.locked():
            return None
        pages, is_late = -(-size // _PAGE), life is Life.LASTING and size < HUGE_BYTES
        # What lasts lies at the far end, so that it does not cut the room for the rest.
        with self._lock, suppress(OSError):  # Under a cap there may be no room for a segment.
            if found := (self._highest if is_late else self._lowest)(pages):
                segment, first = found
                if life is Life.SAVED:
                    segment.saved_pages = max(segment.saved_pages, first + pages)
                if not is_late:
                    segment.needed_pages = max(segment.needed_pages, first + pages)
                if not self._is_watched:
                    self._start_watching()
                return np.asarray(_Lease(segment, first, pages, size))
        return None

    def _trim(self, keeps_needed: bool) -> None:
        pairs = [(each, each.needed_pages * keeps_needed) for each in self._segments]
        self._segments = [each for each, kept in pairs if kept or 1 in each.taken]
        for segment, kept in pairs:
            segment.give_back(kept)

    def give_back(self) -> None:
        """Return every free page to the system."""
        if not self._lock.locked():
            with self._lock:
                self._trim(keeps_needed=False)

    def begin_again(self) -> None:
        """In a fork's child, which would keep the old copy of each page that its parent writes."""
        self._lock, self._is_watched = threading.Lock(), False
        self.give_back()

    def _start_watching(self) -> None:
        with suppress(RuntimeError):  # The process may start no more threads.
            threading.Thread(target=self._watch, name="convgrad heap", daemon=True).start()
            self._is_watched = True

    def _watch(self) -> None:
        while True:
            time.sleep(PATIENCE_SECONDS)
            with self._lock:
                self._trim(keeps_needed=True)
                if not self._segments:
                    self._is_watched = False
                    return


HEAP = Heap()
releasers.append(HEAP.give_back)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=HEAP.begin_again)
