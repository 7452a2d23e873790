"""`fit` and `predict`."""

import numpy as np
import pytest

from convgrad import nn, optim, train

X = np.random.default_rng(0).standard_normal((50, 3)).astype(np.float32)
Y = X @ np.float32([[1], [-2], [3]]) + 4


def make_run(lr):
    model = nn.Linear(3, 1, rng=np.random.default_rng(0))
    return model, optim.SGD(model.parameters(), lr), train.Batches(X, Y, batch_size=16, rng=0)


def test_fit_finds_a_linear_map(capsys):
    model, optimizer, batches = make_run(0.1)
    model.eval()
    losses = train.fit(model, optimizer, batches, nn.MSELoss(), epochs=30, progress=True)
    assert len(losses) == 30 and model.training
    np.testing.assert_allclose(model.weight.numpy(), [[1, -2, 3]], atol=1e-4)
    assert "epoch 30/30" in capsys.readouterr().err


def test_the_mean_loss_weighs_a_short_batch_less(capsys):
    run = make_run(0)
    expected = np.mean(np.square(train.predict(run[0], X) - Y))
    assert train.fit(*run, nn.MSELoss()) == pytest.approx([expected], rel=1e-5)
    assert capsys.readouterr() == ("", "")


def test_a_nan_does_not_reach_the_weights():
    model, optimizer, _ = make_run(0.1)
    with pytest.raises(FloatingPointError, match="nan in batch 2 of epoch 1"):
        train.fit(model, optimizer, [(X, Y), (X, Y * np.nan)], nn.MSELoss())
    assert np.isfinite(model.weight.numpy()).all()


def test_bad_batches():
    model, optimizer, batches = make_run(0.1)
    with pytest.raises(ValueError, match="nothing in epoch 2"):
        train.fit(model, optimizer, iter(batches), nn.MSELoss(), epochs=2)
    with pytest.raises(ValueError, match=r"must be \(input, target\)"):
        train.fit(model, optimizer, train.Batches(X), nn.MSELoss())


def test_predict_puts_each_mode_back():
    model = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5))
    model[1].eval()
    np.testing.assert_array_equal(train.predict(model, X, batch_size=7), X)
    assert [model.training, model[0].training, model[1].training] == [True, True, False]
