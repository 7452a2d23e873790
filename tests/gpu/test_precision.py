"""Sums in the 16-bit types, and norms at the ends of the range."""

import numpy as np
import pytest
from cases import lookup

import convgrad as cg
from convgrad.geometry import Kind

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from convgrad import gpu  # noqa: E402

pytestmark = pytest.mark.usefixtures("lowered")
MANY = 4096  # A running sum of ones stops at 256 in bfloat16, and at 2,048 in float16.
GATHER = lookup(Kind.GATHER, (1, 1, 1), (1, 1, MANY))
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@HALVES
@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: cg.max_pool(x, MANY, stride=1, padding=MANY - 1),
        lambda x: cg.im2col(x, MANY, padding=MANY - 1),
        lambda x: gpu.run(GATHER, x, torch.zeros(1, 1, MANY, dtype=torch.int64, device=x.device)),
    ],
)
def test_autograd_adds_up_the_copies_of_a_cell_in_float32(device, dtype, repeat):
    x = torch.ones(1, 1, 1, dtype=dtype, device=device, requires_grad=True)
    y = repeat(x)
    y.backward(torch.ones_like(y))
    assert y.dtype == dtype and x.grad.item() == MANY


def test_wide_padding_is_folded_in_float32(device):
    x = torch.ones(1, 1, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight, options = x.new_ones(1, 1, 1), {"padding": 511, "padding_mode": "circular"}
    y = cg.conv(x, weight, **options)
    y.backward(torch.ones_like(y))
    for dx in x.grad, cg.conv_grad_input(y.detach(), weight, x.shape, **options):
        assert dx.dtype == torch.bfloat16 and dx.tolist() == [[[512, 512]]]


@HALVES
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(
    ("algorithm", "enabled"), [("auto", True), ("auto", False), ("direct", True)]
)
def test_a_large_batch_is_summed_in_float32(device, monkeypatch, dtype, groups, algorithm, enabled):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    x = torch.ones(MANY, 8, 1, 1, dtype=dtype, device=device)
    weight = x.new_ones(8, 8 // groups, 1, 1)
    _, dw, db = cg.conv_backward(
        x, x, weight, wrt=("weight", "bias"), groups=groups, algorithm=algorithm
    )
    assert dw.dtype == dtype and (dw == MANY).all() and (db == MANY).all()


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.float64, [1e160, 1e-170, 0]),
        (torch.complex128, [1e160j, 1e-170j, 0]),
        (torch.float32, [1e30, 1e-30, 0]),
        (torch.bfloat16, [2.0**100, 2.0**-100, 0]),
    ],
)
def test_norms_whose_squares_are_out_of_range(device, dtype, sizes):
    grad = torch.tensor(sizes, dtype=dtype, device=device).view(-1, 1, 1)
    x = torch.tensor([3, 4], dtype=dtype, device=device).expand(3, 1, 2)
    norms = cg.conv_grad_weight_norms(grad.requires_grad_(), x, (1, 1, 2))
    rtol = 4 * torch.finfo(dtype).eps
    np.testing.assert_allclose(norms.tolist(), 5 * np.abs(sizes), rtol)
    norms.sum().backward()
    np.testing.assert_allclose(grad.grad.abs().flatten().tolist(), [5, 5, 0], rtol)


def test_norms_that_are_not_finite(device):
    x = torch.tensor([[[1, np.inf]], [[1, np.nan]]], device=device)
    norms = cg.conv_grad_weight_norms(x.new_ones(2, 1, 1), x, (1, 1, 2), algorithm="direct")
    np.testing.assert_array_equal(norms.tolist(), [np.inf, np.nan])
