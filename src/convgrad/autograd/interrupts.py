"""Changes of state that Ctrl-C must not leave half made."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# Ctrl-C, and the signals with which time limits and job schedulers ask a program to save and stop.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def uninterrupted(function: F) -> F:
    """Put off Python's handlers of those signals until `function` has ended."""

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():  # Only it runs handlers.
            return function(*args, **options)
        handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
        waiting: dict[int, Any] = {}
        holder: int | None = os.getpid()  # A child that is forked meanwhile must not hold them.

        def hold(number: int, frame: Any) -> None:
            if holder == os.getpid():
                waiting[number] = frame
            else:
                handlers[number](number, frame)

        try:
            try:
                for number in handlers:
                    signal.signal(number, hold)
                return function(*args, **options)
            finally:
                for number in reversed(handlers):
                    signal.signal(number, handlers[number])
        finally:
            holder = None
            if waiting:
                with ExitStack() as calls:  # Each runs, even if another raises.
                    for number, frame in waiting.items():
                        calls.callback(handlers[number], number, frame)

    return cast(F, wrapper)


@uninterrupted
def completely(action: Callable[[], object]) -> None:
    """Finish an action that may be repeated, even if an exception is thrown into this thread."""
    try:
        action()
    except BaseException:
        action()
        raise
