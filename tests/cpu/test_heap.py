"""The heap of a training step."""

import mmap
import os
import random
import sys
import threading
import time

import numpy as np
import pytest

from convgrad.cpu.runtime import heap, memory
from convgrad.cpu.runtime.heap import Heap, Life

MIB = 1 << 20


def test_live_arrays_never_share_memory_whatever_is_given_back():
    own = Heap()

    def churn(seed):
        rng, live = random.Random(seed), {}
        for turn in range(400):
            if (old := live.pop(slot := rng.randrange(12), None)) is not None:
                assert (old == seed * 12 + slot + 1).all()
            array = own.take(int(2 ** rng.uniform(16.1, 20)), rng.choice(list(Life)))
            if array is not None:
                live[slot] = array[:]  # A view alone keeps the memory.
                array.fill(seed * 12 + slot + 1)
            if turn % 50 == 0:
                own.give_back()
        done.append(seed)

    done = []
    threads = [threading.Thread(target=churn, args=[seed]) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(done) == 3


def test_free_neighbours_join_and_a_large_request_gets_a_segment_of_its_own():
    own = Heap()
    parts = [own.take(MIB) for _ in range(4)]
    start = parts[1].ctypes.data
    del parts[1:3]
    assert own.take(2 * MIB).ctypes.data == start
    (large := own.take(300 * MIB + 1))[-1] = 7
    assert large.shape == (300 * MIB + 1,) and own.take(MIB).ctypes.data == start


def test_what_lasts_lies_at_the_far_end_of_where_saved_values_were():
    own = Heap()
    saved = own.take(4 * MIB, Life.SAVED)
    start, brief = saved.ctypes.data, own.take(4 * MIB)
    del brief
    assert own.take(MIB, Life.LASTING) is None
    del saved
    assert own.take(MIB, Life.LASTING).ctypes.data == start + 3 * MIB


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's page counts")
def test_idle_pages_go_back_by_themselves(monkeypatch):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE

    def wait_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(heap, "PATIENCE_SECONDS", 0.02)
    own, others = Heap(), set(threading.enumerate())
    idle, kept = own.take(64 * MIB), own.take(MIB)
    idle.fill(1), kept.fill(2)
    full = resident()
    del idle
    wait_until(lambda: [own.take(MIB), resident() < full - 48 * MIB][1])  # as small steps go on
    assert (kept == 2).all()
    del kept
    wait_until(lambda: others.issuperset(threading.enumerate()))


def test_a_shortage_of_memory_empties_the_heap_too():
    heap.HEAP.take(MIB).fill(1)
    memory.release()
    assert sys.platform != "linux" or not heap.HEAP.take(MIB).all()


def test_without_room_for_a_segment_the_caller_is_sent_elsewhere(monkeypatch):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    own = Heap()
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", refuse)
        assert own.take(MIB) is None
    assert own.take(MIB).size == MIB


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_childs_writes_are_its_own_and_it_holds_no_idle_pages():
    array = heap.HEAP.take(MIB)
    array.fill(1), heap.HEAP.take(MIB).fill(1)
    if not (child := os.fork()):
        array.fill(2)
        os._exit(int(sys.platform == "linux" and heap.HEAP.take(MIB).any()))
    assert os.waitpid(child, 0)[1] == 0
    assert np.all(array == 1)
