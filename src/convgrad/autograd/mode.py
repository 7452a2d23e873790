"""Whether operations are being recorded, kept apart for each thread and asyncio task."""

import _signal  # type: ignore[import-not-found]  # `signal` takes a microsecond for each handler
import functools
import inspect
import sys
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

recording: ContextVar[bool] = ContextVar("recording", default=True)
_SIGNALS = sorted(_signal.valid_signals())


def is_grad_enabled() -> bool:
    """Return whether operations are recorded. Inside a rule, that is under `create_graph`."""
    return recording.get()


def call_in_mode(enabled: bool, function: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Call with recording on or off. Unlike `with`, this has no gap for Ctrl-C to leave it so."""
    before = recording.get()
    try:
        recording.set(bool(enabled))
        return function(*args, **options)
    finally:
        recording.set(before)


def call_privately(enabled: bool, function: Callable[..., T], /, *args: Any) -> T:
    """`call_in_mode` for a mode that the user did not ask for. Signal handlers keep the user's."""
    swaps = [
        (number, handler, functools.partial(call_in_mode, recording.get(), handler))
        for number in (_SIGNALS if threading.current_thread() is threading.main_thread() else ())
        if callable(handler := _signal.getsignal(number))
        and handler is not _signal.default_int_handler
    ]
    try:
        for number, _, wrapper in swaps:
            _signal.signal(number, wrapper)
        return call_in_mode(enabled, function, *args)
    finally:
        for number, handler, wrapper in swaps:
            if _signal.getsignal(number) is wrapper:  # A handler may have put in another.
                _signal.signal(number, handler)


@types.coroutine
def _stepped(enabled: bool, steps: Any) -> Generator[Any, Any, Any]:
    """Do as `yield from steps` or `await steps`, in a mode that holds only while they run."""
    resume, value = steps.send, None
    while True:
        try:
            item = call_in_mode(enabled, resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = steps.send, (yield item)
        except GeneratorExit:
            call_in_mode(enabled, steps.close)
            raise
        except BaseException as error:
            resume, value = steps.throw, error


class Mode:
    """Recording turned on or off, for a `with` block or a decorated function."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = bool(enabled)
        self._blocks: list[Generator[None, None, None]] = []

    def __enter__(self) -> None:
        self._blocks.append(block := _block(self._enabled))
        next(block)

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().close()

    def __call__(self, function: F) -> F:
        enabled = self._enabled

        def plain(*args: Any, **options: Any) -> Any:
            return call_in_mode(enabled, function, *args, **options)

        def generator(*args: Any, **options: Any) -> Generator[Any, Any, Any]:
            return (yield from _stepped(enabled, function(*args, **options)))

        async def coroutine(*args: Any, **options: Any) -> Any:
            return await _stepped(enabled, function(*args, **options))

        async def async_generator(*args: Any, **options: Any) -> AsyncGenerator[Any, Any]:
            items = function(*args, **options)
            # The event loop must not close `items` itself, outside the mode, when it shuts down.
            hooks = sys.get_asyncgen_hooks()
            try:
                sys.set_asyncgen_hooks(None, lambda _: None)
                step = items.asend(None)
            finally:
                sys.set_asyncgen_hooks(*hooks)
            while True:
                try:
                    item = await _stepped(enabled, step)
                except StopAsyncIteration:
                    return
                try:
                    step = items.asend((yield item))
                except GeneratorExit:
                    await _stepped(enabled, items.aclose())
                    raise
                except BaseException as error:
                    step = items.athrow(error)

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(F, functools.wraps(function)(wrapper))


def _block(enabled: bool) -> Generator[None, None, None]:
    # A generator: if Ctrl-C skips `__exit__`, the mode still returns once this is freed.
    token = recording.set(enabled)
    try:
        yield
    finally:
        recording.reset(token)


@overload
def no_grad() -> Mode: ...
@overload
def no_grad(function: F, /) -> F: ...
def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Stop recording in this thread, for a `with` block or, as a decorator, for a function.

    >>> from convgrad.autograd import Tensor
    >>> x = Tensor(1.0, requires_grad=True)
    >>> with no_grad():
    ...     (x * 2).requires_grad
    False

    A decorated generator or coroutine records nothing while it runs, and leaves its caller's mode
    alone while it waits.
    """
    return Mode(False) if function is None else Mode(False)(function)
