"""Work that a signal or a fork must not catch half done: calls into LLVM, and every import."""

import _imp
import _thread
import concurrent.futures.thread  # noqa: F401  # See the hooks below.
import functools
import importlib
import operator
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_PATIENCE_SECONDS = 10

_lock = threading.RLock()
_endless: set[str] = set()
_missed: list[signal.Signals] = []


def undisturbed(work: Callable[[], Result]) -> Result:
    """Run `work` in one thread at a time. Forks and signal handlers wait until it is done.

    Python drops an exception that a handler raises inside a finaliser, and llvmlite has many.
    """
    caught: dict[int, Any] = {}
    try:
        with _lock:
            found = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
            handlers = {number: handler for number, handler in found.items() if callable(handler)}
            try:
                _install(dict.fromkeys(handlers, caught.__setitem__))
                return work()
            finally:
                _install(handlers)
    finally:  # outside the lock, since a handler may wait for a thread that needs it
        for number, frame in caught.items():
            handlers[number](number, frame)


def _install(handlers: Mapping[int, Callable[..., object]]) -> None:
    with suppress(ValueError):  # only the main thread may, and only it runs them
        for number in sorted(handlers, reverse=True):  # SIGINT late, so that it cuts none off
            signal.signal(number, handlers[number])


def _imports_elsewhere() -> set[str]:
    """The modules that other threads are importing. No public interface tells."""
    locks = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    own = threading.get_ident()
    return {name for name, ref in locks.items() if getattr(ref(), "owner", own) != own}


def _before_fork() -> None:
    """Wait for a moment with no import under way, and return with the locks that keep it so.

    A child would wait for ever on a module that a thread left behind was importing. An import
    that stands still may be a whole program, or be waiting for this thread, so it is given up on.
    """
    seen, since = set[str](), 0.0
    locks: list[Any] = [_lock.acquire, _imp.acquire_lock]
    kept: list[object] = []
    while not kept:
        try:
            with _lock:
                try:
                    _imp.acquire_lock()
                    busy = _imports_elsewhere()
                    _endless.intersection_update(busy)
                    if busy <= _endless:  # in one step, which no signal can split
                        kept += map(operator.call, locks)
                        return
                finally:
                    _imp.release_lock()
            if not busy <= seen:
                seen, since = seen | busy, time.monotonic()
            elif time.monotonic() - since > _PATIENCE_SECONDS:
                _endless.update(busy)
            time.sleep(0.002)
        except KeyboardInterrupt:  # Python would drop it here, so it is sent again after the fork
            _missed[:] = [signal.SIGINT]


if hasattr(os, "register_at_fork"):
    # The last hook registered runs first. Those of `logging` and `concurrent.futures`, loaded
    # above, take locks that an import may need, so they have to run after the wait.
    _resend = functools.partial(_missed.sort, key=_thread.interrupt_main)  # a loop with no bytecode
    os.register_at_fork(before=_before_fork, after_in_parent=_resend)
    for _hook in (_imp.release_lock, _lock.release, _missed.clear):  # built in, so no signal lands
        os.register_at_fork(after_in_parent=_hook, after_in_child=_hook)
