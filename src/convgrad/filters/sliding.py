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

_STILL = Border(0, 0)
_FEW = 8  # a shorter last axis, such as colour, would leave most of a vector empty


class Form(NamedTuple):
    """How the operands and the result are viewed."""

    signal: Shape
    kernel: Shape
    options: tuple[Any, ...]
    op: Op
    result: Shape
    order: Shape | None = None  # the axes are first put in this order, and then back
    copies: int = 1  # of the kernel, one for each group


def result_shape(signal: Shape, kernel: Shape, borders: Borders) -> Shape:
    sizes = zip(signal, kernel, borders, strict=True)
    return tuple([b.outputs(n, k) if b else n if k == 1 else k for n, k, b in sizes])


@functools.lru_cache(maxsize=1024)
def _form(signal: Shape, kernel: Shape, borders: Borders, algorithm: str) -> Form:
    axes = range(len(signal))
    space = [a for a in axes if borders[a] and (kernel[a] > 1 or borders[a][:2] != (0, 0))]  # type: ignore[index]
    space += [a for a in axes if a not in space and borders[a] and borders[a][3:] != (1, 1)]  # type: ignore[index]
    space = sorted(space) or [a for a in axes if kernel[a] == 1][-1:]
    if len(space) > len(SPATIAL_LETTERS):
        raise ValueError(f"a kernel may span at most 4 axes, but its shape is {kernel}")
    result = result_shape(signal, kernel, borders)

    def form(lines: list[Any], data: Shape, outputs: int, groups: int, last: bool) -> Form:
        """`lines` has the taps and the border of each spatial axis."""
        letters = SPATIAL_LETTERS[-len(lines) :]
        before, after, mode, stride, spacing = zip(*(b or _STILL for _, b in lines), strict=True)
        layout = f"N{letters}C" if last else f"NC{letters}"
        padding = tuple(zip(before, after, strict=True))
        options = stride, padding, 1, spacing, mode, groups, layout, f"OI{letters}", algorithm
        weight = outputs, 1, *(taps for taps, _ in lines)
        named = dispatch.named_options(Kind.CONV, options, {})
        return Form(data, weight, options, parse(Kind.CONV, (data, weight, None), **named), result)

    rest = [a for a in axes if a not in space]
    if space and all(kernel[a] == 1 for a in rest):
        # Nothing has to move: each run of other axes is one more axis, with a single tap.
        sizes, lines, tail = [], [], prod(signal[space[-1] + 1 :])
        for slides, run in groupby(
            range(space[0], len(signal) if tail >= _FEW else space[-1] + 1), space.__contains__
        ):
            if slides:
                for a in run:
                    sizes.append(signal[a])
                    lines.append((kernel[a], borders[a]))
            elif (size := prod(signal[a] for a in run)) > 1:
                sizes.append(size)
                lines.append((1, None))
        if len(lines) <= len(SPATIAL_LETTERS):
            batch = prod(signal[: space[0]])
            if 1 < tail < _FEW:
                return form(lines, (batch, *sizes, tail), tail, tail, True)._replace(copies=tail)
            return form(lines, (batch, 1, *sizes), 1, 1, False)
    plain = [a for a in rest if kernel[a] == 1]
    shared = [a for a in rest if kernel[a] > 1 and signal[a] > 1]
    fans = [a for a in rest if kernel[a] > 1 and signal[a] == 1]
    order, groups = (*plain, *shared, *fans, *space), prod(kernel[a] for a in shared)
    data = prod(signal[a] for a in plain), groups, *([signal[a] for a in space] or [1])
    lines = [(kernel[a], borders[a]) for a in space] or [(1, None)]
    moved = form(lines, data, prod(kernel[a] for a in rest), groups, False)
    return moved._replace(result=tuple([result[a] for a in order]), order=order)


def correlate(
    x: Any,
    kernel: Any,
    borders: Borders,
    algorithm: str = "auto",
    dtype: DType | None = None,
    out: Array | None = None,
) -> Any:
    """Slide a kernel over an array of the same rank. Neither is empty.

    With an ordered algorithm, `dtype` may be an integer type for the sums to be truncated to.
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

        dense.fill(form.op, x, kernel, None, y := empty(form.op.shapes[0], dtype))
    elif out is not None and not form.order and _suits(out, x, kernel):
        dense.run(form.op, x, kernel, None, out=out.reshape(form.op.shapes[0]))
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
        y = functions(y).where(y < 2.0**63, y, y - 2.0**64)
    with np.errstate(invalid="ignore"):
        y = cast(y, np.dtype(np.int64 if dtype.itemsize > 2 else np.int32))
    return cast(cast(y, np.dtype(np.uint8)) if dtype.kind == "b" else y, dtype)
