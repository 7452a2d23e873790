"""Where the thread count comes from."""

import numpy as np
import pytest
import threadpoolctl

from convgrad.jit import get_num_threads, set_num_threads, threads


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    monkeypatch.setattr(threads, "_count", 0)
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
