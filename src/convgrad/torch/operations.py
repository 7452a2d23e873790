"""The back end for PyTorch tensors: each public function, under its name and with its parameters.

These settle the device and the types. The functions for arrays check everything else.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from convgrad import geometry
from convgrad.geometry.dtypes import check_dtype
from convgrad.geometry.pooling import parse_flag
from convgrad.torch import rules
from convgrad.torch.host import Tensor, check_version, to_tensor, untraced
from convgrad.torch.primitive import Primitive, is_recorded


def _device(operands: dict[str, Any]) -> Any:
    """Return the device that the tensors among the operands share."""
    devices = {name: t.device for name, t in operands.items() if isinstance(t, torch.Tensor)}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"the tensors must be on one device, but {places}; move them with .to()")
    return next(iter(devices.values()), torch.device("cpu"))


def _as_tensor(name: str, value: Any, device: Any) -> Tensor:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            kind = "nested" if value.is_nested else value.layout
            raise TypeError(f"{name} must be a dense tensor, but it is {kind}; use .to_dense()")
        return value
    if value is None and name in ("bias", "indices"):
        return None
    array = geometry.as_array(name, value)
    check_dtype(name, array.dtype)
    # A copy, since PyTorch has no read-only, reversed or byte-swapped tensors.
    return to_tensor(np.array(array, array.dtype.newbyteorder("="), order="C")).to(device)


def _check_eager(name: str, values: list[Any]) -> None:
    """A tracer cannot see our kernels, and would record their result as a constant."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if proxies is not None or torch._C._is_tracing():
        raise RuntimeError(
            f"convgrad.{name} cannot be traced or exported; use PyTorch's own function, "
            f"which convgrad.torch.enable() speeds up"
        )
    for value in values:
        if isinstance(value, torch.Tensor) and value._python_dispatch:
            raise TypeError(
                f"convgrad.{name} needs tensors that hold their own data, "
                f"not a {type(value).__name__}"
            )


def _routed(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make tensors of the named operands, and leave devices other than the CPU to `convgrad.gpu`.

    The names are those of the leading parameters, in order, except for the keyword `indices`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @untraced
        @functools.wraps(function)
        def route(*args: Any, **kwargs: Any) -> Any:
            if kwargs.pop("out", None) is not None:
                raise TypeError("out= cannot be used with PyTorch tensors; use the result instead")
            leading = dict(zip([n for n in names if n != "indices"], args, strict=False))
            named = {name: kwargs[name] for name in names if name in kwargs}
            device = _device(leading | named)
            tensors = [_as_tensor(name, value, device) for name, value in leading.items()]
            kwargs.update({name: _as_tensor(name, value, device) for name, value in named.items()})
            if device.type == "cpu":
                check_version()
                _check_eager(function.__name__, [*tensors, *kwargs.values()])
                target = function
            else:
                target = getattr(importlib.import_module("convgrad.gpu"), function.__name__)
            return target(*tensors, *args[len(tensors) :], **kwargs)

        return route

    return decorate


def _inexact(dtype: Any) -> Any:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.float64


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _floating(tensor: Tensor) -> Tensor:
    return _cast(tensor, _inexact(tensor.dtype))


def _promoted(*operands: Tensor) -> list[Tensor]:
    """Cast the operands to one type, by PyTorch's promotion and its rule for autocast."""
    dtype = _inexact(functools.reduce(torch.promote_types, [t.dtype for t in operands]))
    if torch.is_autocast_enabled("cpu") and dtype.is_floating_point and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    return [_cast(tensor, dtype) for tensor in operands]


def _with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    x, weight = _promoted(x, weight)
    if bias is not None and bias.is_complex() and not x.is_complex():
        return x, weight, bias  # A cast would drop its imaginary part, so let it be refused.
    return x, weight, _cast(bias, x.dtype)


@_routed("x", "weight", "bias")
def conv(x: Tensor, weight: Tensor, bias: Tensor = None, **options: Any) -> Tensor:
    return rules.conv(*_with_bias(x, weight, bias), **options)


@_routed("x", "weight", "bias")
def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor = None, **options: Any) -> Tensor:
    return rules.transposed(*_with_bias(x, weight, bias), **options)


