"""A PyTorch tensor on a GPU that behaves as a NumPy array, through NumPy's own protocols.

Types, promotion and indexing are NumPy's, so one set of rules, layers and optimisers serves both
devices. PyTorch only does the arithmetic, and its autograd is never used.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from convgrad import gpu
from convgrad.autograd.residence import Remote, shared_device
from convgrad.geometry import Op
from convgrad.gpu.operands import without_autocast

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_NUMPY_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_NUMBERS = (bool, int, float, complex)


def _for_sums(x: Any) -> Any:
    """PyTorch keeps some running sums of float16 in float16, where they stop growing at 2,048."""
    return x.float() if x.dtype == torch.float16 else x


def _matmul(a: Any, b: Any) -> Any:
    if a.is_floating_point() or a.is_complex():
        return torch.matmul(_for_sums(a), _for_sums(b)).to(a.dtype)
    # CUDA has no product of integer matrices, and floats would round large ones.
    product = np.matmul(a.cpu().numpy(), b.cpu().numpy())
    return _tensor(product, product.dtype, a.device)


_SAME_NAME = (
    "add subtract multiply divide negative square sqrt exp expm1 log log1p sin cos tan arctan sinh "
    "cosh tanh absolute maximum minimum logaddexp hypot isfinite isnan isinf less "
    "less_equal greater greater_equal not_equal bitwise_and bitwise_or bitwise_xor"
)
_UFUNCS = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "equal": torch.eq,
    "matmul": _matmul,
    "power": torch.pow,
    "ndtr": torch.special.ndtr,
    "invert": torch.bitwise_not,
    "conjugate": torch.conj_physical,
    "sign": lambda x: torch.where(x != x, x, torch.sgn(x)),
}


def gpu_number(number: int | None) -> int:
    """Return the number of a GPU that exists; by default, of the current one."""
    if not torch.cuda.is_available():
        cause = "finds none" if torch.version.cuda else "was built without CUDA"
        raise RuntimeError(f"no GPU is available: PyTorch {torch.__version__} {cause}")
    if number is not None and number >= (count := torch.cuda.device_count()):
        raise RuntimeError(f"there is no GPU cuda:{number}: this machine has {count}")
    return torch.cuda.current_device() if number is None else number


def _place(device: str) -> Any:
    return torch.device(device)


def _torch_type(dtype: Any) -> Any:
    native = np.dtype(dtype).newbyteorder("=")
    if native not in _TORCH_TYPES:
        raise TypeError(f"a Tensor on a GPU cannot hold {native}; the types are: {_NAMES}")
    return _TORCH_TYPES[native]


def _tensor(value: Any, dtype: Any, place: Any) -> Any:
    """Return a device array, a host array or a number as a tensor of this type in this place."""
    wanted = _torch_type(dtype)
    if isinstance(value, DeviceArray):
        return value.tensor.to(place, wanted)
    # Filling does not wait for the device, as a transfer would.
    if type(value) in _NUMBERS or getattr(value, "shape", None) == ():
        return torch.full((), np.array(value, dtype).item(), dtype=wanted, device=place)
    return torch.from_numpy(np.array(value, _NUMPY_TYPES[wanted], order="C")).to(place)


def upload(array: Any, device: str) -> DeviceArray:
    """Copy an array to a GPU."""
    return DeviceArray(_tensor(array, array.dtype, _place(device)))


def _reduction(function: Callable[..., Any], inexact: bool = False) -> Callable[..., Any]:
    def method(self: DeviceArray, axis: Any = None, keepdims: bool = False) -> DeviceArray:
        x = self.tensor.double() if inexact and self.dtype.kind in "biu" else self.tensor
        with without_autocast(x.device):
            if axis == ():  # PyTorch would take this for every axis.
                return DeviceArray(function(x[None], dim=0))
            return DeviceArray(function(x, dim=axis, keepdim=keepdims))

    return method


class DeviceArray(Remote, NDArrayOperatorsMixin):
    """The array of a Tensor on a GPU. `tensor` is the PyTorch tensor that holds its values."""

    __slots__ = ("__weakref__", "base", "tensor", "writeable")

    def __init__(self, tensor: Any, *sources: DeviceArray, writeable: bool = True) -> None:
        """`sources` are the arrays that `tensor` may be a view of."""
        self.tensor, self.writeable = tensor, writeable
        self.base: DeviceArray | None = None
        for source in sources:
            if source.tensor.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                self.base = source if source.base is None else source.base
                self.writeable = writeable and source.writeable

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: _NUMPY_TYPES[self.tensor.dtype])
    device = property(lambda self: str(self.tensor.device))
    real = property(lambda self: DeviceArray(self.tensor.real, self))

    @property
    def imag(self) -> DeviceArray:
        x = self.tensor
        return DeviceArray(x.imag if x.is_complex() else torch.zeros_like(x), self)

    @property
    def flags(self) -> SimpleNamespace:
        dense = self.tensor.is_contiguous()
        return SimpleNamespace(writeable=self.writeable, c_contiguous=dense, forc=dense)

    sum, mean = _reduction(torch.sum), _reduction(torch.mean, inexact=True)
    max, min = _reduction(torch.amax), _reduction(torch.amin)
    argmax, argmin = _reduction(torch.argmax), _reduction(torch.argmin)
    any, all = _reduction(torch.any), _reduction(torch.all)

    def to_host(self) -> Any:
        return self.tensor.to("cpu", copy=True).numpy()

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def copy(self, order: str = "C") -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def astype(self, dtype: Any) -> DeviceArray:
        return DeviceArray(self.tensor.to(_torch_type(dtype), copy=True))

    def cumsum(self, axis: int) -> DeviceArray:
        sums = _for_sums(self.tensor).cumsum(axis)
        return DeviceArray(sums.to(self.tensor.dtype) if sums.is_floating_point() else sums)

    def reshape(self, shape: Any) -> DeviceArray:
        resolved = np.broadcast_to(False, self.shape).reshape(shape).shape
        return DeviceArray(self.tensor.reshape(resolved), self)

    def transpose(self, axes: Sequence[int]) -> DeviceArray:
        return DeviceArray(self.tensor.permute(tuple(axes)), self)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __repr__(self) -> str:
        return f"DeviceArray({self.tensor})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError(f"this array is on {self.device}; move its Tensor with .to('cpu') first")

    def _like(self, value: Any, dtype: Any = None) -> Any:
        return _tensor(value, self.dtype if dtype is None else dtype, self.tensor.device)

    def _target(self) -> Any:
        if not self.writeable:
            raise ValueError("a broadcast or reversed view on a GPU is read-only; change a copy")
        return self.tensor

    def _cells(self, index: Any) -> list[Any]:
        """Return the coordinates that an index selects. NumPy finds them, so its rules hold."""
        shape = self.shape
        return [np.broadcast_to(grid, shape)[index] for grid in np.indices(shape, sparse=True)]

    def _uploaded(self, cells: list[Any]) -> tuple[Any, ...]:
        return tuple(self._like(coordinates, np.int64) for coordinates in cells)

    def __getitem__(self, index: Any) -> DeviceArray:
        parts = index if isinstance(index, tuple) else (index,)
        if _is_view(parts) or not self.ndim:
            return DeviceArray(self.tensor[index], self)
        # PyTorch has no reversed views. The copy is read-only, so that no write is lost.
        copies = np.any([np.ndim(part) for part in parts])
        cells = self._uploaded([part[None] for part in self._cells(index)])
        return DeviceArray(self.tensor[cells][0], writeable=bool(copies))

    def __setitem__(self, index: Any, value: Any) -> None:
        values = self._like(value)
        if DeviceArray(values, self).base is not None:
            values = values.clone()  # The two may overlap.
        if _is_view(index if isinstance(index, tuple) else (index,)) or not self.ndim:
            self._target()[index] = values
            return
        cells = self._cells(index)
        extra = (1,) * (values.ndim - cells[0].ndim)
        values = values.broadcast_to(extra + cells[0].shape).reshape(-1)
        # Of several values for one cell the last stays, where a GPU would keep any.
        flat = np.ravel(np.ravel_multi_index(cells, self.shape))
        last = flat.size - 1 - np.unique(flat[::-1], return_index=True)[1]
        chosen = self._uploaded([np.ravel(coordinates)[last] for coordinates in cells])
        self._target()[chosen] = values[self._like(last, np.int64)]

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if ufunc is np.add and method == "at":
            cells = self._uploaded(self._cells(args[1]))
            sums, terms = _for_sums(self._target()), _for_sums(self._like(args[2]))
            self.tensor.copy_(sums.index_put_(cells, terms, accumulate=True))
            return None
        (out,) = options.pop("out", (None,))
        known = all(isinstance(a, (DeviceArray, np.ndarray, np.generic, *_NUMBERS)) for a in args)
        if method != "__call__" or options or not known or ufunc.__name__ not in _UFUNCS:
            return NotImplemented
        shared_device(ufunc.__name__, [a for a in (*args, out) if isinstance(a, Remote)])
        if out is not None and not isinstance(out, DeviceArray):
            shared_device(ufunc.__name__, [self, out])
        given = [type(a) if type(a) in _NUMBERS[1:] else np.result_type(_type(a)) for a in args]
        types = ufunc.resolve_dtypes((*given, None if out is None else out.dtype))
        with without_autocast(self.tensor.device):
            result = _UFUNCS[ufunc.__name__](*map(self._like, args, types))
        if out is None:
            return DeviceArray(result)
        out._target().copy_(result)
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        own = _FUNCTIONS.get(function.__name__)
        return NotImplemented if own is None else own(self, *args, **options)


def _type(value: Any) -> Any:
    """Return what NumPy's promotion needs to know of a value."""
    return getattr(value, "dtype", value)


