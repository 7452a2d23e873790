"""Checks that need a process of their own, since Triton fixes its mode when it is imported.

`run DEVICE` compares every kernel with the reference. `compile 80 90` builds every kernel for
those CUDA architectures, from the arguments of real calls.
"""

import sys

import numpy as np
import torch
import triton
from cases import Case, assert_close, random_case
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import convgrad as cg
from convgrad import reference
from convgrad.gpu import launch
from convgrad.torch import primitive

primitive.is_on_host = lambda tensor: False  # CPU tensors take the path of a GPU too.

TOLERANCE = {"float64": 1e-13, "complex128": 1e-13, "float32": 1e-5, "float16": 2e-3}
DEPTHWISE, EXAMPLES = "triton_depthwise", "triton_examples"

CASES = [
    *((random_case(seed, ranks=(1, 2, 3)), "float64") for seed in (0, 1, 2, 3)),
    # More channels than a tile, channels last; then a large kernel; then all three axes.
    (Case(0, (1, 5, 4, 33), (2, 3, 1, 33), {"groups": 33, "layout": "NHWC"}), "float32"),
    (Case(1, (1, 1, 9, 9), (1, 1, 7, 7), {"padding": 3, "stride": 2}), "float32"),
    (Case(2, (2, 2, 4, 3, 5), (4, 1, 2, 2, 2), {"groups": 2, "stride": (2, 1, 2)}), "float16"),
    # Enough positions for several blocks and several partial sums.
    (Case(3, (1, 1, 4200), (1, 1, 2), {"dilation": 3}), "float32"),
    (Case(4, (1, 1, 6), (2, 1, 2), {}), "complex128"),
]
# Several tiles of outputs and of columns, the last of each partly filled.
WIDE = Case(5, (2, 23, 7), (70, 23, 3), {"padding": 1})


def compare(name, device, algorithm, *args, **options):
    tensors = [torch.tensor(a, device=device) if isinstance(a, np.ndarray) else a for a in args]
    actual = getattr(cg, name)(*tensors, algorithm=algorithm, **options)
    expected = getattr(reference, name)(*args, **options)
    assert_close(actual.cpu().numpy(), expected, TOLERANCE[args[0].dtype.name])
    if device == "cuda":
        assert torch.equal(actual, getattr(cg, name)(*tensors, algorithm=algorithm, **options))


def run(device):
    for case, dtype in CASES:
        x, weight, bias, grad = case.arrays(dtype)
        compare("conv", device, DEPTHWISE, x, weight, bias, **case.options)
        compare("conv_grad_input", device, DEPTHWISE, grad, weight, x.shape, **case.options)
        compare("conv_grad_weight", device, DEPTHWISE, grad, x, weight.shape, **case.options)
    for case, dtype in (CASES[0], *CASES[5:7], (Case(6, (2, 1, 530), (1, 1, 2), {}), "float32")):
        per_example(device, case, dtype, (DEPTHWISE, EXAMPLES))
    per_example(device, WIDE, "float32", (EXAMPLES,))
    flagged(device)
    extreme_norms(device)
    if device == "cuda":  # The interpreter has no bfloat16 arithmetic.
        bfloat16(device)


def extreme_norms(device):
    """Each example's gradient is (3, 4) times a number whose square is out of range."""
    for dtype, sizes in (torch.float64, [1e160, 1e-170]), (torch.float32, [1e30, 1e-30]):
        grad = torch.tensor([*sizes, 0, np.inf, np.nan], dtype=dtype, device=device).view(-1, 1, 1)
        x = torch.tensor([3, 4], dtype=dtype, device=device).expand(5, 1, 2)
        norms = cg.conv_grad_weight_norms(grad, x, (1, 1, 2), algorithm=EXAMPLES)
        expected = 5 * grad.flatten()
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(norms, expected, rtol=tolerance, atol=0, equal_nan=True)


def bfloat16(device):
    """Sums of small integers are exact in float32, so only the last step may round."""
    case = Case(7, (3, 8, 30, 30), (8, 2, 3, 3), {"groups": 4, "padding": 1})
    x, weight, _, grad = case.arrays(integers=True)
    for name, algorithm, args, extra in (
        ("conv", DEPTHWISE, (x, weight), {}),
        ("conv_grad_input", DEPTHWISE, (grad, weight, x.shape), {}),
        ("conv_grad_weight", DEPTHWISE, (grad, x, weight.shape), {}),
        ("conv_grad_weight", EXAMPLES, (grad, x, weight.shape), {"per_example": True}),
    ):
        tensors = [torch.tensor(array, device=device).bfloat16() for array in args[:2]]
        options = case.options | extra
        actual = getattr(cg, name)(*tensors, *args[2:], algorithm=algorithm, **options)
        expected = torch.tensor(getattr(reference, name)(*args, **options)).bfloat16()
        assert torch.equal(actual.cpu(), expected)


def flagged(device):
    """Operands whose values are not simply what their memory holds."""
    x, weight = torch.ones(1, 1, 4, device=device), torch.ones(1, 1, 2, device=device)
    negated = (x * 1j).conj().imag
    assert (cg.conv(negated, weight, algorithm=DEPTHWISE) == -2).all()
    # The gradient of `sgn` is a tensor of zeros with a null pointer.
    cg.conv(x, weight.requires_grad_(), algorithm=DEPTHWISE).sgn().sum().backward()
    assert (weight.grad == 0).all()


def per_example(device, case, dtype, algorithms):
    x, weight, _, grad = case.arrays(dtype)
    operands = grad, x, weight.shape
    for algorithm in algorithms:
        compare("conv_grad_weight", device, algorithm, *operands, per_example=True, **case.options)
    compare("conv_grad_weight_norms", device, EXAMPLES, *operands, **case.options)


def compile_for(architecture):
    target = GPUTarget("cuda", int(architecture), 32)
    backend = make_backend(target)

    def build(kernel, grid, *arguments, **constants):
        # The steps of a launch that need no device, so the kernel is specialised as it would be.
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound = binder(*arguments, **constants)
        _, signature, fixed, attributes = kernel._pack_args(backend, constants, *bound)
        compiled = triton.compile(ASTSource(kernel, signature, fixed, attributes), target)
        assert compiled.asm["cubin"]
        assert ".tf32" not in compiled.asm["ptx"] and "atom." not in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 48 * 1024  # What every device gives a block.
        print(f"{kernel.__name__} sm_{architecture}")

    launch.start = build
    for dtype in (torch.float32, torch.float64 if architecture == "80" else torch.bfloat16):
        x, weight = torch.ones(2, 4, 9, 9, dtype=dtype), torch.ones(4, 1, 3, 3, dtype=dtype)
        if dtype != torch.float32:
            x = x.to(memory_format=torch.channels_last)
        options = {"groups": 4, "padding": 1}
        cg.conv(x, weight, algorithm=DEPTHWISE, **options)
        cg.conv_backward(x, x, weight, algorithm=DEPTHWISE, **options)
        cg.conv_grad_weight(x, x, weight.shape, per_example=True, algorithm=EXAMPLES, **options)
        cg.conv_grad_weight_norms(x, x, weight.shape, algorithm=EXAMPLES, **options)


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        {"run": run, "compile": compile_for}[sys.argv[1]](argument)
