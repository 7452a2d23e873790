"""Where work on arrays is left: done at once, or put on a tape and replayed in one native call."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.runtime import entry, hosts
from convgrad.cpu.runtime.driver import POLL_CYCLES
from convgrad.cpu.runtime.entry import ARENA_BASE, CALL, MOST_ARGUMENTS, NO_BASE, SEQUENCE
from convgrad.cpu.runtime.hosts import Ready
from convgrad.cpu.runtime.memory import LINE, SMALL_BYTES
from convgrad.cpu.runtime.plan import Plan
from convgrad.geometry import Array
from convgrad.jit import get_num_threads

_BYTE = np.dtype(np.uint8)

Task = Plan | Callable[..., object]


class Host:
    """Whoever is given one may look at the forms of arrays, but leaves their cells to it."""

    def new(self, shape: Sequence[int], dtype: Any) -> Array:
        return hosts.empty(tuple(shape), np.dtype(dtype))

    def constant(self, array: Array) -> Array:
        """An array whose memory stays where it is, and its views."""
        return array

    def may_overwrite(self, result: Array, operands: Sequence[Array]) -> None:
        """The next task reads each cell of its operands only to make that of its new result."""

    def run(self, task: Task, *arrays: Array | None) -> None:
        task.run(*arrays) if isinstance(task, Plan) else task(*arrays)


NOW = Host()


class Place(NamedTuple):
    """An array as a part of one of a tape's buffers. A constant's is -1."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def span(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + self.dtype.itemsize

    def over(self, memory: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, 0, self.strides)


