"""Plans as native data, for a host that calls them by a key and without Python.

A plan is *posted* after Python has run it, with the plans that its statuses have led to. A call
that finds no plan, meets a new status or gets no scratch is left to Python again. Nothing that is
posted is ever freed, since a host does not say when its calls have ended.
"""

import threading
from typing import Any

import numpy as np

from convgrad.cpu.runtime import entry, hosts, native
from convgrad.cpu.runtime.driver import RUNTIME
from convgrad.cpu.runtime.memory import Block
from convgrad.cpu.runtime.plan import Plan
from convgrad.jit import kernel, threads
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.machine import atomic_load, atomic_swap
from convgrad.jit.pool import POOL, ready
from convgrad.jit.record import Record
from convgrad.jit.values import I64, Pointer, Value, Variable, select, stack

_SLOTS, _PROBES, _SEATS = 1 << 14, 8, 4
_MOST_BYTES, _MOST_SCRATCH = 64 << 20, 32 << 20
# Ctrl-C takes Python, so that gets each run of more cycles, and one of as many cycles of others.
_MOST_CYCLES, _CALL_CYCLES = 1_000_000_000, 10_000
_FOLLOWED = (entry.IN_DOUBT, entry.SEPARABLE, entry.SPARSE)

_BOARD = Record(f"run allocate release chosen* seats cycles slots:{_SLOTS}")
_SEAT = Record("taken address size gap:13")
_POST = Record(f"key threads places:{entry.MOST_ARGUMENTS} first")
"""`threads` is the setting that it was posted under, and `places` are those of the arrays given."""
_LINK = Record(f"program pool* threads cycles next:{entry.STATUSES}")


@kernel
def run_posted(address: Pointer, key: Value, arrays: Pointer, count: Value) -> None:
    """Return 1 if the results are complete."""
    board, found = _BOARD.read(address), Variable(0)
    for probe in loop(_PROBES):
        posted = atomic_load(board.slots + 8 * ((key + probe) & (_SLOTS - 1)))
        with when(posted.differs(0)):
            found.set(select(_POST.read(Pointer.at(posted)).key.equals(key), posted, found))
    with when(found.equals(0)):
        finish(0)
    post, arguments = _POST.read(Pointer.at(found)), stack(I64, entry.MOST_ARGUMENTS)
    with when(post.threads.differs(board.chosen[0])):
        finish(0)
    cycles = board.cycles + _LINK.read(Pointer.at(post.first)).cycles  # a race only miscounts
    _BOARD.write(address, cycles=select(cycles > _MOST_CYCLES, 0, cycles))
    with when(cycles > _MOST_CYCLES):
        finish(0)
    for i in loop(entry.MOST_ARGUMENTS):
        arguments[i] = 0
    for i in loop(count):
        arguments[post.places[i]] = arrays[i]
    seats = Pointer.at(atomic_load(address + 8 * _BOARD.fields["seats"][0]))
    memory, runtime = stack(I64, native.ARENA.words), stack(I64, RUNTIME.words)
    for number in loop(_SEATS):
        own = seats + number * (8 * _SEAT.words)
        with when(atomic_swap(own, 1).equals(0)):
            seat, following, status = (
                _SEAT.read(own),
                Variable(post.first),
                Variable(entry.IN_DOUBT),
            )
            for _ in repeat(lambda: following.differs(0)):  # noqa: B023
                link = _LINK.read(Pointer.at(following.get()))
                native.ARENA.write(
                    memory, start=seat.address, used=0, size=seat.size, alignment=entry.ALIGNMENT
                )
                RUNTIME.write(
                    runtime, allocate=board.allocate, release=board.release, poll=0, cancel=0
                )
                RUNTIME.write(runtime, memory=memory.address, threads=link.threads)
                with when(link.threads > 1):
                    RUNTIME.write(
                        runtime,
                        parallel_for=POOL.read(link.pool).parallel_for,
                        team=link.pool.address,
                    )
                status.set(call(board.run, link.program, arguments, runtime))
                following.set(link.next[status])
            atomic_swap(own, 0)
            finish(select(status.equals(entry.DONE) | status.equals(entry.MENDED), 1, 0))


class Board:
    """`run_posted(board.address, key, arrays, count)` runs the plan that was posted for a key."""

    def __init__(self) -> None:
        self._words = np.zeros(_BOARD.words, np.int64)
        self._words[:4] = (
            entry.run.address(),
            native.allocate.address(),
            native.release.address(),
            threads.chosen_address(),
        )
        self.address: int = self._words.ctypes.data
        self._held: list[Any] = []
        self._slots: dict[int, int] = {}
        self._posts: dict[tuple[Any, ...], int] = {}
        self._bytes, self._scratch, self._lock = 0, -1, threading.Lock()

    def _keep(self, words: list[int]) -> int:
        self._held.append(array := np.array(words, np.int64))
        return array.ctypes.data

    def _make_room(self, size: int) -> None:
        """Each set of seats is at least twice the last, so the old ones add up to less."""
        if size <= self._scratch:
            return
        size = 1 << max(size - 1, 1 << 16).bit_length()
        self._held += (blocks := [Block(size) for _ in range(_SEATS)])
        seats = [word for block in blocks for word in _SEAT.pack(address=block.address, size=size)]
        self._words[_BOARD.fields["seats"][0]], self._scratch = self._keep(seats), size

    def _link(self, plan: Plan) -> int:
        program = plan.ready
        if program.cycles > _MOST_CYCLES or program.scratch_bytes > _MOST_SCRATCH:
            return 0
        self._make_room(program.scratch_bytes)
        self._held.append(program)
        self._bytes += program.nbytes
        pool, count = ready(program.threads) if program.threads > 1 else (0, 1)
        following = [0] * entry.STATUSES
        for status, second in _seconds(plan):
            following[status] = self._link(second)
        cycles = program.cycles + _CALL_CYCLES
        return self._keep(
            _LINK.pack(
                program=program.address, pool=pool, threads=count, cycles=cycles, next=following
            )
        )

    def post(self, key: int, plan: Plan, places: list[int]) -> None:
        """Have calls with this key run the plan, on arrays that go to these of its places."""
        if hosts.current.get() is not hosts.PROCESS or threads.loan.get():
            return
        count, first = threads.get_num_threads(), _BOARD.fields["slots"][0]
        state = key, count, _outline(plan)
        with self._lock:
            probes = (first + (key + n) % _SLOTS for n in range(_PROBES))
            slot = self._slots.get(key) or next((at for at in probes if not self._words[at]), 0)
            is_new = slot and state not in self._posts and self._bytes < _MOST_BYTES
            if is_new and (link := self._link(plan)):
                places = [*places, *[0] * (entry.MOST_ARGUMENTS - len(places))]
                self._posts[state] = self._keep(
                    _POST.pack(key=key, threads=count, places=places, first=link)
                )
            if state in self._posts:
                self._slots[key], self._words[slot] = slot, self._posts[state]


def _seconds(plan: Plan) -> list[tuple[int, Plan]]:
    """The statuses after which one other plan does all the work."""
    found = ((status, plan.seconds.get(status, ())) for status in _FOLLOWED)
    return [(status, plans[0]) for status, plans in found if len(plans) == 1]


def _outline(plan: Plan) -> tuple[Any, ...]:
    return tuple((status, _outline(second)) for status, second in _seconds(plan))
