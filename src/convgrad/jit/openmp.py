"""Finding how to start a parallel region on the OpenMP runtime that a host uses."""

import ctypes
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


class Team(NamedTuple):
    """Addresses in an OpenMP runtime."""

    fork: int
    """`GOMP_parallel`, or with a `location` Intel's `__kmpc_fork_call`, all that Windows has."""
    thread_number: int
    location: int = 0


# Intel's `ident_t`: four 32-bit words, whose flags say that C calls, and a place in a source.
_SOURCE = ctypes.create_string_buffer(b";convgrad;parallel_for;0;0;;")
_LOCATION = (ctypes.c_int64 * 3)(2 << 32, 0, ctypes.addressof(_SOURCE))
_FORKS = {"GOMP_parallel": 0, "__kmpc_fork_call": ctypes.addressof(_LOCATION)}


def find_team(libraries: Iterable[str], forks: Iterable[str] = _FORKS) -> Team | None:
    """The team of the first of some loaded libraries that is an OpenMP runtime or links to one."""
    for path in libraries:
        for name in forks:
            with suppress(OSError, AttributeError):
                functions = (ctypes.CDLL(path)[each] for each in (name, "omp_get_thread_num"))
                fork, number = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
                return Team(fork, number, _FORKS[name])
    return None
