"""The back end for PyTorch tensors: each public function, under its name and with its parameters.

These settle the device and the types. The functions for arrays check everything else.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from convgrad import geometry, gpu, ops
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.options import parse_flag, without
from convgrad.gpu.operands import check_tensors, result_type
from convgrad.torch import needs, rules
from convgrad.torch.host import Tensor, to_tensor, untraced
from convgrad.torch.primitive import Primitive, is_recorded

_OPERANDS = ("grad", "x", "columns", "weight", "bias", "indices")


def _as_tensor(name: str, value: Any, device: Any) -> Tensor:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            raise TypeError(f"{name} must be dense, not nested; use .to_padded_tensor()")
        return value
    if value is None and name in ("bias", "indices"):
        return None
    array = geometry.as_array(name, value)
    check_dtype(name, array.dtype)
    # A copy, since PyTorch has no read-only, reversed or byte-swapped tensors.
    return to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C")).to(device)


def _as_tensors(operands: dict[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """Return the operands as checked tensors, and the device that they share."""
    devices = (value.device for value in operands.values() if isinstance(value, torch.Tensor))
    device = next(devices, torch.device("cpu"))
    tensors = {name: _as_tensor(name, value, device) for name, value in operands.items()}
    check_tensors(**tensors)
    return tensors, device


def _snapshot(option: Any) -> Any:
    """Copy an option as plain values, since the caller may change it before the backward pass."""
    if isinstance(option, torch.Tensor | np.ndarray):
        return option.tolist()
    if isinstance(option, list):
        return list(map(_snapshot, option))
    return tuple(map(_snapshot, option)) if isinstance(option, tuple) else option


def _check_eager(name: str, tensors: Iterable[Tensor]) -> None:
    """A tracer cannot see our kernels, and would record their result as a constant."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if proxies is not None or torch._C._is_tracing():
        raise RuntimeError(
            f"convgrad.{name} cannot be traced or exported; use PyTorch's own function, "
            f"which convgrad.torch.enable() speeds up"
        )
    for tensor in tensors:
        if tensor is not None and tensor._python_dispatch:
            raise TypeError(
                f"convgrad.{name} needs tensors that hold their own data, "
                f"not a {type(tensor).__name__}"
            )


def _routed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make tensors of the operands. What our kernels cannot reach goes to `convgrad.gpu`."""
    name = function.__name__
    signature = inspect.signature(getattr(ops, name))

    @untraced
    @functools.wraps(function)
    def route(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.pop("out", None) is not None:
            raise TypeError("out= cannot be used with PyTorch tensors; use the result instead")
        tensors, device = _as_tensors({key: given.pop(key) for key in _OPERANDS if key in given})
        options = {key: _snapshot(value) for key, value in given.items()}
        if device.type != "cpu" or not needs.are_met("functions"):
            return getattr(gpu, name)(**tensors, **options)
        _check_eager(name, tensors.values())
        return function(**tensors, **options)

    return route


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _floating(tensor: Tensor) -> Tensor:
    return _cast(tensor, result_type(tensor))


def _promoted(*operands: Tensor) -> list[Tensor]:
    """Cast the operands to one type, by PyTorch's promotion and its rule for autocast."""
    dtype = result_type(*operands)
    if torch.is_autocast_enabled("cpu") and dtype.is_floating_point and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    return [_cast(tensor, dtype) for tensor in operands]


def _with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    x, weight = _promoted(x, weight)
    if bias is not None and bias.is_complex() and not x.is_complex():
        return x, weight, bias  # A cast would drop its imaginary part, so let it be refused.
    return x, weight, _cast(bias, x.dtype)


@_routed
def conv(x: Tensor, weight: Tensor, bias: Tensor = None, **options: Any) -> Tensor:
    return rules.conv(*_with_bias(x, weight, bias), **options)


@_routed
def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor = None, **options: Any) -> Tensor:
    return rules.transposed(*_with_bias(x, weight, bias), **options)


@_routed
def conv_grad_input(grad: Tensor, weight: Tensor, input_shape: Any, **options: Any) -> Tensor:
    return rules.grad_input(*_promoted(grad, weight), input_shape=input_shape, **options)


@_routed
def conv_grad_weight(
    grad: Tensor, x: Tensor, weight_shape: Any, *, per_example: bool = False, **options: Any
) -> Tensor:
    each = parse_flag("per_example", per_example)
    primitive = rules.grad_weight_each if each else rules.grad_weight
    return primitive(*_promoted(grad, x), weight_shape=weight_shape, **options)


@_routed
def conv_grad_weight_norms(grad: Tensor, x: Tensor, weight_shape: Any, **options: Any) -> Tensor:
    return rules.grad_weight_norms(*_promoted(grad, x), weight_shape=weight_shape, **options)


@_routed
def conv_grad_bias(grad: Tensor, *, layout: str | None = None) -> Tensor:
    return rules.grad_bias(_floating(grad), layout)


@_routed
def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *, wrt: Any = geometry.GRADIENT_NAMES, **options: Any
) -> geometry.Gradients:
    grad, x, weight = _promoted(grad, x, weight)
    wanted = geometry.parse_wrt(wrt)
    if is_recorded(grad, x, weight):  # The bias's gradient alone would not notice a misfit.
        shaping = without(options, "algorithm")
        geometry.check_grad(grad, geometry.describe(x.shape, weight.shape, **shaping))
    needs = [name in wanted for name in geometry.GRADIENT_NAMES]
    return geometry.Gradients(*rules.gradients(grad, x, weight, needs, options))


def _extreme(pool: Primitive, x: Tensor, return_indices: bool = False, **options: Any) -> Any:
    if not parse_flag("return_indices", return_indices) and is_recorded(x):
        return pool(x, return_indices=True, **options)[0]  # The rules need them.
    return pool(x, return_indices=return_indices, **options)


@_routed
def max_pool(x: Tensor, window: Any, **options: Any) -> Any:
    return _extreme(rules.max_pool, x, window=window, **options)


@_routed
def min_pool(x: Tensor, window: Any, **options: Any) -> Any:
    return _extreme(rules.min_pool, x, window=window, **options)


def _extreme_grad(
    pool: Primitive, grad: Tensor, x: Tensor, indices: Tensor = None, **options: Any
) -> Tensor:
    if indices is None:
        _, indices = pool(x.detach(), return_indices=True, **options)
    return rules.extreme_grad(_floating(grad), indices, input_shape=x.shape, **options)


@_routed
def max_pool_grad(grad: Tensor, x: Tensor, window: Any, **options: Any) -> Tensor:
    return _extreme_grad(rules.max_pool, grad, x, window=window, **options)


@_routed
def min_pool_grad(grad: Tensor, x: Tensor, window: Any, **options: Any) -> Tensor:
    return _extreme_grad(rules.min_pool, grad, x, window=window, **options)


@_routed
def avg_pool(x: Tensor, window: Any, **options: Any) -> Tensor:
    return rules.avg_pool(x, window=window, **options)


@_routed
def avg_pool_grad(grad: Tensor, input_shape: Any, window: Any, **options: Any) -> Tensor:
    return rules.avg_pool_grad(grad, input_shape=input_shape, window=window, **options)


@_routed
def im2col(x: Tensor, window: Any, **options: Any) -> Tensor:
    return rules.im2col(x, window=window, **options)


@_routed
def col2im(columns: Tensor, input_shape: Any, window: Any, **options: Any) -> Tensor:
    return rules.col2im(columns, input_shape=input_shape, window=window, **options)
