"""Where the thread count comes from."""

import os
import sys

import numpy as np
import pytest
import threadpoolctl
from faults.programs import linux_only, run

from convgrad.jit import get_num_threads, set_num_threads, threads


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    monkeypatch.setattr(threads._count, "value", 0)
    monkeypatch.delenv("CONVGRAD_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("3", "5", 3), ("", "5", 5), ("", " 4,2", 4), ("99999", "", threads.MAX_THREADS)],
)
def test_environment(ours, openmp, expected, monkeypatch):
    monkeypatch.setenv("CONVGRAD_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert get_num_threads() == expected


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_a_bad_variable_is_reported_and_passed_over(text, monkeypatch):
    monkeypatch.setenv("CONVGRAD_NUM_THREADS", text)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    with pytest.warns(UserWarning, match="CONVGRAD_NUM_THREADS"):
        assert get_num_threads() == 5


@pytest.mark.parametrize(
    ("value", "error"),
    [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError), ("2", TypeError)],
)
def test_a_bad_count_is_refused_and_changes_nothing(value, error):
    set_num_threads(np.int8(3))
    with pytest.raises(error, match="number of threads"):
        set_num_threads(value)
    assert get_num_threads() == 3


def test_threadpoolctl_limits_and_restores():
    set_num_threads(3)
    with threadpoolctl.threadpool_limits(1):
        assert get_num_threads() == 1
    assert get_num_threads() == 3
    assert "convgrad" in {library["user_api"] for library in threadpoolctl.threadpool_info()}


def test_loans_nest_and_end_with_no_python_that_an_interrupt_could_skip():
    set_num_threads(3)
    entered, before = [], sys.getprofile()
    with threads.borrowing(5):
        with threads.borrowing(7):
            assert get_num_threads() == 7
            sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
        sys.setprofile(before)
        assert get_num_threads() == 5
    assert (get_num_threads(), entered) == (3, [])


@linux_only
@pytest.mark.parametrize("taskset", [False, True])
def test_a_pin_by_openmp_is_undone_but_not_one_by_the_user(taskset, tmp_path):
    pytest.importorskip("torch")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    source = """
        if sys.argv[1] == "True":
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        from convgrad.jit import threads
        whole, cores = os.sched_getaffinity(0), threads._usable_cores()
        import ctypes, importlib.util, pathlib
        folder = pathlib.Path(importlib.util.find_spec("torch").origin).parent
        bundled = next(folder.glob("lib/libgomp*"), None)  # this pins, and is far quicker to load
        ctypes.CDLL(bundled) if bundled else importlib.import_module("torch")
        pin, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        print(len(pin), cg.get_num_threads() == cores)
        cg.set_num_threads(3)
        step()
        workers = set(os.listdir("/proc/self/task")) - before
        print(*(os.sched_getaffinity(int(worker)) == whole for worker in workers))
        print(os.sched_getaffinity(0) == pin)
    """
    words = run(tmp_path, source, taskset, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert words == ["1", "True", "True", "True", "True"]
