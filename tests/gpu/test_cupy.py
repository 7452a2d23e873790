"""The CuPy back end: on CuPy if it has a device, and always on a stand-in with CPU memory."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close, random_case

import convgrad as cg
from convgrad import reference

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


class Device(nullcontext):
    id = 3


class Array(np.ndarray):
    device = Device()


class Elsewhere(Array):
    device = SimpleNamespace(id=1)


def from_dlpack(producer):
    # CuPy names its stream. PyTorch refuses this one, the per-thread default, if it is passed on.
    return np.asarray(torch.from_dlpack(producer.__dlpack__(stream=2))).view(Array)


@pytest.fixture
def stand_in(monkeypatch):
    module = SimpleNamespace(
        ndarray=Array,
        asarray=lambda array: array.view(Array),
        asnumpy=np.asarray,
        from_dlpack=from_dlpack,
        may_share_memory=np.may_share_memory,
        cuda=SimpleNamespace(get_current_stream=lambda: module.stream),
        stream=SimpleNamespace(ptr=0),
        entered=[],
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: ("default", device))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *where: where)
    monkeypatch.setattr(torch.cuda, "stream", lambda s: nullcontext(module.entered.append(s)))
    return module


@pytest.fixture(params=["stand-in", "real"])
def cupy(request):
    if request.param == "stand-in":
        return request.getfixturevalue("stand_in")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no CUDA device")
    return pytest.importorskip("cupy", reason="CuPy is not installed")


def test_results_are_cupy_arrays_with_numpy_promotion(cupy):
    case = random_case(1)
    x, weight, bias, grad = case.arrays("float32", integers=True)
    x = x.astype("int32")
    reversed_view = cupy.asarray(x[::-1].copy())[::-1]
    y = cg.conv(reversed_view, cupy.asarray(weight), cupy.asarray(bias), **case.options)
    assert isinstance(y, cupy.ndarray) and y.dtype == np.float64
    assert_close(cupy.asnumpy(y), reference.conv(x, weight, bias, **case.options), 1e-13)

    grads = cg.conv_backward(*map(cupy.asarray, (grad, x, weight)), wrt="weight", **case.options)
    expected = reference.conv_grad_weight(grad, x, weight.shape, **case.options)
    assert grads.input is None
    assert_close(cupy.asnumpy(grads.weight), expected, 1e-13)


def test_out_indices_and_mixed_operands(cupy):
    x, out = cupy.asarray(np.array([[[1.0, 3.0]]])), cupy.asarray(np.zeros((1, 1, 1)))
    assert cg.conv(x, x, out=out) is out and out.item() == 10
    assert [each.item() for each in cg.max_pool(x, 2, return_indices=True)] == [3, 1]
    with pytest.raises(TypeError, match="weight must be a CuPy array"):
        cg.conv(x, np.ones((1, 1, 1)))
    with pytest.raises(ValueError, match="overlap"):
        cg.conv(x, out, out=x)
    with pytest.raises(TypeError, match="result's dtype"):
        cg.conv(x, x, out=out.astype("float32"))
    with pytest.raises(TypeError, match="out must be a CuPy array"):
        cg.conv(x, x, out=np.ones((1, 1, 1)))


@pytest.mark.parametrize(
    ("pointer", "stream"), [(0, ("default", 3)), (2, (2, 3)), (4096, (4096, 3))]
)
def test_pytorch_joins_the_stream_of_cupy(stand_in, pointer, stream):
    stand_in.stream.ptr = pointer
    cg.avg_pool(stand_in.asarray(np.ones((1, 1, 4))), 2)
    assert stand_in.entered == [stream]


@pytest.mark.parametrize("cupy", ["real"], indirect=True)
@pytest.mark.parametrize("kind", ["null", "per-thread", "own"])
def test_work_is_ordered_on_the_stream_of_cupy(cupy, kind):
    streams = cupy.cuda.Stream
    stream = {"null": streams.null, "per-thread": streams.ptds, "own": streams(non_blocking=True)}
    with stream[kind]:
        x, weight = cupy.ones((8, 4, 1 << 20), "float32"), cupy.ones((4, 1, 1), "float32")
        for total in 201, 401:  # The first round compiles, which lets the queue drain.
            for _ in range(200):  # Work that a kernel on another stream would overtake.
                x += 1
            assert (cg.conv(x, weight, groups=4) == total).all()


def test_arrays_on_two_devices_are_refused(stand_in):
    x = stand_in.asarray(np.ones((1, 1, 4)))
    with pytest.raises(ValueError, match="x is on cuda:3, weight is on cuda:1"):
        cg.conv(x, x.view(Elsewhere))


def test_the_autocast_of_pytorch_leaves_arrays_alone(stand_in):
    x = stand_in.asarray(np.ones((1, 1, 4), "float32"))
    with torch.autocast("cpu"):
        assert cg.conv(x, x).dtype == np.float32
