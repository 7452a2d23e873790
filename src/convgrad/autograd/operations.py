"""The back end for Tensors: each public function, under its own name and with its parameters.

These only sort the arguments into inputs and options. The functions for arrays check them.
"""

from typing import Any

from convgrad import geometry
from convgrad.autograd import convolution, pooling
from convgrad.autograd.devices import shared_device
from convgrad.autograd.rules import Operation
from convgrad.autograd.tensor import Tensor, as_tensor, beside, is_tracked, wrap
from convgrad.geometry.options import parse_flag, without


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out= cannot be used with Tensors; pass their .data instead")


def conv(x: Any, weight: Any, bias: Any = None, *, out: Any = None, **options: Any) -> Any:
    _refuse_out(out)
    return convolution.conv(x, weight, bias, **options)


def conv_grad_input(
    grad: Any, weight: Any, input_shape: Any, *, out: Any = None, **options: Any
) -> Any:
    _refuse_out(out)
    return convolution.grad_input(grad, weight, input_shape=input_shape, **options)


def conv_grad_weight(
    grad: Any, x: Any, weight_shape: Any, *, out: Any = None, **options: Any
) -> Any:
    _refuse_out(out)
    return convolution.grad_weight(grad, x, weight_shape=weight_shape, **options)


def conv_grad_weight_norms(grad: Any, x: Any, weight_shape: Any, **options: Any) -> Any:
    return convolution.grad_weight_norms(grad, x, weight_shape=weight_shape, **options)


def conv_grad_bias(grad: Any, **options: Any) -> Any:
    return convolution.grad_bias(grad, **options)


def conv_backward(
    grad: Any, x: Any, weight: Any, *, wrt: Any = geometry.GRADIENT_NAMES, **options: Any
) -> geometry.Gradients:
    given = next(value for value in (grad, x, weight) if isinstance(value, Tensor))
    grad, x, weight = tensors = [beside(value, given) for value in (grad, x, weight)]
    shared_device("conv_backward", [tensor.data for tensor in tensors])
    results: list[Any]
    if is_tracked(tensors):
        # The bias's gradient alone would not notice operands that do not fit.
        shaping = without(options, "algorithm")
        geometry.check_grad(grad.data, geometry.describe(x.shape, weight.shape, **shaping))
        needs = [name in geometry.parse_wrt(wrt) for name in geometry.GRADIENT_NAMES]
        results = convolution.gradients(grad, x, weight, (x.shape, weight.shape), needs, options)
    else:
        arrays = convolution.backward(grad.data, x.data, weight.data, wrt=wrt, **options)
        results = [None if array is None else wrap(array) for array in arrays]
    return geometry.Gradients(*results)


def conv_transpose(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    return convolution.transposed(x, weight, bias, **options)


def _extreme(pool: Operation, x: Any, return_indices: Any, **options: Any) -> Any:
    if not parse_flag("return_indices", return_indices) and is_tracked(x):
        return pool(x, return_indices=True, **options)[0]  # The rule needs them.
    return pool(x, return_indices=return_indices, **options)


def max_pool(x: Any, window: Any, *, return_indices: bool = False, **options: Any) -> Any:
    return _extreme(pooling.max_pool, x, return_indices, window=window, **options)


def min_pool(x: Any, window: Any, *, return_indices: bool = False, **options: Any) -> Any:
    return _extreme(pooling.min_pool, x, return_indices, window=window, **options)


def _extreme_grad(pool: Operation, grad: Any, x: Any, indices: Any, **options: Any) -> Any:
    if indices is None:
        _, indices = pool(as_tensor(x).detach(), return_indices=True, **options)
    return pooling.extreme_pool_grad(grad, x, indices, **options)


def max_pool_grad(grad: Any, x: Any, window: Any, *, indices: Any = None, **options: Any) -> Any:
    return _extreme_grad(pooling.max_pool, grad, x, indices, window=window, **options)


def min_pool_grad(grad: Any, x: Any, window: Any, *, indices: Any = None, **options: Any) -> Any:
    return _extreme_grad(pooling.min_pool, grad, x, indices, window=window, **options)


def avg_pool(x: Any, window: Any, **options: Any) -> Any:
    return pooling.avg_pool(x, window=window, **options)


def avg_pool_grad(grad: Any, input_shape: Any, window: Any, **options: Any) -> Any:
    return pooling.avg_pool_grad(grad, input_shape=input_shape, window=window, **options)


def im2col(x: Any, window: Any, **options: Any) -> Any:
    return pooling.im2col(x, window=window, **options)


def col2im(columns: Any, input_shape: Any, window: Any, **options: Any) -> Any:
    return pooling.col2im(columns, input_shape=input_shape, window=window, **options)
