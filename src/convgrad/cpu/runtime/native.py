"""The runtime of a call from Python, in generated code: an arena, the thread pool and Ctrl-C."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from convgrad.cpu.runtime import entry
from convgrad.cpu.runtime.driver import RUNTIME
from convgrad.jit import Kernel, kernel
from convgrad.jit.control import call, finish, loop, when
from convgrad.jit.pool import POOL, address_of
from convgrad.jit.record import Record
from convgrad.jit.values import I32, I64, Pointer, Value, maximum, stack

ARENA = Record("start used size alignment")
_SERVICES = Record("run allocate release poll save restore check")
_POLLING = Record(f"runtime:{RUNTIME.words} services* thread_state")

# The C ABIs fix an array's data pointer just after the object's header, and a tuple's items after
# its own. Reading them there saves over a microsecond an array against `ctypes.data`.
_LAYOUT = {"data_at": object.__basicsize__, "items_at": tuple.__basicsize__}


@kernel
def allocate(memory: Pointer, size: Value, thread: Value, threads: Value) -> None:
    """A thread's buffers begin where they did in the program before, if there is room for that.

    Elsewhere they would lie on lines that another core holds. The arena need be no larger for it,
    since the threads ask in turn and each for as much.
    """
    arena = ARENA.read(memory)
    start = maximum(arena.used, (arena.size // threads & (0 - arena.alignment)) * thread)
    with when((size < 0) | (size > arena.size - start)):
        finish(0)
    ARENA.write(memory, used=start + ((size + arena.alignment - 1) & (0 - arena.alignment)))
    finish(arena.start + start)


@kernel
def release(memory: Pointer) -> None:
    ARENA.write(memory, used=0)


@kernel
def _poll(runtime: Pointer) -> None:
    """Let Python run its signal handlers. If one raises, the run stops and ctypes raises that."""
    polling = _POLLING.read(runtime)
    services = _SERVICES.read(polling.services)
    with when(RUNTIME.read(runtime).cancel.equals(0)):
        call(services.restore, polling.thread_state)
        RUNTIME.write(runtime, cancel=call(services.check).to(I32).to(I64))
        call(services.save)


@kernel
def _enter(
    table: Pointer,
    program: Pointer,
    arrays: Pointer,
    pool: Pointer,
    threads: Value,
    scratch: Value,
    size: Value,
    *,
    data_at: int,
    items_at: int,
) -> None:
    services, arguments = _SERVICES.read(table), stack(I64, entry.MOST_ARGUMENTS)
    for i in loop(entry.PROGRAM.read(program).arguments):
        arguments[i] = Pointer.at((arrays + items_at)[i] + data_at)[0] if data_at else arrays[i]
    memory, runtime = stack(I64, ARENA.words), stack(I64, _POLLING.words)
    ARENA.write(memory, start=scratch, used=0, size=size, alignment=entry.ALIGNMENT)
    RUNTIME.write(runtime, allocate=services.allocate, release=services.release, cancel=0)
    RUNTIME.write(runtime, memory=memory.address, threads=threads, poll=services.poll)
    with when(threads > 1):
        RUNTIME.write(runtime, parallel_for=POOL.read(pool).parallel_for, team=pool.address)
    with when(services.poll.equals(0)):
        finish(call(services.run, program, arguments, runtime))
    _POLLING.write(runtime, services=table.address, thread_state=call(services.save))
    status = call(services.run, program, arguments, runtime)
    call(services.restore, _POLLING.read(runtime).thread_state)
    finish(status)


@functools.cache
def runner(polls: bool, start: Kernel = entry.run, packed: bool = False) -> Callable[..., int]:
    """`run(program, arrays, pool, threads, scratch, size)`, for a tuple of arrays, or else the
    bytes of their `packed` addresses.

    Either kind runs without the GIL. One that `polls` takes it now and then, for signal handlers.
    """
    probe = (np.empty(1),)
    first = ctypes.c_void_p.from_address(id(probe) + _LAYOUT["items_at"]).value
    data = ctypes.c_void_p.from_address(id(probe[0]) + _LAYOUT["data_at"]).value
    if (first, data) != (id(probe[0]), probe[0].ctypes.data):
        raise RuntimeError(
            "this Python or NumPy lays objects out in a way that convgrad can't read"
        )
    words = _SERVICES.pack(
        run=start.address(),
        allocate=allocate.address(),
        release=release.address(),
        poll=_poll.address() if polls else 0,
        save=address_of("PyEval_SaveThread"),
        restore=address_of("PyEval_RestoreThread"),
        check=address_of("PyErr_CheckSignals"),
    )
    prototype, word = ctypes.PYFUNCTYPE if polls else ctypes.CFUNCTYPE, ctypes.c_void_p
    enter = prototype(ctypes.c_int64, word, word, word if packed else ctypes.py_object, *[word] * 4)
    layout = dict.fromkeys(_LAYOUT, 0) if packed else _LAYOUT
    services = (ctypes.c_int64 * len(words))(*words)
    return functools.partial(enter(_enter.address(**layout)), services)
