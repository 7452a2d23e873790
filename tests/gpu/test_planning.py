"""`explain` for a GPU, which needs no device."""

from importlib.util import find_spec

import pytest

import convgrad as cg

pytest.importorskip("torch", reason="PyTorch is not installed")

DEPTHWISE = (8, 32, 56, 56), (32, 1, 7, 7)


def test_auto_is_cudnn_and_says_why_not_the_others():
    plan = cg.explain((8, 64, 16, 16), (64, 64, 3, 3), device="CUDA:0")
    assert {each.algorithm for each in (plan.forward, plan.grad_input, plan.grad_weight)} == {
        "cudnn"
    }
    assert plan.forward.scratch_bytes == 0
    assert "not triton_depthwise: a group has 64 channels" in str(plan)


def test_scratch_counts_the_padded_copy():
    plan = cg.explain((2, 3, 10), (4, 3, 3), device="cuda", padding=1, padding_mode="reflect")
    assert plan.forward.scratch_bytes == 2 * 3 * 12 * 4


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_triton_runs_only_on_request():
    declined = cg.explain(*DEPTHWISE, device="cuda", groups=32).forward.declined
    assert "behind cuDNN" in declined["triton_depthwise"]
    plan = cg.explain(*DEPTHWISE, device="cuda", groups=32, algorithm="triton_depthwise")
    assert plan.grad_weight.algorithm == "triton_depthwise" and plan.grad_weight.scratch_bytes > 0


@pytest.mark.parametrize(
    ("shape", "reason"), [((1, 1, 2, 2, 2, 2), "three spatial axes"), ((4, 1, 2**29), r"2\*\*30")]
)
def test_what_the_kernels_cannot_index_is_refused(shape, reason):
    with pytest.raises(ValueError, match=reason):
        cg.explain(shape, (1,) * len(shape), device="cuda", algorithm="triton_depthwise")
