"""Running one kernel over chunks, with arguments that change from call to call."""

from __future__ import annotations

import numpy as np

from convgrad.cpu.conv.passes import NOTHING
from convgrad.cpu.runtime.memory import LINE, give_scratch, round_up, take_scratch
from convgrad.jit.pool import ARRAYS, JOB, STAGE, ready, runner
from convgrad.jit.values import Pointer


def launch(work: int, arguments: list[int], chunks: int, thread_bytes: int = 0) -> bool:
    """Run `work(arguments, buffers, chunk, scratch)`. True if a chunk raised the flag."""
    pool, threads = ready() if chunks > 1 else (0, 1)
    thread_bytes = round_up(thread_bytes, 2 * LINE)
    words = np.empty(JOB.words + STAGE.words + len(arguments), np.int64)
    job = words.ctypes.data
    stage = job + 8 * JOB.words
    words[:] = [
        *JOB.pack(stages=stage, count=1, shared_bytes=LINE, thread_bytes=thread_bytes),
        *STAGE.pack(work=work, parameters=stage + 8 * STAGE.words, end=chunks, threaded=1),
        *arguments,
    ]
    scratch = take_scratch(LINE + threads * thread_bytes)
    flag = runner()(pool, job, threads, scratch.address, *[NOTHING] * ARRAYS)
    give_scratch(scratch)
    return bool(flag)


def raise_flag(buffers: Pointer) -> None:
    """Inside a kernel: make `launch` return True."""
    Pointer.at(buffers[ARRAYS])[0] = 1
