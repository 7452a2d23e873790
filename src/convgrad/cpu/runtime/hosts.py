"""Who lends a program its memory and its threads: the process, or for a while a guest."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from convgrad.cache import Cache
from convgrad.cpu.model.machine import Machine, this_machine
from convgrad.cpu.runtime import entry, memory, native
from convgrad.cpu.runtime.driver import RUNTIME
from convgrad.geometry import Array
from convgrad.jit import Kernel
from convgrad.jit.pool import POOL, address_of, ready

_WORD = ctypes.c_int64
_LONG_CYCLES = 20_000_000  # a shorter run is not worth watching for Ctrl-C

SetUp = Callable[[int, int], int]
"""Sets a program up with the allocator `(allocate, memory)`, and returns the status."""


class Ready(NamedTuple):
    """A program that is set up for one call's sizes."""

    address: int
    scratch_bytes: int
    threads: int
    cycles: int
    nbytes: int
    holds: object
    """Whatever its addresses point into."""


class Runtime:
    """The process's own: reused blocks of memory, and the thread pool or a borrowed team.

    Programs are planned for `machine` if one is given, whose code this one must be able to run.
    """

    def __init__(self, machine: Machine | None = None) -> None:
        self._machine = machine
        self.ready: dict[Any, Ready] = {}
        """Its programs for each plan. Those of `PROCESS` are kept by the plans themselves."""
        self.programs: Cache[Any] = Cache(max_entries=1024, max_bytes=32 << 20)

    @property
    def machine(self) -> Machine:
        return self._machine or this_machine()

    empty = staticmethod(memory.empty)

    def block(self, size: int) -> Array:
        """Bytes that start on a cache line."""
        return memory.Block(size).bytes

    def keep(self, table: Array) -> Array:
        """Give a program's table its lasting place."""
        return table

    def set_up(self, set_up: SetUp, guess: int) -> tuple[int, list[Array]]:
        """The status, and the memory that the tables lie in: about `guess` bytes, if that fits."""
        head = native.ARENA.words
        while True:
            block = np.empty(head + guess // 8, np.int64)
            address = block.ctypes.data
            block[:head] = address + 8 * head, 0, guess // 8 * 8, 8
            status = set_up(native.allocate.address(), address)
            if status == entry.NO_MEMORY:
                guess *= 4
            elif status == entry.DONE and (used := int(block[1])) < guess // 2 - 4096:
                guess = used + used // 4
            else:
                return status, [block]

    def run(self, program: Ready, arrays: tuple[Any, ...], start: Kernel = entry.run) -> int:
        address, size, threads, cycles, _, _ = program
        pool, threads = ready(threads) if threads > 1 else (0, 1)
        polls = cycles > _LONG_CYCLES and threading.current_thread() is threading.main_thread()
        scratch, run = memory.take_scratch(size), native.runner(polls, start)
        status = run(address, arrays, pool, threads, scratch.address, scratch.size)
        memory.give_scratch(scratch, program.threads)
        return status

    def starter(self, program: Ready, arguments: int) -> Callable[..., int] | None:
        """`run` for the arrays' addresses, with its look-ups done, if it is brief enough to gain.

        It keeps to the threads that are in force now, and so must not outlast a fork.
        """
        address, size, most, cycles, _, _ = program
        if self is not PROCESS or cycles > _LONG_CYCLES:
            return None
        pool, threads = ready(most) if most > 1 else (0, 1)
        run, pack = native.runner(False, packed=True), struct.Struct(f"{arguments}q").pack

        def start(*addresses: int) -> int:
            scratch = memory.take_scratch(size)
            status = run(address, pack(*addresses), pool, threads, scratch.address, scratch.size)
            memory.give_scratch(scratch, program.threads)
            return status

        return start

    @contextmanager
    def hosting(self) -> Iterator[Self]:
        """Serve this thread's calls for the length of a block."""
        token = current.set(self)
        try:
            yield self
        finally:
            current.reset(token)


class Guest(Runtime):
    """A runtime written in Python, for tests and measurements.

    `allocate(size)` gives the bytes of each result, table and buffer. `parallel_for(threads, work,
    count)` calls `work(chunk, thread)` for each chunk, in place of the pool.
    """

    def __init__(
        self,
        allocate: Callable[[int], Array] | None = None,
        parallel_for: Callable[[int, Callable[[int, int], int], int], None] | None = None,
        machine: Machine | None = None,
    ) -> None:
        super().__init__(machine)
        self._allocate = allocate or super().block
        self._parallel_for = parallel_for
        self.doubts = 0
        """How many runs have met sums that were not finite."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, self._allocate(prod(shape) * dtype.itemsize))

    def block(self, size: int) -> Array:
        return self._allocate(size)

    def keep(self, table: Array) -> Array:
        kept = self.empty(table.shape, table.dtype)
        kept[...] = table
        return kept

    @contextmanager
    def _allocator(self, blocks: list[Array]) -> Iterator[int]:
        """The address of a C function that adds to `blocks`. Its failure is raised afterwards."""

        def allocate(_memory: int, size: int, _thread: int, _threads: int) -> int:
            try:
                blocks.append(self._allocate(size))
            except BaseException as error:  # ctypes would drop it, and return a stray address
                errors.append(error)
                return 0
            return blocks[-1].ctypes.data

        errors: list[BaseException] = []
        callback = _function(4)(allocate)
        yield address_of(callback)
        if errors:
            raise errors.pop()

    def set_up(self, set_up: SetUp, guess: int) -> tuple[int, list[Array]]:
        blocks: list[Array] = []
        with self._allocator(blocks) as allocate:
            return set_up(allocate, 0), blocks

    def run(self, program: Ready, arrays: tuple[Any, ...], start: Kernel = entry.run) -> int:
        def loop(_team: int, threads: int, work: int, job: int, count: int) -> int:
            assert self._parallel_for
            self._parallel_for(threads, functools.partial(_function(3)(work), job), count)
            return 0

        def release(_memory: int) -> int:
            blocks.clear()
            return 0

        blocks: list[Array] = []
        callbacks = {"release": _function(1)(release), "parallel_for": _function(5)(loop)}
        fields = {name: address_of(each) for name, each in callbacks.items()}
        fields["threads"] = program.threads
        if program.threads > 1 and not self._parallel_for:
            fields["team"], fields["threads"] = ready(program.threads)
            at = fields["team"] + 8 * POOL.fields["parallel_for"][0]
            fields["parallel_for"] = _WORD.from_address(at).value
        arguments = np.array([0 if a is None else a.ctypes.data for a in arrays], np.int64)
        run = _function(3)(start.address())
        with self._allocator(blocks) as allocate:
            runtime = np.array(RUNTIME.pack(allocate=allocate, **fields), np.int64)
            status = int(run(program.address, arguments.ctypes.data, runtime.ctypes.data))
        self.doubts += status in (entry.NOT_FINITE, entry.MENDED)
        return status


def _function(parameters: int) -> Any:
    return ctypes.CFUNCTYPE(_WORD, *[_WORD] * parameters)


PROCESS = Runtime()
current: ContextVar[Runtime] = ContextVar("runtime", default=PROCESS)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised C-contiguous array, from the runtime in force."""
    return current.get().empty(shape, dtype)
