"""Adadelta and the schedules against PyTorch, and through checkpoints."""

import numpy as np
import pytest
import torch

from convgrad import nn, optim, train
from convgrad.optim.lr_scheduler import CosineAnnealingLR, StepLR

SCHEDULES = [("StepLR", (3, 0.5)), ("CosineAnnealingLR", (4, 0.01)), ("CosineAnnealingLR", (1,))]


@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_scheduled_adadelta_follows_pytorch(name, settings):
    def run(optim, tensor):
        rng = np.random.default_rng(0)
        a, b = (tensor(rng.standard_normal(5), requires_grad=True) for _ in range(2))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.3, "rho": 0.5, "weight_decay": 0.1}]
        optimizer, kind = optim.Adadelta(groups), getattr(optim.lr_scheduler, name)
        scheduler, seen = kind(optimizer, *settings), []
        for epoch in range(14):
            optimizer.zero_grad()
            (a * a * b).sum().backward()
            optimizer.step()
            if epoch == 2:
                optimizer.param_groups[0]["lr"] *= 0.9
            if epoch == 6:
                optimizer.load_state_dict(optimizer.state_dict())
                scheduler = kind(optimizer, *settings, last_epoch=epoch)
            else:
                scheduler.step()
            seen.append([*scheduler.get_last_lr(), *a.tolist(), *b.tolist()])
        return seen, scheduler, set(optimizer.state_dict()["state"][0])

    ours, scheduler, keys = run(optim, nn.Parameter)
    theirs, their_scheduler, their_keys = run(torch.optim, torch.tensor)
    np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)
    assert keys == their_keys
    for key, value in scheduler.state_dict().items():
        assert value == pytest.approx(their_scheduler.state_dict()[key])
    scheduler.load_state_dict(their_scheduler.state_dict())


def build(name="StepLR", settings=(3,), seed=0):
    model = nn.Linear(3, 2, rng=seed)
    optimizer = optim.Adadelta(model.parameters(), lr=1 + seed)
    return model, optimizer, getattr(optim.lr_scheduler, name)(optimizer, *settings)


def advance(model, optimizer, scheduler, epochs):
    for _ in range(epochs):
        train.fit(model, optimizer, [(np.eye(3, dtype="float32"), [0, 1, 1])], nn.NLLLoss())
        scheduler.step()
    return model.weight.tolist(), optimizer.state_dict()["param_groups"], scheduler.state_dict()


@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_a_schedule_resumes_with_the_same_bits(name, settings, tmp_path):
    first, second = build(name, settings), build(name, (9,), seed=1)
    advance(*first, 4)
    train.save(tmp_path / "run", *first[:2], scheduler=first[2])
    train.load(tmp_path / "run", *second[:2], scheduler=second[2])
    assert advance(*first, 5) == advance(*second, 5)
    train.load(tmp_path / "run", second[0])


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    saved, own = build(), build("CosineAnnealingLR", seed=1)
    train.save(tmp_path / "step", *saved[:2], scheduler=saved[2])
    train.save(tmp_path / "none", *saved[:2])
    before = advance(*own, 2)
    for name, cause in ("step", "its scheduler is StepLR"), ("none", "without scheduler"):
        with pytest.raises(ValueError, match=cause):
            train.load(tmp_path / name, *own[:2], scheduler=own[2])
        assert advance(*own, 0) == before
    with pytest.raises(ValueError, match="own optimizer"):
        train.save(tmp_path / "step", saved[0], scheduler=saved[2])


def test_a_group_added_later_is_scheduled():
    _, optimizer, scheduler = build(settings=(1, 0.5))
    optimizer.add_param_group({"params": nn.Parameter([1.0]), "lr": 4})
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5, 2]


def test_bad_settings_name_their_cause():
    optimizer = optim.SGD([nn.Parameter([1.0])])
    for call, cause in [
        (lambda: StepLR(optimizer, 0), "step_size"),
        (lambda: StepLR(optimizer, 1, -1), "gamma"),
        (lambda: StepLR(optimizer, 1, last_epoch=3), "initial_lr"),
        (lambda: CosineAnnealingLR(optimizer, 0), "T_max"),
        (lambda: CosineAnnealingLR(None, 3), "must be an Optimizer"),
        (lambda: StepLR(optimizer, 1).load_state_dict({}), "lacks"),
        (lambda: optim.Adadelta([nn.Parameter([1.0])], rho=1.5), "rho"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
