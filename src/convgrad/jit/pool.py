"""A parallel loop in generated code, which runs without the GIL.

Each thread owns a share of the chunks, so neighbouring chunks mostly stay on one core. When its
share is done it draws tickets, each of which names a share to help with. There are two for each
share, so atomic operations grow only in proportion to the threads. The caller works too, and goes
on alone if another caller has the pool.

Workers are native threads that Python never sees. They are started, and sleep, through CPython's
portable thread functions, which need no GIL. Beside a host whose own OpenMP threads spin, a second
pool would lose half its speed, so a loop can run on the host's team instead.
"""

import ctypes
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convgrad.jit import machine
from convgrad.jit.affinity import unpinned
from convgrad.jit.compiler import kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.function import current
from convgrad.jit.machine import atomic_add, atomic_load, atomic_swap
from convgrad.jit.openmp import Team
from convgrad.jit.record import Fields, Record
from convgrad.jit.threads import MAX_THREADS, loan
from convgrad.jit.values import I32, I64, Pointer, Value, Variable, select
from convgrad.process import undisturbed

# `epoch` is odd while a loop is open. Contended words have cache lines to themselves.
POOL = Record(
    "parallel_for acquire release rest fork location thread_number member "
    "work job threads float_mode:5 epoch:16 inside:16 tickets:16 taken:16"
)
_SEAT = Record("next:1 end gap:14 asleep:1 lock pool* number tail:12")

_SPINS_PER_YIELD = 64
_SPINS_BEFORE_SLEEP = 100 * _SPINS_PER_YIELD  # a few hundred microseconds
_SPINS_PER_POLL = 1 << 19


def _seat(pool: Pointer, number: Value) -> Pointer:
    return pool + 8 * POOL.words + number * (8 * _SEAT.words)


def _spin(pool: Fields, spins: Variable) -> None:
    spins.add(1)
    machine.pause()
    with when((spins % _SPINS_PER_YIELD).equals(0)):
        call(pool.rest)  # there may be more threads than cores


def _take_chunks(base: Pointer, number: Value) -> None:
    pool, seat = POOL.read(base), Variable(number)
    threads = pool.threads
    for _ in repeat(lambda: seat >= 0):
        share, going = _SEAT.read(_seat(base, seat)), Variable(1)
        for _ in repeat(lambda: going > 0):  # noqa: B023
            chunk = atomic_add(share.next, 1)
            going.set(0)
            with when(chunk < share.end):
                going.set(select(call(pool.work, pool.job, chunk, number).equals(0), 1, 0))
        ticket = atomic_add(pool.tickets, 1)
        seat.set(select(ticket < 2 * threads, threads - 1 - ticket % threads, -1))


def _wake_two(base: Pointer, number: Value) -> None:
    """Waking takes microseconds a thread, so each one that is awake helps."""
    pool = POOL.read(base)
    for child in loop(2 * number + 3, start=2 * number + 1):
        seat = _SEAT.read(_seat(base, child))
        with when(child < pool.threads), when(atomic_load(seat.asleep).equals(1)):
            with when(atomic_swap(seat.asleep, 0).equals(1)):
                call(pool.release, seat.lock)


def _await_others(pool: Fields) -> None:
    spins = Variable(0)
    for _ in repeat(lambda: atomic_load(pool.inside) > 0):
        _spin(pool, spins)
        with when((spins % _SPINS_PER_POLL).equals(0)):
            call(pool.work, pool.job, I64(-1), I64(0))


@kernel
def _worker(own_seat: Pointer) -> None:
    seat = _SEAT.read(own_seat)
    pool = POOL.read(seat.pool)
    seen, spins = Variable(0), Variable(0)
    for _ in repeat():
        epoch = atomic_load(pool.epoch)
        with when(epoch.differs(seen) & (epoch & 1).equals(1)):
            # The caller waits for `inside` to fall, so the job stays put if it is still open now.
            atomic_add(pool.inside, 1)
            with when(atomic_load(pool.epoch).equals(epoch)), when(seat.number < pool.threads):
                _wake_two(seat.pool, seat.number)
                machine.set_float_mode(pool.float_mode[0])
                _take_chunks(seat.pool, seat.number)
                spins.set(0)
            atomic_add(pool.inside, -1)
        seen.set(epoch)
        _spin(pool, spins)
        with when(spins > _SPINS_BEFORE_SLEEP):
            atomic_swap(seat.asleep, 1)
            must_wait = Variable(1)
            with when(atomic_load(pool.epoch).differs(seen)):
                # If another thread has already cleared the flag, its wake-up has to be consumed.
                must_wait.set(1 - atomic_swap(seat.asleep, 0))
            with when(must_wait.equals(1)):
                call(pool.acquire, seat.lock, I32(1))
                spins.set(0)


