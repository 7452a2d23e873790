"""Jitted JAX as a contestant.

XLA takes minutes on some layers and cannot be interrupted, so it runs in a child process that is
killed when it overruns and reused when it does not.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from convgrad.cli.layer import Layer
from convgrad.cli.operands import Arrays, axis_letters, from_layout, make_operands, to_layout
from convgrad.cli.timing import HOPELESS, Contestant, NoResultError, time_turn

COMPILE_LIMIT = 120.0  # Seconds, including the import of JAX.


@lru_cache(maxsize=2)  # Both layouts of the current layer.
def _compiled_step(layer: Layer, layout: str) -> Callable[[], Any]:
    import jax

    data, kernel = axis_letters(layer.rank, layout)

    def conv(x: Any, weight: Any) -> Any:
        return jax.lax.conv_general_dilated(
            x,
            weight,
            layer.stride,
            [(each, each) for each in layer.padding],
            rhs_dilation=layer.dilation,
            dimension_numbers=(data, kernel, data),
            feature_group_count=layer.groups,
        )

    def step(x: Any, weight: Any, grad: Any) -> tuple[Any, Any, Any]:
        # A transposed layer has the plain one's three passes, with x and grad exchanged.
        source, target = (grad, x) if layer.transposed else (x, grad)
        forward, pull_back = jax.vjp(conv, source, weight)
        backward, dw = pull_back(target)
        return (backward, dw, forward) if layer.transposed else (forward, dw, backward)

    operands = jax.block_until_ready(jax.device_put(to_layout(make_operands(layer), layout)))
    compiled = jax.jit(step).lower(*operands).compile()
    return lambda: jax.block_until_ready(compiled(*operands))


def _compile(layer: Layer, layout: str) -> None:
    _compiled_step(layer, layout)


def _turn(layer: Layer, layout: str, seconds: float) -> float:
    return time_turn(_compiled_step(layer, layout), seconds)


def _results(layer: Layer, layout: str) -> Arrays:
    y, dw, dx = map(np.asarray, _compiled_step(layer, layout)())
    return from_layout((y, dw, dx), layout)


def _serve(pipe: Any, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", PJRT_NPROC=str(threads))
    if hasattr(os, "sched_setaffinity"):  # Some of XLA's pools heed only the affinity mask.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = function(*arguments)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                reply = NoResultError(f"failed: {reason}")
            pipe.send(reply)


class JaxProcess:
    """Starts on first use, and again after a cut-off."""

    def __init__(self, threads: int, time_limit: float) -> None:
        self.threads = threads
        self.time_limit = time_limit
        self._child: Any = None

    def call(self, limit: float, function: Callable[..., Any], *arguments: object) -> Any:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._child = context.Process(target=_serve, args=(theirs, self.threads), daemon=True)
            self._child.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(limit):
                self.close()
                raise NoResultError(f"cut off at {limit:.2g} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise NoResultError("crashed") from None
        if isinstance(reply, NoResultError):
            raise reply
        return reply

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None


class JaxPeer(Contestant):
    def __init__(self, layer: Layer, layout: str, process: JaxProcess) -> None:
        super().__init__("jax", layout)
        self.layer = layer
        self.process = process

    def _call(self, limit: float, function: Callable[..., Any], *arguments: object) -> Any:
        self.process.call(COMPILE_LIMIT, _compile, self.layer, self.layout)
        return self.process.call(limit, function, self.layer, self.layout, *arguments)

    def results(self) -> Arrays:
        y, dw, dx = self._call(self.process.time_limit, _results)
        return y, dw, dx

    def turn(self, seconds: float, best_peer: float) -> float:
        # Only the fastest peer counts, so there is no point in waiting far beyond it.
        limit = min(self.process.time_limit, max(1.0, HOPELESS * best_peer))
        return float(self._call(limit + seconds, _turn, seconds))
