import copy

import numpy as np
import pytest
from scipy.special import expit

from convgrad.autograd import check_grads
from convgrad.compat import nets

rng = np.random.default_rng(4)
X = rng.standard_normal((2, 3, 7, 8))


def test_a_stride_that_does_not_divide_skips_leftover_cells():
    rows = nets.im2col(X, 2, 3, stride=2)
    np.testing.assert_array_equal(rows, nets.im2col(X[:, :, :6, :7], 2, 3, stride=2))
    back = nets.col2im(rows, X.shape, 2, 3, stride=2)
    np.testing.assert_allclose(np.vdot(back, X), np.vdot(rows, rows))


def test_one_hot_wraps_negative_labels():
    expected = np.array([[0, 0, 1], [1, 0, 0]], np.int64)
    np.testing.assert_array_equal(nets.one_hot([-1, -3], 3), expected, strict=True)
    np.testing.assert_array_equal(nets.one_hot(np.uint8([2, 0]), 3), expected, strict=True)


@pytest.mark.parametrize("labels", [[3], [-4], [1.0], [True]])
def test_one_hot_refuses_bad_labels(labels):
    with pytest.raises(IndexError, match="label"):
        nets.one_hot(labels, 3)


def test_gradients_accumulate_and_clear_to_zeros():
    x = nets.arange(1, 4, requires_grad=True)
    assert x.grad.tolist() == [0, 0, 0]
    for _ in range(2):
        (nets.pad(x, (1, 2), constant_values=7) ** 2).sum().backward()
    assert x.grad.tolist() == [4, 8, 12]
    x.zero_grad()
    assert x.grad.tolist() == [0, 0, 0]
    assert nets.zeros((1, 2)).tolist() == [[0, 0]]
    assert nets.pad([1], 1, constant_values=7).tolist() == [7, 1, 7]


@pytest.mark.parametrize(
    ("make", "mean", "variance"),
    [
        (lambda: nets.Parameter(shape=(200, 100)), 0, 1),
        (lambda: nets.Parameter.uniform((200, 100)), 0, 1 / 3),
        (lambda: nets.Parameter.uniform((200, 100), low=2, high=8), 5, 3),
        (lambda: nets.Parameter.normal((200, 100), mu=3, sigma=2), 3, 4),
        (lambda: nets.Parameter.scaled_weight(200, 100), 0, 0.01),
    ],
)
def test_initialisers_follow_the_global_seed(make, mean, variance):
    drawn = []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        drawn.append(make().numpy())
    np.testing.assert_array_equal(*drawn)
    assert drawn[0].shape == (200, 100)
    assert drawn[0].mean() == pytest.approx(mean, abs=0.05 * variance**0.5)
    assert drawn[0].var() == pytest.approx(variance, rel=0.05)


def test_orthogonal():
    wide, tall = (nets.Parameter.orthogonal(shape).numpy() for shape in [(3, 5), (5, 3)])
    np.testing.assert_allclose([wide @ wide.T, tall.T @ tall], [np.eye(3)] * 2, atol=1e-14)


def test_linear():
    layer = nets.Linear(8, 4)
    layer.bias = nets.Parameter(np.arange(4))
    y = layer(X[0, 0])
    np.testing.assert_allclose(y.numpy(), X[0, 0] @ layer.weight.numpy() + np.arange(4))
    y.sum().backward()
    assert layer.bias.grad.tolist() == [7] * 4
    layer.zero_grad()
    assert layer.bias.grad.tolist() == [0] * 4
    assert [name for name, _ in copy.deepcopy(layer).named_parameters()] == ["bias", "weight"]


def test_rnn_follows_its_equations():
    layer, inputs = nets.RNN(3, 5), rng.standard_normal((4, 2, 3))
    layer.bias_h, layer.bias_o = nets.Parameter(shape=5), nets.Parameter(shape=3)
    p, states = layer.state_dict(), [np.zeros((2, 5))]
    for x in inputs:
        states.append(np.tanh(x @ p["weight_ih"] + states[-1] @ p["weight_hh"] + p["bias_h"]))
    outputs, hidden = layer(inputs)
    np.testing.assert_allclose(hidden.numpy(), states)
    np.testing.assert_allclose(outputs.numpy(), expit(states[1:] @ p["weight_ho"] + p["bias_o"]))
    check_grads(layer, [inputs], order=2)


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize(("stride", "pad"), [(1, 0), (2, 1), (3, 2)])
def test_conv_then_pool_matches_pytorch(stride, pad, manual):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    conv, pool = nets.Conv2d(3, 4, (3, 2), stride, pad), nets.MaxPool2d(2, stride, pad)
    conv.bias = nets.Parameter(shape=4)
    x = nets.Tensor(X, requires_grad=True)
    theirs = [torch.tensor(t.numpy(), requires_grad=True) for t in (x, conv.weight, conv.bias)]
    padded = functional.pad(functional.conv2d(*theirs, stride, pad), [pad] * 4)
    expected = functional.max_pool2d(padded, 2, stride)
    dout = rng.standard_normal(expected.shape)
    expected.backward(torch.tensor(dout))

    y = pool(conv(x))
    if manual:
        dx = conv.backward(pool.backward(nets.Tensor(dout)))
    else:
        y.backward(dout)
        dx = x.grad
    np.testing.assert_allclose(y.numpy(), expected.detach(), atol=1e-12)
    for ours, other in zip([dx, conv.weight.grad, conv.bias.grad], theirs, strict=True):
        np.testing.assert_allclose(ours.numpy(), other.grad, atol=1e-12)


def test_manual_backward_survives_a_refilled_batch_and_accumulates():
    layer, batch = nets.Conv2d(1, 1, (1, 1)), np.full((1, 1, 2, 2), 3.0)
    layer(batch)
    batch[:] = 0
    for _ in range(2):
        layer.backward(np.ones((1, 1, 2, 2)))
    assert (layer._grads["weight"].item(), layer.weight.grad.item()) == (12, 24)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nets.im2col(X[0], 2, 2), ValueError, "4 axes"),
        (lambda: nets.im2col(X, 2, 2, stride=(1, 1)), TypeError, "stride"),
        (lambda: nets.col2im(np.ones((4, 1)), (1, 1, 2, 2), 2, 2), ValueError, r"\(1, 4\)"),
        (lambda: nets.Parameter(), ValueError, "data or a shape"),
        (lambda: nets.Parameter.orthogonal((2, 2, 2)), ValueError, "2 integers"),
        (lambda: nets.RNN(3, 2)(X[0]), ValueError, "time, batch, 3"),
        (lambda: nets.MaxPool2d(2).backward(X), RuntimeError, "forward call first"),
        (lambda: nets.Conv2d(2, 2, (3, 3))(X), ValueError, "channels"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
