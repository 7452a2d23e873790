"""`nn.functional`, `inplace`, casts and clipping against PyTorch."""

import numpy as np
import pytest
import torch

import convgrad.nn.functional as F
from convgrad import autograd as ag
from convgrad import nn, optim

IMAGES = (3, 4, 7, 6)
CALLS = [
    ("linear(x, a, b)", [IMAGES, (5, 6), (5,)]),
    ("batch_norm(x, None, None, a, b, True)", [IMAGES, (4,), (4,)]),
    ("group_norm(x, 2, a)", [IMAGES, (4,)]),
    ("layer_norm(x, [6], None, a)", [IMAGES, (6,)]),
    ("dropout(x, 0.3, False)", [IMAGES]),
    *((f"{name}(x)", [IMAGES]) for name in ("relu", "silu", "gelu", "sigmoid", "tanh")),
    *((f"{name}(x, 1)", [IMAGES]) for name in ("softmax", "log_softmax")),
    *((f"{name}(x, 0.3)", [IMAGES]) for name in ("leaky_relu", "elu", "softplus")),
    *(
        (f"{name}(x, a, reduction='sum')", [IMAGES, IMAGES])
        for name in ("mse_loss", "l1_loss", "binary_cross_entropy_with_logits")
    ),
    *(
        (f"{name}(x, labels, weight, ignore_index=1, reduction='{reduction}')", [(3, 4, 5)])
        for name in ("nll_loss", "cross_entropy")
        for reduction in ("mean", "sum", "none")
    ),
    ("nll_loss(x, labels[:, 0])", [(3, 4)]),
    ("nll_loss(x, labels[0, 0])", [(4,)]),
]
for rank in (1, 2, 3):
    x, w = (2, 4, *(7, 6, 5)[:rank]), (4, 2, *[2] * rank)
    CALLS += [
        (f"conv{rank}d(x, a, b, 2, 1, 3, 2)", [x, w, (4,)]),
        (f"conv_transpose{rank}d(x, a, b, 3, 0, 1, 2, 4)", [x[1:], w, (4,)]),
        (f"max_pool{rank}d(x, 2, 3, 1, 2, True)", [x]),
        (f"avg_pool{rank}d(x, 3, 2, 1, True, False)", [x]),
        (f"adaptive_max_pool{rank}d(x, 3)", [x]),
        (f"adaptive_avg_pool{rank}d(x, 3)", [x]),
    ]
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    modes = [f"mode={mode!r}" for mode in ("nearest", "nearest-exact", "area", *smooth)]
    modes += [f"mode={mode!r}, align_corners=True" for mode in smooth]
    sizes = ["1", "9", "scale_factor=2", "scale_factor=1.7", "scale_factor=0.6"]
    sizes += ["scale_factor=1.7, recompute_scale_factor=True"]
    CALLS += [(f"interpolate(x, {size}, {mode})", [x]) for size in sizes for mode in modes]


def close(ours, theirs):
    np.testing.assert_allclose(
        ours.numpy(), theirs.detach().numpy(), rtol=1e-9, atol=1e-9, strict=True
    )


def both(data):
    return ag.Tensor(data.copy(), requires_grad=True), torch.tensor(data, requires_grad=True)


@pytest.mark.parametrize(("call", "shapes"), CALLS)
def test_function_follows_pytorch(call, shapes):
    rng = np.random.default_rng(0)
    ours, theirs = zip(*(both(rng.standard_normal(shape)) for shape in shapes), strict=True)
    fixed = {"labels": rng.integers(4, size=(3, 5)), "weight": rng.uniform(0.5, 2, 4)}
    their_fixed = {name: torch.tensor(value) for name, value in fixed.items()}
    y = eval(call, vars(F) | fixed | dict(zip("xab", ours, strict=False)))
    names = vars(torch.nn.functional) | their_fixed | dict(zip("xab", theirs, strict=False))
    ty = eval(call, names)
    close(y, ty)
    (y * y).sum().backward()
    (ty * ty).sum().backward()
    for a, b in zip(ours, theirs, strict=True):
        close(a.grad, b.grad)