@_routed("grad", "weight")
def conv_grad_input(grad: Tensor, weight: Tensor, input_shape: Any, **options: Any) -> Tensor:
    return rules.grad_input(*_promoted(grad, weight), input_shape=input_shape, **options)


@_routed("grad", "x")
def conv_grad_weight(
    grad: Tensor, x: Tensor, weight_shape: Any, *, per_example: bool = False, **options: Any
) -> Tensor:
    each = parse_flag("per_example", per_example)
    primitive = rules.grad_weight_each if each else rules.grad_weight
    return primitive(*_promoted(grad, x), weight_shape=weight_shape, **options)


@_routed("grad", "x")
def conv_grad_weight_norms(grad: Tensor, x: Tensor, weight_shape: Any, **options: Any) -> Tensor:
    return rules.grad_weight_norms(*_promoted(grad, x), weight_shape=weight_shape, **options)


@_routed("grad")
def conv_grad_bias(grad: Tensor, *, layout: str | None = None) -> Tensor:
    return rules.grad_bias(_floating(grad), layout)


@_routed("grad", "x", "weight")
def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *, wrt: Any = geometry.GRADIENT_NAMES, **options: Any
) -> geometry.Gradients:
    grad, x, weight = _promoted(grad, x, weight)
    wanted = geometry.parse_wrt(wrt)
    if is_recorded(grad, x, weight):  # The bias's gradient alone would not notice a misfit.
        shaping = rules.without(options, "algorithm")
        geometry.check_grad(grad, geometry.describe(x.shape, weight.shape, **shaping))
    needs = [name in wanted for name in geometry.GRADIENT_NAMES]
    return geometry.Gradients(*rules.gradients(grad, x, weight, needs, options))


def _extreme(pool: Primitive, x: Tensor, return_indices: bool = False, **options: Any) -> Any:
    if not parse_flag("return_indices", return_indices) and is_recorded(x):
        return pool(x, return_indices=True, **options)[0]  # The rules need them.
    return pool(x, return_indices=return_indices, **options)


@_routed("x")
def max_pool(x: Tensor, window: Any, **options: Any) -> Any:
    return _extreme(rules.max_pool, x, window=window, **options)


@_routed("x")
def min_pool(x: Tensor, window: Any, **options: Any) -> Any:
    return _extreme(rules.min_pool, x, window=window, **options)


def _extreme_grad(
    pool: Primitive, grad: Tensor, x: Tensor, indices: Tensor = None, **options: Any
) -> Tensor:
    if indices is None:
        _, indices = pool(x.detach(), return_indices=True, **options)
    return rules.extreme_grad(_floating(grad), indices, input_shape=x.shape, **options)


@_routed("grad", "x", "indices")
def max_pool_grad(grad: Tensor, x: Tensor, window: Any, **options: Any) -> Tensor:
    return _extreme_grad(rules.max_pool, grad, x, window=window, **options)


@_routed("grad", "x", "indices")
def min_pool_grad(grad: Tensor, x: Tensor, window: Any, **options: Any) -> Tensor:
    return _extreme_grad(rules.min_pool, grad, x, window=window, **options)


@_routed("x")
def avg_pool(x: Tensor, window: Any, **options: Any) -> Tensor:
    return rules.avg_pool(x, window=window, **options)


@_routed("grad")
def avg_pool_grad(grad: Tensor, input_shape: Any, window: Any, **options: Any) -> Tensor:
    return rules.avg_pool_grad(grad, input_shape=input_shape, window=window, **options)


@_routed("x")
def im2col(x: Tensor, window: Any, **options: Any) -> Tensor:
    return rules.im2col(x, window=window, **options)


@_routed("columns")
def col2im(columns: Tensor, input_shape: Any, window: Any, **options: Any) -> Tensor:
    return rules.col2im(columns, input_shape=input_shape, window=window, **options)
