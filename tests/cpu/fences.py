"""Arrays that touch a protected page, and a runtime that allocates nothing else.

A stray access on the fenced side ends the process. Every byte starts as 0xFF, which is NaN in any
floating-point type, so a cell that is never written, or is read too early, shows in the results.
"""

import ctypes
import mmap
import sys
from collections import defaultdict
from contextlib import contextmanager
from math import prod

import numpy as np

from convgrad.cpu.runtime import hosts

PAGE = mmap.PAGESIZE

_LARGEST_REUSED = 1 << 20
_idle = defaultdict(list)  # mapping pages takes far longer than a small case does

if sys.platform == "win32":

    def _protect(address):
        size, no_access, old = ctypes.c_size_t(PAGE), 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(ctypes.c_void_p(address), size, no_access, old)

else:
    _mprotect = ctypes.CDLL(None).mprotect

    def _protect(address):
        assert _mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0


def _map(size, fences):
    """The address of `size` bytes of 0xFF with protected pages at `fences`, and their owner."""
    pages = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    pages.fill(0xFF)
    address = pages.ctypes.data
    for fence in fences:
        _protect(address + fence)
    return address, pages


class _Pen:
    """Pages between two protected ones, lent for as long as an array uses them."""

    def __init__(self, size, at_end):
        room = PAGE << (max(size - 1, 0) // PAGE).bit_length()
        self._idle = _idle[room] if room <= _LARGEST_REUSED else []
        try:
            self._mapping = self._idle.pop()
        except IndexError:
            self._mapping = _map(room + 2 * PAGE, (0, PAGE + room))
        first = self._mapping[0] + PAGE
        ctypes.memset(first, 0xFF, room)
        data = (first + (room - size if at_end else 0), False)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}

    def __del__(self):
        self._idle.append(self._mapping)


def fenced(shape, dtype, at_end):
    """An array of NaN whose last byte, or first, is next to a page that cannot be touched."""
    dtype = np.dtype(dtype)
    size = int(prod(shape) if isinstance(shape, tuple | list) else shape) * dtype.itemsize
    return np.ndarray(shape, dtype, np.asarray(_Pen(size, at_end)))


def fenced_copy(array, at_end):
    copy = fenced(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


def _sliced(array, at_end):
    wide = fenced((*array.shape[:-1], 3 * array.shape[-1]), array.dtype, at_end)
    view = wide[..., 2 * at_end :: 3]
    view[...] = array
    return view


VIEWS = {
    "contiguous": fenced_copy,
    "reversed": lambda array, at_end: np.flip(fenced_copy(np.flip(array), at_end)),
    "fortran": lambda array, at_end: fenced_copy(array.T, at_end).T,
    "sliced": _sliced,
    "swapped": lambda array, at_end: fenced_copy(array.astype(array.dtype.newbyteorder()), at_end),
}
"""Ways to store the same values behind a fence."""


class FencedGuest(hosts.Guest):
    def __init__(self, at_end, parallel_for, machine):
        super().__init__(lambda size: fenced(size, np.uint8, self.at_end), parallel_for, machine)
        self.at_end = at_end

    def turn(self):
        """Fence the other side from now on. Programs are kept, and with them their constants."""
        self.at_end = not self.at_end
        self.ready.clear()


@contextmanager
def fenced_back_end(at_end, machine=None, parallel_for=None):
    """Within the block, fence each result, table and scratch buffer at its end, or its start.

    The block gets the `Guest`. Unless a `machine` is given, it plans for the one in force.
    """
    machine = machine or hosts.current.get().machine
    guest = FencedGuest(at_end, parallel_for, machine)
    try:
        with guest.hosting():
            yield guest
    finally:  # a process may have only so many protected pages
        guest.programs.clear()
        guest.ready.clear()
