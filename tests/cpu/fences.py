"""Arrays that touch a protected page, and making the CPU back end allocate nothing else.

A stray access on the fenced side ends the process. Every byte starts as 0xFF, which is NaN in any
floating-point type, so a cell that is never written, or is read too early, shows in the results.
"""

import ctypes
import importlib
import mmap
import pkgutil
import sys
from collections import defaultdict
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from convgrad import cpu
from convgrad.cpu import memory
from convgrad.cpu.pointwise import sweep
from convgrad.cpu.runtime.memory import round_up
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.sparse.scheme import scheme_for
from convgrad.ops import dense

PAGE = mmap.PAGESIZE
CPU_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(cpu.__path__, "convgrad.cpu.")
]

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


def forget_plans():
    """Drop every prepared call, with the tables and the layout of scratch that it holds."""
    dense.plans.clear()
    sweep._program.cache_clear()
    scheme_for.cache_clear()


def _fenced_numpy(at_end):
    """NumPy, except that it fences the arrays that results, tables and temporaries are made of."""

    def zeros(shape, dtype=float):
        array = fenced(shape, dtype, at_end)
        array.fill(0)
        return array

    numpy = ModuleType("numpy")
    vars(numpy).update(
        vars(np),
        empty=lambda shape, dtype=float: fenced(shape, dtype, at_end),
        zeros=zeros,
        ascontiguousarray=lambda *given: fenced_copy(np.ascontiguousarray(*given), at_end),
    )
    return numpy


_NUMPY = {at_end: _fenced_numpy(at_end) for at_end in (False, True)}
_running = ContextVar("running", default=None)


def _spaced(reserve, total, at_end):
    """Make `Program.shared` or `.private` put a page's gap before and after each buffer."""

    def spaced(program, size):
        if program.dry:
            return reserve(program, size)
        before = round_up(getattr(program, total), PAGE)
        after = before + PAGE + round_up(size, PAGE)
        setattr(program, total, after - size if at_end else before + PAGE)
        ref = reserve(program, size)
        setattr(program, total, after + PAGE)
        vars(program).setdefault(f"gaps_in_{total}", []).extend((before, after))
        return ref

    return spaced


def _fenced_scratch(size, at_end):
    """Scratch with the running program's gaps protected, in the shared part and each thread's."""
    program = _running.get()
    shared, private = (getattr(program, f"gaps_in_{n}_bytes", []) for n in ("shared", "thread"))
    if not shared and not private:
        block = fenced(size, np.uint8, at_end)
        return SimpleNamespace(address=block.ctypes.data, size=size, owner=block)
    threads = range(program.shared_bytes, size, program.thread_bytes or 1)
    lead = -program.shared_bytes % PAGE
    gaps = [lead + at for at in (*shared, *(start + at for start in threads for at in private))]
    address, pages = _map(lead + size, gaps)
    return SimpleNamespace(address=address + lead, size=size, owner=pages)


@contextmanager
def fenced_back_end(at_end):
    """Within the block, fence each result, table and scratch buffer at its end, or its start."""
    run = Program.__call__

    def run_noting_program(program, *arrays):
        token = _running.set(program)
        try:
            return run(program, *arrays)
        finally:
            _running.reset(token)

    replacements = {
        "np": _NUMPY[at_end],
        "take_scratch": lambda size: _fenced_scratch(size, at_end),
        "give_scratch": lambda block: None,
    }
    forget_plans()
    with pytest.MonkeyPatch.context() as patch:
        for module in CPU_MODULES:
            for name in replacements.keys() & vars(module):
                patch.setitem(vars(module), name, replacements[name])
        patch.setattr(memory, "_SMALL_BYTES", sys.maxsize)  # every result comes from `np.empty`
        patch.setattr(Program, "shared", _spaced(Program.shared, "shared_bytes", at_end))
        patch.setattr(Program, "private", _spaced(Program.private, "thread_bytes", at_end))
        patch.setattr(Program, "__call__", run_noting_program)
        try:
            yield
        finally:
            forget_plans()
