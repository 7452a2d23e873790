"""Sending a call to the back end for its arrays' type.

A back end is a module with functions of the same names and parameters as the public ones. Its
array types are looked for only in packages that the user has already imported.
"""

import functools
import importlib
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
    ("scipy.sparse", ("sparray", "spmatrix"), "convgrad.ops.sparse"),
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
    name = function.__name__

    @functools.wraps(function)
    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        values = (*args, *kwargs.values())
        if not _ORDINARY.issuperset(map(type, values)):
            # Without a function of this name, the one for NumPy says why it refuses the array.
            return getattr(_back_end(values), name, function)(*args, **kwargs)
        return function(*args, **kwargs)

    return dispatch
