"""The path of every public call: find the back end, parse the call, and run its `Op` there."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from convgrad.geometry import Kind, Op
from convgrad.geometry.parsing import parse
from convgrad.ops import dense


class BackEnd(Protocol):
    """A module that serves one kind of array."""

    def adopt(self, name: str, value: Any, operands: Sequence[Any]) -> Any:
        """Return one of a call's `operands` as this kind of array, or say why it cannot be."""

    def run(self, op: Op, *arrays: Any) -> Any:
        """Return the result, or a tuple if there are several. Some also take `out=`."""


class _Entry(NamedTuple):
    package: str
    types: tuple[str, ...]
    back_end: str
    no_out: str = ""
    """What to say to `out=`, if the back end does not take it."""


# The earliest match wins. Types are looked for only in packages that are already imported.
_BACK_ENDS = (
    _Entry(
        "convgrad.autograd.tensor",
        ("Tensor",),
        "convgrad.autograd.operations",
        "out= cannot be used with Tensors; pass their .data instead",
    ),
    _Entry(
        "torch",
        ("Tensor",),
        "convgrad.torch.operations",
        "out= cannot be used with PyTorch tensors; use the result instead",
    ),
    _Entry(
        "jax",
        ("Array",),
        "convgrad.jax.operations",
        "out= cannot be used with JAX arrays, which cannot be written to",
    ),
    _Entry(
        "dask.array",
        ("Array",),
        "convgrad.dask.operations",
        "out cannot be used with Dask arrays; write the result with .store(out)",
    ),
    _Entry("cupy", ("ndarray",), "convgrad.torch.cupy"),
    _Entry("scipy.sparse", ("sparray", "spmatrix"), "convgrad.ops.sparse"),
)

_ORDINARY = frozenset({np.ndarray, tuple, list, type(None)})
_OPTIONAL = ("bias", "indices")


def call(kind: Kind, /, out: Any = None, **arguments: Any) -> Any:
    """Serve a public function, given all of its arguments by name."""
    values = [arguments.pop(name) for name in kind.operands]
    ordinary = out is None and _ORDINARY.issuperset(map(type, values))
    return serve(dense if ordinary else _find(kind, values, out), kind, values, out, arguments)


def _find(kind: Kind, values: list[Any], out: Any) -> Any:
    for package, names, back_end, no_out in _BACK_ENDS:
        module = sys.modules.get(package)
        types = module and tuple([t for name in names if (t := getattr(module, name, None))])
        if types and any(isinstance(value, types) for value in (*values, out)):
            if no_out and out is not None:
                raise TypeError(no_out)
            return importlib.import_module(back_end)
    return dense


def serve(back_end: Any, kind: Kind, values: list[Any], out: Any, options: dict[str, Any]) -> Any:
    """Run a call on the given back end."""
    arrays, shapes = [], []
    for name, value in zip(kind.operands, values, strict=True):
        absent = value is None and name in _OPTIONAL
        arrays.append(array := None if absent else back_end.adopt(name, value, values))
        shapes.append(None if array is None else array.shape)
    op = parse(kind, tuple(shapes), options)
    return back_end.run(op, *arrays) if out is None else back_end.run(op, *arrays, out=out)
