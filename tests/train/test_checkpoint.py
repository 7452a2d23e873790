"""Checkpoints: resuming exactly, exchanging weights with PyTorch, and refusing bad files."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from convgrad import nn, optim, train
from convgrad.autograd import Tensor

X = np.random.default_rng(0).standard_normal((22, 1, 4, 4)).astype(np.float32)
LABELS = np.arange(22) % 3
VERSION_1 = Path(__file__).with_name("version1.safetensors")


def make_run(seed, kind=optim.Adam, classes=3, batch_size=4, shared=False, **options):
    rng = np.random.default_rng(seed) if shared else seed
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, rng=np.random.default_rng(seed)),
        nn.BatchNorm2d(2),
        nn.Flatten(),
        nn.Dropout(0.3, rng=np.random.default_rng(rng)),
        nn.Linear(8, classes, rng=np.random.default_rng(seed)),
    )
    batches = train.Batches(X, LABELS, batch_size=batch_size, rng=rng)
    return model, kind(model.parameters(), **options), batches


def advance(run, steps):
    """Take so many steps, over as many epochs as that needs."""
    model, optimizer, batches = run
    while True:
        for x, labels in batches:
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(Tensor(x)), labels).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= np.float64(0.9)
            steps -= 1
            if not steps:
                return run


def snapshot(run):
    model, optimizer, batches = run
    weights = model.state_dict()
    return weights, model[3].rng.bit_generator.state, optimizer.state_dict(), batches.state_dict()


def assert_refused(path, run, message):
    before = snapshot(run)
    with pytest.raises(ValueError, match=f"cannot load .*{path.name}: .*{message}"):
        train.load(path, *run)
    np.testing.assert_equal(snapshot(run), before)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "run.safetensors"
    train.save(path, *advance(make_run(0), 2))
    return path


@pytest.mark.parametrize("shared", [False, True], ids=["own generators", "one generator"])
@pytest.mark.parametrize("stop", [6, 8], ids=["between epochs", "inside an epoch"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
        (optim.Adam, {"amsgrad": True}),
        (optim.AdamW, {}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_resuming_gives_the_same_bits(tmp_path, kind, options, stop, shared):
    unbroken = advance(make_run(0, kind, shared=shared, **options), 15)
    stopped = advance(make_run(0, kind, shared=shared, **options), stop)
    train.save(tmp_path / "run", *stopped, extra={"step": stop})
    resumed = make_run(1, kind, shared=shared)
    done = train.load(tmp_path / "run", *resumed)["step"]
    np.testing.assert_equal(snapshot(advance(resumed, 15 - done)), snapshot(unbroken))


def test_version_1_always_loads():
    """Never write this file again: it stands for the checkpoints that users have."""
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 1))
    optimizer = optim.Adam(model.parameters())
    batches = train.Batches(range(5), batch_size=2, shuffle=False)
    assert train.load(VERSION_1, model, optimizer, batches) == {"epoch": 7}
    assert model[1].weight.numpy().tolist() == [[0.75, -1.75]]
    assert model[1].bias.numpy().tolist() == [2.75]
    assert model[0].rng.bit_generator.state == np.random.PCG64(3).state
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    expected = {"step": 1, "exp_avg": [[1, -2]], "exp_avg_sq": [[1, 4]]}
    np.testing.assert_equal(optimizer.state_dict()["state"][0], expected)
    assert [batch.tolist() for (batch,) in batches] == [[2, 3], [4]]


def torch_twin():
    torch.manual_seed(0)
    layers = torch.nn
    first = layers.Conv2d(1, 2, 3), layers.BatchNorm2d(2), layers.Flatten()
    return layers.Sequential(*first, layers.Dropout(0.3), layers.Linear(8, 3))


def assert_same_outputs(model, twin):
    expected = twin.float().eval()(torch.tensor(X)).detach().numpy()
    np.testing.assert_allclose(train.predict(model, X), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_pytorch_weights_load(tmp_path, dtype):
    twin, run = torch_twin(), make_run(0)
    twin(torch.tensor(X))  # Moves the running statistics.
    safetensors.torch.save_file(twin.to(dtype).state_dict(), tmp_path / "plain", {"format": "pt"})
    assert_refused(tmp_path / "plain", run, "saved without optimizer")
    assert train.load(tmp_path / "plain", run[0]) == {}
    assert_same_outputs(run[0], twin)


def test_pytorch_loads_our_weights(tmp_path):
    model, twin = advance(make_run(0), 3)[0], torch_twin()
    train.save(tmp_path / "new" / "weights", model)
    twin.load_state_dict(safetensors.torch.load_file(tmp_path / "new" / "weights"))
    assert_same_outputs(model, twin)


def test_weights_are_saved_whatever_their_strides(tmp_path):
    model, weight = nn.Linear(3, 2, bias=False), np.arange(6, dtype=np.float32).reshape(3, 2).T
    model.weight = nn.Parameter(weight)
    train.save(tmp_path / "weights", model)
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "weights")["weight"], weight
    )


def test_damage_anywhere_is_refused(path):
    content, run = path.read_bytes(), advance(make_run(1), 1)
    for position in range(0, len(content), 23):
        damaged = bytearray(content)
        damaged[position] ^= 1 << (position % 8)
        path.write_bytes(damaged)
        assert_refused(path, run, "")
    for damaged in (b"", content[:5], content[:200], content[:-1], content + b"\0"):
        path.write_bytes(damaged)
        assert_refused(path, run, "damaged")
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert_refused(path, run, "checksum")


def test_other_formats_are_named(path):
    path.write_bytes(path.read_bytes().replace(b'format":"1"', b'format":"2"'))
    assert_refused(path, make_run(1), "format version 2")
    torch.save(torch_twin().state_dict(), path)
    assert_refused(path, make_run(1), "pickles are never loaded")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 4}, r"4.weight.*\(3, 8\).*\(4, 8\)"),
        ({"kind": optim.AdamW}, "its optimizer is Adam, not AdamW"),
        ({"batch_size": 5}, "batch_size=4"),
    ],
)
def test_mismatches_change_nothing(path, options, message):
    assert_refused(path, advance(make_run(1, **options), 1), message)


def test_other_parts_change_nothing(path):
    model, optimizer, batches = run = make_run(1)
    assert_refused(path, (model, optim.Adam(model[0].parameters()), batches), "parameter groups")
    assert_refused(path, (model, make_run(2)[1], batches), "not in the model")
    model[3].rng = np.random.Generator(np.random.SFC64(0))
    assert_refused(path, run, "generator does not fit that of layer '3'")
    model[4].bias = nn.Parameter(np.zeros(3))
    assert_refused(path, run, "4.bias is float32 in the file but float64")
    model[4].gain = nn.Parameter([1.0])
    assert_refused(path, run, "4.gain is missing")
    with pytest.raises(TypeError, match="model must be a Module, but is Adam"):
        train.load(path, optimizer, model)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    content = path.read_bytes()
    with pytest.raises(TypeError, match="extra must be"):
        train.save(path, *make_run(1), extra={"data": X})
    with pytest.raises(ValueError, match="not a regular file"):
        train.save(path.parent, *make_run(1))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        train.save(path, *make_run(1))
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]
