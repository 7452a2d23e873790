"""Parallel loops that show how they were run, on the pool or on whatever team is on loan."""

import ctypes

import numpy as np

from convgrad.jit import host, kernel, machine
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.pool import POOL, ready
from convgrad.jit.record import Record
from convgrad.jit.values import Pointer, Value, Variable, select

JOB = Record("chunks turn counts* notes*")
_PATIENCE = 2_000_000_000  # spins; a thread that never comes fails a test instead of hanging it


def _job(job, chunk):
    with when(chunk < 0):  # the caller is waiting
        finish()
    return JOB.read(job)


@kernel
def tally(state: Pointer, chunk: Value, thread: Value):
    """Count the visit, unless two threads share a number or the last loop has not ended."""
    job = _job(state, chunk)
    machine.atomic_swap(job.notes + 8 * thread, chunk)
    for _ in loop(20):
        machine.pause()
    in_turn = machine.atomic_load(job.counts + 8 * (job.chunks - 1 - chunk)) >= job.turn
    with when(in_turn & machine.atomic_load(job.notes + 8 * thread).equals(chunk)):
        machine.atomic_add(job.counts + 8 * chunk, 1)


@kernel
def stop(state: Pointer, chunk: Value, thread: Value):
    """Ask for a stop from the tenth visit on, as a program does once it is in doubt."""
    job = _job(state, chunk)
    machine.atomic_add(job.counts + 8 * chunk, 1)
    finish(select(machine.atomic_add(job.notes, 1) >= 9, 1, 0))


@kernel
def meet(state: Pointer, chunk: Value, thread: Value):
    """Wait until all chunks are running at once, which takes a thread for each."""
    job, spins = _job(state, chunk), Variable(0)
    machine.atomic_add(job.counts, 1)
    for _ in repeat(lambda: (machine.atomic_load(job.counts) < job.chunks) & (spins < _PATIENCE)):
        machine.pause()
        spins.add(1)
    job.notes[thread] = machine.get_float_mode()


@kernel
def _flip_float_mode():
    flush, mode = 1 << (15 if host().is_x86 else 24), machine.get_float_mode()
    machine.set_float_mode((mode | flush) - (mode & flush))


@kernel
def _enter(pool: Pointer, threads: Value, work: Value, job: Pointer):
    call(POOL.read(pool).parallel_for, pool, threads, work, job, JOB.read(job).chunks)


def _run(generator, *words):
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(generator.address())(*words)


def run(work, chunks, threads, turns=1):
    """Return the counts, a word for each chunk, and the notes, one for each thread."""
    pool, started = ready(threads)
    assert started == threads
    counts, notes = np.zeros(chunks, "int64"), np.full(threads + 64, -1 if work is meet else 0)
    for turn in range(turns):
        job = np.array([chunks, turn, counts.ctypes.data, notes.ctypes.data], "int64")
        _run(_enter, pool, threads, work.address(), job.ctypes.data)
    assert notes[threads:].tolist() == [notes[-1]] * 64, "a thread's number was too high"
    return counts, notes[:threads]


def check_tally(chunks, threads):
    assert run(tally, chunks, threads, turns=20)[0].tolist() == [20] * chunks


def check_stop(threads):
    counts, _ = run(stop, 5000, threads)
    # Each visit to a share may take one more chunk. There are three visits for each thread.
    assert counts.max() == 1 and 10 <= counts.sum() <= 9 + 3 * threads
    check_tally(50, threads)


def check_meeting(threads):
    """Return each thread's float mode."""
    _, modes = run(meet, threads, threads)
    assert (modes != -1).all(), "a thread stayed away"
    return modes


def check_float_mode(threads):
    plain = check_meeting(threads)
    _run(_flip_float_mode)
    try:
        flipped = check_meeting(threads)
    finally:
        _run(_flip_float_mode)
    assert len(set(plain)) == len(set(flipped)) == 1
    assert plain[0] != flipped[0]