def _is_view(parts: tuple[Any, ...]) -> bool:
    return all(
        (part.step or 1) > 0
        if isinstance(part, slice)
        else part is None or part is ... or type(part) is int or isinstance(part, np.integer)
        for part in parts
    )


def _promoted(like: DeviceArray, values: Sequence[Any]) -> list[Any]:
    dtype = np.result_type(*map(_type, values))
    return [like._like(value, dtype) for value in values]


def _full(like: DeviceArray, shape: Any, value: Any, dtype: Any) -> DeviceArray:
    return DeviceArray(like._like(value, dtype).broadcast_to(shape)).copy()


def _pad(like: DeviceArray, x: Any, widths: Any, constant_values: Any) -> DeviceArray:
    if np.min(widths, initial=0) < 0:
        raise ValueError(f"the widths of padding must not be negative, but are {widths}")
    pairs = np.broadcast_to(constant_values, (x.ndim, 2))
    for axis, (width, values) in enumerate(zip(widths, pairs, strict=True)):
        before, after = (
            like._like(value).broadcast_to((*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for n, value in zip(width, values, strict=True)
        )
        x = DeviceArray(torch.cat([before, x.tensor, after], axis))
    return x if like.ndim else like.copy()


# NumPy's functions. Each takes, before NumPy's arguments, the array that the call came through.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda like, x: x.real,
    "imag": lambda like, x: x.imag,
    "pad": _pad,
    "full_like": lambda like, x, value: _full(like, x.shape, value, x.dtype),
    "zeros": lambda like, shape, dtype: _full(like, shape, 0, dtype),
    "where": lambda like, condition, a, b: DeviceArray(
        torch.where(like._like(condition, bool), *_promoted(like, (a, b)))
    ),
    "concatenate": lambda like, arrays, axis: DeviceArray(torch.cat(_promoted(like, arrays), axis)),
    "broadcast_to": lambda like, x, shape: DeviceArray(
        x.tensor.broadcast_to(np.broadcast_shapes(shape)), x, writeable=False
    ),
    "take_along_axis": lambda like, x, indices, axis: DeviceArray(
        x.tensor.take_along_dim(like._like(indices, np.int64), axis)
    ),
}


def adopt(name: str, value: Any, operands: Sequence[Any]) -> DeviceArray:
    if not isinstance(value, DeviceArray):
        raise TypeError(f"{name} must be on the GPU like the other operands; use Tensors")
    return value


def run(op: Op, *arrays: Any) -> Any:
    """Run an op on device arrays."""
    given = [array for array in arrays if array is not None]

    def dressed(tensor: Any) -> Any:
        return None if tensor is None else DeviceArray(tensor, *given)

    result = gpu.run(op, *(None if array is None else array.tensor for array in arrays))
    return tuple(map(dressed, result)) if isinstance(result, tuple) else dressed(result)
