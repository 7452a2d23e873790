"""Whether operations are being recorded, kept apart for each thread and asyncio task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

recording: ContextVar[bool] = ContextVar("recording", default=True)


def is_grad_enabled() -> bool:
    """Return whether operations are recorded. Inside a rule, that is under `create_graph`."""
    return recording.get()


@contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    """Turn recording on or off for a `with` block or a decorated function."""
    token = recording.set(bool(enabled))
    try:
        yield
    finally:
        recording.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Stop recording in this thread, for a `with` block or, as `@no_grad()`, for a function.

    >>> from convgrad.autograd import Tensor
    >>> x = Tensor(1.0, requires_grad=True)
    >>> with no_grad():
    ...     (x * 2).requires_grad
    False
    """
    with set_grad_enabled(False):
        yield