@pytest.mark.parametrize(
    "call",
    [
        "gelu(x)",
        "gelu(x, 'tanh')",
        "group_norm(x, 2, x[0, :, 0], x[1, :, 0])",
        "layer_norm(x, 3, x[0, 0], x[1, 0])",
        "interpolate(x, 7, mode='linear') ** 3",
        "nll_loss(x[..., 0], [1, 3]) ** 3",
    ],
)
def test_third_derivatives(call):
    data = np.random.default_rng(0).standard_normal((2, 4, 3))
    ag.check_grads(lambda x: eval(call, vars(F) | {"x": x}), [data], order=3)


@pytest.mark.parametrize(
    "call",
    [
        "gelu(x)",
        "group_norm(x, 2)",
        "layer_norm(x, 3)",
        "interpolate(x, 6)",
        "interpolate(x, 7, mode='linear')",
    ],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_half_precision_and_empty_batches(call, batch):
    x = ag.Tensor(np.ones((batch, 4, 3), "float16"), requires_grad=True)
    y = eval(call, vars(F) | {"x": x})
    y.sum().backward()
    assert (len(y), y.dtype, x.grad.dtype) == (batch, x.dtype, x.dtype)


def test_batch_norm_updates_and_uses_the_running_statistics():
    x, tx = both(np.random.default_rng(0).standard_normal(IMAGES))
    ours, theirs = zip(*(both(np.full(4, start)) for start in (0.0, 1.0)), strict=True)
    ours, theirs = [t.detach() for t in ours], [t.detach() for t in theirs]
    for training in (True, False):
        ty = torch.nn.functional.batch_norm(tx, *theirs, training=training, momentum=0.3)
        close(F.batch_norm(x, *ours, training=training, momentum=0.3), ty)
        close(ours[1], theirs[1])


def test_a_large_offset_costs_layer_norm_no_accuracy():
    x = (np.random.default_rng(0).standard_normal((5, 300)) + 1e4).astype("float32")
    exact = torch.nn.functional.layer_norm(torch.tensor(x).double(), [300])
    np.testing.assert_allclose(F.layer_norm(x, 300).numpy(), exact, atol=2e-6)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_does_not_overflow(approximate):
    x = ag.Tensor(np.float32([-1e30, 1e30]), requires_grad=True)
    with np.errstate(over="raise", invalid="raise"):
        F.gelu(x, approximate).sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "ELU", "SiLU", "Dropout"])
def test_inplace_overwrites_a_tensor_and_keeps_its_gradient(name):
    def layer(inplace):
        return getattr(nn, name)(inplace=inplace, **({"rng": 0} if name == "Dropout" else {}))

    data = np.random.default_rng(0).standard_normal(20)
    x = ag.Tensor(data.copy(), requires_grad=True)
    hidden, expected = x * 2, layer(False)(x * 2)
    assert layer(True)(hidden) is hidden
    assert hidden.tolist() == expected.tolist()
    assert ag.grad(hidden.sum(), x)[0].tolist() == ag.grad(expected.sum(), x)[0].tolist()
    with pytest.raises(RuntimeError, match="leaf"):
        layer(True)(x)
    layer(True)(data)
    assert x.tolist() == data.tolist()


def test_sequential_overwrites_what_its_caller_can_see():
    x = ag.Tensor([[-1.0, 2.0]])
    nn.Sequential(nn.Identity(), nn.ReLU(True), nn.MaxPool1d(2))(x)
    assert x.tolist() == [[0, 2]]


def test_a_cast_keeps_the_objects_and_the_integers():
    model = nn.Sequential(nn.Linear(2, 3, rng=0), nn.BatchNorm1d(3))
    weight, optimizer = model[0].weight, optim.Adam(model.parameters())
    model(np.eye(2, dtype="float32"))[0].sum().backward()
    optimizer.step()
    for args, options, name in [
        (("float64",), {}, "float64"),
        ((), {"dtype": np.float16}, "float16"),
        (("cpu", float), {}, "float64"),
    ]:
        assert model.to(*args, **options) is model
        assert model[0].weight is weight
        assert weight.dtype == weight.grad.dtype == model[1].running_var.dtype == name
        assert model[1].num_batches_tracked.dtype == np.int64
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == np.float64


