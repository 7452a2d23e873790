"""What CPU tensors would hide: where temporaries live, waits, memory formats and streams."""

import pytest
from cases import random_case

import convgrad as cg

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")


class Watch(TorchDispatchMode):
    """Records each operator and the tensors that it takes and gives."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        self.calls.append((operator.overloadpacket.__name__, tensors))
        return result

    def operands(self, name):
        return [tensors for called, tensors in self.calls if called == name]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("seed", range(6))
def test_public_functions_use_no_host_tensor_and_read_nothing_back(seed):
    """The meta device has no values, so whatever would wait for a GPU raises."""
    case = random_case(seed)
    x, weight, bias, grad = (meta(*array.shape).requires_grad_() for array in case.arrays())
    options, pool = case.options, {"padding": 1, "layout": case.options["layout"]}
    size = [window.size for window in case.conv.windows]
    with Watch() as watch:
        pooled, indices = cg.max_pool(x, 2, return_indices=True, **pool)
        results = [
            cg.conv(x, weight, bias, **options),
            *cg.conv_backward(grad, x, weight, **options),
            cg.conv_transpose(grad, weight, output_size=size, **options),
            cg.conv_grad_weight_norms(grad, x, weight.shape, **options),
            cg.max_pool_grad(pooled, x, 2, indices=indices, **pool),
            cg.min_pool_grad(cg.min_pool(x, 2, **pool), x, 2, **pool),
            cg.avg_pool_grad(cg.avg_pool(x, 2, **pool), x.shape, 2, **pool),
            cg.col2im(cg.im2col(x, 2, **pool), x.shape, 2, **pool),
        ]
        sum(result.sum() for result in results).backward()
    assert [name for name, tensors in watch.calls if not all(t.is_meta for t in tensors)] == []


@pytest.mark.parametrize("layout", ["NWC", "NHWC", "NDHWC"])
def test_channels_last_reaches_cudnn_in_its_own_format(layout):
    space = [5] * (len(layout) - 2)
    with Watch() as watch:
        cg.conv(meta(2, *space, 4), meta(*[3] * len(space), 4, 6), layout=layout, padding=1)
    ((x, _, _),) = watch.operands("convolution")
    form = torch.channels_last_3d if len(space) == 3 else torch.channels_last
    assert x.is_contiguous(memory_format=form)


def test_direct_sums_half_types_in_float32():
    x = meta(2, 2, 5, dtype=torch.float16)
    with Watch() as watch:
        assert cg.conv_grad_weight(x, x, (2, 2, 1), algorithm="direct").dtype == torch.float16
    (tensors,) = watch.operands("convolution_backward")
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@NO_GPU
@pytest.mark.parametrize("algorithm", ["cudnn", "triton_depthwise"])
def test_work_stays_on_the_current_stream_of_the_operands_device(algorithm):
    if algorithm != "cudnn":
        pytest.importorskip("triton", reason="Triton is not installed")
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        x, weight = (torch.ones(shape, device=device) for shape in ((8, 4, 1 << 20), (4, 1, 1)))
        cg.conv(x, weight, groups=4, algorithm=algorithm)  # Compiling would let the queue drain.
        for _ in range(200):  # Work that a kernel on another stream would overtake.
            x += 1
        assert (cg.conv(x, weight, groups=4, algorithm=algorithm) == 201).all()
