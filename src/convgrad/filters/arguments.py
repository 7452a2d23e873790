"""The arguments of `scipy.ndimage`, with the types of error that it raises for them."""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from convgrad.filters import arrays
from convgrad.filters.arrays import DType
from convgrad.filters.borders import Border
from convgrad.filters.sliding import truncated
from convgrad.geometry import Array
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.operands import OUT_WATCHERS
from convgrad.ops import labels

Result = TypeVar("Result")

_DTYPES = {type(np.dtype(code)) for code in np.typecodes["All"]}
_PLAIN = frozenset(
    {int, float, np.int64, np.float64, bool, str, bytes, type(None), range, *_DTYPES}
)

MODES = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "circular",
}


def remembered(plan: Callable[..., Result], most: int = 64) -> Callable[..., Result]:
    """Keep what a function returns for plain arguments. Parsing costs more than a small filter."""
    kept = functools.lru_cache(maxsize=most, typed=True)(plan)

    def call(*arguments: Any) -> Result:
        if not _PLAIN.issuperset(map(type, arguments)):
            arguments = tuple([tuple(each) if type(each) is list else each for each in arguments])
            for value in arguments:
                if type(value) not in _PLAIN and not _is_plain_tuple(value):
                    return plan(*arguments)
        return kept(*arguments)

    return call


def _is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and _PLAIN.issuperset(map(type, value))


def parse_mode(mode: Any) -> str:
    if not isinstance(mode, str):
        raise RuntimeError(f"a sequence of modes is not supported here: mode is {mode!r}")
    if mode not in MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is none of {tuple(MODES)}")
    return MODES[mode]


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    if type(value) in (int, float, str) or not getattr(value, "ndim", np.iterable(value)):
        return [value] * count
    if isinstance(value, Mapping):  # whose keys would be taken for the values
        raise TypeError(f"{name} cannot be a mapping; give its values, and its keys as axes=")
    if len(items := list(value)) != count:
        raise RuntimeError(
            f"sequence argument must have length equal to input rank: {name} has {len(items)} "
            f"entries for {count} axes"
        )
    return items


def parse_axis(axis: Any, rank: int, given: Any = None) -> int:
    """`given` is the caller's array, whose axes may have names."""
    if isinstance(axis, str) and labels.is_labelled(given):
        return int(given.get_axis_num(axis))
    if not -rank <= (number := operator.index(axis)) < rank:
        raise np.exceptions.AxisError(f"axis {number} is out of range for an array of {rank} axes")
    return number % rank


def parse_axes(axes: Any, rank: int, given: Any = None) -> Sequence[int]:
    if axes is None:
        return range(rank)
    if np.isscalar(axes):
        axes = [axes]
    elif not np.iterable(axes):
        raise ValueError(f"axes must be an integer, iterable of integers, or None, not {axes!r}")
    numbers = [parse_axis(axis, rank, given) for axis in axes]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"axes must be unique, but they are {tuple(numbers)}")
    return tuple(numbers)


def border_of(taps: int, origin: Any, mode: str, flipped: bool = False) -> Border:
    """Centre a window on each cell, as `origin` says. A flipped kernel's centre flips with it."""
    before = taps // 2 + operator.index(origin)
    if not 0 <= before < taps:
        raise ValueError(
            f"invalid origin {origin}: with {taps} taps it must be from {-(taps // 2)} to "
            f"{(taps - 1) // 2}"
        )
    after = taps - 1 - before
    return Border(after, before, mode) if flipped else Border(before, after, mode)


def check_constant(name: str, value: Any) -> None:
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is a constant, and no gradient would reach it; pass a number")


def parse_cval(cval: Any, dtype: DType) -> Any:
    """Return the constant past the edges of an array of this type, as a Python number."""
    if type(cval) is float or type(cval) is int:
        return cval
    check_constant("cval", cval)
    if np.iscomplexobj(cval) and dtype.kind != "c":
        raise ValueError("cannot provide a complex-valued cval when the input is real")
    return complex(cval) if np.iscomplexobj(cval) else float(cval)


class Output:
    """The `output` argument: a type, or an array to fill."""

    def __init__(self, output: Any, given: Any, x: Any, is_complex: bool = False) -> None:
        self._given, self._x = given, x
        self.array: Array | None = None
        self.dtype = dtype = arrays.type_of(x)
        is_complex |= dtype.kind == "c"
        if output is None:
            self.dtype = np.promote_types(dtype, np.complex64) if is_complex else dtype
        elif isinstance(output, np.ndarray):
            self.array, self.dtype = np.asarray(output), arrays.type_of(output)
            if output.shape != x.shape:
                raise RuntimeError(f"output shape not correct: {output.shape} for {x.shape}")
            if not output.flags.writeable:
                raise ValueError("output must be writable, but it is read-only")
        elif hasattr(output, "shape") and not isinstance(output, type | np.dtype):
            raise TypeError(f"output must be a type or a NumPy array, not {type(output).__name__}")
        else:
            self.dtype = arrays.as_type(output)
            if is_complex and self.dtype.kind != "c" and not isinstance(output, str):
                warnings.warn("promoting specified output dtype to complex", stacklevel=4)
                self.dtype = np.promote_types(self.dtype, np.complex64)
        if is_complex and self.dtype.kind != "c":
            raise RuntimeError(f"output must have complex dtype, not {self.dtype}")
        if output is not None:
            check_dtype("output", self.dtype)
        if type(x) is np.ndarray and "e" in (dtype.char, self.dtype.char):
            raise RuntimeError("float16 is not supported, as in SciPy; convert it to float32")

    def deliver(self, y: Any) -> Any:
        if y is not self.array:
            y = y if y.dtype is self.dtype else truncated(y, self.dtype)
            if self.array is None:
                if y is self._x:  # the caller may write to the result
                    y = arrays.copied(y)
                return labels.labelled(y, self._given)
            if type(y) is not np.ndarray:
                raise TypeError(
                    f"output cannot be an array when the result is a {type(y).__name__}; "
                    f"use the result instead"
                )
            for watcher in OUT_WATCHERS:
                watcher(self.array)
            self.array[...] = y
        return self.array
