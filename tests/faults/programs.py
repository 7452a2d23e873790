"""Faults that would harm the test run itself happen in a process of their own."""

import os
import subprocess
import sys
import textwrap

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

# `step` is large enough for threads, and exact because its values are small integers.
OPENING = """
import os, signal, sys, threading, time
import numpy as np
import convgrad as cg

def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)

def step(value=1):
    x, weight = np.full((4, 16, 30, 30), value, "f4"), np.ones((16, 16, 3, 3), "f4")
    return bool((cg.conv(x, weight, algorithm="direct") == 144 * value).all())

def status(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))
"""


def run(folder, source, *arguments, **variables):
    """The words that `source` prints. It has to succeed with no complaint."""
    script = folder / "program.py"
    script.write_text(OPENING + textwrap.dedent(source))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()
