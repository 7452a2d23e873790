import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are so small that PyTorch's threads would only wait for each other."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no CUDA device")
    return request.param


@pytest.fixture
def lowered(monkeypatch):
    """Give CPU tensors to `convgrad.gpu` too, and not to the CPU's kernels."""
    monkeypatch.setattr("convgrad.torch.primitive.is_on_host", lambda tensor: False)
