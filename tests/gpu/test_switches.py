"""PyTorch's process-wide switches, which a pass changes while it is queued."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from convgrad.gpu import cudnn  # noqa: E402

FORKS = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


@FORKS
def test_every_mix_of_tf32_switches_is_honoured_and_restored(device):
    command = [sys.executable, str(Path(__file__).with_name("switch_driver.py")), device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("products", [False, True])
def test_a_pytorch_with_only_allow_tf32(monkeypatch, convolutions, products):
    old, matmul = SimpleNamespace(allow_tf32=convolutions), SimpleNamespace(allow_tf32=products)
    backends = SimpleNamespace(cudnn=old, cuda=SimpleNamespace(matmul=matmul))
    stand_in = SimpleNamespace(
        backends=backends,
        get_float32_matmul_precision=lambda: "medium",
        set_float32_matmul_precision=lambda name: setattr(matmul, "allow_tf32", name == "medium"),
    )
    monkeypatch.setattr(cudnn, "torch", stand_in)
    with cudnn.settings(direct=False):
        assert old.allow_tf32 == matmul.allow_tf32 == (convolutions and products)
    assert (old.allow_tf32, matmul.allow_tf32) == (convolutions, products)


@FORKS
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_until_the_switches_are_restored():
    inside, forked = threading.Event(), threading.Event()

    def queue_work():
        with cudnn.settings(direct=True):
            inside.set()
            forked.wait(0.3)

    thread = threading.Thread(target=queue_work)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(not (torch.backends.cudnn.enabled and cudnn._switches.acquire(blocking=False)))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
