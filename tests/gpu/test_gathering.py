"""Point and deformable convolution have no kernels for a device, and must say so."""

import numpy as np
import pytest

import convgrad as cg
from convgrad import points

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")

COORDINATES = [[0, 1], [0, 2], [0, 5]]
SHAPES = (2, 8, 9, 9), (2, 18, 7, 7), (4, 8, 3, 3)


def cupy_array(array):
    return pytest.importorskip("cupy").asarray(array)


def cuda_tensor(array):
    return torch.tensor(array, device="cuda")


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (cuda_tensor, "tensors on cuda"),
        (cupy_array, "CuPy arrays"),
        (lambda array: cg.Tensor(array).to("cuda"), "arrays on a GPU"),
    ],
)
def test_arrays_on_a_device_are_refused_by_name(move, message):
    pairs = points.neighbours(COORDINATES, 3, submanifold=True)
    with pytest.raises(TypeError, match=message):
        points.conv(move(np.ones((3, 2))), move(np.ones((4, 2, 3))), pairs)
    with pytest.raises(TypeError, match=message):
        cg.deform_conv(*(move(np.ones(shape)) for shape in SHAPES))


@pytest.mark.parametrize("move", [cuda_tensor, cupy_array])
def test_coordinates_may_be_on_a_device(move):
    pairs = points.neighbours(move(np.array(COORDINATES)), 2, stride=2)
    assert pairs.coordinates.tolist() == [[0, 0], [0, 1], [0, 2]]


def test_enable_leaves_a_device_to_torchvision():
    function = pytest.importorskip("torchvision").ops.deform_conv2d
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in SHAPES]
    leaves = [cuda_tensor(array).requires_grad_() for array in arrays]
    with pytest.importorskip("convgrad.torch").enabled(always=True):
        function(*leaves).sum().backward()
    expected = cg.deform_conv_backward(np.ones((2, 4, 7, 7)), *arrays)
    for leaf, gradient in zip(
        leaves, (expected.input, expected.offset, expected.weight), strict=True
    ):
        np.testing.assert_allclose(leaf.grad.cpu(), gradient, atol=1e-10)
