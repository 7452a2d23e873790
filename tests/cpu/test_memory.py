"""Reuse of result and scratch memory must never be visible to the caller."""

import gc
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convgrad.cpu.runtime import memory

FLOAT = np.dtype("float32")
SHAPE = (64, 1024)


@pytest.fixture(autouse=True)
def empty_shelves():
    memory.release()


def held_after(action):
    """Return the bytes that `action` leaves allocated."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(0, 3), (2, 3), SHAPE, (3, 5, 7001)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_a_result_is_an_ordinary_array(shape, dtype):
    result = memory.empty(shape, np.dtype(dtype))
    assert (type(result), result.shape, result.dtype) == (np.ndarray, shape, dtype)
    assert result.flags.c_contiguous and result.flags.writeable and result.flags.aligned
    result.fill(3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)), np.full(shape, 3))


def test_a_dropped_result_is_reused():
    address = memory.empty(SHAPE, FLOAT).ctypes.data
    other = np.empty(SHAPE, FLOAT)  # would take the place of memory that was really freed
    assert memory.empty(SHAPE, FLOAT).ctypes.data == address != other.ctypes.data


@pytest.mark.parametrize(
    "keep",
    [lambda a: a, lambda a: a[5, ::-2], lambda a: a.T.view("i4"), memoryview, np.from_dlpack],
    ids=["itself", "slice", "view", "buffer", "dlpack"],
)
def test_memory_is_not_reused_while_anything_refers_to_it(keep):
    result = memory.empty(SHAPE, FLOAT)
    result.fill(0)
    kept = keep(result)
    del result
    for _ in range(3):
        memory.empty(SHAPE, FLOAT).fill(1)
    assert not np.any(kept)


def test_a_small_result_does_not_pin_a_large_block():
    memory.empty((8, *SHAPE), FLOAT)
    kept = []
    assert 100_000 <= held_after(lambda: kept.append(memory.empty((25_000,), FLOAT))) < 110_000


def test_idle_results_are_bounded():
    def drop_many():
        results = [memory.empty((n << 20,), FLOAT) for n in (3, 5, 7, 9, 11, 13, 40)]
        results.clear()

    assert held_after(drop_many) < memory.IDLE_LIMIT_BYTES + (1 << 20)


def test_idle_results_stay_bounded_as_they_come_and_go():
    rng, live = np.random.default_rng(0), {}

    def churn():
        for turn in range(400):
            live[rng.integers(6)] = memory.empty((int(2 ** rng.uniform(15, 25.2)),), FLOAT)
            if turn % 20 == 19:
                live.clear()
                assert tracemalloc.get_traced_memory()[0] < memory.IDLE_LIMIT_BYTES + (1 << 20)

    assert held_after(churn) > 0


def test_large_results_are_reused_in_turn():
    shape, made = (25 << 20,), []
    chain = [memory.empty(shape, FLOAT), memory.empty(shape, FLOAT)]
    for _ in range(4):  # as in `y = conv(y, weight)`, with room for only one to be idle
        del chain[0]
        made.append(held_after(lambda: chain.append(memory.empty(shape, FLOAT))))
    assert max(made) < 1 << 20


@pytest.mark.parametrize("megabytes", [1, 50, 200])
def test_dropping_results_runs_no_python_that_could_swallow_an_interrupt(megabytes):
    results, entered = [memory.empty((megabytes << 18,), FLOAT) for _ in range(4)], []
    before = sys.getprofile()
    gc.collect()  # If one came due below, other libraries' callbacks would run.
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    results.clear()
    sys.setprofile(before)
    assert entered == []


def test_idle_scratch_is_bounded():
    def drop_many():
        for block in [memory.take_scratch(10 << 20) for _ in range(40)]:
            memory.give_scratch(block)

    assert held_after(drop_many) < memory.IDLE_LIMIT_BYTES + (64 << 20)


def test_scratch_is_aligned_large_enough_and_not_shared():
    for size in (1, 5000, 100, 20 << 20, 1 << 20):
        first, second = memory.take_scratch(size), memory.take_scratch(size)
        assert first.address % memory.LINE == second.address % memory.LINE == 0
        assert min(first.size, second.size, abs(first.address - second.address)) >= size
        memory.give_scratch(first)
        memory.give_scratch(second)


def test_threads_never_get_the_same_block():
    def hold(number):
        for _ in range(100):
            result = memory.empty(SHAPE, FLOAT)
            result.fill(number)
            assert (result == number).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, range(4)))


def test_an_impossible_size_is_named():
    with pytest.raises(MemoryError, match=r"cannot allocate .* float32 result of shape"):
        memory.empty((1 << 30, 1 << 28), FLOAT)
