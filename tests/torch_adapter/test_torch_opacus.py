"""convgrad's samplers in Opacus."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn

from convgrad.torch import register_opacus, samplers

opacus = pytest.importorskip("opacus.grad_sample")
Full, Ghost = opacus.GradSampleModule, opacus.GradSampleModuleFastGradientClipping
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using padding='same'")

LAYERS = [
    lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="reflect"),
    lambda: nn.Conv1d(4, 4, 3, padding=2, padding_mode="circular", groups=4, bias=False),
    lambda: nn.Conv2d(4, 6, (3, 2), stride=2, padding=(1, 0), dilation=(1, 2), groups=2),
    lambda: nn.Conv2d(4, 2, 2, padding="same", padding_mode="replicate"),
    lambda: nn.Conv3d(4, 2, 2, padding="valid"),
]


@pytest.fixture(autouse=True)
def stock_samplers_return():
    torch.manual_seed(0)
    with mock.patch.dict(Full.GRAD_SAMPLERS), mock.patch.dict(Ghost.NORM_SAMPLERS):
        yield


def sampled(layer, x):
    """Return the trained parameters' per-example gradients, and the norms of ghost clipping."""
    model = Full(layer, loss_reduction="sum")
    model(x).sin().sum().backward()
    gradients = [p.grad_sample for p in layer.parameters() if p.requires_grad]
    model.to_standard_module()
    model = Ghost(layer, loss_reduction="sum")
    model(x).sin().sum().backward()
    norms = model.get_norm_sample()
    model.to_standard_module()
    return gradients, norms


@pytest.mark.parametrize("make", LAYERS)
def test_samples_are_the_gradients_of_single_examples(make):
    layer = make().double()
    x = torch.randn(3, 4, *[6] * len(layer.stride), dtype=torch.float64)
    rows = [torch.autograd.grad(layer(one[None]).sin().sum(), layer.parameters()) for one in x]
    expected = [torch.stack(parts) for parts in zip(*rows, strict=True)]
    norms = torch.cat([each.flatten(1) for each in expected], 1).norm(dim=1)
    register_opacus()
    register_opacus()
    with mock.patch.object(samplers, "_stock_gradients", side_effect=AssertionError):
        torch.testing.assert_close(sampled(layer, x), (expected, norms))


@pytest.mark.parametrize("served", [True, False])
@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize("frozen", [None, "weight", "bias"])
def test_samples_match_stock_opacus(frozen, batch, served):
    layer, x = LAYERS[2](), torch.randn(batch, 4, 6, 6)
    if frozen:
        getattr(layer, frozen).requires_grad_(False)
    expected = sampled(layer, x)
    register_opacus()
    with mock.patch.object(samplers, "_TYPES", samplers._TYPES if served else ()):
        torch.testing.assert_close(sampled(layer, x), expected)


def test_without_opacus(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with pytest.raises(ModuleNotFoundError, match="pip install opacus"):
        register_opacus()
