"""How many threads a call may use."""

from __future__ import annotations

import math
import operator
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

MAX_THREADS = 256

_count = 0


class Loan(NamedTuple):
    """A host's terms for the calls that it makes: how many threads, and perhaps whose."""

    threads: int
    team: int = 0
    """The address of an OpenMP runtime's `GOMP_parallel`, to run on its threads instead of ours."""


loan: ContextVar[Loan | None] = ContextVar("loan", default=None)


@contextmanager
def borrowing(threads: int, team: int = 0) -> Iterator[None]:
    """Within the block, and for this thread alone, calls follow a host's terms."""
    token = loan.set(Loan(min(max(threads, 1), MAX_THREADS), team))
    try:
        yield
    finally:
        loan.reset(token)


def get_num_threads() -> int:
    """The number of threads that a call may use, the caller's included.

    It starts as `CONVGRAD_NUM_THREADS`, else `OMP_NUM_THREADS`, else the number of cores that
    the process may run on.
    """
    global _count
    if guest := loan.get():
        return guest.threads
    if not _count:
        _count = min(_from_environment() or _usable_cores(), MAX_THREADS)
    return _count


def set_num_threads(n: int) -> None:
    """Use up to `n` threads from now on. Results do not depend on it."""
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _count = operator.index(n)


def _from_environment() -> int:
    for name in ("CONVGRAD_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP allows a list, one count for each level of nesting.
        text = os.environ.get(name, "").split(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            return int(text)
        if text:
            warnings.warn(f"ignoring {name}={text!r}: not a positive integer", stacklevel=3)
    return 0


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no container, or no quota ("max")
        return cores


def _register_with_threadpoolctl() -> None:
    """threadpoolctl finds libraries by file name, so the pool goes by llvmlite's."""
    import threadpoolctl

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "convgrad"
        filename_prefixes = ("libllvmlite", "llvmlite")

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(min(max(num_threads, 1), MAX_THREADS))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)
    # Loaded now, so that a limit set before the first call is seen.
    import llvmlite.binding  # noqa: F401


_register_with_threadpoolctl()
