"""How many threads a call may use."""

import ctypes
import operator
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import threadpoolctl

from convgrad.jit.affinity import allowed_cpus
from convgrad.jit.openmp import Team
from convgrad.jit.topology import topology

MAX_THREADS = 256

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_count = ctypes.c_int64(0)


class Loan(NamedTuple):
    """A host's terms for the calls that it makes: how many threads, and perhaps whose."""

    threads: int
    team: Team | None = None
    """An OpenMP runtime, to run on its threads instead of ours."""


class _Loans:
    """A loan lasts while its lock is held. Ctrl-C can skip an `__exit__` written in Python."""

    def __init__(self) -> None:
        self._terms: ContextVar[tuple[tuple[Loan, threading.Lock], ...]]
        self._terms = ContextVar("loans", default=())

    def get(self) -> Loan | None:
        for terms, lock in self._terms.get():
            if lock.locked():
                return terms
        return None

    def offer(self, terms: Loan) -> threading.Lock:
        lock = threading.Lock()
        self._terms.set(((terms, lock), *[pair for pair in self._terms.get() if pair[1].locked()]))
        return lock


loan = _Loans()


def borrowing(threads: int, team: Team | None = None) -> AbstractContextManager[Any, None]:
    """Within the block, and for this thread alone, calls follow a host's terms."""
    return loan.offer(Loan(min(max(threads, 1), MAX_THREADS), team))


def get_num_threads() -> int:
    """The number of threads that a call may use, the caller's included.

    It starts as `CONVGRAD_NUM_THREADS`, else `OMP_NUM_THREADS`, else the number of performance
    cores that the process may run on.
    """
    if guest := loan.get():
        return guest.threads
    if not _count.value:
        _count.value = min(_from_environment() or _usable_cores(), MAX_THREADS)
    return _count.value


def set_num_threads(n: int) -> None:
    """Use up to `n` threads from now on. Results do not depend on it."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _count.value = operator.index(n)


def chosen_address() -> int:
    """Where native code can read that number."""
    return ctypes.addressof(_count)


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
    quotas = map(_quota, _control_groups()) if sys.platform == "linux" else []
    return min([topology().cores_among(allowed_cpus()), *filter(None, quotas)])


def _control_groups() -> Iterator[Path]:
    """The folders of this process's groups and of all groups above, since each quota applies.

    A container may see only its own group, mounted at the top. That is among those above.
    """
    yield _CGROUPS
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        group = Path(name.lstrip("/"))
        if not controllers:  # version 2 has one tree
            trees = [_CGROUPS]
        elif "cpu" in controllers.split(","):
            trees = [_CGROUPS / controllers, _CGROUPS / "cpu"]
        else:
            continue
        if ".." not in group.parts:  # else the group lies outside what is mounted
            yield from (tree / part for tree in trees for part in (group, *group.parents))


def _quota(group: Path) -> int:
    """The cores that a group's quota can keep busy, or 0 if it has none ("max" or -1)."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                return -(-quota // period)
    return 0


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds libraries by file name, so the pool goes by llvmlite's."""

    user_api = internal_api = "convgrad"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MAX_THREADS))

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
