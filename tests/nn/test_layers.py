"""Layers and losses against PyTorch: state, values, and gradients of the first two orders."""

import numpy as np
import pytest
import torch

from convgrad import autograd as ag
from convgrad import nn

IMAGES = (3, 4, 7, 6)
LAYERS = [
    ("Linear(6, 5, **f64)", IMAGES),
    ("Linear(6, 5, False, **f64)", (2, 6)),
    ("Linear(6, 5, **f64)", (6,)),
    ("Conv1d(4, 6, 3, 2, 1, 2, 2, **f64)", (3, 4, 9)),
    ("Conv2d(4, 2, (3, 2), 1, 1, padding_mode='reflect', **f64)", IMAGES[1:]),
    ("Conv3d(2, 3, 3, padding='same', bias=False, **f64)", (1, 2, 3, 4, 3)),
    ("ConvTranspose1d(4, 6, 3, 2, 1, 1, 2, True, 2, **f64)", (3, 4, 5)),
    ("ConvTranspose2d(4, 2, 3, (2, 1), (0, 1), **f64)", IMAGES),
    ("ConvTranspose3d(2, 3, 2, 2, **f64)", (2, 2, 3, 2)),
    ("MaxPool1d(3, 2, 1, 2, False, True)", (3, 4, 10)),
    ("MaxPool2d(2)", IMAGES[1:]),
    ("MaxPool3d((1, 2, 2))", (1, *IMAGES)),
    ("AvgPool1d(3, 2, 1)", (3, 4, 10)),
    ("AvgPool2d(3, 2, 1, True, False)", IMAGES),
    ("AvgPool3d(2)", (1, *IMAGES)),
    ("AdaptiveAvgPool2d(1)", IMAGES),
    ("AdaptiveAvgPool3d((2, None, 4))", (2, 1, 5, 3, 7)),
    ("AdaptiveMaxPool1d(4)", (3, 4, 7)),
    ("AdaptiveMaxPool2d((9, 1))", IMAGES),
    ("BatchNorm1d(21, **f64)", (9, 21)),
    ("BatchNorm1d(4, momentum=None, **f64)", (5, 4, 3)),
    ("BatchNorm2d(4, 1e-3, 0.3, False, **f64)", IMAGES),
    ("BatchNorm2d(4, **f64).eval()", IMAGES),
    ("BatchNorm2d(4, track_running_stats=False, **f64).eval()", IMAGES),
    ("BatchNorm3d(3, **f64)", (2, *IMAGES)),
    ("Sequential(nn.BatchNorm1d(21, **f64), nn.ReLU())", (9, 21)),
    ("Sequential(nn.BatchNorm2d(4, **f64), nn.ReLU())", IMAGES),
    ("Sequential(nn.BatchNorm2d(4, **f64), nn.ReLU()).eval()", IMAGES),
    ("Sequential(nn.Flatten(1, 2), nn.Unflatten(-1, (2, -1)), nn.Identity())", IMAGES),
    ("Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True))", IMAGES),
    ("Dropout().eval()", IMAGES),
    *((f"{name}()", IMAGES) for name in ("ReLU", "ELU", "SiLU", "Softplus", "Sigmoid", "Tanh")),
    ("GroupNorm(2, 4, **f64)", IMAGES),
    ("GroupNorm(3, 6, 1e-3, False, **f64)", (5, 6, 2)),
    ("GroupNorm(1, 6, **f64)", (5, 6)),
    ("LayerNorm(6, **f64)", IMAGES),
    ("LayerNorm((7, 6), bias=False, **f64)", IMAGES),
    ("LayerNorm([7, 6], 1e-3, False, **f64)", (7, 6)),
    ("GELU()", IMAGES),
    ("GELU('tanh')", IMAGES),
    ("Upsample(scale_factor=(2, 1.5))", IMAGES),
    ("Upsample((9, 4), mode='bicubic')", IMAGES),
    ("Sequential(nn.Linear(6, 5, **f64), nn.ReLU(True), nn.MaxPool2d(2))", IMAGES),
    ("Sequential(nn.Linear(6, 5, **f64), nn.SiLU(True))", IMAGES),
    ("Sequential(nn.GroupNorm(2, 4, **f64), nn.ReLU(True))", IMAGES),
    ("Sequential(nn.BatchNorm2d(4, **f64), nn.ELU(0.5, True))", IMAGES),
    ("LeakyReLU(0.2)", IMAGES),
    ("Softplus(3, 2)", IMAGES),
    ("Softmax(1)", IMAGES),
    ("LogSoftmax(-1)", IMAGES),
    ("RNN(3, 4, **f64)", (19, 2, 3)),
    ("RNN(3, 4, 2, 'relu', False, True, 0, True, **f64)", (2, 5, 3)),
    ("RNN(3, 4, bidirectional=True, **f64)", (5, 3)),
]


