"""`prepare`: a fixed filter that keeps its weight in the forms that the kernels read."""

import copy
from collections.abc import Hashable
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from convgrad.cache import Cache
from convgrad.geometry import Array, Kind, Options, Shape, as_array, parse_algorithm
from convgrad.geometry.keys import freeze
from convgrad.geometry.options import parse_shape
from convgrad.geometry.parsing import parse, result_types
from convgrad.geometry.pooling import kept_type
from convgrad.geometry.shapes import describe_layer
from convgrad.ops import convolution, dense, dispatch
from convgrad.ops.streams import Stream

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def prepare(
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> "Filter":
    """Return a filter for applying one weight many times. The options are those of `conv`.

    >>> difference = prepare([[[-1.0, 1.0]]], padding="causal")
    >>> difference([[[1.0, 2.0, 4.0]]])
    array([[[1., 1., 2.]]])

    The weight and the bias are copied, and count as constants: no gradient reaches them. The filter
    may be called from many threads at once, and it can be pickled.
    """
    return Filter(weight, bias, {**options, "algorithm": algorithm})


class Filter:
    """What `prepare` returns."""

    def __init__(self, weight: Any, bias: Any, options: dict[str, Any]) -> None:
        from convgrad import cpu

        self._weight = _copied("weight", weight)
        self._bias = None if bias is None else _copied("bias", bias)
        self._options = copy.deepcopy(options)
        cpu.check_name(parse_algorithm(options["algorithm"]))
        shaping: Any = {name: value for name, value in options.items() if name != "algorithm"}
        self._layer = describe_layer(self._weight.shape, shaping)
        if self._bias is not None and self._bias.shape != (wanted := self._layer.weight[:1]):
            raise ValueError(
                f"bias must have shape {wanted}, one value per output channel, "
                f"not {self._bias.shape}"
            )
        self._packed = cpu.PackedWeight(None, self._weight, self._bias)
        self._calls: Cache[dense.Call] = Cache(max_entries=512, max_bytes=32 << 20)

    def __reduce__(self) -> tuple[Any, ...]:
        # The packed forms are this processor's, so they stay behind.
        return Filter, (self._weight, self._bias, self._options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        bias = "" if self._bias is None else ", with a bias"
        return f"<Filter {self._weight.dtype} {self._weight.shape}{bias}{options}>"

    def __call__(self, x: ArrayLike, out: Array | None = None) -> Any:
        """Return `conv(x, weight, bias)`, which may differ from this in its last bits."""
        if type(x) is not np.ndarray or not (out is None or type(out) is np.ndarray):
            return convolution.conv(x, self._weight, self._bias, out=out, **self._options)
        return self._run(Kind.CONV, (x, self._weight, self._bias), out)

    def grad_input(self, grad: ArrayLike, input_shape: Shape, out: Array | None = None) -> Any:
        """Return `conv_grad_input(grad, weight, input_shape)`: the filter's adjoint."""
        if type(grad) is not np.ndarray or not (out is None or type(out) is np.ndarray):
            weight, options = self._weight, self._options
            return convolution.conv_grad_input(grad, weight, input_shape, out=out, **options)
        return self._run(Kind.GRAD_INPUT, (grad, self._weight), out, input_shape=input_shape)

    def operator(self, input_shape: Shape) -> "LinearOperator":
        """Return the filter on flattened inputs of this shape, as a SciPy operator with an adjoint.

        >>> prepare([[[-1.0, 1.0]]]).operator((1, 1, 3)).T @ [1.0, 10.0]
        array([-1., -9., 10.])

        An operator is linear, so the bias is left out.
        """
        from scipy.sparse.linalg import LinearOperator

        weight, shape = self._weight, parse_shape("input_shape", input_shape)
        conv = parse(Kind.CONV, (shape, weight.shape, None), **self._options).geometry
        inputs, outputs = conv.input_shape, conv.output_shape

        def forward(x: Array) -> Any:
            return self._run(Kind.CONV, (np.asarray(x).reshape(inputs), weight, None), None).ravel()

        def adjoint(y: Array) -> Any:
            return self.grad_input(np.asarray(y).reshape(outputs), inputs).ravel()

        (dtype,) = result_types(Kind.CONV, weight.dtype, weight.dtype, None)
        return LinearOperator((prod(outputs), prod(inputs)), forward, adjoint, dtype=dtype)

    def stream(self) -> Stream:
        """Return a function that filters a 1-D signal block by block, and keeps the state between.

        >>> stream = prepare([[[-1.0, 1.0]]], padding="causal").stream()
        >>> stream([[[1.0, 2.0]]]), stream([[[4.0]]])
        (array([[[1., 1.]]]), array([[[2.]]]))

        The blocks may have any lengths, and their results join into that of the whole signal.
        """
        return Stream(self._layer, self._padded_by)

    def _padded_by(self, x: Array, before: int) -> tuple[dense.Call, dense.Operands]:
        """The call that filters a signal with zeros before it, in place of the filter's padding."""
        call = self._calls.get(key := (before, x.shape, x.strides, x.dtype))
        arrays = x, self._weight, self._bias
        call = call or self._prepare(
            key, Kind.CONV, arrays, None, padding=[(before, 0)], padding_mode="zeros"
        )
        return call, arrays

    def _run(self, kind: Kind, arrays: tuple[Any, ...], out: Any, **own: Any) -> Any:
        data = arrays[0]
        key = freeze(own.values()), arrays[-1] is None, data.shape, data.strides, data.dtype
        call = self._calls.get(key) or self._prepare(key, kind, arrays, out, **own)
        return call.run(arrays, out)

    def _prepare(
        self, key: Hashable, kind: Kind, arrays: tuple[Any, ...], out: Any, **own: Any
    ) -> dense.Call:
        """The plans are the filter's own, so that its packed forms go when it does."""
        shapes = tuple([None if array is None else array.shape for array in arrays])
        call = dense.prepare(parse(kind, shapes, **self._options | own), arrays, out, self._packed)
        return self._calls.add(key, call)


def _copied(name: str, value: Any) -> Array:
    array = getattr(dispatch.find([value]), "as_numpy", as_array)(name, value)
    array = np.array(array, kept_type(name, array.dtype), order="C")
    array.flags.writeable = False
    return array
