"""A kernel on a bare array as one convolution. Axes that it does not slide on become the batch,
groups or output channels."""

import functools
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.filters.arrays import DType, cast, functions, permute, type_of
from convgrad.filters.borders import Border, Borders
from convgrad.geometry import Array, Kind, Op
from convgrad.geometry.layout import SPATIAL_LETTERS, inverse
from convgrad.geometry.parsing import parse
from convgrad.ops import dense, dispatch

Shape = tuple[int, ...]
Line = tuple[int, Border]  # a spatial axis's taps and border
Lines = list[Line]

_STILL: Line = 1, Border(0, 0)
_FEW = 8  # a shorter last axis, such as colour, would leave most of a vector empty


class Form(NamedTuple):
    """How the operands and the result are viewed."""

    signal: Shape
    kernel: Shape
    options: tuple[Any, ...]
    op: Op
    result: Shape = ()
    order: Shape | None = None  # the axes are first put in this order, and then back
    copies: int = 1  # of the kernel, one for each group


def result_shape(signal: Shape, kernel: Shape, borders: Borders) -> Shape:
    sizes = zip(signal, kernel, borders, strict=True)
    return tuple([b.outputs(n, k) if b else n if k == 1 else k for n, k, b in sizes])


def _described(lines: Lines, data: Shape, outputs: int, groups: int, last: bool, name: str) -> Form:
    letters = SPATIAL_LETTERS[-len(lines) :]
    before, after, mode, stride, spacing = zip(*(border for _, border in lines), strict=True)
    layout, padding = (
        f"N{letters}C" if last else f"NC{letters}",
        tuple(zip(before, after, strict=True)),
    )
    options = stride, padding, 1, spacing, mode, groups, layout, f"OI{letters}", name
    weight = outputs, 1, *(taps for taps, _ in lines)
    named = dispatch.named_options(Kind.CONV, options, {})
    return Form(data, weight, options, parse(Kind.CONV, (data, weight, None), **named))


def _in_place(signal: Shape, space: dict[int, Line], algorithm: str) -> Form | None:
    """For one kernel. Each run of other axes is one more axis, with a single tap."""
    first, tail = min(space), prod(signal[max(space) + 1 :])
    stop, sizes, lines = len(signal) if tail >= _FEW else max(space) + 1, [], []
    for slides, run in groupby(range(first, stop), space.__contains__):
        axes = list(run)
        if slides:
            sizes += [signal[a] for a in axes]
            lines += [space[a] for a in axes]
        elif (size := prod(signal[a] for a in axes)) > 1:
            sizes.append(size)
            lines.append(_STILL)
    if len(lines) > len(SPATIAL_LETTERS):
        return None
    if 1 < tail < _FEW:
        data = prod(signal[:first]), *sizes, tail
        return _described(lines, data, tail, tail, True, algorithm)._replace(copies=tail)
    return _described(lines, (prod(signal[:first]), 1, *sizes), 1, 1, False, algorithm)


def _moved(signal: Shape, kernel: Shape, space: dict[int, Line], algorithm: str) -> Form:
    """For a bank of kernels. An axis that both have gives groups."""
    rest = [a for a in range(len(signal)) if a not in space]
    plain = [a for a in rest if kernel[a] == 1]
    shared = [a for a in rest if kernel[a] > 1 and signal[a] > 1]
    fans = [a for a in rest if kernel[a] > 1 and signal[a] == 1]
    groups, outputs = (prod(kernel[a] for a in axes) for axes in (shared, rest))
    data = prod(signal[a] for a in plain), groups, *([signal[a] for a in space] or [1])
    form = _described(list(space.values()) or [_STILL], data, outputs, groups, False, algorithm)
    return form._replace(order=(*plain, *shared, *fans, *space))


@functools.lru_cache(maxsize=1024)
def _form(signal: Shape, kernel: Shape, borders: Borders, algorithm: str) -> Form:
    lines = {a: (kernel[a], border) for a, border in enumerate(borders) if border}
    space = {a: (n, b) for a, (n, b) in lines.items() if (n, b._replace(mode="zeros")) != _STILL}
    if len(space) > len(SPATIAL_LETTERS):
        raise ValueError(f"a kernel may span at most 4 axes, but its shape is {kernel}")
    is_one = bool(space) and prod(kernel) == prod(kernel[a] for a in space)
    form = _in_place(signal, space, algorithm) if is_one else None
    form, result = (
        form or _moved(signal, kernel, space, algorithm),
        result_shape(signal, kernel, borders),
    )
    return form._replace(result=tuple([result[a] for a in form.order or range(len(result))]))


def correlate(
    x: Any,
    kernel: Any,
    borders: Borders,
    algorithm: str = "auto",
    dtype: DType | None = None,
    out: Array | None = None,
) -> Any:
    """Slide a kernel over an array of the same rank. Neither is empty.

    With an ordered algorithm, `dtype` may be a narrower type for the sums to be stored in.
    `out` is used if it suits.
    """
    form = _form(tuple(x.shape), tuple(kernel.shape), borders, algorithm)
    if form.order:
        x, kernel = permute(x, form.order), permute(kernel, form.order)
    x, kernel = x.reshape(form.signal), kernel.reshape((-1, *form.kernel[1:]))
    if form.copies > 1:
        kernel = functions(kernel).broadcast_to(kernel, form.kernel)
    if type(x) is not np.ndarray or type(kernel) is not np.ndarray:
        y = dispatch.call(Kind.CONV, (x, kernel, None), form.options)
        y = y if dtype is None else truncated(y, dtype)
    elif dtype is not None:
        from convgrad.cpu import empty

        dense.fill(form.op, x, kernel, None, y := empty(form.op.shape_of("output"), dtype))
    elif out is not None and not form.order and _suits(out, x, kernel):
        dense.run(form.op, x, kernel, None, out=out.reshape(form.op.shape_of("output")))
        return out
    else:
        y = dense.run(form.op, x, kernel, None)
    y = y.reshape(form.result)
    if form.order:
        y = permute(y, inverse(form.order))
        return np.ascontiguousarray(y) if type(y) is np.ndarray else y
    return y


def _suits(out: Array, x: Array, kernel: Array) -> bool:
    is_free = not (np.may_share_memory(out, x) or np.may_share_memory(out, kernel))
    is_dense = out.flags.c_contiguous and out.flags.writeable
    return is_free and is_dense and out.dtype == np.promote_types(x.dtype, kernel.dtype)


def truncated(y: Any, dtype: DType) -> Any:
    """Convert as `scipy.ndimage` does: towards zero, and modulo the range of an integer type."""
    given = type_of(y)
    if dtype.kind not in "biu" or given.kind in "biu":
        return cast(y, dtype)
    if dtype == np.uint64:
        y = functions(y).where(y < 2.0**63, y, (y - 2.0**64) * (y < 2.0**64))
    with np.errstate(invalid="ignore"):
        y = cast(y, np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64))
    return cast(cast(y, np.dtype(np.uint8)) if dtype.kind == "b" else y, dtype)
