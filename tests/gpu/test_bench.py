"""`convgrad bench --device cuda`. Without a GPU, CPU tensors and a counting clock stand in."""

import json

import pytest

from convgrad.cli import main

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from convgrad.bench import device  # noqa: E402

LAYER = "--batch 2 --in-channels 2 --out-channels 4 --size 8x7 --kernel 3x2"
COMMAND = f"bench --device cuda --rounds 1 {LAYER}".split()


class Event:
    def __init__(self, enable_timing):
        assert enable_timing and torch.backends.cudnn.benchmark

    def record(self):
        pass

    synchronize = record

    def elapsed_time(self, end):
        return 50.0


@pytest.mark.parametrize(
    "flags", ["", "--transposed", "--per-example", "--per-example --transposed"]
)
def test_results_are_checked_and_saved(monkeypatch, lowered, tmp_path, capsys, flags):
    if not torch.cuda.is_available():
        monkeypatch.setattr(device, "DEVICE", "cpu")
        monkeypatch.setattr(device, "describe", lambda algorithm: {"GPU": "none"})
        monkeypatch.setattr(torch.cuda, "Event", Event)
    assert main([*COMMAND, *flags.split(), "--json", str(tmp_path / "out.json")]) == 0
    assert "Results agree" in capsys.readouterr().out
    (record,) = json.loads((tmp_path / "out.json").read_text())["layers"]
    assert record["algorithms"] == "cudnn" and len(record["times"]) == 4
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (COMMAND, "sees no CUDA device"),
        ([*COMMAND, "--scaling"], "only for the CPU"),
        ([*COMMAND, "--peers", "jax"], "only for the CPU"),
        (["bench", "--per-example"], "needs --device cuda"),
        (["bench", "--algorithm", "cudnn"], "algorithm must be one of"),
    ],
)
def test_refusals(monkeypatch, capsys, command, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(command) == 2
    assert message in capsys.readouterr().err
