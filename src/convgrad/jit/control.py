"""Run-time loops, branches and calls. Python's own `for` and `if` unroll and specialise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convgrad.jit.function import current
from convgrad.jit.values import BOOL, I64, Pointer, Value, Variable, emit


def _branch(condition: Value) -> str:
    """Go on where `condition` holds, and return the label reached where it does not."""
    function = current()
    yes, no = function.name(), function.name()
    function.do(f"br {condition}, label %{yes}, label %{no}")
    function.do(f"{yes}:")
    return no


@contextmanager
def when(condition: Value) -> Iterator[None]:
    after = _branch(condition)
    yield
    current().do(f"br label %{after}\n{after}:")


def repeat(condition: Callable[[], Value] = lambda: BOOL(1)) -> Iterator[None]:
    """`for _ in repeat(lambda: a < b)` is a while loop."""
    function = current()
    head = function.name()
    function.do(f"br label %{head}\n{head}:")
    after = _branch(condition())
    yield
    function.do(f"br label %{head}\n{after}:")


def loop(stop: Value | int, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    """`for i in loop(n)` counts upwards at run time."""
    index = Variable(start)
    for _ in repeat(lambda: index < stop):
        yield index.get()
        index.add(step)


def set_bits(word: Value) -> Iterator[Value]:
    """The positions of the bits that are set, from the lowest."""
    left = Variable(word)
    for _ in repeat(lambda: left.differs(0)):
        yield left.lowest_bit()
        left.set(left & (left - 1))


def switch(number: Value, count: int) -> Iterator[int]:
    """`for case in switch(number, 3)` emits each case, and runs the one that `number` names."""
    function = current()
    after, *labels = (function.name() for _ in range(1 + count))
    cases = " ".join(f"{number.type(case)}, label %{label}" for case, label in enumerate(labels))
    function.do(f"switch {number}, label %{after} [{cases}]")
    for case, label in enumerate(labels):
        function.do(f"{label}:")
        yield case
        function.do(f"br label %{after}")
    function.do(f"{after}:")


def finish(result: Value | int = 0) -> None:
    """Return from the kernel."""
    function = current()
    function.do(f"ret {I64(result)}\n{function.name()}:")


def call(address: Value, *arguments: Value | Pointer) -> Value:
    """Call another kernel, or a C function, by its address."""
    return emit(I64, f"call i64 {Pointer.at(address).name}({', '.join(map(str, arguments))})")
