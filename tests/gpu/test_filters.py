"""`convgrad.signal` and `convgrad.ndimage` on a device."""

import numpy as np
import pytest
from filter_cases import NAMES, compare, draw

import convgrad.ndimage

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")

TYPES = ("uint8", "int32", "float32", "float64", "complex64")


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_tensors(module, name):
    for seed in range(20):
        case = draw(module, name, seed, TYPES)
        first = torch.tensor(np.ascontiguousarray(case.arrays[0]), device="cuda")
        found = case.ours(first, *case.arrays[1:])
        assert found.is_cuda
        compare(found.cpu().numpy(), case.scipy(), case)


def test_cupy_is_refused_by_name():
    with pytest.raises(TypeError, match=r"CuPy.*torch\.as_tensor"):
        convgrad.ndimage.gaussian_filter(pytest.importorskip("cupy").ones(3), 1)


def test_the_gradient_of_sigma():
    x = torch.rand(9, 9, dtype=torch.float64, device="cuda", requires_grad=True)
    sigma = torch.tensor(1.05, dtype=torch.float64, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(convgrad.ndimage.gaussian_filter, (x, sigma), nondet_tol=1e-12)
