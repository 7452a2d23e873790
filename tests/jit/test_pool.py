"""The native thread pool, driven directly and from whole programs."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convgrad.jit import host, kernel, machine
from convgrad.jit import pool as pools
from convgrad.jit.control import loop, repeat, when
from convgrad.jit.pool import ARRAYS, JOB, STAGE, ready, runner
from convgrad.jit.threads import borrowing
from convgrad.jit.values import Pointer, Value

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@kernel
def tally(parameters: Pointer, buffers: Pointer, chunk: Value, scratch: Pointer):
    """Count the visit, and count it wrongly if the scratch is shared or a stage has run early."""
    counts = Pointer.at(buffers[0])
    machine.atomic_swap(scratch, chunk)
    for _ in loop(20):
        machine.pause()
    ready = machine.atomic_load(counts + 8 * (parameters[1] - 1 - chunk)) >= parameters[0]
    with when(ready & machine.atomic_load(scratch).equals(chunk)):
        machine.atomic_add(counts + 8 * chunk, 1)


@kernel
def meet(parameters: Pointer, buffers: Pointer, chunk: Value, scratch: Pointer):
    """Wait until all chunks are running at once, which takes a thread for each."""
    arrived, modes = Pointer.at(buffers[0]), Pointer.at(buffers[1])
    machine.atomic_add(arrived, 1)
    for _ in repeat(lambda: machine.atomic_load(arrived) < parameters[1]):
        machine.pause()
    modes[chunk] = machine.get_float_mode()


@kernel
def flip_float_mode(parameters: Pointer, buffers: Pointer, chunk: Value, scratch: Pointer):
    flush, mode = 1 << (15 if host().is_x86 else 24), machine.get_float_mode()
    machine.set_float_mode((mode | flush) - (mode & flush))


def run(work, chunks, threads, *arrays, stages=1):
    parameters = np.array([(stage, chunks) for stage in range(stages)], "int64")
    table = np.array(
        [
            STAGE.pack(work=work.address(), parameters=row.ctypes.data, end=chunks, threaded=1)
            for row in parameters
        ],
        "int64",
    )
    words = JOB.pack(stages=table.ctypes.data, count=stages, shared_bytes=64, thread_bytes=64)
    job, scratch = np.array(words, "int64"), np.ones(8 * (threads + 1), "int64")
    with borrowing(threads):
        pool, started = ready()
    assert started == threads
    slots = [*arrays, *[scratch] * (ARRAYS - len(arrays))]
    assert runner()(pool, job.ctypes.data, threads, scratch.ctypes.data, *slots) == 0


def check_tally(chunks, threads):
    counts = np.zeros(chunks, "int64")
    run(tally, chunks, threads, counts, stages=20)
    assert counts.tolist() == [20] * chunks


def run_program(source):
    opening = "import os, signal, threading, time, numpy as np, convgrad as cg\n"
    command = [sys.executable, "-c", opening + textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("chunks", [1, 2, 5, 301])
def test_each_chunk_runs_once_with_its_own_scratch_and_stages_keep_order(chunks, threads):
    check_tally(chunks, threads)


def test_callers_may_compete_for_the_pool():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check_tally, range(1, 81), [2, 3, 7, 1] * 20))


def test_sleeping_workers_wake():
    for pause in (0, 1e-4, 3e-4, 1e-3, 0.05) * 2:
        time.sleep(pause)
        arrived = np.zeros(1, "int64")
        run(meet, 3, 3, arrived, np.zeros(3, "int64"))
        assert arrived[0] == 3


def test_idle_workers_go_to_sleep():
    check_tally(50, 7)
    seats = pools._pools[0]._words[pools._SEATS_AT :].reshape(-1, pools._SEAT.words)
    asleep = seats[1:7, pools._SEAT.fields["asleep"][0]]
    for _ in range(2000):
        if asleep.all():
            break
        time.sleep(0.01)
    assert asleep.all()


@pytest.mark.skipif(not (host().is_x86 or host().is_arm), reason="no float mode to read")
def test_workers_take_on_the_float_mode_of_the_caller():
    plain, flipped = np.zeros((2, 3), "int64")
    run(meet, 3, 3, np.zeros(1, "int64"), plain)
    run(flip_float_mode, 1, 1)
    try:
        run(meet, 3, 3, np.zeros(1, "int64"), flipped)
    finally:
        run(flip_float_mode, 1, 1)
    assert len(set(plain)) == len(set(flipped)) == 1
    assert plain[0] != flipped[0]


@posix_only
def test_fork_and_exit_while_another_thread_is_in_a_call():
    source = """
        cg.set_num_threads(3)
        x, w = np.ones((4, 16, 60, 60), "float32"), np.ones((16, 16, 3, 3), "float32")
        def right():
            return (cg.conv(x, w, algorithm="direct") == 144).all()
        def busy():
            while right():
                pass
            os._exit(2)
        right()
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(0 if right() else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert run_program(source) == ["0"] * 5
