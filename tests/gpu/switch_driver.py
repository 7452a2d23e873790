"""Tries mixes of PyTorch's TF32 switches. Some cannot be unset, so this is a process of its own.

`cpu` reads the switches under every pair of settings. `cuda` measures their effect on a device.
"""

import itertools
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from operator import attrgetter

import torch

import convgrad as cg
from convgrad.gpu import cudnn
from convgrad.torch import primitive

primitive.is_on_host = lambda tensor: False  # CPU tensors take the path of a GPU too.

NEW = hasattr(torch.backends.cudnn, "conv")
OWNERS = ["", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul."] if NEW else []
PRECISIONS = [f"{owner}fp32_precision" for owner in OWNERS]
ALLOWS = ["cudnn.allow_tf32", "cuda.matmul.allow_tf32"]
# Those that PyTorch's kernels read, and the value that allows TF32.
READ, ON = (PRECISIONS[2::2], "tf32") if NEW else (ALLOWS, True)
ONE = torch.ones(1, 1, 1)
SETTINGS = [
    *itertools.product(PRECISIONS, ["ieee", "tf32"]),
    *itertools.product(ALLOWS, [False, True]),
    *itertools.product(["matmul_precision"], ["highest", "medium"]),
]


def put(name, value):
    if name == "matmul_precision":
        return torch.set_float32_matmul_precision(value)
    owner, _, switch = f"backends.{name}".rpartition(".")
    setattr(attrgetter(owner)(torch), switch, value)


def state():
    """What each switch reads. The old ones raise under some mixes, and are then left out."""
    found = {}
    for name in *PRECISIONS, *ALLOWS, "cudnn.enabled":
        with suppress(RuntimeError):
            found[name] = attrgetter(name)(torch.backends)
    with suppress(RuntimeError):
        found["matmul_precision"] = torch.get_float32_matmul_precision()
    return found


def check(mix):
    for setting in mix:
        put(*setting)
    before = state()
    allowed = all(before[name] == ON for name in READ)
    assert cudnn.tf32_allowed() == allowed, mix
    with suppress(KeyboardInterrupt), cudnn.settings(direct=True):
        inside = state()
        assert [inside[name] == ON for name in READ] == [allowed] * 2, mix
        assert not inside["cudnn.enabled"]
        assert cg.conv_backward(cg.conv(ONE, ONE), ONE, ONE).weight == 1
        raise KeyboardInterrupt
    assert state() == before, mix
    if NEW and all(name in ("fp32_precision", "cuda.matmul.fp32_precision") for name, _ in mix):
        put("fp32_precision", "ieee")
        assert state()["cudnn.fp32_precision"] == "ieee", "a switch has stopped inheriting"


def read_switches():
    torch.set_num_threads(1)
    for mix in (), *itertools.combinations_with_replacement(SETTINGS, 2):
        if not (child := os.fork()):
            try:
                check(mix)
                check(mix[::-1])
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


def measure_effect():
    torch.manual_seed(0)
    x, weight = torch.randn(8, 64, 16, 16, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")

    def results(x, weight, algorithm):
        options = {"padding": 1, "algorithm": algorithm}
        if algorithm == "triton_examples":
            return [cg.conv_grad_weight(x, x, weight.shape, per_example=True, **options)]
        return [cg.conv(x, weight, **options), *cg.conv_backward(x, x, weight, **options)[:2]]

    def is_exact(algorithm):
        run = partial(results, algorithm=algorithm)
        pairs = zip(run(x, weight), run(x.double(), weight.double()), strict=True)
        return all((ours - truth).norm() < 1e-5 * truth.norm() for ours, truth in pairs)

    algorithms = ["cudnn", "direct"] + ["triton_examples"] * bool(find_spec("triton"))
    # Each setting is made on top of those before it.
    steps = [("cudnn.enabled", True, False), ("matmul_precision", "high", True)]
    steps += [("cudnn.allow_tf32", False, False)]
    if NEW:
        steps += [("cudnn.conv.fp32_precision", "tf32", True)]
        steps += [("cuda.matmul.fp32_precision", "ieee", False)]
    for name, value, allowed in steps:
        put(name, value)
        rounds = allowed and torch.cuda.get_device_capability() >= (8, 0)
        for algorithm in algorithms:
            assert is_exact(algorithm) != rounds, (name, value, algorithm)


if __name__ == "__main__":
    {"cpu": read_switches, "cuda": measure_effect}[sys.argv[1]]()
