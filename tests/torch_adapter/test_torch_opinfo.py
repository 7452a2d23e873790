"""PyTorch's own convolution samples, with the override on."""

from unittest import mock

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from convgrad.torch import enabled, report

# The import forbids setting PyTorch's global flags from then on, which other tests need to do.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db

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


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_gradcheck_and_gradgradcheck(op):
    # Only the first three samples, since each second derivative needs kernels of its own.
    for sample in list(op.sample_inputs("cpu", torch.float64, requires_grad=True))[:3]:

        def layer(*args, options=sample.kwargs):
            return op(*args, **options)

        args = sample.input, *sample.args
        with enabled(always=True):
            assert gradcheck(layer, args, check_forward_ad=True, fast_mode=True)
            assert gradgradcheck(layer, args, fast_mode=True)
        assert {route.kernel for route in report()} == {"convgrad"}, str(report())


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.name)
def test_error_samples(op):
    for bad in op.error_inputs("cpu"):
        sample = bad.sample_input
        with enabled(always=True), pytest.raises(bad.error_type, match=bad.error_regex):
            op(sample.input, *sample.args, **sample.kwargs)
