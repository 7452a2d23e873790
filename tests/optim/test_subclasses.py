"""Optimisers that users write."""

import numpy as np
import pytest

from convgrad import nn, optim, train
from convgrad.autograd import Parameter


class Normalised(optim.Optimizer):
    """It needs the whole gradient, the step's number, and options that are not amounts."""

    def __init__(self, params, lr=1.0, norm="l2", limits=(-5, 5), alpha=2, flip=False):
        super().__init__(params, lr=lr, norm=norm, limits=limits, alpha=alpha, flip=flip)

    def check_options(self, options):
        if options["norm"] != "l2":
            raise ValueError("norm must be l2")
        return super().check_options(options)

    def update(self, weight, grad, buffers, options, step):
        weight -= options["lr"] / step * grad / np.linalg.norm(grad)


def stepped(kind, size=1, **options):
    weight = Parameter(np.zeros(size))
    weight.grad = np.full(size, 4.0)
    optimizer = kind([weight], **options)
    optimizer.step()
    optimizer.step()
    return np.unique(weight.data).tolist()


def test_a_rule_gets_whole_arrays_and_the_step():
    assert stepped(Normalised, 256**2) == [-1.5 / 256]
    with pytest.raises(ValueError, match="norm must be l2"):
        stepped(Normalised, norm="max")
    with pytest.raises(NotImplementedError, match="does not define update"):
        stepped(optim.Optimizer)


def test_a_new_rule_is_not_taken_to_be_elementwise():
    class Clipped(optim.SGD):
        def update(self, weight, grad, *rest):
            super().update(weight, grad / np.linalg.norm(grad), *rest)

    assert stepped(Clipped, 256**2, lr=1) == [-2 / 256]


def test_options_and_steps_survive_a_checkpoint(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    first = Normalised(model.parameters(), limits=np.array([-1, 1]), flip=np.True_)
    model.weight.grad = [[1.0]]
    first.step()
    train.save(tmp_path / "run", model, first)
    train.load(tmp_path / "run", model, second := Normalised(model.parameters()))
    options = {"lr": 1, "norm": "l2", "limits": (-1, 1), "alpha": 2, "flip": True, "params": [0]}
    assert second.state_dict() == {"state": {0: {"step": 1}}, "param_groups": [options]}


@pytest.mark.parametrize("name", ["step", "a/b"])
def test_names_that_a_checkpoint_would_confuse(name):
    class Named(Normalised):
        def buffers(self, options):
            return {name: 0}

    with pytest.raises(ValueError, match="a buffer cannot be named"):
        stepped(Named)


def test_the_underscored_names_still_work():
    class Halved(optim.SGD):
        def _checked(self, options):
            return {**super()._checked(options), "momentum": 0.5}

        def _buffers(self, options):
            return {**super()._buffers(options), "share": 0.5}

        def _update(self, weight, grad, buffers, options, step):
            super()._update(weight, grad * buffers["share"], buffers, options, step)

    assert stepped(Halved, lr=1) == [-5]


def test_a_read_only_weight_stops_the_step_before_any_update():
    first, second = Parameter([1.0]), Parameter(np.broadcast_to(1.0, 1))
    first.grad = second.grad = [1.0]
    with pytest.raises(ValueError, match="read-only"):
        optim.SGD([first, second]).step()
    assert first.item() == 1
