"""Loops on a real OpenMP runtime's team, through each of the two interfaces.

A runtime is loaded in a process of its own, since two in one process may refuse to start.
"""

import ctypes.util
import re
from pathlib import Path

import pytest
from faults.programs import run

from convgrad.jit import pool
from convgrad.jit.openmp import find_team
from convgrad.jit.target import describe

SOURCE = """
    import ctypes
    sys.path.insert(0, sys.argv[1])
    from jit.loops import check_float_mode, check_meeting, check_stop, check_tally
    from convgrad.jit.openmp import find_team
    from convgrad.jit.threads import borrowing

    runtime, team = ctypes.CDLL(sys.argv[2]), find_team([sys.argv[2]], [sys.argv[3]])
    assert bool(team.location) == (sys.argv[3] == "__kmpc_fork_call")
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, "f4") for shape in [(4, 16, 40, 40), (16, 16, 3, 3)])

    def passes():
        y = cg.conv(x, weight)
        return [result.tobytes() for result in (y, *cg.conv_backward(y, x, weight))]

    with borrowing(1):
        alone = passes()
    for members in (3, 1, 5):  # the team may be smaller or larger than a loop asks for
        runtime.omp_set_num_threads(members)
        for threads in (2, 3, 7):
            with borrowing(threads, team):
                for chunks in (1, 5, 301):
                    check_tally(chunks, threads)
                check_stop(threads)
                check_meeting(min(members, threads))
                assert passes() == alone
    with borrowing(3, team):
        check_float_mode(3)
    from convgrad.jit import pool
    print(list(pool._pools) == [team], runtime.omp_get_max_threads())
"""


@pytest.mark.parametrize(
    ("library", "fork"),
    [("gomp", "GOMP_parallel"), ("omp", "GOMP_parallel"), ("omp", "__kmpc_fork_call")],
)
def test_loops_and_convolutions_on_a_borrowed_team(library, fork, tmp_path):
    path = ctypes.util.find_library(library)
    if path is None:
        pytest.skip(f"lib{library} is not installed")
    quiet = {"OMP_WAIT_POLICY": "passive", "OMP_DYNAMIC": "false", "KMP_WARNINGS": "0"}
    tests = Path(__file__).parents[1]
    assert run(tmp_path, SOURCE, tests, path, fork, **quiet) == ["True", "5"]


def test_a_library_without_openmp_has_no_team(tmp_path):
    assert find_team([str(tmp_path / "missing"), ctypes.util.find_library("m") or "msvcrt"]) is None


def test_apples_arm_gets_the_variadic_argument_on_the_stack():
    code = pool._parallel_for.assembly(describe("arm64-apple-darwin23", "generic", {}))
    assert re.search(r"str\s+x\d+, \[sp\]\n(?:\s+(?:mov|ldr).*\n)*\s+blr", code)
