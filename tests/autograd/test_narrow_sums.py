"""Sums of 16-bit floats, against the same sums in float64."""

import ml_dtypes
import numpy as np
import pytest

import convgrad as cg
import convgrad.autograd as ag
from convgrad import nn, optim

pytestmark = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])

N = 32_768
LABELS = np.zeros(2, int)
CASES = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(),
    "mean of columns": lambda x: np.mean(x, 0),
    "var": lambda x: x.var(0),
    "std": lambda x: (x * 512).std(0),
    "cumsum": lambda x: ag.cumsum(x, 0),
    "logsumexp": lambda x: ag.logsumexp(x, 0),
    "log_softmax": lambda x: ag.log_softmax(x, 0)[:, 0].mean(),
    "softmax": lambda x: ag.softmax(x[:8192], 0)[0] * 8192,
    "ties": lambda x: ag.concatenate([x * 0 + (x - x.detach())] * 2).max() * 4096,
    "broadcasting": lambda x: x[:1] * x.detach(),
    "broadcast_to": lambda x: ag.broadcast_to(x[0], (N, 2)),
    "assignment": lambda x: x.detach().copy().copy_(x[0]),
    "repeated indices": lambda x: x[np.zeros(N, int)],
    "edge padding": lambda x: ag.pad(x[:2], ((0, N), (0, 0)), "edge"),
    "matmul": lambda x: x.T @ x.detach(),
    "stacked matmul": lambda x: x.detach()[:, None] @ x[:2],
    "many uses": lambda x: ag.stack([row * 1 for row in [x[0] * 1] * 2500]),
    "many slices": lambda x: ag.stack([y[0] for y in [x[:2] * 1] * 2500]),
    "bias": lambda x: cg.conv(x.detach()[..., None], x.detach()[:2, :, None], x[0]),
    "weight": lambda x: cg.conv(x.detach()[..., None], x[:2, :, None]),
    "avg_pool": lambda x: cg.avg_pool(x.T[None], N),
    "MSELoss": lambda x: nn.MSELoss()(x, x.detach() * 0),
    "one large error": lambda x: nn.MSELoss()(ag.pad(x[0] * 512, (0, 4094)), (x * 0)[:4096, 0]),
    "L1Loss": lambda x: nn.L1Loss()(x, np.zeros(x.shape, int)),
    "BCEWithLogitsLoss": lambda x: nn.BCEWithLogitsLoss()(x, x.detach() * 0),
    "many examples": lambda x: nn.CrossEntropyLoss()(x, np.zeros(N, int)),
    "many classes": lambda x: nn.CrossEntropyLoss(label_smoothing=0.1)(x.T, LABELS),
}


def assert_close(actual, expected, dtype):
    error = np.abs(actual.numpy().astype(float) - expected.numpy()).max()
    assert error <= 2 * float(ml_dtypes.finfo(dtype).eps) * np.abs(expected.numpy()).max()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, create_graph, dtype):
    values = np.random.default_rng(0).choice([0.5, 1], (N, 2))
    narrow, double = (ag.Parameter(values.astype(kind)) for kind in (dtype, float))
    actual, expected = CASES[name](narrow), CASES[name](double)
    assert actual.dtype == dtype or "matmul" in name
    assert_close(actual, expected, dtype)
    for result in actual, expected:
        result.backward(np.ones(result.shape), create_graph=create_graph)
    assert narrow.grad.dtype == dtype
    assert_close(narrow.grad, double.grad, dtype)


def test_hooks_and_grad_see_the_leafs_type(dtype):
    x, seen = ag.Parameter(np.ones(2, dtype)), []
    assert cg.grad((x * x).sum(), x)[0].dtype == dtype
    x.register_hook(lambda grad: seen.append(grad.dtype))
    (x * x).sum().backward()
    assert seen == [dtype]


def test_grad_adds_up_over_many_passes(dtype):
    x = ag.Parameter(np.ones(2, dtype))
    x.grad = [4096, 4096]
    for _ in range(128):
        (x * 1).sum().backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([4224, 4224], dtype)
    x.grad.data[0] = 0  # A change by hand counts.
    (x * 1).sum().backward()
    assert x.grad.tolist() == [1, 4224]


def test_an_accumulated_grad_can_be_differentiated(dtype):
    x = ag.Parameter(np.ones(2, dtype))
    for _ in range(3):
        (x * x).sum().backward(create_graph=True)
    assert cg.grad(x.grad.sum(), x)[0].tolist() == [6, 6]


def test_numpy_cannot_drop_a_gradient(dtype):
    with pytest.raises(TypeError, match="no gradient rule"):
        np.prod(ag.Parameter(np.ones(2, dtype)))


@pytest.mark.parametrize("size", [1, 40_000])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_small_steps_add_up_as_in_float32(kind, size, dtype):
    weights = [ag.Parameter(np.ones(size, each)) for each in (dtype, np.float32)]
    for weight in weights:
        optimizer = kind([weight], lr=2**-13 if kind is not optim.SGD else 1)
        weight.grad = np.full(size, 2**-13)  # Its square is 0 in float16.
        for _ in range(30):
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    np.testing.assert_array_equal(weights[0].data, weights[1].data.astype(dtype), strict=True)


def test_a_step_starts_from_a_weight_changed_by_hand(dtype):
    weight = ag.Parameter(np.ones(1, dtype))
    weight.grad = [2**-13]
    optimizer = optim.SGD([weight], lr=1)
    optimizer.step()
    weight.data[0] = 0
    optimizer.step()
    assert weight.item() == -(2**-13)