@pytest.mark.parametrize(
    "call",
    [
        "clip_grad_norm_(p, 0.5)",
        "clip_grad_norm_(p, 500)",
        "clip_grad_norm_(p, 0.5, 1)",
        "clip_grad_norm_(p, 0.5, 'inf')",
        "clip_grad_norm_(p[0], 0.5, 3.5)",
        "clip_grad_value_(p, 0.5)",
    ],
)
def test_clipping_follows_pytorch(call):
    rng = np.random.default_rng(0)
    ours, theirs = zip(*(both(rng.standard_normal(s)) for s in [(3, 4), (), (2,)]), strict=True)
    for a, b, _ in (ours, theirs):
        ((a * a).sum() + b).backward()
    norm = eval(call, vars(nn.utils) | {"p": ours})
    their_norm = eval(call, vars(torch.nn.utils) | {"p": theirs})
    if their_norm is not None:
        close(norm, their_norm)
    for a, b in zip(ours[:2], theirs[:2], strict=True):
        close(a.grad, b.grad)


def test_clipping_gradients_that_are_shared_huge_or_not_finite():
    a, b = (nn.Parameter(np.zeros(2, "float32")) for _ in range(2))
    (a + b).sum().backward()
    a.grad *= 1e30
    assert nn.utils.clip_grad_norm_([a, b], 2**0.5).item() == pytest.approx(2**0.5 * 1e30)
    np.testing.assert_allclose([a.grad.numpy(), b.grad.numpy() * 1e30], 1, rtol=1e-6)
    b.grad = [np.nan, 1]
    with pytest.raises(RuntimeError, match="norm is nan"):
        nn.utils.clip_grad_norm_([a, b], 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("nn.GroupNorm(3, 4)", "must divide"),
        ("nn.GroupNorm(2, 6)(x)", "6 channels"),
        ("nn.LayerNorm(5)(x)", "must end in"),
        ("nn.LayerNorm(3, eps=-1)", "eps"),
        ("F.layer_norm(x, 3, np.ones(4))", "weight must have the shape"),
        ("F.group_norm(x * 1j, 2)", "real numbers"),
        ("F.batch_norm(x, None, None)", "running_mean"),
        ("nn.GELU('fast')", "approximate"),
        ("nn.Upsample()", "one of size and scale_factor"),
        ("nn.Upsample(4, align_corners=True)", "align_corners"),
        ("F.interpolate(x, 4, mode='bilinear')", "2 spatial"),
        ("F.interpolate(x, scale_factor=0.1)", "leaves nothing"),
        ("F.interpolate(x, scale_factor=(2, 2))", "scale_factor must"),
        ("F.nll_loss(x[..., 0], [0, 4])", "from 0 to 3"),
        ("F.nll_loss(x, [0, 1])", "labels of shape"),
        ("F.elu(ag.Tensor([-1]), inplace=True)", "cannot store"),
        ("nn.Linear(2, 2).to('int32')", "floating type"),
        ("nn.Linear(2, 2).to(torch.float64)", "not PyTorch's"),
        ("nn.Linear(2, 2).to('gpu')", "device must be"),
        ("nn.utils.clip_grad_norm_(nn.Linear(2, 2), 1)", "parameters must"),
        ("nn.utils.clip_grad_norm_([], 1, 0)", "norm_type"),
        ("nn.utils.clip_grad_value_([], -1)", "clip_value"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        eval(call, globals() | {"x": np.ones((2, 4, 3))})


def train_digits(nn, F, optim, flatten, tensor):
    """The layers, loss, optimiser and schedule of PyTorch's MNIST example, for either library."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.drop, self.fc = nn.Conv2d(1, 4, 3, 1), nn.Dropout(0), nn.Linear(36, 10)

        def forward(self, x):
            x = self.drop(F.max_pool2d(F.relu(self.conv(x)), 2))
            return F.log_softmax(self.fc(flatten(x, 1)), dim=1)

    model, rng = Net().to("cpu"), np.random.default_rng(0)
    start = {k: rng.uniform(-0.3, 0.3, tuple(v.shape)) for k, v in model.state_dict().items()}
    model.load_state_dict({name: tensor(value) for name, value in start.items()})
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(5):
        x, labels = rng.standard_normal((8, 1, 8, 8), "float32"), rng.integers(10, size=8)
        optimizer.zero_grad()
        loss = F.nll_loss(model(tensor(x).to("cpu")), tensor(labels))
        loss.backward()
        optimizer.step()
        scheduler.step()
        yield loss.item()


def test_a_port_trains_as_the_original():
    ours = train_digits(nn, F, optim, ag.flatten, ag.Tensor)
    theirs = train_digits(torch.nn, torch.nn.functional, torch.optim, torch.flatten, torch.tensor)
    np.testing.assert_allclose(list(ours), list(theirs), rtol=1e-5)