def close(ours, theirs):
    theirs = theirs.detach().numpy()
    ours = ours.numpy() if isinstance(ours, ag.Tensor) else ours
    np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10, strict=True)


def pair(recipe, rng):
    """The same module from both libraries, with the same random state."""
    ours = eval("nn." + recipe, {"nn": nn, "f64": {"dtype": "float64"}})
    theirs = eval("nn." + recipe, {"nn": torch.nn, "f64": {"dtype": torch.float64}})
    for name, value in theirs.state_dict().items():
        if value.is_floating_point():
            low = 0.5 if name.endswith("var") else -1
            value.copy_(torch.from_numpy(rng.uniform(low, 1, value.shape)))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def cubed(outputs):
    return sum((y * y * y).sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))


@pytest.mark.parametrize(("recipe", "shape"), LAYERS)
def test_layer_follows_pytorch(recipe, shape):
    rng = np.random.default_rng(0)
    ours, theirs = pair(recipe, rng)
    data = rng.standard_normal(shape)
    x, tx = ag.Tensor(data, requires_grad=True), torch.tensor(data, requires_grad=True)
    inputs, their_inputs = [x, *ours.parameters()], [tx, *theirs.parameters()]

    y, ty = ours(x), theirs(tx)
    for a, b in zip(y, ty, strict=True) if isinstance(y, tuple) else [(y, ty)]:
        close(a, b)
    cubed(y).backward()
    cubed(ty).backward()
    for a, b in zip(inputs, their_inputs, strict=True):
        close(a.grad, b.grad)

    first = ag.grad(cubed(ours(x)), inputs, create_graph=True)
    their_first = torch.autograd.grad(cubed(theirs(tx)), their_inputs, create_graph=True)
    second = ag.grad(sum((g * g).sum() for g in first), inputs)
    their_second = torch.autograd.grad(sum((g * g).sum() for g in their_first), their_inputs)
    for a, b in zip(second, their_second, strict=True):
        size = max(b.abs().max().item(), 1)
        close(a.numpy() / size, b / size)

    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        close(ours.state_dict()[name], value)


@pytest.mark.parametrize(("recipe", "shape"), LAYERS)
def test_float32_stays_float32(recipe, shape):
    layer = eval("nn." + recipe, {"nn": nn, "f64": {}})
    x = ag.Tensor(np.random.default_rng(0).standard_normal(shape, "float32"), requires_grad=True)
    assert cubed(layer(x)).dtype == np.float32


def compare_losses(ours, theirs, logits, target):
    x, tx = ag.Tensor(logits, requires_grad=True), torch.tensor(logits, requires_grad=True)
    loss, their_loss = ours(x, target), theirs(tx, torch.tensor(target))
    close(loss, their_loss)
    loss.sum().backward()
    their_loss.sum().backward()
    close(x.grad, tx.grad)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "BCEWithLogitsLoss"])
def test_paired_losses(name, reduction):
    logits = np.array([[-900.0, -1.5, 0.0], [0.7, 25.0, 900.0]])
    ours, theirs = (getattr(library, name)(reduction=reduction) for library in (nn, torch.nn))
    compare_losses(ours, theirs, logits, np.random.default_rng(0).random((2, 3)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (6, 5), (3, 5, 2, 4)])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_cross_entropy(reduction, shape, soft, plain):
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 500 if plain else 2, shape)
    target = rng.random(shape) if soft else rng.integers(5, size=(*shape[:-1][:1], *shape[2:]))
    options = {"reduction": reduction, "label_smoothing": 0 if plain else 0.2}
    if not soft and len(shape) > 1:
        target[0] = -100
    weight = None if plain else rng.random(5)
    theirs = torch.nn.CrossEntropyLoss(None if plain else torch.tensor(weight), **options)
    compare_losses(nn.CrossEntropyLoss(weight, **options), theirs, logits, target)


