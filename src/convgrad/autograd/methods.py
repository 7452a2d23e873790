"""The part of a Tensor that imitates an array: properties, operators and NumPy's protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import convgrad.autograd as ag  # Methods find their functions here, when they are called.
from convgrad.autograd.devices import moved, shared_device

if TYPE_CHECKING:
    from convgrad.autograd.tensor import Tensor


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *args: Any, **options: Any) -> Tensor:
        result: Tensor = getattr(ag, name)(self, *args, **options)
        return result

    method.__name__, method.__doc__ = name, f"Return `convgrad.autograd.{name}` of this Tensor."
    return method


def _operators(name: str) -> tuple[Callable[[Any, Any], Tensor], Callable[[Any, Any], Tensor]]:
    """Return a binary operator and its reflection."""
    return (
        lambda self, other: getattr(ag, name)(self, other),
        lambda self, other: getattr(ag, name)(other, self),
    )


def _constant(name: str) -> Callable[..., Any]:
    """Return a method of the array whose result has no gradient."""

    def method(self: Tensor, /, *args: Any, **options: Any) -> Any:
        others: list[Tensor] = []
        arrays = _arrays(args, others)
        if others and self.ndim and others[0].ndim:
            shared_device(name, [self._data, others[0]._data])
        result = getattr(self._data, name)(*arrays, **options)
        return result if result is NotImplemented else ag.as_tensor(result)

    return method


def _arrays(value: Any, tensors: list[Tensor]) -> Any:
    """Replace the Tensors in nested lists and tuples by their arrays, and collect them."""
    if isinstance(value, ag.Tensor):
        tensors.append(value)
        return value._data
    if type(value) in (list, tuple):
        return type(value)(_arrays(item, tensors) for item in value)
    return value


def _from_numpy(function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
    """Serve a NumPy function: ours of that name, or else NumPy's if no gradient is lost."""
    name = {"absolute": "abs", "conjugate": "conj"}.get(name, name)
    if name in ag.__all__ and "out" not in options:
        return getattr(ag, name)(*args, **options)
    tensors: list[Tensor] = []
    written: list[Tensor] = []
    writes = name in _WRITERS or name.endswith(".at")
    _arrays(args[:1] if writes else options.get("out"), written)
    if written:
        raise TypeError(f"numpy's {name} cannot write into a Tensor; assign to it instead")
    args, options = _arrays(args, tensors), {k: _arrays(v, tensors) for k, v in options.items()}
    tracked = ag.is_grad_enabled() and any(t.requires_grad for t in tensors) and "_like" not in name
    if tracked and (writes or options.get("out") is not None):
        raise TypeError(f"numpy's {name} into an array would lose gradients; pass tensor.data")
    result = function(*args, **options)
    parts = result if isinstance(result, list | tuple) else [result]
    if tracked and any(_kind(part) in "fc" for part in parts):
        raise TypeError(f"numpy's {name} has no gradient rule; pass tensor.data to go without")
    return result


def _kind(value: Any) -> str:
    return str((value if hasattr(value, "dtype") else np.asarray(value)).dtype.kind)


_WRITERS = frozenset({"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"})


class Methods:
    """What a Tensor has in common with an array."""

    __slots__ = ()
    _data: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        shape: tuple[int, ...] = self._data.shape
        return shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        ndim: int = self._data.ndim
        return ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        size: int = self._data.size
        return size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        dtype: np.dtype[Any] = self._data.dtype
        return dtype

    @property
    def T(self) -> Tensor:
        """The Tensor with its axes reversed."""
        return ag.transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part."""
        return ag.real(self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part."""
        return ag.imag(self)

    @property
    def device(self) -> str:
        """Where the array lives."""
        return str(self._data.device)

    def numpy(self) -> np.ndarray[Any, Any]:
        """Return the values as a NumPy array over the same memory; from a GPU, as a copy."""
        array: np.ndarray[Any, Any] = moved(self._data, "cpu")
        return array

    def item(self) -> Any:
        """Return the only element as a Python number."""
        return self._data.item()

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self._data.tolist()

    def reshape(self, *shape: Any) -> Tensor:
        """Return the values in another shape, given as one tuple or as several ints."""
        return ag.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes as NumPy does: name them all, or none to reverse them."""
        return ag.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __len__(self) -> int:
        return len(self._data)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self._data)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False and self.device != "cpu":
            raise ValueError(f"a Tensor on {self.device} cannot become an array without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _from_numpy(getattr(ufunc, method), name, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _from_numpy(function, function.__name__, args, options)

    __hash__ = object.__hash__

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __neg__, __abs__ = _method("negative"), _method("abs")

    __eq__, __ne__ = _constant("__eq__"), _constant("__ne__")
    __lt__, __le__ = _constant("__lt__"), _constant("__le__")
    __gt__, __ge__ = _constant("__gt__"), _constant("__ge__")
    __and__, __or__, __invert__ = _constant("__and__"), _constant("__or__"), _constant("__invert__")
    argmax, argmin = _constant("argmax"), _constant("argmin")
    any, all = _constant("any"), _constant("all")

    sum, mean, var, std = _method("sum"), _method("mean"), _method("var"), _method("std")
    max, min, clip = _method("max"), _method("min"), _method("clip")
    abs, exp, log, sqrt = _method("abs"), _method("exp"), _method("log"), _method("sqrt")
    astype, copy, conj = _method("astype"), _method("copy"), _method("conj")
    squeeze, swapaxes, ravel = _method("squeeze"), _method("swapaxes"), _method("ravel")
    flatten, dot, tanh = _method("flatten"), _method("dot"), _method("tanh")
