"""Batches, the IDX reader and the metrics."""

import gzip
import struct

import numpy as np
import pytest
import sklearn.metrics

from convgrad.train import Batches, accuracy, confusion_matrix, read_idx


def epoch(batches):
    return [batch[0].tolist() for batch in batches]


@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [(10, False, [4, 4, 2]), (10, True, [4, 4]), (8, False, [4, 4]), (3, True, []), (0, False, [])],
)
def test_an_epoch_gives_each_example_once(count, drop_last, sizes):
    x = np.arange(count)
    batches = Batches(x, -x, batch_size=4, drop_last=drop_last, rng=0)
    seen = list(batches)
    assert [len(a) for a, _ in seen] == sizes and len(batches) == len(sizes)
    assert all(np.array_equal(a, -b) for a, b in seen)
    assert len({value for a, _ in seen for value in a}) == sum(sizes)


def test_the_order_is_seeded_and_new_every_epoch():
    first, second = (Batches(np.arange(30), batch_size=7, rng=1) for _ in range(2))
    epochs = [epoch(first), epoch(first)]
    assert epochs == [epoch(second), epoch(second)]
    assert epochs[0] != epochs[1]


def test_a_broken_off_loop_costs_the_next_nothing():
    batches = Batches(np.arange(5), batch_size=2, shuffle=False)
    next(iter(batches))
    assert epoch(batches) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("kind", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_a_saved_place_is_taken_up(kind):
    first, second = (
        Batches(
            np.arange(20), batch_size=3, rng=np.random.Generator(getattr(np.random, kind)(seed))
        )
        for seed in range(2)
    )
    running = iter(first)
    next(running)
    second.load_state_dict(first.state_dict())
    assert [epoch(second), epoch(second)] == [epoch(running), epoch(first)]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((), {}, "equally long"),
        (([1, 2], [1]), {}, r"\[\(2,\), \(1,\)\]"),
        (([1, 2], 32), {}, "by keyword"),
        (([1, 2],), {"batch_size": 0}, "positive integer"),
        (([1, 2],), {"batch_size": 1.5}, "positive integer"),
    ],
)
def test_bad_batches(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        Batches(*arrays, **options)


def idx(code, letter, shape, values):
    return struct.pack(
        f">HBB{len(shape)}I{len(values)}{letter}", 0, code, len(shape), *shape, *values
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "letter"), [(8, "B"), (9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")]
)
def test_idx_types(tmp_path, pack, code, letter):
    values = [0, 1, 2, 3, 127, 255 if letter == "B" else -100]
    (tmp_path / "data").write_bytes(pack(idx(code, letter, (2, 1, 3), values)))
    array = read_idx(tmp_path / "data")
    assert array.tolist() == [[values[:3]], [values[3:]]]
    assert array.dtype == np.dtype(letter) and array.flags.writeable


GOOD = idx(8, "B", (2, 3), range(6))
ZIPPED = gzip.compress(GOOD, mtime=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 of the 4 bytes for the header"),
        (b"<html>", "starts with the bytes 3c 68"),
        (b"\0\0\x07\x01", "type codes"),
        (GOOD[:9], "sizes of 2 axes"),
        (GOOD[:-1], r"5 of the 6 bytes for uint8 values of shape \(2, 3\)"),
        (GOOD + b"\0", "more data"),
        (idx(14, "d", (2**32 - 1,) * 3, [1]), "cut short"),
        (ZIPPED[:-3], "gzip data is damaged"),
        (ZIPPED[:-8] + bytes(4) + ZIPPED[-4:], "CRC"),
        (ZIPPED[:10] + b"\xff" + ZIPPED[11:], "gzip data is damaged"),
    ],
)
def test_damaged_idx(tmp_path, content, message):
    (tmp_path / "broken").write_bytes(content)
    with pytest.raises(ValueError, match=f"broken: .*{message}"):
        read_idx(tmp_path / "broken")


@pytest.mark.parametrize("space", [(), (3, 2)])
def test_metrics_agree_with_scikit_learn(space):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((200, 20, *space))
    labels = rng.integers(0, 19, (200, *space), np.uint8)  # Their cells would overflow a byte.
    pair = labels.ravel(), scores.argmax(1).ravel()
    for predictions in (scores, scores.argmax(1)):
        assert accuracy(predictions, labels) == sklearn.metrics.accuracy_score(*pair)
        expected = sklearn.metrics.confusion_matrix(*pair, labels=range(20))
        np.testing.assert_array_equal(confusion_matrix(predictions, labels), expected)
    assert confusion_matrix(scores, labels, num_classes=25).shape == (25, 25)


@pytest.mark.parametrize("metric", [accuracy, confusion_matrix])
@pytest.mark.parametrize(
    ("predictions", "labels", "error", "message"),
    [
        ([0, 1], [[0], [1]], ValueError, "shape of labels"),
        ([[0.0, 1.0]], [2], ValueError, "between 0 and 1, but one is 2"),
        ([0, 1], [0, -1], ValueError, "one is -1"),
        ([[np.nan, 1.0]], [0], ValueError, "NaN"),
        ([0.3, 0.9], [0, 1], TypeError, "integer class numbers"),
    ],
)
def test_bad_metrics(metric, predictions, labels, error, message):
    with pytest.raises(error, match=message):
        metric(predictions, labels)


def test_no_examples():
    assert confusion_matrix([], [], num_classes=2).tolist() == [[0, 0], [0, 0]]
    with pytest.raises(ValueError, match="at least one"):
        accuracy([], [])
