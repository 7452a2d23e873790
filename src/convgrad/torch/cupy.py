"""The back end for CuPy arrays: `convgrad.gpu` on DLPack views of them, on CuPy's stream."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convgrad import geometry, gpu
from convgrad.gpu.operands import check_devices, without_autocast

_FACTORS = ("x", "weight", "grad")
_ARRAYS = (*_FACTORS, "bias", "out", "indices", "columns")


@contextmanager
def _on_cupy_stream(cupy: Any, device: Any) -> Iterator[None]:
    """Make PyTorch queue its work where CuPy does, so that neither has to wait for the other."""
    with device:
        pointer = cupy.cuda.get_current_stream().ptr
        # CUDA names the default stream by 0 and by 1.
        if pointer in (0, 1):
            stream = torch.cuda.default_stream(device.id)
        else:
            stream = torch.cuda.ExternalStream(pointer, device.id)
        with torch.cuda.stream(stream):
            yield


def _as_tensor(name: str, array: Any) -> torch.Tensor:
    # PyTorch cannot describe a reversed view.
    if any(stride < 0 for stride in array.strides):
        if name == "out":
            raise ValueError(f"out must be C-contiguous, but its strides are {array.strides}")
        array = array.copy()
    return torch.from_dlpack(array)


class _Queued:
    """A result on CuPy's own stream, so that nothing need wait for it.

    PyTorch would refuse to export a tensor to the per-thread default stream.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        return self._tensor.__dlpack__(stream=-1, **options)


def _as_arrays(cupy: Any, result: Any) -> Any:
    if not isinstance(result, tuple):
        return None if result is None else cupy.from_dlpack(_Queued(result))
    items = [_as_arrays(cupy, item) for item in result]
    return geometry.Gradients(*items) if isinstance(result, geometry.Gradients) else tuple(items)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        cupy = sys.modules["cupy"]
        bound = signature.bind(*args, **kwargs)
        arrays = {name: v for name in _ARRAYS if (v := bound.arguments.get(name)) is not None}
        for name, array in arrays.items():
            if not isinstance(array, cupy.ndarray):
                raise TypeError(
                    f"{name} must be a CuPy array like the other operands, not "
                    f"{type(array).__name__}; move it with cupy.asarray"
                )
        if not torch.cuda.is_available():
            raise ValueError(
                "CuPy arrays need a CUDA build of PyTorch, and this one sees no device"
            )
        check_devices({name: f"cuda:{array.device.id}" for name, array in arrays.items()})
        with _on_cupy_stream(cupy, next(iter(arrays.values())).device):
            if function.__name__.startswith("conv"):
                _promote_integers(arrays)
            tensors = {name: _as_tensor(name, array) for name, array in arrays.items()}
            bound.arguments.update(tensors)
            with without_autocast(next(iter(tensors.values())).device):
                result = function(*bound.args, **bound.kwargs)
            return arrays["out"] if "out" in arrays else _as_arrays(cupy, result)

    return call


def _promote_integers(arrays: dict[str, Any]) -> None:
    """CuPy promotes as NumPy does, which differs from PyTorch where integers meet floats."""
    types = {name: arrays[name].dtype for name in _FACTORS if name in arrays}
    for name, dtype in types.items():
        if dtype.kind in "iu":
            arrays[name] = arrays[name].astype(geometry.result_type(**types))


conv = _on_arrays(gpu.conv)
conv_grad_input = _on_arrays(gpu.conv_grad_input)
conv_grad_weight = _on_arrays(gpu.conv_grad_weight)
conv_grad_weight_norms = _on_arrays(gpu.conv_grad_weight_norms)
conv_grad_bias = _on_arrays(gpu.conv_grad_bias)
conv_backward = _on_arrays(gpu.conv_backward)
conv_transpose = _on_arrays(gpu.conv_transpose)
max_pool = _on_arrays(gpu.max_pool)
min_pool = _on_arrays(gpu.min_pool)
max_pool_grad = _on_arrays(gpu.max_pool_grad)
min_pool_grad = _on_arrays(gpu.min_pool_grad)
avg_pool = _on_arrays(gpu.avg_pool)
avg_pool_grad = _on_arrays(gpu.avg_pool_grad)
im2col = _on_arrays(gpu.im2col)
col2im = _on_arrays(gpu.col2im)
