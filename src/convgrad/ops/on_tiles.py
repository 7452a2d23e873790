"""Dense convolutions for the sparse back end, which lies below `ops` and cannot import them."""

import functools
from collections.abc import Callable
from typing import Any

from convgrad import geometry
from convgrad.cpu import planner, sparse
from convgrad.geometry import Array, Convolution
from convgrad.geometry.layout import SPATIAL_LETTERS, declared_order
from convgrad.ops import convolution


@functools.lru_cache(maxsize=256)
def _options(conv: Convolution) -> dict[str, Any]:
    """Options that describe `conv` to the public functions."""
    windows = conv.windows
    space = SPATIAL_LETTERS[-len(windows) :]

    def spelled(letters: str, axes: geometry.Axes) -> str:
        return "".join(letters[at] for at in declared_order(range(len(axes)), axes))

    return {
        "stride": tuple(w.stride for w in windows),
        "padding": tuple((w.before, w.after) for w in windows),
        "dilation": tuple(w.dilation for w in windows),
        "input_dilation": tuple(w.input_dilation for w in windows),
        "padding_mode": tuple(w.mode for w in windows),
        "groups": conv.groups,
        "layout": spelled("NC" + space, conv.data_axes),
        "weight_layout": spelled("OI" + space, conv.weight_axes),
    }


def _declared(array: Array, axes: geometry.Axes) -> Array:
    return array.transpose(declared_order(range(len(axes)), axes))


class OnTiles:
    """The public functions, as the dense route calls them."""

    def __init__(self, algorithm: str) -> None:
        self.algorithm = geometry.parse_algorithm(algorithm)
        planner.check_name(self.algorithm)

    def _into(
        self,
        out: Array,
        conv: Convolution,
        function: Callable[..., Array],
        data: Array,
        weight: Array,
        third: object,
    ) -> None:
        out = _declared(out, conv.data_axes)
        operands = _declared(data, conv.data_axes), _declared(weight, conv.weight_axes), third
        target = out if out.flags.c_contiguous else None
        result = function(*operands, out=target, algorithm=self.algorithm, **_options(conv))
        if target is None:
            out[...] = result

    def forward(self, conv: Convolution, x: Array, weight: Array, bias: Array, out: Array) -> None:
        self._into(out, conv, convolution.conv, x, weight, bias)

    def transposed(self, conv: Convolution, grad: Array, weight: Array, out: Array) -> None:
        self._into(out, conv, convolution.conv_grad_input, grad, weight, conv.input_shape)

    def grad_weight(self, conv: Convolution, grad: Array, x: Array, each: bool) -> Array:
        grad, x = (_declared(array, conv.data_axes) for array in (grad, x))
        result = convolution.conv_grad_weight(
            grad, x, conv.weight_shape, per_example=each, algorithm=self.algorithm, **_options(conv)
        )
        return sparse.by_example(result if each else result[None], conv)
