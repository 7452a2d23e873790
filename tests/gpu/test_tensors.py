"""Tensors on a GPU against Tensors on the host. Without a GPU, CPU PyTorch tensors stand in."""

import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import convgrad as cg
import convgrad.autograd as ag
from convgrad import nn, optim, train

torch = pytest.importorskip("torch", reason="Tensors on a GPU need PyTorch")
from convgrad.autograd import device_array  # noqa: E402

TESTS = Path(__file__).parents[1]
RULES = runpy.run_path(str(TESTS / "autograd/test_rules.py"))
LAYERS = runpy.run_path(str(TESTS / "nn/test_layers.py"))["LAYERS"]
CASES = RULES["CASES"] | {"astype": (lambda x: x.astype(complex).astype(float), (2, 3))}
F64 = {"dtype": "float64"}


@pytest.fixture
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(device_array, "gpu_number", lambda number: 0)
        monkeypatch.setattr(device_array, "_place", lambda name: torch.device("cpu"))
        monkeypatch.setattr(device_array.DeviceArray, "device", "cuda:0")


def same(on_gpu, on_host):
    for ours, expected in zip(on_gpu, on_host, strict=True):
        assert (ours.device, ours.dtype, ours.shape) == ("cuda:0", expected.dtype, expected.shape)
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-9, atol=1e-9)


def derivatives(function, args, variables):
    """The results, their gradients by the fused and the recorded route, and second derivatives."""
    results = function(*args)
    results = list(results) if isinstance(results, tuple) else [results]
    total = sum((r * r * r).real.sum() for r in results) + variables[0].real.sum()
    plain = cg.grad(total, variables, retain_graph=True)
    first = cg.grad(total, variables, create_graph=True)
    second = cg.grad(sum((g * g).real.sum() for g in first), variables)
    return [*results, *plain, *first, *second]


@pytest.mark.parametrize(
    ("name", "unit"), [(n, 0) for n in CASES] + [(n, 0.3j) for n in RULES["COMPLEX"]]
)
def test_every_rule(gpu, name, unit):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.6, 1.3, shape) + unit * rng.uniform(-1, 1, shape) for shape in shapes]
    sides = [[cg.Tensor(a, True, device) for a in arrays] for device in ("cuda", "cpu")]
    same(*(derivatives(function, args, args) for args in sides))


@pytest.mark.parametrize(("source", "shape"), LAYERS)
def test_every_layer(gpu, source, shape):
    host = eval(f"nn.{source}", {"nn": nn, "f64": F64})
    array, found = np.random.default_rng(0).standard_normal(shape), []
    for layer, device in (copy.deepcopy(host).to("cuda"), "cuda"), (host, "cpu"):
        x = cg.Tensor(array, True, device)
        found.append([*derivatives(layer, [x], [x, *layer.parameters()]), *layer.buffers()])
    same(*found)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.CrossEntropyLoss([1.0, 2.0, 3.0], label_smoothing=0.1), [2, -100]),
        (nn.CrossEntropyLoss(), [[0.2, 0.3, 0.5], [1.0, 0.0, 0.0]]),
        *((kind(), np.eye(2, 3)) for kind in (nn.MSELoss, nn.L1Loss, nn.BCEWithLogitsLoss)),
    ],
)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_losses(gpu, loss, target, as_tensor):
    found = []
    for device in "cuda", "cpu":
        x = cg.Tensor([[0.5, -1.0, 2.0], [0.1, 0.2, -3.0]], True, device)
        given = cg.Tensor(target, device=device) if as_tensor else target
        found.append(derivatives(loss, [x, given], [x]))
    same(*found)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "complex64"])
def test_types_follow_numpy(gpu, dtype):
    def results(x):
        return [x * 2.5, x + 1, x / 2, x * np.ones(3), ag.where(x == 0, 1, x), x.mean(), x[::-1]]

    for ours, host in zip(
        *(results(cg.Tensor(np.array([0, 1, 2], dtype), device=d)) for d in ("cuda", "cpu")),
        strict=True,
    ):
        assert ours.dtype == host.dtype
        np.testing.assert_allclose(ours.numpy(), host.numpy(), rtol=1e-6)


def test_integer_matrices_are_multiplied_exactly(gpu, monkeypatch):
    monkeypatch.delattr(torch, "matmul")  # On a GPU it takes no integers.
    a = np.array([[2**55 + 1, 3], [0, -1]])
    for left, right in (a, a[1]), (a[1], a[1]), (a > 0, a > 0):
        product = cg.Tensor(left, device="cuda") @ right
        assert product.device == "cuda:0" and product.tolist() == (left @ right).tolist()


def test_float16_sums_do_not_stall(gpu):
    ones = cg.Tensor(np.ones(8192, "float16"), device="cuda")
    cell = cg.Tensor(np.ones(1, "float16"), True, "cuda")
    cell[np.zeros(8192, int)].sum().backward()
    for total in ones.sum(), ag.cumsum(ones)[-1], ones @ ones, cell.grad:
        assert total.dtype == np.float16 and total.item() == 8192
    assert ones.mean().item() == 1
    assert ag.cumsum(ones * 0.1).numpy().tolist() == (
        np.cumsum(np.full(8192, np.float16(0.1), "float32")).astype("float16").tolist()
    )


