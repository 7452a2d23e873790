"""The override in forked DataLoader workers and under DistributedDataParallel."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.nn import functional

from convgrad.torch import disable, enable, enabled, override, report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's loopback")


class Filtered(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.weight = torch.randn(2, 8, 32, 24, 24), torch.randn(32, 32, 3, 3)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        before = report().calls("convgrad")
        y = functional.conv2d(self.images[index], self.weight)
        return y.numpy(), report().calls("convgrad") - before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_data_loader_workers(threads):
    torch.manual_seed(0)
    data = Filtered()
    loader = torch.utils.data.DataLoader(
        data,
        batch_size=None,
        num_workers=2,
        collate_fn=tuple,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: torch.set_num_threads(threads),
        timeout=60,
    )
    with enabled():
        expected = [data[index][0] for index in range(len(data))]  # starts the parent's team
        for (y, calls), wanted in zip(loader, expected, strict=True):
            assert calls == 1
            assert (y == wanted).all()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_while_another_thread_switches(monkeypatch):
    def child():
        torch.set_num_threads(1)  # PyTorch would wait for threads that stayed in the parent.
        with enabled():
            functional.conv1d(torch.ones(1, 1, 2), torch.ones(1, 1, 2))
        assert report().calls("pytorch") == 1

    def slowly():
        switching.set()
        time.sleep(0.2)
        install()

    switching, install = threading.Event(), override._override._install
    monkeypatch.setattr(override._override, "_install", slowly)
    process = multiprocessing.get_context("fork").Process(target=child)
    (thread := threading.Thread(target=enable)).start()
    switching.wait()
    process.start()
    thread.join()
    disable()
    process.join(30)
    process.kill()
    assert process.exitcode == 0


def test_a_signal_handler_may_switch_during_a_switch(monkeypatch):
    def interrupted():
        signal.raise_signal(signal.SIGUSR2)
        install()

    install = override._override._install
    monkeypatch.setattr(override._override, "_install", interrupted)
    before = signal.signal(signal.SIGUSR2, lambda *_: disable())
    try:
        enable()
    finally:
        signal.signal(signal.SIGUSR2, before)
    functional.conv1d(torch.ones(1, 1, 2), torch.ones(1, 1, 2))
    assert report().calls("pytorch") == 0  # the handler came last


def test_distributed_data_parallel(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def train_one_rank(rank, store):
    """The gradients averaged over two halves must be PyTorch's own for the whole batch."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, x = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 16, 16)
    expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    with enabled():
        parallel(x.chunk(2)[rank]).square().mean().backward()
    assert report().calls("convgrad") == 2
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train_one_rank(int(sys.argv[1]), sys.argv[2])
