"""The training examples, cut short, must still learn and draw their plots."""

import gzip
import importlib
import re
import struct
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *flags):
        picture = tmp_path / "out" / "plot.png"
        monkeypatch.setattr("sys.argv", [name, *map(str, flags), "--output", str(picture)])
        importlib.import_module(name).main()
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def numbers(pattern, output):
    return [float(text) for text in re.findall(pattern, output)]


def test_digits(run):
    assert numbers(r"([\d.]+)%", run("digits", "--epochs", 2, "--limit", 500))[-1] > 75


def test_fashion_reads_a_folder(run, tmp_path):
    # Digits stand in for the clothes, which only a system package has.
    sets = importlib.import_module("common").digits(512)
    for part, (images, labels) in zip(("train", "t10k"), sets, strict=True):
        pixels = np.rint(255 * images).astype(np.uint8).tobytes()
        content = gzip.compress(struct.pack(">4I", 0x803, 512, 28, 28) + pixels, 1)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(content)
        content = struct.pack(">2I", 0x801, 512) + labels.astype(np.uint8).tobytes()
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(content)
    assert numbers(r"([\d.]+)%", run("fashion", tmp_path, "--epochs", 3))[-1] > 50


def test_fashion_says_where_the_files_come_from(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("fashion", tmp_path)
    assert "dataset-fashion-mnist" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "epochs", "limit"), [("autoencoder", 4, 800), ("rnn", 4, 1000)])
def test_beats_its_baseline(run, name, epochs, limit):
    error, baseline = numbers(r"\d\.\d{4}", run(name, "--epochs", epochs, "--limit", limit))
    assert error < 0.9 * baseline


def test_the_penalty_flattens_the_loss(run):
    output = run("gradient_penalty", "--epochs", 2, "--limit", 400)
    plain, penalised = numbers(r"squared gradient ([\d.]+)", output)
    assert penalised < plain / 2
    assert min(numbers(r"accuracy ([\d.]+)%", output)) > 60
