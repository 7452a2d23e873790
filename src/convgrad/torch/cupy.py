"""The back end for CuPy arrays: `convgrad.gpu` on DLPack views of them, on CuPy's stream."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from convgrad import gpu
from convgrad.geometry import Op, result_type
from convgrad.geometry.operands import check_form
from convgrad.gpu.operands import check_devices
from convgrad.ops.dense import layouts_of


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


def _as_tensor(array: Any) -> torch.Tensor:
    # PyTorch cannot describe a reversed view.
    return torch.from_dlpack(array.copy() if any(s < 0 for s in array.strides) else array)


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
    if isinstance(result, tuple):
        return tuple(_as_arrays(cupy, item) for item in result)
    return None if result is None else cupy.from_dlpack(_Queued(result))


def adopt(name: str, value: Any, operands: Sequence[Any] = ()) -> Any:
    if not isinstance(value, sys.modules["cupy"].ndarray):
        raise TypeError(
            f"{name} must be a CuPy array like the other operands, not "
            f"{type(value).__name__}; move it with cupy.asarray"
        )
    return value


def run(op: Op, *operands: Any, out: Any = None) -> Any:
    cupy = sys.modules["cupy"]
    arrays = {n: a for n, a in zip(op.kind.operands, operands, strict=True) if a is not None}
    if not torch.cuda.is_available():
        raise ValueError("CuPy arrays need a CUDA build of PyTorch, and this one sees no device")
    placed = arrays if out is None else arrays | {"out": adopt("out", out)}
    check_devices({name: f"cuda:{array.device.id}" for name, array in placed.items()})
    layouts: Any = layouts_of(op, operands)
    with _on_cupy_stream(cupy, operands[0].device):
        if out is not None:
            _check_out(out, *layouts[0], *arrays.values())
        if not op.kind.pools:
            _promote_integers(arrays)
        tensors = {name: _as_tensor(array) for name, array in arrays.items()}
        result = gpu.run(op, *map(tensors.get, op.kind.operands))
        if out is None:
            return _as_arrays(cupy, result)
        torch.from_dlpack(out).copy_(result)
        return out


def _promote_integers(arrays: dict[str, Any]) -> None:
    """CuPy promotes as NumPy does, which differs from PyTorch where integers meet floats."""
    types = {name: array.dtype for name, array in arrays.items() if name != "bias"}
    for name, dtype in types.items():
        if dtype.kind in "iu":
            arrays[name] = arrays[name].astype(result_type(**types))


def _check_out(out: Any, shape: tuple[int, ...], dtype: Any, *operands: Any) -> None:
    check_form(out, shape, dtype)
    if min(out.strides) < 0:  # PyTorch cannot describe it, even along an axis of one cell.
        raise ValueError(f"out must be C-contiguous, but its strides are {out.strides}")
    if any(sys.modules["cupy"].may_share_memory(out, operand) for operand in operands):
        raise ValueError("out must not overlap an operand, which would be overwritten")
