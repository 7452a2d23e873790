"""`no_grad` on functions that pause."""

import asyncio
import inspect
import signal

import pytest
import torch

import convgrad.autograd as ag

both_spellings = pytest.mark.parametrize("decorate", [ag.no_grad, ag.no_grad()])


def generator_story(decorate, enabled):
    story = []

    @decorate
    def echo(value):
        try:
            while value != "stop":
                story.append((value, enabled()))
                try:
                    value = yield value
                except KeyError:
                    value = "caught"
            return "returned"
        finally:
            story.append(("finally", enabled()))

    assert inspect.isgeneratorfunction(echo) and echo.__name__ == "echo"
    first, second, third = echo(1), echo(2), echo(3)
    for act in first.__next__, second.__next__, third.__next__, lambda: first.send(4), second.close:
        story.append((act(), enabled()))
    story.append((first.throw(KeyError()), enabled()))
    with pytest.raises(StopIteration, match="returned"):
        first.send("stop")
    with pytest.raises(OSError):
        third.throw(OSError())
    return [*story, enabled()]


@both_spellings
def test_a_generator_is_as_in_pytorch(decorate):
    expected = generator_story(torch.no_grad(), torch.is_grad_enabled)
    assert generator_story(decorate, ag.is_grad_enabled) == expected


@both_spellings
def test_a_coroutine_records_nothing_and_others_do(decorate):
    seen = []

    @decorate
    async def wait(seconds):
        try:
            await asyncio.sleep(seconds)
            return (ag.Parameter(1.0) * 2).requires_grad
        finally:
            seen.append(ag.is_grad_enabled())

    async def main():
        sleeper = asyncio.create_task(wait(1000))
        assert await wait(0) is False and ag.is_grad_enabled()
        sleeper.cancel()
        with pytest.raises(asyncio.CancelledError):
            await sleeper

    assert inspect.iscoroutinefunction(wait)
    asyncio.run(main())
    assert seen == [False, False]


@both_spellings
def test_an_async_generator(decorate):
    seen, unfinished = [], []

    @decorate
    async def echo(value):
        try:
            while value != "stop":
                await asyncio.sleep(0)
                try:
                    value = yield value, ag.is_grad_enabled()
                except KeyError:
                    value = "caught"
        finally:
            await asyncio.sleep(0)
            seen.append(ag.is_grad_enabled())

    async def main():
        first, second = echo(1), echo(2)
        assert await anext(first) == (1, False) and ag.is_grad_enabled()
        assert await first.asend(3) == (3, False)
        assert await first.athrow(KeyError()) == ("caught", False)
        with pytest.raises(StopAsyncIteration):
            await first.asend("stop")
        await anext(second)
        await second.aclose()
        unfinished.append(echo(4))  # The loop closes this one when it shuts down.
        await anext(unfinished[0])

    assert inspect.isasyncgenfunction(echo)
    asyncio.run(main())
    assert seen == [False] * 3


def test_one_object_serves_nested_blocks():
    off = ag.no_grad()
    with off:
        with off:
            pass
        assert not ag.is_grad_enabled()
    assert ag.is_grad_enabled()


@pytest.mark.parametrize("walk", [lambda y, x: y.backward(), ag.grad])
def test_a_signal_handler_records_although_it_interrupts_a_walk(walk):
    def handler(*_):
        seen.append((x * 2).requires_grad)

    def hook(_):
        signal.raise_signal(signal.SIGTERM)
        seen.append(ag.is_grad_enabled())

    x, seen = ag.Tensor(1.0, requires_grad=True), []
    (y := x * x).register_hook(hook)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        walk(y, x)
    finally:
        left = signal.signal(signal.SIGTERM, before)
    assert seen == [True, False] and left is handler
