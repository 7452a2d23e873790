"""Peers in child processes, which are killed when they overrun and reused when they do not.

XLA takes minutes on some layers, and PyTorch crashes or hangs on a few. Neither can be interrupted.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import convgrad as cg
from convgrad.bench.jax_peer import JaxPeer
from convgrad.bench.layer import Layer
from convgrad.bench.operands import Arrays, make_operands
from convgrad.bench.tensorflow_peer import TensorFlowPeer
from convgrad.bench.timing import HOPELESS, Contestant, NoResultError
from convgrad.bench.torch_peer import TorchPeer

PEERS: dict[str, Callable[[Layer, Arrays, str], Contestant]] = {
    "torch": TorchPeer,
    "jax": JaxPeer,
    "tensorflow": TensorFlowPeer,
}
SET_UP_LIMIT = 120.0  # Seconds to import the library and compile a step.

Key = tuple[str, Layer, str]


@lru_cache(maxsize=2)  # Both layouts of the current layer.
def _peer(library: str, layer: Layer, layout: str) -> Contestant:
    return PEERS[library](layer, make_operands(layer), layout)


def _set_up(key: Key) -> None:
    if note := _peer(*key).note:
        raise NoResultError(note)


def _ask(key: Key, method: str, *arguments: object) -> Any:
    return getattr(_peer(*key), method)(*arguments)


def _serve(pipe: Any, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", PJRT_NPROC=str(threads))
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="3")
    if hasattr(os, "sched_setaffinity"):  # Some of XLA's pools heed only the affinity mask.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    cg.set_num_threads(threads)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = function(*arguments)
            except NoResultError as error:
                reply = error
            except Exception as error:
                reason = str(error).partition("\n")[0]
                reply = NoResultError(f"failed: {reason}")
            pipe.send(reply)


class PeerProcess:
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


class RemotePeer(Contestant):
    def __init__(self, library: str, layer: Layer, layout: str, process: PeerProcess) -> None:
        super().__init__(library, layout)
        self._key, self._process = (library, layer, layout), process

    def _call(self, limit: float, method: str, *arguments: object) -> Any:
        self._process.call(SET_UP_LIMIT, _set_up, self._key)
        return self._process.call(limit, _ask, self._key, method, *arguments)

    def results(self) -> Any:
        return self._call(self._process.time_limit, "results")

    def turn(self, seconds: float, best_peer: float) -> float:
        # Only the fastest peer counts, so there is no point in waiting far beyond it.
        limit = min(self._process.time_limit, max(1.0, HOPELESS * best_peer))
        return float(self._call(limit + seconds, "turn", seconds, best_peer))
