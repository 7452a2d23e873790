"""The back end for NumPy arrays, and the one cache of the CPU's plans.

`convgrad.cpu` is imported on first use, because loading LLVM would slow `import convgrad`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convgrad.cache import Cache
from convgrad.geometry import Array, Op, as_array, check_out
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.parsing import check_shapes, result_types

Operands = Sequence[Any]
Layouts = list[tuple[tuple[int, ...], np.dtype[Any]] | None]

plans: Cache[Any] = Cache(max_entries=2048, max_bytes=96 << 20)


class Call(NamedTuple):
    """`run(arrays, out)` allocates the results, and runs a `plan` that holds `nbytes`."""

    run: Callable[[Operands, Any], Any]
    nbytes: int
    plan: Any


def adopt(name: str, value: object, operands: Operands) -> Array:
    if type(value) is np.ndarray:
        return value
    array = as_array(name, value)
    check_dtype(name, array.dtype)
    return array


def run(op: Op, *arrays: Any, out: Any = None) -> Any:
    """Return the op's results as new C-contiguous arrays, or write its one result to `out`."""
    key = op, *[a is None or (a.shape, a.strides, a.dtype) for a in arrays]
    return (plans.get(key) or plans.add(key, prepare(op, arrays, out))).run(arrays, out)


def fill(op: Op, *arrays: Array | None) -> Any:
    """Run an op on its operands and then its results, which are dense and overlap nothing.

    Return its plan.
    """
    (made := shared_plan(op, *arrays)).run(*arrays)
    return made


def shared_plan(op: Op, *arrays: Array | None) -> Any:
    key = op, *[a is None or (a.shape, a.strides, a.dtype) for a in arrays]
    return plans.get(key) or plans.add(key, plan(op, *arrays))


def plan(op: Op, *arrays: Array | None, kept: Any = None) -> Any:
    """Return a new plan. Generated code checks nothing, so the arrays' shapes are checked here."""
    from convgrad import cpu

    shapes = tuple([None if array is None else array.shape for array in arrays])
    check_shapes(op, shapes)
    if (results := shapes[len(shapes) - len(op.shapes) :]) != op.shapes:
        raise ValueError(f"the results of {op.name} have shapes {op.shapes}, not {results}")
    return cpu.plan(op, *arrays, kept=kept)


def check_algorithm(op: Op) -> None:
    """Refuse an unknown algorithm, for a back end that will plan only later."""
    from convgrad.cpu import check_name

    check_name(op.algorithm)


def layouts_of(op: Op, arrays: Operands) -> Layouts:
    """Check the operands' types, and return the shape and type of each wanted result."""
    types = result_types(op.kind, *[None if array is None else array.dtype for array in arrays])
    return [shape and (shape, dtype) for shape, dtype in zip(op.shapes, types, strict=False)]  # type: ignore[misc]


def prepare(op: Op, arrays: Operands, out: Any, kept: Any = None) -> Call:
    """Plan a call for operands with the shapes, strides and types of these, and the packed
    weight that is `kept` for them, if any."""
    from convgrad.cpu import empty

    layouts: Any = layouts_of(op, arrays)
    first = layouts[0]

    def several(arrays: Operands, out: None) -> Any:
        results = tuple([layout and empty(*layout) for layout in layouts])
        kernel(*arrays, *results)
        return results

    def single(arrays: Operands, out: Any) -> Any:
        result = empty(*first) if out is None else check_out(out, first[0], first[1], *arrays)
        kernel(*arrays, result)
        return result if out is None else out

    # Allocating first makes a size that cannot be allocated fail at once. Untouched pages are free.
    if out is None:
        made = plan(op, *arrays, *[layout and empty(*layout) for layout in layouts], kept=kept)
    else:
        made = plan(op, *arrays, check_out(out, first[0], first[1], *arrays), kept=kept)
    kernel = made.run
    return Call(several if len(layouts) > 1 else single, made.nbytes, made)