def test_the_autocast_of_pytorch_leaves_tensors_alone(gpu):
    x = cg.Tensor(np.ones((1, 2, 2), "float32"), device="cuda")
    with torch.autocast(x.data.tensor.device.type):
        assert (x @ x).dtype == cg.conv(x, x).dtype == np.float32


def run(device, make_optimizer):
    rng = np.random.default_rng(0)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1, bias=False, rng=rng, device=device, **F64),
        nn.BatchNorm2d(4, device=device, **F64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2, rng=rng),
        nn.Linear(36, 3, rng=rng, device=device, **F64),
    )
    data = rng.standard_normal((12, 1, 6, 6)), rng.integers(3, size=12)
    return model, make_optimizer(model.parameters()), train.Batches(*data, batch_size=4, rng=rng)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.05, 0.9, weight_decay=0.1, nesterov=True),
        lambda p: optim.AdamW(p, amsgrad=True),
        lambda p: optim.RMSprop(p, 1e-3, momentum=0.5, centered=True),
        optim.Adagrad,
    ],
)
def test_training_and_resuming(gpu, make, tmp_path):
    loss, path = nn.CrossEntropyLoss(), tmp_path / "run.safetensors"
    host, device, resumed, moved = (run(d, make) for d in ("cpu", "cuda", "cuda", "cpu"))
    losses = [train.fit(*side, loss) for side in (host, device, moved)]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-9)
    train.save(path, *device)
    train.load(path, *resumed)
    moved[0].to("cuda")  # The optimiser's state follows.
    for side in host, device, resumed, moved:
        train.fit(*side, loss)
    x = np.ones((2, 1, 6, 6))
    for model, *_ in device, resumed, moved:
        same(model.parameters(), host[0].parameters())
        np.testing.assert_allclose(train.predict(model, x), train.predict(host[0], x), rtol=1e-9)


def test_a_training_step_reads_nothing_back(monkeypatch):
    """The meta device has no values, so whatever would wait for a GPU's results raises."""
    monkeypatch.setattr(device_array, "gpu_number", lambda number: 0)
    monkeypatch.setattr(device_array, "_place", lambda name: torch.device("meta"))
    monkeypatch.setattr(device_array.DeviceArray, "device", "cuda:0")
    model, optimizer, _ = run("cuda", optim.AdamW)
    logits = model(cg.Tensor(np.ones((2, 1, 6, 6)), device="cuda"))
    nn.CrossEntropyLoss()(logits, [0, 2]).backward()
    optimizer.step()
    assert all(p.data.tensor.is_meta and p.grad.data.tensor.is_meta for p in model.parameters())


def test_gradients_cross_devices(gpu):
    x = cg.Tensor([1.0, 2.0], requires_grad=True)
    ag.check_grads(lambda x: (x.to("cuda") ** 3).to("cpu"), [x], order=3)
    there = x.to("cuda")
    assert there.to("cuda") is there
    assert isinstance(there.data.tensor, torch.Tensor)
    assert repr(there.detach()) == "Tensor([1., 2.], device='cuda:0')"
    same([pickle.loads(pickle.dumps(there))], [x])


def test_changes_in_place_are_noticed(gpu):
    x = cg.Tensor([1.0, 2.0, 3.0], True, "cuda")
    y = (x * x).sum()
    x.detach().reshape(3, 1)[1:] = x.detach()[:2, None]
    assert x.tolist() == [1, 1, 2]
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()
    with pytest.raises(ValueError, match="read-only"):
        x.detach()[::-1][0] = 5


@pytest.mark.parametrize(
    "mix",
    [
        *(ag.add, ag.matmul, cg.conv, nn.MSELoss()),
        lambda a, b: a < b,
        lambda a, b: a.__iadd__(b),
        lambda a, b: cg.conv_backward(a[..., :1], b, b),
        lambda a, b: nn.BatchNorm1d(2, device=a.device)(b),
        lambda a, b: nn.Linear(2, 2, device=a.device)(b),
    ],
)
def test_mixed_devices_are_refused(gpu, mix):
    a, b = (cg.Tensor(np.ones((2, 2, 2)), device=device) for device in ("cpu", "cuda"))
    for pair in (a, b), (b, a):
        with pytest.raises(ValueError, match="different devices, cpu and cuda:0"):
            mix(*pair)


def test_without_a_gpu_the_error_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for attempt in cg.Tensor(1.0).to, nn.ReLU().to, lambda d: cg.Tensor(1.0, device=d):
        with pytest.raises(RuntimeError, match="no GPU is available"):
            attempt("cuda")


def test_a_cast_model_with_clipping_and_adadelta(gpu):
    x, found = np.random.default_rng(0).standard_normal((4, 3)), []
    for device in "cuda", "cpu":
        model = nn.Linear(3, 2, rng=0).to(device, "float64")
        optimizer = optim.Adadelta(model.parameters())
        nn.NLLLoss([1.0, 2.0])(model(cg.Tensor(x, device=device)), [0, 1, -100, 1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        nn.utils.clip_grad_value_(model.parameters(), 0.03)
        optimizer.step()
        found.append([model.weight, model.weight.grad])
    same(*found)
