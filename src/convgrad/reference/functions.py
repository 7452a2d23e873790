"""The public signatures over the definition: checks, layouts, types and the bias."""

from collections.abc import Collection
from math import hypot
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from convgrad import geometry
from convgrad.geometry import Array, Axes, Gradients, Ints, Kind, Options, Shape
from convgrad.reference import definition
from convgrad.reference.checks import checked


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    out: Array | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Array:
    """Slide `weight` over `x`, as `convgrad.conv` does.

    >>> conv([[[1, 2, 4]]], [[[-1, 1]]])
    array([[[1., 2.]]])
    """
    spec, dtype, *arrays = checked(Kind.CONV, x, weight, bias, **options)
    data, taps, shift = arrays
    y = definition.forward(spec, _wide(data, spec.data_axes), _wide(taps, spec.weight_axes))
    return _deliver(_declared(_add_bias(y, shift, dtype), spec.data_axes, dtype), out, *arrays)


def conv_grad_input(
    grad: ArrayLike,
    weight: ArrayLike,
    input_shape: Shape,
    *,
    out: Array | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Array:
    """Return the gradient with respect to the input, as `convgrad.conv_grad_input` does."""
    spec, dtype, dy, taps = checked(
        Kind.GRAD_INPUT, grad, weight, input_shape=input_shape, **options
    )
    conjugate = _wide(taps, spec.weight_axes).conj()
    dx = definition.grad_input(spec, _wide(dy, spec.data_axes), conjugate)
    return _deliver(_declared(dx, spec.data_axes, dtype), out, dy, taps)


def conv_grad_weight(
    grad: ArrayLike,
    x: ArrayLike,
    weight_shape: Shape,
    *,
    per_example: bool = False,
    out: Array | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Array:
    """Return the gradient with respect to the weight, as `convgrad.conv_grad_weight` does."""
    spec, dtype, dy, data = checked(Kind.GRAD_WEIGHT, grad, x, weight_shape=weight_shape, **options)
    grads, xs = _wide(dy, spec.data_axes), _wide(data, spec.data_axes).conj()

    def over(examples: slice) -> Array:
        dw = definition.grad_weight(spec, grads[examples], xs[examples])
        return _declared(dw, spec.weight_axes, dtype)

    if not per_example:
        return _deliver(over(slice(None)), out, dy, data)
    each = np.array([over(slice(n, n + 1)) for n in range(spec.batch)], dtype)
    return _deliver(each.reshape(spec.batch, *spec.weight_shape), out, dy, data)


def conv_grad_weight_norms(
    grad: ArrayLike,
    x: ArrayLike,
    weight_shape: Shape,
    *,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Array:
    """Return each example's gradient norm, as `convgrad.conv_grad_weight_norms` does."""
    each = conv_grad_weight(grad, x, weight_shape, per_example=True, out=None, **options)
    # Squares might be out of range. Unlike `hypot`, a sum lets a NaN win over an infinity.
    norms = [np.nan if np.isnan(one).any() else hypot(*np.abs(one).flat) for one in each]
    return np.array(norms, each.real.dtype)


def conv_grad_bias(grad: ArrayLike, *, layout: str | None = None) -> Array:
    """Return the gradient with respect to the bias, as `convgrad.conv_grad_bias` does."""
    spec, dtype, dy = checked(Kind.GRAD_BIAS, grad, layout=layout)
    return np.asarray(_wide(dy, spec.data_axes).sum(axis=(0, *range(2, dy.ndim))), dtype)


def conv_backward(
    grad: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    wrt: str | Collection[str] = geometry.GRADIENT_NAMES,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Gradients:
    """Return the gradients that `wrt` names, as `convgrad.conv_backward` does."""
    spec, *_ = checked(Kind.GRADIENTS, grad, x, weight, wrt=wrt, **options)
    wanted, shapes = geometry.parse_wrt(wrt), (spec.input_shape, spec.weight_shape)
    return Gradients(
        conv_grad_input(grad, weight, shapes[0], **options) if "input" in wanted else None,
        conv_grad_weight(grad, x, shapes[1], **options) if "weight" in wanted else None,
        conv_grad_bias(grad, layout=options.get("layout")) if "bias" in wanted else None,
    )


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    algorithm: str = "auto",
    **options: Unpack[Options],
) -> Array:
    """Apply the transpose of a convolution, as `convgrad.conv_transpose` does."""
    sizes = {"output_padding": output_padding, "output_size": output_size}
    spec, dtype, data, taps, shift = checked(Kind.TRANSPOSE, x, weight, bias, **sizes, **options)
    y = definition.grad_input(spec, _wide(data, spec.data_axes), _wide(taps, spec.weight_axes))
    return _declared(_add_bias(y, shift, dtype), spec.data_axes, dtype)


def _wide(array: Array, axes: Axes) -> Array:
    """Return `array` in double precision, with its axes in the definition's order."""
    return array.transpose(axes).astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _add_bias(y: Array, bias: Array | None, dtype: np.dtype[Any]) -> Array:
    if bias is not None:
        y += bias.astype(dtype).astype(y.dtype).reshape(len(bias), *[1] * (y.ndim - 2))
    return y


def _declared(array: Array, axes: Axes, dtype: np.dtype[Any]) -> Array:
    """Undo `_wide`: return a C-contiguous `dtype` array in the declared layout."""
    return np.ascontiguousarray(array.transpose(np.argsort(axes).tolist()), dtype)


def _deliver(result: Array, out: Array | None, *operands: Array | None) -> Array:
    if out is None:
        return result
    geometry.check_out(out, result.shape, result.dtype, *operands)[...] = result
    return out
