"""The commands from end to end on tiny layers. Nothing here depends on how fast they run."""

import json
import os
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import pytest

import convgrad as cg
from convgrad.bench import floor
from convgrad.bench.operands import LAYOUTS, make_operands, relative_error
from convgrad.bench.ours import Ours
from convgrad.bench.reader import parse_csv
from convgrad.bench.remote import PeerProcess, RemotePeer
from convgrad.bench.tensorflow_peer import mirrors_for_same
from convgrad.bench.timing import Pace
from convgrad.bench.torch_peer import TorchPeer
from convgrad.cli import bench, main

TINY = "--in-channels 2 --out-channels 4 --size 8x8 --kernel 3"
KINDS = b"""name,dtype,batch,in_channels,out_channels,size,kernel,stride,padding,groups,transposed
line,float32,2,4,6,11,3,2,1,2,no
up,float32,2,4,6,5x4,4x3,2,1,2,yes
volume,float64,1,2,3,5x4x6,3,1,1,1,no
"""
TENSORFLOW_KINDS = b"""\
name,in_channels,out_channels,size,kernel,stride,padding,dilation,groups,transposed
down,4,6,8x7,3,2,1,1,1,no
wide,4,6,8x7,3,1,2,1,1,no
depthwise,4,8,8x8,5,2,2,1,4,no
line,4,4,11,3,2,1,1,4,no
dilated,4,6,9x9,3,1,2,2,1,no
valid,2,3,5x4x6,3,1,0,1,1,no
up,4,6,5x4,4x3,2,1,1,1,yes
"""


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(bench, "Pace", partial(Pace, rounds=1, turn=0, pause=0))
    monkeypatch.setattr(floor, "COPY_BYTES", 2**20)


def run_bench(tmp_path, flags, *more):
    assert main(["bench", *flags.split(), *map(str, more), "--json", str(tmp_path / "r.json")]) == 0
    return json.loads((tmp_path / "r.json").read_text())["layers"]


def test_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"convgrad {cg.__version__}\n"


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (cg.__version__, "CPU", "threads", "LLVM", "cache"))


def test_every_contestant_does_the_same_job():
    with closing(PeerProcess(threads=1, time_limit=120)) as process:
        for layer in parse_csv(KINDS):
            operands = make_operands(layer)
            for layout in LAYOUTS:
                ours = Ours(layer, operands, layout, "auto").results()
                for peer in (
                    TorchPeer(layer, operands, layout),
                    RemotePeer("jax", layer, layout, process),
                ):
                    assert relative_error(ours, peer.results()) < 1e-5, (layer.name, peer.name)


def test_tensorflow_does_the_same_job():
    if not find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    with closing(PeerProcess(threads=1, time_limit=120)) as process:
        for layer in parse_csv(TENSORFLOW_KINDS):
            ours = Ours(layer, make_operands(layer), "last", "auto").results()
            theirs = RemotePeer("tensorflow", layer, "last", process).results()
            assert relative_error(ours, theirs) < 1e-5, layer.name


def test_the_paddings_that_tensorflow_can_name():
    found = [mirrors_for_same(layer.plain) for layer in parse_csv(TENSORFLOW_KINDS)]
    assert found == [(0,), None, (0, 1), (), (), None, ()]


def test_missing_peers_are_named(monkeypatch, capsys):
    monkeypatch.setattr(bench, "find_spec", lambda name: None)
    assert main(["bench", *TINY.split()]) == 0
    assert "Not installed, so skipped: torch, jax, tensorflow." in capsys.readouterr().out


def test_file_to_table_json_markdown_and_chart(tmp_path, capsys):
    layers, chart, table = tmp_path / "layers.csv", tmp_path / "new/c.png", tmp_path / "t.md"
    layers.write_bytes(KINDS)
    flags = "--peers torch --only line,UP"
    records = run_bench(tmp_path, flags, layers, "--chart", chart, "--markdown", table)
    assert [record["name"] for record in records] == ["line", "up"]
    for record in records:
        times = record["times"]
        ours = min(times["convgrad/first"], times["convgrad/last"])
        assert record["ratio"] == min(times["torch/first"], times["torch/last"]) / ours
    assert "Results agree" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert "| line " in table.read_text()


def test_wrong_results_fail_the_run(monkeypatch, capsys):
    conv = cg.conv
    monkeypatch.setattr(cg, "conv", lambda *args, **options: 1.01 * conv(*args, **options))
    assert main(["bench", *TINY.split(), "--peers", "torch"]) == 1
    assert "WRONG RESULTS" in capsys.readouterr().out


def test_without_peers(tmp_path, capsys):
    (record,) = run_bench(tmp_path, f"{TINY} --peers none --layout last")
    assert record["ratio"] is None
    assert "not checked" in capsys.readouterr().out


def test_sweep(capsys):
    assert main(["bench", "--sweep", "1", "--seed", "3", "--rounds", "1"]) == 0
    assert "--in-channels" in capsys.readouterr().out


def test_forcing_each_algorithm(tmp_path):
    (record,) = run_bench(tmp_path, f"{TINY} --algorithms --layout first")
    assert record["over_best"] == record["seconds"] / min(record["times"].values())


def test_scaling(tmp_path):
    (record,) = run_bench(tmp_path, f"{TINY} --padding 1 --scaling --layout first")
    assert record["batch"]["work_growth"] == record["area"]["work_growth"] == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing.csv", "missing.csv: No such file"),
        ("--size 8", "no value for in_channels, out_channels, kernel"),
        (f"{TINY} --groups 3", "groups (3) must divide"),
        (f"{TINY} --sweep 3", "only one of"),
        ("--only nothing", "no layer or family is named 'nothing'"),
        ("--peers other", "--peers takes"),
        ("--scaling --chart c.png", "no peer"),
        (f"{TINY} --peers none --batch 999999999999999", "no layer could be timed"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(os.name != "posix", reason="Windows has another error for a closed pipe")
@pytest.mark.parametrize("command", ["bench --list", "info", "--help"])
def test_a_reader_that_has_left_is_no_error(command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        line = [sys.executable, "-m", "convgrad", *command.split()]
        assert not subprocess.run(line, stdout=pipe, stderr=subprocess.PIPE, timeout=120).stderr
