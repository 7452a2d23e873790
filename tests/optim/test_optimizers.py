"""The optimisers against PyTorch's."""

import tracemalloc

import numpy as np
import pytest
import torch

from convgrad import nn, optim
from convgrad.autograd import Parameter, Tensor

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.4, 0.7), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]
every_setting = pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)


def network(layers, **dtype):
    return layers.Sequential(
        layers.Conv2d(2, 4, 3, **dtype),
        layers.Tanh(),
        layers.MaxPool2d(2),
        layers.Flatten(),
        layers.Linear(16, 3, **dtype),
    )


@every_setting
def test_twenty_steps_follow_pytorch(name, options):
    torch.manual_seed(0)
    ours, theirs = network(nn, dtype=np.float64), network(torch.nn, dtype=torch.float64)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    def losses(model, layers, optimizers, tensor):
        optimizer = getattr(optimizers, name)(model.parameters(), **options)
        rng = np.random.default_rng(0)
        for _ in range(20):
            x, labels = rng.standard_normal((8, 2, 6, 6)), rng.integers(0, 3, 8)
            optimizer.zero_grad()
            loss = layers.CrossEntropyLoss()(model(tensor(x)), tensor(labels))
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(theirs, torch.nn, torch.optim, torch.tensor))
    np.testing.assert_allclose(list(losses(ours, nn, optim, Tensor)), expected, rtol=1e-10)


@every_setting
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_groups_schedules_and_missing_gradients(name, options, dtype):
    rng = np.random.default_rng(1)

    def draw(shape):
        real, imaginary = rng.standard_normal((2, *shape))
        return np.array(real + 1j * imaginary if dtype == np.complex128 else real, dtype)

    # A scalar, an empty array, and several blocks with a short last one.
    starts = [draw(shape) for shape in [(), (0, 2), (5,), (131, 307)]]
    ours = [Parameter(start.copy()) for start in starts]
    theirs = [torch.tensor(start, requires_grad=True) for start in starts]
    optimizers = [
        getattr(module, name)([{"params": p[:2], "lr": 0.03}, {"params": p[2:]}], **options)
        for module, p in ((optim, ours), (torch.optim, theirs))
    ]
    for step in range(4):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            grad = None if index == 2 and step % 2 == 0 else draw(a.shape[::-1]).T
            a.grad = None if grad is None else Tensor(grad)
            b.grad = None if grad is None else torch.tensor(grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[1]["lr"] *= 0.5
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == dtype
        error = np.linalg.norm(a.numpy() - b.detach().numpy())
        assert error <= 50 * np.finfo(dtype).eps * max(1, np.linalg.norm(a.numpy()))


@every_setting
def test_a_step_is_in_place_and_allocates_little(name, options):
    weight = Parameter(np.ones((1, 1 << 21), np.float32))
    weight.grad = Tensor(np.ones_like(weight.data))
    optimizer, memory = getattr(optim, name)([weight], **options), weight.data
    optimizer.step()
    tracemalloc.start()
    optimizer.step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < memory.nbytes / 8
    assert np.all(memory < 1) and np.all(weight.grad.numpy() == 1)


def test_a_graph_from_before_a_step_is_refused():
    weight = Parameter([1.0, 2.0])
    (weight * weight).sum().backward()
    stale = (weight * weight).sum()
    optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match="in place"):
        stale.backward()


def test_state_dict_is_a_snapshot():
    weight = Parameter([1.0, 2.0])
    weight.grad = Tensor([1.0, -1.0])
    optimizer = optim.SGD([weight], lr=0.5, momentum=0.5)
    optimizer.step()
    snapshot = optimizer.state_dict()
    for _ in range(2):
        optimizer.step()
        assert optimizer.state_dict()["state"][0]["momentum_buffer"].tolist() == [1.5, -1.5]
        optimizer.load_state_dict(snapshot)
    with pytest.raises(ValueError, match=r"shape \(2,\), but the parameter has shape \(1,\)"):
        optim.SGD([Parameter([1.0])]).load_state_dict(snapshot)
    with pytest.raises(ValueError, match="betas"):
        optim.Adam([weight]).load_state_dict(snapshot)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: optim.SGD([]), ValueError, "empty"),
        (lambda p: optim.SGD(p), TypeError, r"model.parameters\(\)"),
        (lambda p: optim.SGD([p.data]), TypeError, "ndarray"),
        (lambda p: optim.SGD([p * 2]), ValueError, "leaves"),
        (lambda p: optim.SGD([p, p]), ValueError, "more than once"),
        (lambda p: optim.SGD([{"params": [p], "rl": 1}]), ValueError, "no option 'rl'"),
        (lambda p: optim.SGD([p], lr=-1), ValueError, "lr must be at least 0"),
        (lambda p: optim.SGD([p], lr=np.nan), ValueError, "lr must be at least 0"),
        (lambda p: optim.SGD([p], lr="1e-3"), TypeError, "lr must be a number"),
        (lambda p: optim.SGD([p], nesterov=True), ValueError, "positive momentum"),
        (lambda p: optim.Adam([p], betas=0.9), ValueError, "pair"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError, "below 1"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make(Parameter([1.0, 2.0]))


def test_a_bad_option_stops_the_step_before_any_update():
    first, second = Parameter([1.0]), Parameter([1.0])
    (first * second).sum().backward()
    optimizer = optim.SGD([{"params": first}, {"params": second}])
    optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(ValueError, match="lr"):
        optimizer.step()
    assert first.item() == 1
