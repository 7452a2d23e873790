"""The path of every public call: find the back end, parse the call, and run its `Op` there.

A back end is a module with two functions:

- `adopt(name, value, operands)` returns one of a call's operands as the back end's kind of array,
  or says why it cannot.
- `run(op, *arrays)` returns the result, or a tuple of them. Some also take `out=`.

If NumPy cannot read its arrays, it also has `as_numpy(name, value)`.
"""

import functools
import importlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convgrad.geometry import Kind, Op, Options
from convgrad.geometry.keys import freeze
from convgrad.geometry.parsing import parse
from convgrad.ops import dense

Values = Sequence[Any]


class _Entry(NamedTuple):
    package: str
    types: tuple[str, ...]
    back_end: str
    no_out: str = ""
    """What to say to `out=`, if the back end does not take it."""


# The earliest match wins. Types are looked for only in packages that are already imported.
_BACK_ENDS = (
    _Entry(
        "xarray",
        ("DataArray",),
        "convgrad.ops.labels",
        "out= cannot be used with DataArrays; pass their .data instead",
    ),
    _Entry(
        "convgrad.autograd.tensor",
        ("Tensor",),
        "convgrad.autograd.operations",
        "out= cannot be used with Tensors; pass their .data instead",
    ),
    _Entry(
        "convgrad.autograd.device_array",
        ("DeviceArray",),
        "convgrad.autograd.device_array",
        "out= cannot be used with the arrays of Tensors on a GPU",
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
    _Entry(
        "torch.fx",
        ("Proxy",),
        "convgrad.torch.operations",
        "out= cannot be used with PyTorch tensors; use the result instead",
    ),
)

_NO_GATHERS = {
    "convgrad.autograd.device_array": "arrays on a GPU; move them to the CPU",
    "convgrad.dask.operations": "Dask arrays; use .compute()",
    "convgrad.torch.cupy": "CuPy arrays; use .get()",
    "convgrad.ops.sparse": "scipy.sparse arrays; use .toarray()",
}

_imported: dict[str, Any] = {}

# The options that most functions share, in the order in which they pack them.
_CONVOLUTION = (*Options.__annotations__, "algorithm")
_POOLING = ("window", "stride", "padding", "dilation", "layout")


def call(kind: Kind, operands: Values, shared: Values, out: Any = None, **own: Any) -> Any:
    """Serve a public function. `own` holds, by name, the options that are not `shared`."""
    forms = [
        a is None or (type(a) is np.ndarray and (a.shape, a.strides, a.dtype)) for a in operands
    ]
    if False in forms or not (out is None or type(out) is np.ndarray):
        if out is None and _is_compiled(operands):
            # Of all ways to import, `torch.compile` follows only the statement.
            from convgrad.torch.dynamo import record

            return record(kind, operands, shared, own)
        back_end = find(operands, out)
        if kind.gathers and back_end.__name__ in _NO_GATHERS:
            raise TypeError(f"{kind.function} does not take {_NO_GATHERS[back_end.__name__]}")
        return getattr(back_end, "serve", serve)(back_end, kind, operands, shared, out, own)
    # A small call is mostly Python, so one on NumPy arrays finds its plan without finding its op.
    key = kind, freeze((*shared, *own.values())), *forms
    plan = dense.plans.get(key) or dense.plans.add(
        key, dense.prepare(_parse(kind, operands, shared, own), operands, out)
    )
    return plan.run(operands, out)


def serve(
    back_end: Any, kind: Kind, operands: Values, shared: Values, out: Any, own: dict[str, Any]
) -> Any:
    """Run a call on a back end, which may wrap this function in a `serve` of its own."""
    arrays, shapes = list(operands), [None] * len(operands)
    for at, value in enumerate(operands):
        if value is not None:
            arrays[at] = array = back_end.adopt(kind.operands[at], value, operands)
            shapes[at] = array.shape
    kept = _slot(kind, freeze((*shared, *own.values())), *shapes)
    if not kept:
        kept.append(_parse(kind, arrays, shared, own))
    op = kept[0]
    return back_end.run(op, *arrays) if out is None else back_end.run(op, *arrays, out=out)


def find(operands: Values, out: Any = None) -> Any:
    """Return the back end for a call."""
    for package, names, back_end, no_out in _BACK_ENDS:
        for name in names if (module := sys.modules.get(package)) else ():
            array_type = getattr(module, name, ())
            for value in (*operands, out):
                if isinstance(value, array_type):
                    if no_out and out is not None:
                        raise TypeError(no_out)
                    if back_end not in _imported:
                        _imported[back_end] = importlib.import_module(back_end)
                    return _imported[back_end]
    return dense


def named_options(kind: Kind, shared: Values, own: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's options by name."""
    return dict(zip(_POOLING if kind.pools else _CONVOLUTION, shared, strict=False), **own)


def _is_compiled(operands: Values) -> bool:
    """Tell whether `torch.compile` is reading a call on tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        return False
    return any(isinstance(value, torch.Tensor) for value in operands)


def _parse(kind: Kind, arrays: Values, shared: Values, own: dict[str, Any]) -> Op:
    shapes = tuple([None if a is None else a.shape for a in arrays])
    return parse(kind, shapes, **named_options(kind, shared, own))


@functools.lru_cache(maxsize=2048)
def _slot(*key: Hashable) -> list[Op]:
    """Where a call's `Op` is kept. The parser needs the raw options, and not their key."""
    return []
