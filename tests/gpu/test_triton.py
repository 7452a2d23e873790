"""Every Triton kernel: in the interpreter, through the compiler, and on a GPU if there is one."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import convgrad as cg

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


pytestmark = pytest.mark.skipif(
    find_spec("triton") is None, reason="Triton is not installed; it exists only for Linux"
)
TESTS = Path(__file__).parents[1]


def drive(*arguments, interpret=False):
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": path}
    command = [sys.executable, str(TESTS / "gpu" / "triton_driver.py"), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_kernels_match_the_reference_in_the_interpreter():
    pytest.importorskip("triton", "3.7", reason="older interpreters fail on today's NumPy")
    drive("run", "cpu", interpret=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")
def test_kernels_match_the_reference_and_repeat_their_bits_on_the_device():
    drive("run", "cuda")


def test_kernels_compile_without_atomics_or_tf32():
    kernels = "slide", "narrow_weight", "tiled_weight"
    built = set(drive("compile", "80", "90"))
    assert built == {f"{kernel} sm_{version}" for kernel in kernels for version in (80, 90)}


def test_a_compiler_that_fails_is_named(monkeypatch):
    from convgrad.gpu import launch

    def build(*arguments, **constants):
        raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="C compiler and Python's headers"):
        launch.start({(1,): build}, (1,), torch.ones(1))


def test_tensors_that_are_not_on_a_gpu_are_refused():
    x = torch.ones(1, 1, 4, device="meta")
    with pytest.raises(ValueError, match="need CUDA tensors, but these are on meta"):
        cg.conv(x, x, algorithm="triton_depthwise")
