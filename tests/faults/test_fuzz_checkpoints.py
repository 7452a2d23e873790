"""A damaged checkpoint loads in full, or raises a ValueError and changes nothing."""

import copy
import json

import numpy as np
import pytest
import safetensors.numpy
from faults.fuzzing import attempt, damage, fuzz

from convgrad import nn, optim, train
from convgrad.train import files

ODD = [None, True, -1, 3, 2**64, 10**400, 0.5, float("nan"), "", "0.weight", [], [1, "a"], [[]], {}]
ODD += [{"a": 1}, [{}]]


def make_run(seed):
    rng = np.random.default_rng
    model = nn.Sequential(nn.Linear(2, 2, rng=rng(seed)), nn.Dropout(0.5, rng=rng(seed)))
    optimizer = optim.Adam(model.parameters(), lr=1 + seed)
    for parameter in model.parameters():
        parameter.grad = np.full(parameter.shape, 1 + seed, parameter.dtype)
    optimizer.step()
    batches = train.Batches(np.arange(6), batch_size=2, rng=seed)
    next(iter(batches))
    return model, optimizer, batches


def snapshot(run):
    return [part.state_dict() for part in run], run[0][1].rng.bit_generator.state


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    train.save(tmp_path / "run", *make_run(0), extra={"epoch": 3})
    return tmp_path / "run"


def load(path):
    """The run that the file gives, or None after a check that the refusal changed nothing."""
    run = make_run(1)
    before = snapshot(run)
    if attempt(train.load, path, *run) is not None:
        return run
    np.testing.assert_equal(snapshot(run), before)
    return None


def test_damaged_bytes(path):
    # The writer orders the metadata at random, so a seed does not always hit the same field.
    data, saved = path.read_bytes(), snapshot(make_run(0))

    def check(rng):
        path.unlink()
        path.write_bytes(damage(rng, data, [b'"', b"[", b"9", b"-", b"\\", b" ", b""]))
        if run := load(path):
            np.testing.assert_equal(snapshot(run), saved)
        return bool(run)

    fuzz(check, 300)


def places(tree):
    yield from ((tree, key) for key in (tree if isinstance(tree, dict) else range(len(tree))))
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, dict | list):
            yield from places(child)


def test_wrong_content_under_a_right_checksum(path):
    """As another program might write it."""
    saved_arrays, saved_record = files.read(path)
    odd_arrays = [
        np.zeros(()),
        np.zeros((0, 2)),
        np.full(2, np.nan),
        np.full(2, 1j, "c8"),
        np.ones(2, "u8"),
    ]
    odd_names = ["x", "convgrad/x", "convgrad/optimizer/x/y", "convgrad/optimizer/0.bias/step"]

    def check(rng):
        arrays, top = dict(saved_arrays), [copy.deepcopy(saved_record)]
        if rng.random() < 0.3:
            name = rng.choice(sorted(arrays) + odd_names)
            if arrays.pop(name, None) is None or rng.random() < 0.7:
                arrays[name] = rng.choice(odd_arrays)
        else:
            parent, key = rng.choice(list(places(top)))
            parent[key] = rng.choice(ODD)
            if parent is not top and rng.random() < 0.2:
                del parent[key]
        path.unlink()
        files.write(path, arrays, top[0])
        if run := load(path):
            np.testing.assert_equal(run[0].state_dict()["0.bias"], arrays["0.bias"])
            run[1].step()
            assert set(np.concatenate([batch for (batch,) in run[2]])) <= set(range(6))
        return bool(run)

    fuzz(check, 300)


@pytest.mark.parametrize(
    "record", ["[" * 100_000, "{", json.dumps([])], ids=["deep", "cut", "list"]
)
def test_a_record_that_is_no_json_object(path, record):
    arrays, _ = files.read(path)
    metadata = {"format": "1", "record": record, "sha256": files._checksum(arrays, record)}
    safetensors.numpy.save_file(arrays, path, {f"convgrad.{k}": v for k, v in metadata.items()})
    with pytest.raises(ValueError, match="damaged"):
        train.load(path, make_run(1)[0])
