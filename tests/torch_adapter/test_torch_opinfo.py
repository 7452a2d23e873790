"""PyTorch's own convolution samples, with the override on."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from convgrad.torch import enabled, report

OPS = [op for op in op_db if op.name.startswith("nn.functional.conv")]


def test_every_convolution_is_found():
    assert len(OPS) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_samples(op, dtype):
    tolerance = 1e-5 if dtype == torch.float32 else 1e-13

    def step(sample):
        y = op(sample.input, *sample.args, **sample.kwargs)
        leaves = [tensor for tensor in (sample.input, *sample.args) if tensor is not None]
        grad = torch.randn(y.shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
        return y, *torch.autograd.grad(y, leaves, grad)

    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        expected = step(sample)
        with enabled(always=True):
            actual = step(sample)
        assert [route.kernel for route in report()] == ["convgrad"] * 2, str(report())
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride()), sample.summary()
            assert (ours - theirs).norm() <= tolerance * theirs.norm(), sample.summary()
