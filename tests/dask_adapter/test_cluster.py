"""Two worker processes on loopback: the same bits, the loss of a worker, and the examples."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from cases import assert_close, assert_same, random_array
from distributed import Client, LocalCluster

import convgrad as cg

EXAMPLES = Path(__file__).parents[2] / "examples"
OPTIONS = {"padding": "same", "padding_mode": "reflect"}


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        with Client(cluster, set_as_default=False) as client:
            yield client


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    shapes = (4, 3, 24), (4, 2, 24), (3, 2, 3)
    return [random_array(rng, shape, "float32") for shape in shapes]


def backward(grad, x, weight):
    return cg.conv_backward(grad, x, weight, **OPTIONS)


def test_every_scheduler_gives_the_same_bits(client, arrays):
    grad, x, weight = arrays
    lazy = backward(da.from_array(grad, (1, 3, 8)), da.from_array(x, (2, 2, 6)), weight)
    alone = dask.compute(*lazy, scheduler="synchronous")
    for result, wanted in zip(alone, cg.reference.conv_backward(*arrays, **OPTIONS), strict=True):
        assert_close(result, wanted, 1e-5)
    for scheduler in ("threads", client):
        for result, wanted in zip(dask.compute(*lazy, scheduler=scheduler), alone, strict=True):
            assert_same(result, wanted)


def run_example(name, client, *flags):
    command = [sys.executable, EXAMPLES / name, "--scheduler", client.scheduler.address, *flags]
    return subprocess.check_output(command, text=True)


def test_blur_example(client, tmp_path):
    sizes = "--shape", "48", "64", "64", "--chunks", "24", "64", "64"
    output = run_example("dask_blur.py", client, *sizes, "--folder", tmp_path)
    assert float(re.findall(r"kernel error (\S+)", output)[-1]) < 1e-3
    assert not any(tmp_path.iterdir())


def test_digits_example(client):
    flags = "--limit", "512", "--batch-size", "64", "--epochs", "3"
    output = run_example("dask_digits.py", client, *flags)
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 70


def test_a_killed_worker_changes_nothing(client, arrays, tmp_path):
    grad, x, weight = arrays
    grad, x = da.from_array(grad, (1, 3, 6)), da.from_array(x, (1, 2, 6))
    expected = dask.compute(*backward(grad, x, weight), scheduler="synchronous")
    victim, caller = tmp_path / "victim", os.getpid()

    def load(block):
        """Kill the first worker that loads a fifth block, along with the results that it holds."""
        with (tmp_path / str(os.getpid())).open("a") as tally:
            tally.write(".")
            loaded = tally.tell()
        if loaded == 5 and os.getpid() != caller:
            try:
                with victim.open("x") as file:
                    file.write(str(os.getpid()))
            except FileExistsError:
                return block
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    before = set(client.run(os.getpid).values())
    lazy = backward(grad, x.map_blocks(load, meta=np.empty((0, 0, 0), x.dtype)), weight)
    for result, wanted in zip(dask.compute(*lazy, scheduler=client), expected, strict=True):
        assert_same(result, wanted)
    client.wait_for_workers(2, timeout=60)
    assert before - set(client.run(os.getpid).values()) == {int(victim.read_text())}
