"""Sending a call to the back end for its arrays' type.

A back end is a module with functions of the same names and parameters as the public ones, and
gets only calls that fit those parameters. Its array types are looked for only in packages that
the user has already imported.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec

import numpy as np

Parameters = ParamSpec("Parameters")

# (module that defines the types, their names, back end). The earliest match wins.
_BACK_ENDS = (
    ("convgrad.autograd.tensor", ("Tensor",), "convgrad.autograd.operations"),
    ("torch", ("Tensor",), "convgrad.torch.operations"),
    ("jax", ("Array",), "convgrad.jax.operations"),
    ("dask.array", ("Array",), "convgrad.dask.operations"),
    ("cupy", ("ndarray",), "convgrad.torch.cupy"),
)

_ORDINARY = frozenset({np.ndarray, int, bool, str, tuple, list, type(None)})


def _back_end(values: tuple[object, ...]) -> ModuleType | None:
    for package, names, back_end in _BACK_ENDS:
        types = tuple(t for name in names if (t := getattr(sys.modules.get(package), name, None)))
        if any(isinstance(value, types) for value in values):
            return importlib.import_module(back_end)
    return None


def dispatched(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Let a function on NumPy arrays take every other kind too, and return that kind."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    names = list(parameters)
    required = [key for key, p in parameters.items() if p.default is p.empty]
    positions = sum(p.kind is not p.KEYWORD_ONLY for p in parameters.values())
    # The keywords that a call must and may have, by its number of positional arguments.
    keywords = [(frozenset(required[n:]), frozenset(names[n:])) for n in range(positions + 1)]

    @functools.wraps(function)
    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        values = (*args, *kwargs.values())
        if not _ORDINARY.issuperset(map(type, values)) and len(args) <= positions:
            needed, allowed = keywords[len(args)]
            if needed <= set(kwargs) <= allowed:
                # Without a function of this name, the one for NumPy says why it refuses the array.
                return getattr(_back_end(values), name, function)(*args, **kwargs)
        # Calls that do not fit the signature come here too, so that Python's error names `name`.
        return function(*args, **kwargs)

    return dispatch