@kernel
def _member(first: Pointer, second: Pointer, third: Pointer, *, kmpc: bool) -> None:
    """What each thread of a borrowed team does. Intel's interface passes two numbers first."""
    base = third if kmpc else first
    pool = POOL.read(base)
    number = call(pool.thread_number).to(I32).to(I64)
    with when(number < pool.threads):
        own_mode = machine.get_float_mode()
        machine.set_float_mode(pool.float_mode[0])
        atomic_add(pool.inside, 1)
        _take_chunks(base, number)
        atomic_add(pool.inside, -1)
        machine.set_float_mode(own_mode)
    with when(number.equals(0)):  # the team's own barrier would not poll
        _await_others(pool)


@kernel
def _parallel_for(base: Pointer, threads: Value, work: Value, job: Value, count: Value) -> None:
    pool = POOL.read(base)
    with when(atomic_swap(pool.taken, 1).equals(1)):
        for chunk in loop(count):
            with when(call(work, job, chunk, I64(0)).differs(0)):
                finish()
        finish()
    mode = machine.get_float_mode()
    POOL.write(base, work=work, job=job, threads=threads, float_mode=mode, tickets=0)
    for number in loop(threads):
        bounds = [
            count // threads * n + count % threads * n // threads for n in (number, number + 1)
        ]
        _SEAT.write(_seat(base, number), next=bounds[0], end=bounds[1])
    # A team keeps the size that its host gave it, since changing that restarts threads.
    with when(pool.location.differs(0)):
        # This one is variadic, and on Apple's Arm such arguments go on the stack.
        kind = "win64cc " * current().target.is_win64 + "void (i64, i32, i64, ...)"
        arguments = f"{pool.location}, {I32(1)}, {pool.member}, {base}"
        current().do(f"call {kind} {Pointer.at(pool.fork).name}({arguments})")
    with when(pool.location.equals(0) & pool.fork.differs(0)):
        call(pool.fork, pool.member, base, I32(0), I32(0))
    with when(pool.fork.equals(0)):
        atomic_add(pool.epoch, 1)
        _wake_two(base, I64(0))
        _take_chunks(base, I64(0))
        atomic_add(pool.epoch, 1)
        _await_others(pool)
    atomic_swap(pool.taken, 0)


def _python(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, *parameters)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    """That of a C function, or of one that CPython exports under this name."""
    function = _python(function) if isinstance(function, str) else function
    # `ctypes.cast` would tie a callback, and all that it holds, into a reference cycle.
    return ctypes.c_void_p.from_buffer_copy(function).value or 0


class _Pool:
    def __init__(self, team: Team | None) -> None:
        self._team = team
        self.address = 0
        self.threads = 0

    def grow(self, threads: int) -> int:
        """Start workers up to `threads`, and return how many threads there are to use."""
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
        words = POOL.words + MAX_THREADS * _SEAT.words
        start = _python("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(words + 16, 8)
        if not start:
            raise MemoryError("cannot allocate the thread pool")
        if sys.platform == "win32":
            rest = ctypes.windll.kernel32.SwitchToThread
        else:
            rest = ctypes.CDLL(None).sched_yield
        address, team = start + -start % 128, self._team
        self._words: NDArray[np.int64] = np.ctypeslib.as_array(
            (ctypes.c_int64 * words).from_address(address)
        )
        self._words[: POOL.words] = POOL.pack(
            parallel_for=_parallel_for.address(),
            acquire=address_of("PyThread_acquire_lock"),
            release=address_of("PyThread_release_lock"),
            rest=address_of(rest),
            member=_member.address(kmpc=bool(team.location)) if team else 0,
            **(team._asdict() if team else {}),
        )
        self.address, self.threads = address, 1

    def _start(self, number: int) -> bool:
        lock = _python("PyThread_allocate_lock")()
        if not lock:
            return False
        _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 0)
        at = POOL.words + number * _SEAT.words
        # The first words belong to whichever loop is running.
        self._words[at + 2 : at + _SEAT.words] = _SEAT.pack(
            lock=lock, pool=self.address, number=number
        )[2:]
        start = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
        entry = _worker.address()
        thread = unpinned(lambda: start(entry, self.address + 8 * at))
        if ctypes.c_long(thread).value != -1:
            return True
        _python("PyThread_free_lock", ctypes.c_void_p)(lock)  # every later call tries again
        return False


_pools: dict[Team | None, _Pool] = {}


def ready(threads: int) -> tuple[int, int]:
    """The address of the `POOL` that this call should use, and how many of `threads` it has."""
    guest = loan.get()
    team = guest.team if guest else None
    pool = _pools.get(team) or _pools.setdefault(team, _Pool(team))
    if threads > pool.threads:
        threads = undisturbed(lambda: pool.grow(threads))
    return pool.address, threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # their threads stay behind
