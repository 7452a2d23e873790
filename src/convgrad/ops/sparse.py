"""The public convolutions on `scipy.sparse` operands, with dense results.

`dispatch` sends calls here. This module checks them, resolves layouts and splits complex
operands into real ones. A sparse weight or bias is small, and is simply made dense.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse

from convgrad import cpu, geometry
from convgrad.cpu import sparse
from convgrad.cpu.calls import arithmetic_type, is_empty
from convgrad.cpu.sparse import Data, Entries
from convgrad.geometry import Array, Convolution, Gradients
from convgrad.geometry.keys import remembered
from convgrad.ops import convolution
from convgrad.ops.on_tiles import OnTiles
from convgrad.ops.prepare import Result

_OPTIONS = tuple(geometry.Options.__annotations__)
_FEW_ENTRIES, _FEW_CELLS, _FEW_PRODUCTS = 1 << 12, 1 << 18, 1 << 23

_parse = remembered(geometry.describe)


def _operand(name: str, value: Any) -> Data:
    if not scipy.sparse.issparse(value):
        return geometry.as_array(name, value)
    coo = value.tocoo(copy=False)
    entries = Entries(name, coo.shape, [np.asarray(c) for c in coo.coords], np.asarray(coo.data))
    if coo.dtype == bool and not coo.has_canonical_format:
        # For SciPy, True in the same place twice is still True.
        entries.check()
        coo = coo.copy()
        coo.sum_duplicates()
        return Entries(name, coo.shape, coo.coords, coo.data)
    return entries


def _dense(name: str, value: Any) -> Array:
    operand = _operand(name, value)
    return operand.to_array() if isinstance(operand, Entries) else operand


def _is_small(call: SimpleNamespace, operands: Iterable[Entries]) -> bool:
    """Whether the dense call would be over before a sparse one had been set up."""
    if getattr(call, "out", None) is not None or not hasattr(call, "algorithm"):
        return False
    for entries in operands:
        # Entries of other types that share a place would overflow or be rounded as they add up.
        if entries.dtype.char not in "fd" or len(entries) > _FEW_ENTRIES:
            return False
        if prod(entries.shape) > _FEW_CELLS:
            return False
    return _work(_describe(call)) <= _FEW_PRODUCTS


@functools.lru_cache(maxsize=256)
def _work(conv: Convolution) -> int:
    return conv.batch * prod(conv.weight_shape) * prod(w.output_size for w in conv.windows)


def _serves(public: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a function the arguments of `public` by name, with sparse data as `Entries`.

    `public` takes the call back if it is small, or if only the weight and bias were sparse.
    """
    plain, parameters = inspect.unwrap(public), inspect.signature(public).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def serve(*args: Any, **kwargs: Any) -> Any:
            given = defaults | dict(zip(positional, args, strict=False)) | kwargs
            for name, value in given.items():
                if name in ("x", "grad"):
                    given[name] = _operand(name, value)
                elif name == "weight" or (name == "bias" and value is not None):
                    given[name] = _dense(name, value)
                elif name == "out" and scipy.sparse.issparse(value):
                    raise TypeError("out cannot be a scipy.sparse array: results are dense")
            call = SimpleNamespace(**given)
            data = {name: value for name, value in given.items() if isinstance(value, Entries)}
            with np.errstate(all="ignore"):
                if data and not _is_small(call, data.values()):
                    return function(call)
                given |= {name: entries.to_array() for name, entries in data.items()}
            return plain(**given)

        return functools.update_wrapper(serve, function)

    return decorate


def _describe(call: SimpleNamespace) -> Convolution:
    data_shape = call.x.shape if hasattr(call, "x") else call.input_shape
    weight_shape = call.weight.shape if hasattr(call, "weight") else call.weight_shape
    options = {name: getattr(call, name) for name in _OPTIONS}
    if hasattr(call, "output_size"):
        options |= {"output_padding": call.output_padding, "output_size": call.output_size}
        return geometry.describe_transposed(data_shape, weight_shape, **options)
    conv = _parse(data_shape, weight_shape, **options)
    if hasattr(call, "grad"):
        geometry.check_grad(call.grad, conv)
    return conv


def _parts(data: Data, axes: geometry.Axes, real: np.dtype[Any]) -> list[Data]:
    """The real part and, if there is one, the imaginary part, with their axes in order."""
    data = data.transpose(axes)
    if not isinstance(data, Entries):
        return [*_dense_parts(data)]
    return [data.with_values(part.astype(real, copy=False)) for part in _dense_parts(data.values)]


