"""Where the process may run, which is not always where its calling thread may.

Asked to bind threads, an OpenMP runtime pins the thread that loads it to the first of its
*places*, and new threads inherit the pin. The places are cut from the mask that the process had.
"""

import ctypes
import os
import sys
from collections.abc import Callable

import threadpoolctl

from convgrad.jit.topology import Cpus, topology
from convgrad.process import Result, undisturbed

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def allowed_cpus() -> Cpus:
    """The caller's affinity, without a pin that OpenMP put on it."""
    machine = Cpus().union(*topology().fast, *topology().slow)
    if sys.platform == "linux":
        own = Cpus(os.sched_getaffinity(0))
        if own < machine and any(name in os.environ for name in _BINDING):
            for places in undisturbed(_openmp_places):
                if places and places[0] == own:
                    return own.union(*places)
        return own
    if sys.platform == "win32":
        mask, whole, process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.GetProcessAffinityMask(process, *map(ctypes.byref, (mask, whole)))
        if mask.value != whole.value:  # a mask covers one group of 64, taken to be the first
            return Cpus(cpu for cpu in range(64) if mask.value >> cpu & 1) or machine
    return machine


def unpinned(start: Callable[[], Result]) -> Result:
    """Call `start`, so that the threads that it starts may run on all of the process's cores."""
    if sys.platform != "linux":  # only there does a thread inherit its starter's affinity
        return start()
    own, allowed = os.sched_getaffinity(0), allowed_cpus()

    def widened() -> Result:
        os.sched_setaffinity(0, allowed)
        try:
            return start()
        finally:
            os.sched_setaffinity(0, own)

    return start() if allowed == Cpus(own) else undisturbed(widened)


def _openmp_places() -> list[list[Cpus]]:
    """The places of each runtime that is loaded. Those before OpenMP 4.5 cannot tell."""
    found = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    runtimes = [each.dynlib for each in found if hasattr(each.dynlib, "omp_get_num_places")]
    return [[_place(each, n) for n in range(each.omp_get_num_places())] for each in runtimes]


def _place(runtime: ctypes.CDLL, number: int) -> Cpus:
    cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(number))()
    runtime.omp_get_place_proc_ids(number, cpus)
    return Cpus(cpus)
