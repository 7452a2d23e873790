"""The LLVM function under construction, as text.

Text is many times quicker to build than `llvmlite.ir` objects, and LLVM is handed text either way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from convgrad.jit.target import Target

# Object code is linked against nothing, so LLVM must not call memset or a stack probe.
_ATTRIBUTES = 'nounwind "no-builtins" "probe-stack"="inline-asm" "min-legal-vector-width"="512"'

# The only floating-point liberty taken: a product and a sum may fuse. NaN and order are kept.
FLOAT_FLAGS = "contract"


class Function:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: set[str] = set()
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, line: str) -> None:
        self._lines.append(line)

    def let(self, expression: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {expression}")
        return name

    def slot(self, kind: str) -> str:
        """Stack space, reserved on entry so that LLVM can keep it in registers."""
        name = "%" + self.name()
        self._slots.append(f"{name} = alloca {kind}, align 64")
        return name

    def text(self, symbol: str, parameters: str) -> str:
        head = f"define i64 @{symbol}({parameters}) {_ATTRIBUTES} {{"
        body = [*self._slots, *self._lines, "ret i64 0", "}"]
        return "\n".join([*sorted(self.declarations), head, *body])


_current: ContextVar[Function] = ContextVar("function")


def current() -> Function:
    return _current.get()


@contextmanager
def building(target: Target) -> Iterator[Function]:
    token = _current.set(Function(target))
    try:
        yield _current.get()
    finally:
        _current.reset(token)
