"""The native thread pool, driven directly and from whole programs."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jit.loops import check_float_mode, check_meeting, check_stop, check_tally

from convgrad.jit import host
from convgrad.jit import pool as pools

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def run_program(source):
    opening = "import os, signal, threading, time, numpy as np, convgrad as cg\n"
    command = [sys.executable, "-c", opening + textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("chunks", [1, 2, 5, 301])
def test_each_chunk_runs_once_with_its_own_scratch_and_loops_keep_order(chunks, threads):
    check_tally(chunks, threads)


def test_callers_may_compete_for_the_pool():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check_tally, range(1, 81), [2, 3, 7, 1] * 20))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_loop_can_be_stopped(threads):
    check_stop(threads)


@pytest.mark.parametrize("threads", [3, 7, 16])
def test_sleeping_workers_wake(threads):
    for pause in (0, 1e-4, 3e-4, 1e-3, 0.05) * 2:
        time.sleep(pause)
        check_meeting(threads)
        check_meeting(2)  # which leaves the others out


def test_idle_workers_go_to_sleep():
    check_tally(50, 7)
    seats = pools._pools[None]._words[pools.POOL.words :].reshape(-1, pools._SEAT.words)
    asleep = seats[1:7, pools._SEAT.fields["asleep"][0]]
    for _ in range(2000):
        if asleep.all():
            break
        time.sleep(0.01)
    assert asleep.all()


@pytest.mark.skipif(not (host().is_x86 or host().is_arm), reason="no float mode to read")
def test_workers_take_on_the_float_mode_of_the_caller():
    check_float_mode(3)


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
