"""From a contest to a saved result, and from saved results to the manual's tables."""

import json
import re
import runpy
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from convgrad.bench import floor, report
from convgrad.bench.reader import read_layers

ROOT = Path(__file__).parents[2]
MACHINE = {"vectors": "AVX2, 16 registers of 256 bits", "threads": "2"}


def load(script):
    return SimpleNamespace(**runpy.run_path(str(ROOT / script)))


def save(root, cpu, name, **result):
    path = root / f"docs/results/{cpu}/{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"command": "run", "machine": MACHINE | {"CPU": cpu}} | result))


@pytest.fixture
def tables(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        (tmp_path / page).touch()

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["tables.py", "--root", str(tmp_path), *flags])
        load("tools/tables.py").main()

    return run


def test_the_pages_match_the_saved_results():
    tool = load("tools/tables.py")
    for page in tool.PAGES:
        assert tool.rewritten(ROOT, page) == (ROOT / page).read_text("utf-8"), page


def test_each_cpu_gets_a_table_with_losses_in_bold(tmp_path, tables):
    page = tmp_path / "docs/performance.md"
    page.write_text("Before\n<!-- results: blurs -->\nstale\n<!-- end -->\nAfter\n")
    for cpu, ratio in (("znver3", "0.50x"), ("icelake-server", "10.5x")):
        save(tmp_path, cpu, "blurs", report=[[{"job": "a", "ratio": ratio}]])
    with pytest.raises(SystemExit, match="differs"):
        tables("--check")
    tables()
    tables("--check")
    pattern = r"Before\n.*icelake-server.* 10\.5x .*AMD Zen 3.* \*\*0\.50x\*\* .*After\n"
    assert re.fullmatch(pattern, page.read_text(), re.DOTALL)
    assert "stale" not in page.read_text()


def test_the_headline_names_its_cpu_its_rivals_and_both_means(tmp_path, tables):
    times = {"convgrad/last": 1, "torch/last": 1, "tensorflow/last": 1}
    layers = [
        {"name": str(ratio), "family": "3x3", "ratio": ratio, "first_ratio": None, "times": times}
        for ratio in (0.5, 8, 16)
    ]
    save(tmp_path, "znver5", "suite", layers=layers, summary=report.summarise(layers))
    (tmp_path / "README.md").write_text("<!-- results: suite headline -->\n<!-- end -->\n")
    tables()
    text = " ".join((tmp_path / "README.md").read_text().split())
    for words in ("AMD Zen 5", "PyTorch and TensorFlow", "**4.00x**", "2.00x without", "on 1 of"):
        assert words in text


def test_a_contest_is_checked_saved_and_names_missing_rivals(tmp_path, monkeypatch):
    monkeypatch.setattr(floor, "COPY_BYTES", 2**20)
    common, args = load("benchmarks/common.py"), Namespace(rounds=1, seconds=0, save=tmp_path / "r")
    assert common.rival("no_such_rival") is None

    def contest(value):
        ours, rivals = {"ours": lambda: np.ones(3)}, {"theirs": lambda: np.full(3, value)}
        return common.Contest("job", ours, rivals, 1, 1)

    for wrong in (1.001, np.nan):
        with pytest.raises(SystemExit, match="theirs and ours give different results"):
            common.compete(args, [contest(wrong)])
    assert not args.save.exists()
    common.compete(args, [contest(1.0)])
    (row,), _, skipped = json.loads(args.save.read_text())["report"]
    assert list(row) == ["job", "ours", "theirs", "ratio", "share of floor", "floor"]
    assert skipped == "Not installed, so skipped: no_such_rival."


def test_only_a_run_that_passes_is_recorded(tmp_path):
    record, path = load("benchmarks/record.py").record, tmp_path / "cpu/name.json"
    program = "import sys; open(sys.argv[-1], 'w').write('{}'); sys.exit(int(sys.argv[1]))"
    command = f"python -c {shlex.quote(program)}"
    assert record(f"{command} 0", path)
    assert not record(f"{command} 1", path)
    assert json.loads(path.read_text()) == {"command": f"{command} 0"}


def test_a_flag_given_again_replaces_the_recorded_one():
    with_flags = load("benchmarks/record.py").with_flags
    command = "convgrad bench --sweep 200 --seed 3 --rounds 2"
    assert with_flags(command, "--seed 29") == "convgrad bench --sweep 200 --rounds 2 --seed 29"
    assert with_flags(command, "--threads 1") == f"{command} --threads 1"
    assert with_flags(command, "") == command


def test_the_corners_can_be_read():
    assert all(layer.step_flops for layer in read_layers(ROOT / "benchmarks/corners.csv"))
