"""Derivatives up to the third, through convolution and pooling, against PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import convgrad as cg
import convgrad.autograd as ag

torch = pytest.importorskip("torch")
F = torch.nn.functional

DOWN = {"stride": 2, "padding": 1, "groups": 2}
# PyTorch cannot take a third derivative with output_padding.
UP = {"stride": 2, "padding": 1, "dilation": 2}


def network(conv, transposed, max_pool, avg_pool, x, down, bias, up):
    hidden = conv(x, down, bias, **DOWN).tanh()
    hidden = transposed(max_pool(hidden, 3, stride=1, padding=1), up, **UP).tanh()
    return (avg_pool(hidden, 2) ** 3).mean()


def derivatives(loss, inputs, grad):
    """Each order differentiates the squared norm of the one before."""
    for _ in range(3):
        gradients = grad(loss, inputs, create_graph=True)
        yield from (g.detach().numpy() for g in gradients)
        loss = sum((g * g).sum() for g in gradients)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_three_orders(rank):
    rng = np.random.default_rng(rank)
    shapes = (2, 4, *[7] * rank), (6, 2, *[3] * rank), (6,), (6, 2, *[2] * rank)
    arrays = [0.4 * rng.standard_normal(shape) for shape in shapes]
    ours = [ag.Tensor(array, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    names = "conv", "conv_transpose", "max_pool", "avg_pool"
    our_loss = network(*(getattr(cg, name) for name in names), *ours)
    their_loss = network(*(getattr(F, f"{name}{rank}d") for name in names), *theirs)
    for actual, expected in zip(
        derivatives(our_loss, ours, ag.grad),
        derivatives(their_loss, theirs, torch.autograd.grad),
        strict=True,
    ):
        assert_allclose(actual, expected, rtol=0, atol=1e-10 * np.abs(expected).max())


def test_complex_gradients_follow_pytorch():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in [(2, 2, 6), (3, 2, 3)]]
    x, w = ours = [ag.Tensor(array, requires_grad=True) for array in arrays]
    abs(cg.conv_transpose(cg.conv(x, w), w) * x).sum().backward()
    x, w = theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    abs(F.conv_transpose1d(F.conv1d(x, w), w) * x).sum().backward()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_allclose(actual.grad, expected.grad.resolve_conj().numpy(), rtol=1e-10)
