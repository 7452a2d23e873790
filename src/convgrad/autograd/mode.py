"""Whether operations are being recorded, kept apart for each thread and asyncio task."""

from collections.abc import Callable, Iterator
from contextlib import _GeneratorContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])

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


@overload
def no_grad() -> _GeneratorContextManager[None]: ...
@overload
def no_grad(function: F, /) -> F: ...
def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Stop recording in this thread, for a `with` block or, as a decorator, for a function.

    >>> from convgrad.autograd import Tensor
    >>> x = Tensor(1.0, requires_grad=True)
    >>> with no_grad():
    ...     (x * 2).requires_grad
    False
    """
    context = set_grad_enabled(False)
    return context if function is None else context(function)
