"""Work that a signal or a fork must not catch half done: LLVM, imports and changes of state."""

import _imp
import _thread
import concurrent.futures.thread  # noqa: F401  # See the hooks below.
import functools
import importlib
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

IMPORTED_AT = time.time()
"""Source that has changed since then may not be what this process runs."""

_PATIENCE_SECONDS = 10
# Ctrl-C, and the signals with which time limits and job schedulers ask a program to save and stop.
_STOPS = sorted(n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1"))

_lock = threading.RLock()
_endless: set[str] = set()
_missed: list[signal.Signals] = []


def undisturbed(work: Callable[[], Result]) -> Result:
    """Run `work` in one thread at a time. Forks and signal handlers wait until it is done.

    Python drops an exception that a handler raises inside a finaliser, and llvmlite has many.
    """
    return _holding(sorted(map(int, signal.valid_signals())), work, _lock)


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Put off the handlers of the signals that stop a program until `function` has ended."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        return _holding(_STOPS, functools.partial(function, *args, **options), nullcontext())

    return wrapper


@uninterrupted
def completely(action: Callable[[], object]) -> None:
    """Finish an action that may be repeated, even if an exception is thrown into this thread."""
    try:
        action()
    except BaseException:
        action()
        raise


def _holding(numbers: Iterable[int], work: Callable[[], Result], lock: Any) -> Result:
    """Run `work` under `lock`, and then the handlers of these signals, if they came meanwhile."""
    waiting: dict[int, None] = {}  # Without their frames, which would put finalisers off too.
    holder: int | None = os.getpid()  # A child that is forked meanwhile must not hold them.

    def hold(number: int, frame: Any) -> None:
        if holder == os.getpid():
            waiting[number] = None
        else:
            handlers[number](number, frame)

    try:
        with lock:
            handlers = {n: found for n in numbers if callable(found := signal.getsignal(n))}
            try:
                _install(dict.fromkeys(handlers, hold).items())
                return work()
            finally:
                _install(reversed(handlers.items()))  # SIGINT late, so that it cuts none off
    finally:  # outside the lock, since a handler may wait for a thread that needs it
        holder = None
        if waiting:
            with ExitStack() as calls:  # Each runs, even if another raises.
                for number in waiting:
                    calls.callback(handlers[number], number, sys._getframe(1))


def _install(handlers: Iterable[tuple[int, Callable[..., object]]]) -> None:
    with suppress(ValueError):  # only the main thread may, and only it runs them
        for number, handler in handlers:
            signal.signal(number, handler)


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