def _dense_parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _target(call: SimpleNamespace, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    arrays: list[Array | None] = []
    for name in ("x", "grad", "weight", "bias"):
        value = getattr(call, name, None)
        arrays += [value.values, *value.coords] if isinstance(value, Entries) else [value]
    return Result(shape, dtype, cpu.empty).target(getattr(call, "out", None), *arrays)


def _check(*operands: Data) -> None:
    for operand in operands:
        if isinstance(operand, Entries):
            operand.check()


def _apply(
    call: SimpleNamespace, conv: Convolution, forward: bool, data: Entries, weight: Array
) -> Array:
    """The forward pass or its transpose."""
    dtype = geometry.result_type(**{data.name: data.dtype}, weight=weight.dtype)
    channels = conv.out_channels if forward else conv.in_channels
    bias = getattr(call, "bias", None)
    geometry.check_bias(bias, channels, dtype)
    bias = np.zeros(channels, dtype) if bias is None else bias.astype(dtype)
    dense, real = OnTiles(call.algorithm), arithmetic_type(dtype)
    result = _target(call, conv.output_shape if forward else conv.input_shape, dtype)
    out = result.transpose(conv.data_axes)
    weights = [w.astype(real, copy=False) for w in _dense_parts(weight.transpose(conv.weight_axes))]
    sources = [a for a in _parts(data, conv.data_axes, real) if isinstance(a, Entries)]
    if dtype == real and not is_empty(conv):
        sparse.apply(conv, dense, forward, sources[0], weights[0], bias, out)
    else:
        _check(data)
        np.moveaxis(out, 1, -1)[...] = bias
        term = cpu.empty(result.shape, real).transpose(conv.data_axes)
        for i, source in enumerate([] if is_empty(conv) else sources):
            for j, w in enumerate(weights):
                sparse.apply(conv, dense, forward, source, w, np.zeros(channels, real), term)
                _dense_parts(out)[(i + j) % 2] += -term if i + j == 2 else term
    return result if getattr(call, "out", None) is None else call.out


def _weight_gradients(
    call: SimpleNamespace, conv: Convolution, dtype: np.dtype[Any], each: bool
) -> Iterator[tuple[slice, Array]]:
    """Runs of gradients as (number, out, in, *kernel): each example's, or just their sum."""
    dense, real = OnTiles(call.algorithm), arithmetic_type(dtype)
    if is_empty(conv):
        _check(call.grad, call.x)
        yield slice(None), np.zeros([1] * (len(conv.weight_axes) + 1), real)
        return
    grads, xs = (_parts(data, conv.data_axes, real) for data in (call.grad, call.x))
    pairs = [(i, j) for i in range(len(grads)) for j in range(len(xs))]
    streams = [sparse.correlate(conv, dense, grads[i], xs[j], each) for i, j in pairs]
    for terms in zip(*streams, strict=True):
        run, total = terms[0]
        if dtype.kind == "c":  # grad times the conjugate of x
            total = np.zeros(total.shape, dtype)
            for (i, j), (_, term) in zip(pairs, terms, strict=True):
                _dense_parts(total)[(i + j) % 2] += -term if j > i else term
        yield run, total


def _grad_weight(call: SimpleNamespace, conv: Convolution, each: bool) -> Array:
    dtype = geometry.result_type(grad=call.grad.dtype, x=call.x.dtype)
    result = _target(call, (conv.batch,) * each + conv.weight_shape, dtype)
    if each and getattr(call, "out", None) is not None:
        _check(call.grad, call.x)  # before anything is written
    out = sparse.by_example(result if each else result[None], conv)
    for run, gradients in _weight_gradients(call, conv, dtype, each):
        out[run] = gradients
    return result if getattr(call, "out", None) is None else call.out


def _grad_bias(grad: Entries, layout: str | None) -> Array:
    axis = geometry.grad_axes(grad.shape, layout)[1]
    result = np.empty(grad.shape[axis], geometry.result_type(grad=grad.dtype))
    grad.check()
    for part, values in zip(_dense_parts(result), _dense_parts(grad.values), strict=True):
        part[...] = np.bincount(grad.coords[axis], values, len(result))
    return result


@_serves(convolution.conv)
def conv(call: SimpleNamespace) -> Array:
    return _apply(call, _describe(call), True, call.x, call.weight)


@_serves(convolution.conv_grad_input)
def conv_grad_input(call: SimpleNamespace) -> Array:
    conv = _describe(call)
    return _apply(call, conv, False, call.grad, call.weight.conj())


@_serves(convolution.conv_transpose)
def conv_transpose(call: SimpleNamespace) -> Array:
    return _apply(call, _describe(call), False, call.x, call.weight)


@_serves(convolution.conv_grad_weight)
def conv_grad_weight(call: SimpleNamespace) -> Array:
    if not isinstance(call.per_example, bool | np.bool_):
        raise TypeError(f"per_example must be True or False, not {call.per_example!r}")
    conv = _describe(call)
    return _grad_weight(call, conv, bool(call.per_example))


@_serves(convolution.conv_grad_weight_norms)
def conv_grad_weight_norms(call: SimpleNamespace) -> Array:
    conv = _describe(call)
    dtype = geometry.result_type(grad=call.grad.dtype, x=call.x.dtype)
    norms = np.empty(conv.batch, np.empty(0, dtype).real.dtype)
    for run, gradients in _weight_gradients(call, conv, dtype, True):
        flat = [part.reshape(len(part), -1) for part in _dense_parts(gradients)]
        norms[run] = np.sqrt(sum(np.einsum("ij,ij->i", a, a, dtype=np.float64) for a in flat))
    return norms


@_serves(convolution.conv_grad_bias)
def conv_grad_bias(call: SimpleNamespace) -> Array:
    return _grad_bias(call.grad, call.layout)


@_serves(convolution.conv_backward)
def conv_backward(call: SimpleNamespace) -> Gradients:
    wanted = geometry.parse_wrt(call.wrt)
    conv = _describe(call)
    dw = _grad_weight(call, conv, False) if "weight" in wanted else None
    if not isinstance(call.grad, Entries):
        # The other two need only the input's shape.
        x = np.broadcast_to(np.zeros((), call.x.dtype), call.x.shape)
        rest = {**vars(call), "x": x, "wrt": wanted - {"weight"}}
        others: Gradients = convolution.conv_backward(**rest)
        return others._replace(weight=dw)
    dx = _apply(call, conv, False, call.grad, call.weight.conj()) if "input" in wanted else None
    return Gradients(dx, dw, _grad_bias(call.grad, call.layout) if "bias" in wanted else None)
