"""Forward mode over itself, and the vectorised Jacobians, against plain reverse mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import assert_close

import convgrad as cg

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.autograd.functional import hessian, jacobian  # noqa: E402

# PyTorch loops over the batch for some of its own operators, and says so.
pytestmark = [
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
    pytest.mark.usefixtures("lowered"),
]
SHAPE = (2, 2, 3)
# Each is a function of one tensor, which serves as both operands where there are two.
FUNCTIONS = {
    "conv": lambda x: cg.conv(x, x, x[0, :, 0], padding=1),
    "lowered": lambda x: cg.conv(x, x, padding=[(2, 1)], input_dilation=2),
    "reflect": lambda x: cg.conv(x, x, padding=4, padding_mode="reflect"),
    "complex": lambda x: cg.conv(x * (1 + 2j), x * x * 1j, padding=1).imag,
    "four axes": lambda x: cg.conv(*[x.reshape(2, 2, 3, 1, 1, 1)] * 2, padding="same"),
    "transpose": lambda x: cg.conv_transpose(x, x, stride=2),
    "grad_input": lambda x: cg.conv_grad_input(x, x, SHAPE, padding=1, padding_mode="replicate"),
    "grad_weight": lambda x: cg.conv_grad_weight(x, x, SHAPE, padding=1, per_example=True),
    "norms": lambda x: cg.conv_grad_weight_norms(x, x, SHAPE, padding=1),
    "max_pool": lambda x: cg.max_pool(x, 2, stride=1, padding=1),
    "min_pool_grad": lambda x: cg.min_pool_grad(x, x, 3, stride=1, padding=1),
    "avg_pool": lambda x: cg.avg_pool(x, 2, stride=1, padding=1),
    "avg_pool_grad": lambda x: cg.avg_pool_grad(x, SHAPE, 3, stride=1, padding=1),
    "patches": lambda x: cg.col2im(cg.im2col(x, 2), SHAPE, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_mode_gives_the_same_derivatives(device, name):
    function = FUNCTIONS[name]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SHAPE, dtype=torch.float64, generator=generator).to(device)

    def loss(x):
        return function(x).sin().sum()

    def agree(expected, *results):
        assert expected.any()
        for result in results:
            assert_close(result.detach().cpu().numpy(), expected.cpu().numpy(), 1e-12)

    agree(
        jacobian(function, x),
        jacobian(function, x, vectorize=True, strategy="forward-mode"),
        jacobian(function, x, vectorize=True),
    )
    agree(
        hessian(loss, x),
        torch.func.jacfwd(torch.func.jacfwd(loss))(x),
        torch.func.jacrev(torch.func.jacfwd(loss))(x),
        torch.func.hessian(loss)(x),
        hessian(loss, x, vectorize=True, outer_jacobian_strategy="forward-mode"),
    )


def test_batched_gradients_on_another_thread_as_a_gpu_has():
    weight = torch.arange(3.0).reshape(1, 1, 3)

    class Elsewhere(torch.autograd.Function):
        forward = staticmethod(lambda context, x: cg.conv(x, weight))

        @staticmethod
        def backward(context, grad):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(cg.conv_transpose, grad, weight).result()

    x = torch.ones(1, 1, 5)
    expected = jacobian(lambda x: torch.conv1d(x, weight), x)
    assert torch.equal(jacobian(Elsewhere.apply, x, vectorize=True), expected)


def test_an_infinite_input_leaves_its_own_tangent_finite(device):
    x, weight = torch.full((1, 1, 1), torch.inf, device=device), torch.ones(1, 1, 1, device=device)
    _, tangent = torch.func.jvp(lambda x: cg.conv(x, weight, algorithm="direct"), (x,), (weight,))
    assert tangent.item() == 1
