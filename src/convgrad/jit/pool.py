"""A thread pool in generated code, which runs stages of chunks without the GIL.

A stage is `work(parameters, buffers, chunk, scratch)` over a range of chunks. Each thread owns a
share of the range and then helps with the others' shares, so neighbouring chunks mostly stay on
one core. The caller works too, and goes on alone if another caller has the pool.

Workers are native threads that Python never sees. They are started, and sleep, through CPython's
portable thread functions, which need no GIL. Beside a host whose own OpenMP threads spin, a second
pool would lose half its speed, so a stage can run on the host's team instead.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convgrad.jit import machine
from convgrad.jit.affinity import unpinned
from convgrad.jit.compiler import kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.machine import atomic_add, atomic_load, atomic_swap
from convgrad.jit.record import Fields, Record
from convgrad.jit.threads import MAX_THREADS, get_num_threads, loan
from convgrad.jit.values import I32, I64, Pointer, Value, Variable, minimum, stack

ARRAYS = 6
"""`buffers` holds the addresses of this many arrays, then that of the shared scratch."""

STAGE = Record("work parameters first end threaded")
JOB = Record("stages* count shared_bytes thread_bytes")

# `epoch` is odd while a stage is open. Contended words have cache lines to themselves.
_POOL = Record("epoch:16 inside:16 taken:16 acquire release rest team member job:6")
_OPEN = Record("stage* buffers* scratch* thread_bytes threads float_mode")
_SEAT = Record("next:1 end gap:14 asleep:1 lock pool* number tail:12")
_SEATS_AT = 64

_SPINS_PER_YIELD = 64
_SPINS_BEFORE_SLEEP = 100 * _SPINS_PER_YIELD  # a few hundred microseconds

# NumPy's C ABI fixes an array's data pointer just after the object header. Reading it there saves
# over a microsecond an array against `ctypes.data`.
_DATA_AT = object.__basicsize__


def _seat(pool: Pointer, number: Value) -> Pointer:
    return pool + 8 * _SEATS_AT + number * (8 * _SEAT.words)


def _spin(pool: Fields, spins: Variable) -> None:
    spins.add(1)
    machine.pause()
    with when((spins % _SPINS_PER_YIELD).equals(0)):
        call(pool.rest)  # there may be more threads than cores


def _take_chunks(pool: Pointer, number: Value) -> None:
    job = _OPEN.read(_POOL.read(pool).job)
    stage, threads = STAGE.read(job.stage), job.threads
    scratch = job.scratch + number * job.thread_bytes
    for turn in loop(threads):
        share = _SEAT.read(_seat(pool, (number + turn) % threads))
        chunk = Variable(atomic_add(share.next, 1))
        for _ in repeat(lambda: chunk < share.end):  # noqa: B023
            call(stage.work, stage.parameters, job.buffers, chunk, scratch)
            chunk.set(atomic_add(share.next, 1))


@kernel
def _worker(own_seat: Pointer) -> None:
    seat = _SEAT.read(own_seat)
    pool = _POOL.read(seat.pool)
    job = _OPEN.read(pool.job)
    seen, spins = Variable(0), Variable(0)
    for _ in repeat():
        epoch = atomic_load(pool.epoch)
        with when(epoch.differs(seen) & (epoch & 1).equals(1)):
            # The caller waits for `inside` to fall, so the job stays put if it is still open now.
            atomic_add(pool.inside, 1)
            with when(atomic_load(pool.epoch).equals(epoch)), when(seat.number < job.threads):
                machine.set_float_mode(job.float_mode)
                _take_chunks(seat.pool, seat.number)
                spins.set(0)
            atomic_add(pool.inside, -1)
        seen.set(epoch)
        _spin(pool, spins)
        with when(spins > _SPINS_BEFORE_SLEEP):
            atomic_swap(seat.asleep, 1)
            must_wait = Variable(1)
            with when(atomic_load(pool.epoch).differs(seen)):
                # If a caller has already cleared the flag, its wake-up has to be consumed.
                must_wait.set(1 - atomic_swap(seat.asleep, 0))
            with when(must_wait.equals(1)):
                call(pool.acquire, seat.lock, I32(1))
                spins.set(0)


@kernel
def _member(base: Pointer) -> None:
    """What each thread of a borrowed team does. Here `inside` hands out their numbers."""
    pool = _POOL.read(base)
    own_mode = machine.get_float_mode()
    machine.set_float_mode(_OPEN.read(pool.job).float_mode)
    _take_chunks(base, atomic_add(pool.inside, 1))
    machine.set_float_mode(own_mode)


def _run_together(base: Pointer, stage: Fields, opening: list[Value], pool_size: Value) -> None:
    pool, chunks = _POOL.read(base), stage.end - stage.first
    threads = minimum(chunks, pool_size)
    for position, word in enumerate([*opening, threads, machine.get_float_mode()]):
        pool.job[position] = word
    for number in loop(threads):
        share = _seat(base, number)
        share[0] = stage.first + chunks * number // threads
        share[1] = stage.first + chunks * (number + 1) // threads
    with when(pool.team.differs(0)):
        atomic_swap(pool.inside, 0)
        call(pool.team, pool.member, base, pool_size.to(I32), I32(0))
    with when(pool.team.equals(0)):
        _run_with_workers(base, threads)


def _run_with_workers(base: Pointer, threads: Value) -> None:
    pool = _POOL.read(base)
    atomic_add(pool.epoch, 1)
    for number in loop(threads, start=1):
        seat = _SEAT.read(_seat(base, number))
        with when(atomic_load(seat.asleep).equals(1)), when(atomic_swap(seat.asleep, 0).equals(1)):
            call(pool.release, seat.lock)
    _take_chunks(base, I64(0))
    atomic_add(pool.epoch, 1)
    spins = Variable(0)
    for _ in repeat(lambda: atomic_load(pool.inside) > 0):
        _spin(pool, spins)


@kernel
def _run(
    base: Pointer,
    description: Pointer,
    threads: Value,
    shared: Pointer,
    a0: Pointer,
    a1: Pointer,
    a2: Pointer,
    a3: Pointer,
    a4: Pointer,
    a5: Pointer,
) -> None:
    job, pool = JOB.read(description), _POOL.read(base)
    buffers = stack(I64, ARRAYS + 1)
    for slot, array in enumerate((a0, a1, a2, a3, a4, a5)):
        buffers[slot] = (array + _DATA_AT)[0]
    buffers[ARRAYS] = shared.address
    shared[0] = 0
    scratch = shared + job.shared_bytes
    for index in loop(job.count):
        record = job.stages + index * (8 * STAGE.words)
        stage = STAGE.read(record)
        alone = Variable(1)
        with when((threads > 1) & stage.threaded.equals(1)):
            alone.set(atomic_swap(pool.taken, 1))
        with when(alone.equals(1)):
            for chunk in loop(stage.end, start=stage.first):
                call(stage.work, stage.parameters, buffers, chunk, scratch)
        with when(alone.equals(0)):
            opening = [record.address, buffers.address, scratch.address, job.thread_bytes]
            _run_together(base, stage, opening, threads)
            atomic_swap(pool.taken, 0)
    finish(shared[0])


@functools.cache
def runner() -> Callable[..., int]:
    """`run(pool, job, threads, scratch, *arrays)`, which returns the scratch's first word.

    That word starts as zero and is the chunks' way to report something. The scratch holds the
    job's shared bytes, then its bytes for each thread.
    """
    probe = np.empty(1)
    if ctypes.c_void_p.from_address(id(probe) + _DATA_AT).value != probe.ctypes.data:
        raise RuntimeError("this NumPy lays its arrays out in a way that convgrad does not know")
    words, arrays = [ctypes.c_void_p] * 4, [ctypes.py_object] * ARRAYS
    return ctypes.CFUNCTYPE(ctypes.c_int64, *words, *arrays)(_run.address())


def _python(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, *parameters)((name, ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Pool:
    def __init__(self, team: int = 0) -> None:
        self._team = team
        self.address = 0
        self.threads = 0
        self._lock = threading.Lock()

    def grow(self, threads: int) -> int:
        """Start workers up to `threads`, and return how many threads there are to use."""
        with self._lock:
            if not self.address:
                self._allocate()
            while self.threads < threads:
                # Counted first: after an interrupt an empty seat is harmless, a shared one is not.
                self.threads += 1
                if not self._team and not self._start(self.threads - 1):
                    self.threads -= 1
                    break
            return min(threads, self.threads)

    def _allocate(self) -> None:
        # Never freed, because workers outlive the interpreter.
        words = _SEATS_AT + MAX_THREADS * _SEAT.words
        start = _python("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(words + 16, 8)
        if not start:
            raise MemoryError("cannot allocate the thread pool")
        if sys.platform == "win32":
            rest = ctypes.windll.kernel32.SwitchToThread
        else:
            rest = ctypes.CDLL(None).sched_yield
        address = start + -start % 128
        self._words: NDArray[np.int64] = np.ctypeslib.as_array(
            (ctypes.c_int64 * words).from_address(address)
        )
        self._words[: _POOL.words] = _POOL.pack(
            acquire=_address(_python("PyThread_acquire_lock")),
            release=_address(_python("PyThread_release_lock")),
            rest=_address(rest),
            team=self._team,
            member=_member.address() if self._team else 0,
        )
        self.address, self.threads = address, 1

    def _start(self, number: int) -> bool:
        lock = _python("PyThread_allocate_lock")()
        if not lock:
            return False
        _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 0)
        at = _SEATS_AT + number * _SEAT.words
        self._words[at : at + _SEAT.words] = _SEAT.pack(lock=lock, pool=self.address, number=number)
        start = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
        thread = unpinned(lambda: start(_worker.address(), self.address + 8 * at))
        if ctypes.c_long(thread).value != -1:
            return True
        _python("PyThread_free_lock", ctypes.c_void_p)(lock)  # every later call tries again
        return False


_pools: dict[int, _Pool] = {}


def ready() -> tuple[int, int]:
    """The address of the pool that this call should use, and its number of threads."""
    threads, guest = get_num_threads(), loan.get()
    team = guest.team if guest else 0
    pool = _pools.get(team) or _pools.setdefault(team, _Pool(team))
    if threads > pool.threads:
        threads = pool.grow(threads)
    return pool.address, threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # their threads stay behind
