"""A quick sample of `make test-safety`, and proof that its fences catch what they should."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cpu.fences import fenced_back_end
from cpu.trials import ALGORITHMS, SEEDS_A_WINDOW, run_trial
from faults.programs import linux_only

from convgrad import cpu

SEEDS = {
    **dict.fromkeys(ALGORITHMS, range(24)),
    "pooling": range(0, 4 * SEEDS_A_WINDOW, SEEDS_A_WINDOW // 2),
    "sparse": range(0, 2 * SEEDS_A_WINDOW, SEEDS_A_WINDOW // 4),
    "layers": range(12),
    "points": range(0, 2 * SEEDS_A_WINDOW, 3),
    "deformable": range(0, 3 * SEEDS_A_WINDOW, 4),
}

FATAL = {"SIGSEGV", "SIGBUS"}


@pytest.mark.parametrize("family", SEEDS)
def test_random_trials(family):
    for seed in SEEDS[family]:
        run_trial(family, seed)


@pytest.mark.parametrize("at_end", [False, True])
def test_results_start_as_nan_even_in_reused_pages(at_end):
    with fenced_back_end(at_end):
        cpu.empty((3, 5), np.dtype("float32")).fill(0)
        assert np.isnan(cpu.empty((3, 5), np.dtype("float32"))).all()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """What became of each planted fault."""
    tests, folder = str(Path(__file__).parents[1]), tmp_path_factory.mktemp("planted")
    source = f"import sys; sys.path.insert(0, {tests!r}); from cpu import planted; planted.main()"
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, cwd=folder
    )
    assert done.returncode == 0, done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines())


@linux_only
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("kind", ["shared", "private", "constant", "record"])
def test_one_word_outside_a_buffer_or_a_table_ends_the_process(kind, side, outcomes):
    assert outcomes[f"{kind} inside"] == "passed"
    assert outcomes[f"{kind} {side}"] in FATAL


@linux_only
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_trials_notice_a_fault_planted_in_any_algorithm(algorithm, outcomes):
    assert outcomes[f"{algorithm} sound"] == "passed"
    for fault in ("reads_past_the_source", "writes_past_the_target", "overruns_its_scratch"):
        assert outcomes[f"{algorithm} {fault}"] in FATAL, fault
    assert outcomes[f"{algorithm} reads_stray_bytes"] == "AssertionError"
