"""The module tree, its state, and the initialisers."""

import numpy as np
import pytest
import torch

from convgrad import nn
from convgrad.autograd import Tensor


def network(seed):
    rng = np.random.default_rng(seed)
    return nn.Sequential(nn.Linear(3, 4, rng=rng), nn.BatchNorm1d(4), nn.Linear(4, 2, rng=rng))


def test_shared_parameters_train_once_and_are_saved_under_each_name():
    layer = nn.Linear(2, 2, rng=0)
    model = nn.Sequential(layer, nn.Sequential({"again": layer}))
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    assert list(model.state_dict())[2:] == ["1.again.weight", "1.again.bias"]
    assert len(list(model.modules())) == 3
    np.testing.assert_array_equal(model([1.0, 2.0]).numpy(), layer(layer([1.0, 2.0])).numpy())


def test_modes_buffers_slices_and_printing():
    model = network(0).eval()
    assert not any(module.training for module in model.modules())
    assert all(module.training for module in model.train().modules())
    names = [name for name, _ in model[1:].named_buffers()]
    assert names == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert "3.weight" in model[1:].append(nn.Linear(2, 2)).state_dict()
    assert "\n  (2): Linear(in_features=4, out_features=2)\n" in repr(model)


def test_state_is_a_copy_and_loading_keeps_the_parameter_objects():
    model, state = network(0), network(1).state_dict()
    weight = model[0].weight
    model.load_state_dict(state)
    state["0.weight"][...] = model.state_dict()["0.weight"][...] = 0
    assert model[0].weight is weight
    np.testing.assert_equal(model.state_dict(), network(1).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.bias"), "2.bias is missing"),
        (lambda state: state.update(extra=1), "extra is unexpected"),
        (lambda state: state.update({"2.bias": np.ones(1)}), r"2.bias: its shape is \(1,\)"),
        (lambda state: state.update({"2.bias": np.ones(2, complex)}), "2.bias: .*complex"),
        (lambda state: state.update({"2.bias": np.full(2, 1e300)}), "2.bias: overflow"),
    ],
)
def test_a_mismatch_changes_nothing(change, message):
    model, state = network(0), network(1).state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), network(0).state_dict())


def test_loose_loading_reports_what_it_passed_over():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": [7.0], "other": 0}, strict=False) == (
        ["weight"],
        ["other"],
    )
    assert layer.bias.item() == 7


def test_a_parameter_is_not_silently_replaced_by_an_array():
    with pytest.raises(TypeError, match="would not be trained"):
        nn.Linear(1, 1).weight = np.ones((1, 1))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (2, 3)),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("orthogonal_", (2,)),
    ],
)
def test_initialisers_have_pytorchs_distributions(name, arguments):
    shape, generator = (96, 40, 3, 3), torch.Generator().manual_seed(0)
    fill = getattr(nn.init, name)
    ours, again = (fill(nn.Parameter(np.empty(shape)), *arguments, rng=0).numpy() for _ in "12")
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), *arguments, generator=generator)
    np.testing.assert_array_equal(ours, again)
    levels = np.linspace(0.05, 0.95, 7)
    expected = np.quantile(theirs.numpy(), levels)
    np.testing.assert_allclose(np.quantile(ours, levels), expected, atol=0.05 * ours.std())


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 4)])
def test_orthogonal(shape):
    weight = nn.init.orthogonal_(Tensor(np.empty(shape)), 2, rng=0).numpy()
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 2)


def test_freezing_and_replacing_layers_for_fine_tuning():
    model = nn.Sequential(nn.Linear(2, 3, rng=0), nn.ReLU(), nn.Linear(3, 9, rng=1))
    model.requires_grad_(False)
    model[-1] = nn.Linear(3, 4, rng=2)
    model(np.ones((1, 2))).sum().backward()
    trained = [name for name, p in model.named_parameters() if p.grad is not None]
    assert trained == ["2.weight", "2.bias"]
    assert model[2].weight.shape == (4, 3)
    visited = []
    assert model.apply(visited.append) is model
    assert visited == [*model, model]


def test_a_parameter_frozen_after_the_forward_pass_gets_no_gradient():
    layer = nn.Linear(2, 1, rng=0)
    y = layer(np.ones(2))
    layer.weight.requires_grad = False
    y.backward()
    assert layer.weight.grad is None
    assert layer.bias.grad.tolist() == [1]


def test_half_precision_means_of_many_cells_do_not_overflow():
    x = nn.Parameter(np.resize(np.float16([1, -1]), 1 << 17))
    for mean in nn.MSELoss()(x, np.zeros_like(x.data)), x.var():
        x.zero_grad()
        mean.backward()
        assert (mean.item(), mean.dtype) == (1, np.float16)
        np.testing.assert_array_equal(x.grad.data, x.data * 2.0**-16)
