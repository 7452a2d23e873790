"""Public functions that `torch.compile` must run as they are, between two of its graphs."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def opaque(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Otherwise it would turn the NumPy code into tensors, whose addresses go to kernels.

    That can happen to any frame below a compiled one, so it is enough that the compiler is loaded.
    """
    hidden: list[Callable[Parameters, Result]] = []

    @functools.wraps(function)
    def call(*args: Parameters.args, **options: Parameters.kwargs) -> Result:
        if not hidden and "torch._dynamo" in sys.modules:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return (hidden[0] if hidden else function)(*args, **options)

    return call