class Tape(Host):
    """Its arrays are stand-ins whose memory is never touched, and so costs nothing."""

    def __init__(self) -> None:
        self.buffers: list[Array] = []
        self.held: list[object] = []
        self.held_bytes = 0
        self.work: list[tuple[Task, list[Place | None]]] = []
        self._numbers: dict[int, int] = {}
        self._heirs: dict[int, set[int]] = {}  # the buffers whose place each may take at once

    def stand_in(self, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Array:
        place = Place(len(self.buffers), 0, tuple(shape), tuple(strides), np.dtype(dtype))
        # In the heap, large ones would leave holes between the plans that are made meanwhile.
        room = mmap.mmap(-1, place.span) if place.span > SMALL_BYTES else bytearray(place.span)
        self.buffers.append(buffer := np.frombuffer(room, _BYTE))
        self._numbers[id(buffer)] = place.buffer
        return place.over(buffer)

    def new(self, shape: Sequence[int], dtype: Any) -> Array:
        return self.stand_in(shape, dtype, np.empty(shape, dtype).strides)

    def constant(self, array: Array) -> Array:
        self.hold(array)
        self._numbers[id(_owner(array))] = -1
        return array

    def hold(self, thing: object, nbytes: int = 0) -> None:
        """Keep what the work points into, for as long as it can be replayed."""
        self.held.append(thing)
        self.held_bytes += nbytes

    def branch(self) -> "Tape":
        """An empty tape that knows the same constants."""
        other = Tape()
        other._numbers = {owner: n for owner, n in self._numbers.items() if n < 0}
        return other

    def place(self, array: Array) -> Place:
        if id(owner := _owner(array)) not in self._numbers:
            raise RuntimeError("internal error: an array was made behind its tape's back")
        buffer = self._numbers[id(owner)]
        offset = array.ctypes.data - (0 if buffer < 0 else owner.ctypes.data)
        return Place(buffer, offset, array.shape, array.strides, array.dtype)

    def is_whole(self, place: Place) -> bool:
        return not place.offset and place.span == self.buffers[place.buffer].nbytes

    def may_overwrite(self, result: Array, operands: Sequence[Array]) -> None:
        own, others = self.place(result), list(map(self.place, operands))
        unlike = {each.buffer for each in others if each._replace(buffer=own.buffer) != own}
        self._heirs[own.buffer] = {each.buffer for each in others} - unlike

    def run(self, task: Task, *arrays: Array | None) -> None:
        self.work.append((task, [None if a is None else self.place(a) for a in arrays]))

    def share(self, apart: Sequence[int]) -> tuple[dict[int, int], int]:
        """Place buffers in an arena, over those no longer needed. Return offsets and its size."""
        inner = set(range(len(self.buffers))).difference(apart)
        uses = [inner.intersection(p.buffer for p in places if p) for _, places in self.work]
        last = {buffer: turn for turn, used in enumerate(uses) for buffer in used}
        offsets: dict[int, int] = {}
        live: list[tuple[int, int, int]] = []
        size = 0
        for turn, used in enumerate(uses):
            live = [each for each in live if last[each[2]] >= turn]
            for buffer in sorted(used - offsets.keys()):
                start, length = 0, -(-self.buffers[buffer].nbytes // LINE) * LINE
                for low, high, _ in sorted(live):
                    start = start if start + length <= low else max(start, high)
                # Writing over what was just read spares fetching the lines that are written.
                for low, _, other in live:
                    if last[other] == turn and other in self._heirs.get(buffer, ()):
                        start = low
                live.append((start, start + length, buffer))
                offsets[buffer], size = start, max(size, start + length)
        return offsets, size


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Replay:
    """A tape's work. Each run is given its `outer` buffers, and the others share an arena."""

    def __init__(self, tape: Tape, outer: Sequence[int]) -> None:
        offsets, self.arena_bytes = tape.share(outer)
        bases = {-1: (NO_BASE, 0)}
        bases |= {buffer: (ARENA_BASE, offset) for buffer, offset in offsets.items()}
        bases |= {buffer: (ARENA_BASE + 1 + n, 0) for n, buffer in enumerate(outer)}

        def based(place: Place) -> Place:
            base, offset = bases[place.buffer]
            return place._replace(buffer=base, offset=offset + place.offset)

        self._work = [(task, [p and based(p) for p in places]) for task, places in tape.work]
        self._held, self._outer = tape.held, len(outer)
        self._last: tuple[object, list[tuple[int, Ready | None]]] = None, []
        self.nbytes = sum(getattr(task, "nbytes", 0) + 2048 for task, _ in self._work)
        self.nbytes += tape.held_bytes

    def __len__(self) -> int:
        return len(self._work)

    def _sequence(self) -> tuple[Ready, list[Ready | None]]:
        """The record of all calls, as yet with no needs, and the program of each that is a plan."""
        programs = [task.ready if isinstance(task, Plan) else None for task, _ in self._work]
        calls = np.zeros((len(programs), CALL.words), np.int64)
        for call, program, (_, places) in zip(calls, programs, self._work, strict=True):
            pairs = [*places, *[None] * (MOST_ARGUMENTS - len(places))]
            words = [word for place in pairs for word in (place or (NO_BASE, 0))[:2]]
            call[:] = CALL.pack(program=program.address if program else 0, places=words)
        words = SEQUENCE.pack(run=entry.run.address(), arguments=2, calls=calls.ctypes.data)
        record = np.array(words, np.int64)
        return Ready(record.ctypes.data, 0, 1, 0, 0, (record, calls, programs)), programs

    def whole(self) -> Ready:
        """One program for `run_each`, of a tape that has only plans."""
        empty, programs = self._sequence()
        if None in programs:
            raise RuntimeError("internal error: native code cannot replay a task of Python's")
        return functools.reduce(_joined, filter(None, programs), empty)

    def _stretches(self) -> list[tuple[int, Ready | None]]:
        """Where each run of plans ends, and its program. Python does the other tasks."""
        empty, programs = self._sequence()
        stretches: list[tuple[int, Ready | None]] = []
        for end, program in enumerate(programs, 1):
            last = stretches[-1][1] if stretches else None
            if program and last and last.cycles < POLL_CYCLES:  # then Python looks for Ctrl-C
                stretches[-1] = end, _joined(last, program)
            else:
                stretches.append((end, program and _joined(empty, program)))
        return stretches

    def run(self, addresses: Sequence[int], arena: Array | None = None) -> None:
        """Nothing checks that the buffers, or an arena that is given, are large enough."""
        if len(addresses) != self._outer:
            raise TypeError(f"the replay takes {self._outer} buffers, not {len(addresses)}")
        runtime, (terms, stretches) = hosts.current.get(), self._last
        if terms != (now := (runtime, get_num_threads())):
            self._last = now, (stretches := self._stretches())
        if arena is None:
            arena = runtime.empty((self.arena_bytes,), _BYTE)
        bases, turn = np.array([0, 0, 0, 0, *addresses], np.int64), 0
        for end, program in stretches:
            while turn < end:
                status = entry.DONE
                if program:
                    bases[0], bases[1] = turn, end
                    if not (status := runtime.run(program, (bases, arena), entry.run_each)):
                        break
                    turn = bases.item(0)
                bases[ARENA_BASE] = arena.ctypes.data
                task, places = self._work[turn]
                arrays = [place and _array_at(bases.item(place.buffer), place) for place in places]
                task.finish(status, arrays) if isinstance(task, Plan) else task(*arrays)
                turn += 1
            turn = end


def _joined(whole: Ready, program: Ready) -> Ready:
    return whole._replace(
        scratch_bytes=max(whole.scratch_bytes, program.scratch_bytes),
        threads=max(whole.threads, program.threads),
        cycles=whole.cycles + program.cycles,
    )


def _array_at(base: int, place: Place) -> Array:
    return place.over((ctypes.c_char * place.span).from_address(base + place.offset))
