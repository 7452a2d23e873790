"""The back end for `scipy.sparse` operands, with dense results.

It resolves layouts and splits complex operands into real ones. A sparse weight or bias is small,
and is simply made dense.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import scipy.sparse

from convgrad import cpu, geometry
from convgrad.cpu.parts.problem import arithmetic_type
from convgrad.cpu.sparse.entries import Entries
from convgrad.cpu.sparse.passes import Data, apply, by_example, correlate, is_empty
from convgrad.geometry import Array, Axes, Kind, Op, algebra
from convgrad.geometry.dtypes import row_norms
from convgrad.ops import dense

_FEW_ENTRIES, _FEW_CELLS, _FEW_PRODUCTS = 1 << 12, 1 << 18, 1 << 23


def adopt(name: str, value: Any, operands: Sequence[Any] = ()) -> Data:
    if not scipy.sparse.issparse(value):
        return dense.adopt(name, value, operands)
    coo = value.tocoo(copy=False)
    entries = Entries(name, coo.shape, [np.asarray(c) for c in coo.coords], np.asarray(coo.data))
    if coo.dtype == bool and not coo.has_canonical_format:
        # For SciPy, True in the same place twice is still True.
        entries.check()
        coo = coo.copy()
        coo.sum_duplicates()
        entries = Entries(name, coo.shape, coo.coords, coo.data)
    return entries.to_array() if name in ("weight", "bias") else entries


def run(op: Op, *arrays: Any, out: Any = None) -> Any:
    if scipy.sparse.issparse(out):
        raise TypeError("out cannot be a scipy.sparse array: results are dense")
    data = [array for array in arrays if isinstance(array, Entries)]
    if data and op.kind.pools:
        name = data[0].name
        raise TypeError(f"{name} is a scipy.sparse array, which is not supported; use .toarray()")
    with np.errstate(all="ignore"):
        if data and (out is not None or not _is_small(op, data)):
            return _run(op, *arrays, out=out)
        arrays = tuple(a.to_array() if isinstance(a, Entries) else a for a in arrays)
    return dense.run(op, *arrays, out=out)


def _is_small(op: Op, operands: list[Entries]) -> bool:
    """Whether the dense call would be over before a sparse one had been set up."""
    for entries in operands:
        # Entries of other types that share a place would overflow or be rounded as they add up.
        if entries.dtype.char not in "fd" or len(entries) > _FEW_ENTRIES:
            return False
        if prod(entries.shape) > _FEW_CELLS:
            return False
    conv = op.geometry
    work = prod(conv.output_shape) * prod(conv.weight_shape) // max(conv.out_channels, 1)
    return op.kind is not Kind.GRAD_BIAS and work <= _FEW_PRODUCTS


def _run(op: Op, *arrays: Any, out: Any = None) -> Any:
    dense.check_algorithm(op)
    layouts: Any = dense.layouts_of(op, arrays)
    if op.kind is Kind.GRADIENTS:
        return algebra.apart(_run, op, *arrays)
    if not any(isinstance(array, Entries) for array in arrays):
        return dense.run(op, *arrays)
    if out is None:
        result = cpu.empty(*layouts[0])
    else:
        parts = ([a.values, *a.coords] if isinstance(a, Entries) else [a] for a in arrays)
        result = geometry.check_out(out, *layouts[0], *(a for part in parts for a in part))
        if op.kind is Kind.GRAD_WEIGHT_EACH:
            _check(*arrays)  # before anything is written
    _WRITERS[op.kind.results[0]](op, result, *arrays)
    return result if out is None else out


def _parts(data: Data, axes: Axes, real: np.dtype[Any]) -> list[Data]:
    """The real part and, if there is one, the imaginary part, with their axes in order."""
    data = data.transpose(axes)
    if not isinstance(data, Entries):
        return [*_dense_parts(data)]
    return [data.with_values(part.astype(real, copy=False)) for part in _dense_parts(data.values)]


def _dense_parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _check(*operands: Data) -> None:
    for operand in operands:
        if isinstance(operand, Entries):
            operand.check()


def _apply(op: Op, result: Array, data: Entries, weight: Array, bias: Array | None = None) -> None:
    """The forward pass or its transpose."""
    conv, dtype, real = op.geometry, result.dtype, arithmetic_type(result.dtype)
    out = result.transpose(conv.data_axes)
    channels = out.shape[1]
    bias = np.zeros(channels, dtype) if bias is None else bias.astype(dtype)
    weight = (weight.conj() if op.kind is Kind.GRAD_INPUT else weight).transpose(conv.weight_axes)
    weights = [w.astype(real, copy=False) for w in _dense_parts(weight)]
    sources = [a for a in _parts(data, conv.data_axes, real) if isinstance(a, Entries)]
    if dtype == real and not is_empty(conv):
        apply(dense.run, op, sources[0], weights[0], bias, out)
        return
    _check(data)
    np.moveaxis(out, 1, -1)[...] = bias
    term = cpu.empty(result.shape, real).transpose(conv.data_axes)
    for i, source in enumerate([] if is_empty(conv) else sources):
        for j, w in enumerate(weights):
            apply(dense.run, op, source, w, np.zeros(channels, real), term)
            _dense_parts(out)[(i + j) % 2] += -term if i + j == 2 else term


def _weight_gradients(op: Op, grad: Data, x: Data) -> Iterator[tuple[slice, Array]]:
    """Runs of gradients as (number, out, in, *kernel): each example's, or just their sum."""
    conv, dtype = op.geometry, geometry.result_type(grad=grad.dtype, x=x.dtype)
    real = arithmetic_type(dtype)
    if is_empty(conv):
        _check(grad, x)
        yield slice(None), np.zeros([1] * (len(conv.weight_axes) + 1), real)
        return
    grads, xs = (_parts(data, conv.data_axes, real) for data in (grad, x))
    pairs = [(i, j) for i in range(len(grads)) for j in range(len(xs))]
    streams = [correlate(dense.run, op, grads[i], xs[j]) for i, j in pairs]
    for terms in zip(*streams, strict=True):
        run, total = terms[0]
        if dtype.kind == "c":  # grad times the conjugate of x
            total = np.zeros(total.shape, dtype)
            for (i, j), (_, term) in zip(pairs, terms, strict=True):
                _dense_parts(total)[(i + j) % 2] += -term if j > i else term
        yield run, total


def _grad_weight(op: Op, result: Array, grad: Data, x: Data) -> None:
    out = by_example(result[None] if op.kind is Kind.GRAD_WEIGHT else result, op.geometry)
    for run, gradients in _weight_gradients(op, grad, x):
        out[run] = gradients


def _norms(op: Op, norms: Array, grad: Data, x: Data) -> None:
    for run, gradients in _weight_gradients(op, grad, x):
        rows = np.ascontiguousarray(gradients).reshape(len(gradients), -1)
        norms[run] = row_norms(rows.view(rows.real.dtype))


def _grad_bias(op: Op, result: Array, grad: Entries) -> None:
    grad.check()
    for part, values in zip(_dense_parts(result), _dense_parts(grad.values), strict=True):
        part[...] = np.bincount(grad.coords[op.geometry.data_axes[1]], values, len(result))


# By the result's role.
_WRITERS: dict[str, Any] = {
    "output": _apply,
    "input": _apply,
    "weight": _grad_weight,
    "weights": _grad_weight,
    "norms": _norms,
    "bias": _grad_bias,
}
