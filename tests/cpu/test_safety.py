"""A quick sample of `make test-safety`, and proof that its fences catch what they should."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu.fences import fenced_back_end
from cpu.trials import ALGORITHMS, SEEDS_A_WINDOW, run_trial

from convgrad.cpu import memory

SEEDS = {
    **dict.fromkeys(ALGORITHMS, range(40)),
    "pooling": range(0, 8 * SEEDS_A_WINDOW, SEEDS_A_WINDOW // 2),
    "sparse": range(0, 2 * SEEDS_A_WINDOW, SEEDS_A_WINDOW // 4),
    "layers": range(12),
}

# Writes one byte next to the first of two scratch buffers, which is well inside their block.
OVERRUN = """
import ctypes
import sys
from cpu.fences import fenced_back_end
from convgrad.cpu import program

at_end = sys.argv[2] == "end"
with fenced_back_end(at_end):
    plan = program.Program(None, dry=False)
    buffer, _ = (getattr(plan, sys.argv[1])(100) for _ in range(2))
    base = plan.shared_bytes if sys.argv[1] == "private" else 0

    def run(pool, job, threads, scratch):
        ctypes.memset(scratch + base + buffer.offset, 0, 100)
        print("inside", flush=True)
        ctypes.memset(scratch + base + buffer.offset + (100 if at_end else -1), 0, 1)

    program.runner = lambda: run
    plan.finish()()
"""


@pytest.mark.parametrize("family", SEEDS)
def test_random_trials(family):
    for seed in SEEDS[family]:
        run_trial(family, seed)


@pytest.mark.parametrize("at_end", [False, True])
def test_results_start_as_nan_even_in_reused_pages(at_end):
    with fenced_back_end(at_end):
        memory.empty((3, 5), np.dtype("float32")).fill(0)
        assert np.isnan(memory.empty((3, 5), np.dtype("float32"))).all()


@pytest.mark.skipif(sys.platform == "win32", reason="ctypes turns the fault into an exception")
@pytest.mark.parametrize(("kind", "side"), [("shared", "start"), ("private", "end")])
def test_one_byte_outside_a_scratch_buffer_ends_the_process(kind, side, tmp_path):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})"
    command = [sys.executable, "-c", prelude + OVERRUN, kind, side]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "inside\n", done.stderr
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)