@pytest.mark.parametrize("name", ["Sigmoid", "SiLU", "Softplus", "ELU", "Tanh"])
def test_activations_at_zero_and_far_from_it(name):
    ours, theirs = getattr(nn, name)(), getattr(torch.nn, name)()
    compare_losses(lambda x, _: ours(x), lambda x, _: theirs(x), np.array([-900.0, 0, 900]), 0)


def test_third_order_through_the_fused_layers():
    rng = np.random.default_rng(2)
    model, _ = pair("Sequential(nn.BatchNorm1d(3, **f64), nn.ReLU())", rng)
    ag.check_grads(model, [rng.standard_normal((6, 3, 2))], order=3)


def test_third_order_through_linear_and_cross_entropy():
    rng = np.random.default_rng(4)
    layer, loss = nn.Linear(3, 4, dtype="float64", rng=rng), nn.CrossEntropyLoss()
    ag.check_grads(lambda x: loss(layer(x), [3, 0]), [rng.standard_normal((2, 3))], order=3)


def test_empty_batches_and_half_precision():
    half = {"dtype": "float16"}
    model = nn.Sequential(nn.Linear(3, 4, **half, rng=0), nn.BatchNorm1d(4, **half), nn.ReLU())
    assert model(np.ones((0, 3), "float16")).shape == (0, 4)
    x = np.random.default_rng(5).standard_normal((9, 3)).astype("float16")
    y = model(x)
    y.sum().backward()
    assert y.dtype == model[1].weight.grad.dtype == np.float16
    np.testing.assert_allclose(y.numpy(), model(x.astype(float)).numpy(), atol=1e-2)


def test_rnn_output_layer_and_first_state():
    rng = np.random.default_rng(3)
    rnn = nn.RNN(3, 4, output_size=2, output_activation=nn.Sigmoid(), dtype="float64", rng=rng)
    x, first, p = rng.normal(size=(5, 2, 3)), rng.normal(size=(1, 2, 4)), rnn.state_dict()
    outputs, last = rnn(x, first)
    h = first[0]
    for step, output in zip(x, outputs.numpy(), strict=True):
        bias = p["bias_ih_l0"] + p["bias_hh_l0"]
        h = np.tanh(step @ p["weight_ih_l0"].T + h @ p["weight_hh_l0"].T + bias)
        np.testing.assert_allclose(
            output, 1 / (1 + np.exp(-h @ p["output.weight"].T - p["output.bias"]))
        )
    np.testing.assert_allclose(last.numpy()[0], h)


def test_dropout_keeps_the_mean_and_replays_from_its_generator():
    layer, x = nn.Dropout(0.25, rng=0), ag.Tensor(np.ones(20_000, "float32"), requires_grad=True)
    state = layer.rng.bit_generator.state
    y = layer(x)
    y.sum().backward()
    assert np.unique(y.numpy()).tolist() == [0, np.float32(4 / 3)]
    assert y.numpy().mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())
    layer.rng.bit_generator.state = state
    np.testing.assert_array_equal(layer(x).numpy(), y.numpy(), strict=True)
    assert not nn.Dropout(1)(x).numpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(3, 2)(np.ones((2, 4))), "3 features"),
        (lambda: nn.Linear(3, 2, dtype=int), "floating"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        (lambda: nn.Conv2d(3, 4, 3)(np.ones((5, 5))), "2 spatial axes"),
        (lambda: nn.BatchNorm2d(3)(np.ones((2, 4, 2, 2))), "3 channels"),
        (lambda: nn.BatchNorm2d(3)(np.ones((2, 3))), "4 axes"),
        (lambda: nn.BatchNorm1d(3)(np.ones((1, 3))), "more than one value"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.RNN(2, 3)(np.ones((4, 1, 2)), np.ones((1, 3))), "hx must"),
        (lambda: nn.MSELoss()(np.ones((3, 1)), np.ones(3)), "differs"),
        (lambda: nn.CrossEntropyLoss()(np.ones((2, 3)), [0, -1]), "from 0 to 2"),
        (lambda: nn.CrossEntropyLoss()(np.ones((2, 3)), [0.0, 1.0]), "integers"),
        (lambda: nn.one_hot([3], 3), "from 0 to 2"),
        (lambda: nn.Sequential(nn.ReLU), "Module instances"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
