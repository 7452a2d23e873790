import pytest


@pytest.fixture
def fresh():
    """No compiled code, the same random numbers and a new report."""
    import torch

    import convgrad.torch

    torch.compiler.reset()
    torch.manual_seed(0)
    with convgrad.torch.enabled():
        pass
