"""Tensor and Parameter: arrays that remember how they were computed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from convgrad.autograd.devices import moved, parse_device
from convgrad.autograd.memory import recorded_writes, tick, writes
from convgrad.autograd.mode import recording
from convgrad.autograd.residence import Remote, shared_device
from convgrad.geometry import Array

Hook = Callable[["Tensor"], Any]
Operator = Callable[[Any, Any], "Tensor"]

FUNCTIONS: dict[str, Callable[..., Tensor]] = {}
"""What methods and NumPy's functions call. These build on Tensor, so the package enters them."""


def as_array(value: Any) -> Any:
    """Return a Tensor's array, or a value as a numeric array."""
    if isinstance(value, Tensor):
        return value._data
    if isinstance(value, Remote):
        return value
    if isinstance(value, list | tuple) and is_tracked(value):
        raise TypeError("a list of Tensors would lose their gradients; join them with stack")
    try:
        array = np.asarray(value)
    except RuntimeError:
        if not getattr(value, "requires_grad", False):
            raise
        raise TypeError(
            "convgrad's Tensors cannot be mixed with a PyTorch tensor that requires gradients, "
            "which would get none; use one kind throughout, or pass its .detach()"
        ) from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise TypeError(f"a Tensor holds numbers, but this {type(value).__name__} is {array.dtype}")
    return array


def is_tracked(value: Any) -> bool:
    """Return whether using a value, or one in nested lists and tuples, would be recorded."""
    if isinstance(value, list | tuple):
        return any(map(is_tracked, value))
    return isinstance(value, Tensor) and value._requires_grad and recording.get()


def as_tensor(value: Any) -> Tensor:
    """Return a Tensor unchanged, and anything else as a constant Tensor."""
    return value if isinstance(value, Tensor) else wrap(as_array(value))


def beside(value: Any, other: Any) -> Tensor:
    """Return a Tensor unchanged, and anything else as a constant on the device of `other`."""
    if isinstance(value, Tensor) or not isinstance(other, Tensor):
        return as_tensor(value)
    return wrap(moved(as_array(value), other.device))


def wrap(array: Any, call: Any = None) -> Tensor:
    """Make a Tensor of an array without checks."""
    tensor = Tensor.__new__(Tensor)
    tensor._start(array, call)
    return tensor


def unwrapped(value: Any, tensors: list[Tensor]) -> Any:
    """Replace the Tensors in nested lists and tuples by their arrays, and collect them."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value._data
    if type(value) in (list, tuple):
        return type(value)(unwrapped(item, tensors) for item in value)
    return value


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *args: Any, **options: Any) -> Tensor:
        return FUNCTIONS[name](self, *args, **options)

    method.__name__, method.__doc__ = name, f"Return `convgrad.autograd.{name}` of this Tensor."
    return method


def _operators(name: str, in_place: Any) -> tuple[Operator, Operator, Callable[..., Any]]:
    """Return a binary operator, its reflection and its form in place."""
    return (
        lambda self, other: FUNCTIONS[name](self, other),
        lambda self, other: FUNCTIONS[name](other, self),
        lambda self, other: FUNCTIONS["update"](self, other, name, in_place),
    )


def _constant(name: str) -> Callable[..., Any]:
    """Return a method of the array whose result has no gradient."""

    def method(self: Tensor, /, *args: Any, **options: Any) -> Any:
        others: list[Tensor] = []
        arrays = unwrapped(args, others)
        if others and self.ndim and others[0].ndim:
            shared_device(name, [self._data, others[0]._data])
        result = getattr(self._data, name)(*arrays, **options)
        return result if result is NotImplemented else as_tensor(result)

    return method


class Tensor:
    """An array that records the operations on it, so that they can be differentiated.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])

    A Tensor shares the memory of the array it is given, unless `device` is another one.
    Integers become float64 if `requires_grad` is set.
    """

    __slots__ = (
        *("__weakref__", "_call", "_data", "_grad", "_hooks"),
        *("_requires_grad", "_time", "_unrounded", "_view_of"),
    )

    def __init__(self, data: Any, requires_grad: bool = False, device: str = "cpu") -> None:
        array = moved(as_array(data), parse_device(device))
        if requires_grad and array.dtype.kind in "biu":
            array = array.astype(np.float64)
        self._start(array, None)
        self._requires_grad = bool(requires_grad)

    def _start(self, array: Any, call: Any) -> None:
        self._data: Array = array  # On a GPU, a `DeviceArray` that behaves as one.
        self._call = call  # The `Call` that made this Tensor, or None.
        self._requires_grad = call is not None
        self._grad: Tensor | None = None
        self._unrounded: Any = None  # If this is a 16-bit `.grad`, the sum that it stands for.
        self._hooks: list[Hook] | None = None
        self._view_of: tuple[Tensor, Any] | None = None
        self._time = tick()

    @property
    def data(self) -> Any:
        """The array. Assigning to it, as `t.data -= step` does, counts as a change in place."""
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        array = as_array(value)
        if self._requires_grad and array.dtype.kind in "biu":
            raise TypeError(f"a Tensor that requires gradients cannot hold {array.dtype}")
        if (array.shape, array.dtype, array.device) != (self.shape, self.dtype, self.device):
            if self._call is not None:
                raise ValueError("only a leaf's data can change its shape, type or device")
            self._grad = None
        self._data, self._view_of = array, None
        writes.note(array)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to or through this Tensor."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self._call is not None and not value:
            raise RuntimeError("only a leaf's requires_grad can be cleared; use detach()")
        if value and self.dtype.kind in "biu":
            raise TypeError(f"a Tensor of {self.dtype} cannot have gradients; use astype(float)")
        self._requires_grad = bool(value)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has sent to this leaf, or None."""
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        given = None if value is None else FUNCTIONS["astype"](value, self.dtype).to(self.device)
        if given is not None and given.shape != self.shape:
            raise ValueError(f"the gradient has shape {given.shape}, the Tensor {self.shape}")
        self._grad = given

    @property
    def is_leaf(self) -> bool:
        """Whether this Tensor has no recorded history."""
        return self._call is None

    def backward(
        self, grad: Any = None, *, create_graph: bool = False, retain_graph: bool | None = None
    ) -> None:
        """Add this Tensor's gradient to `.grad` of each leaf. The arguments are as in `grad`."""
        FUNCTIONS["backward"](self, grad, create_graph, retain_graph)

    def zero_grad(self) -> None:
        """Set `.grad` to None."""
        self._grad = None

    def detach(self) -> Tensor:
        """Return a constant Tensor over the same memory."""
        return wrap(self._data)

    def to(self, device: str) -> Tensor:
        """Return this Tensor on "cpu", "cuda" or "cuda:1" and so on. Gradients flow back."""
        if (target := parse_device(device)) == self.device:
            return self
        return FUNCTIONS["transfer"](self, source=self.device, target=target)

    def register_hook(self, hook: Hook) -> Callable[[], None]:
        """Call `hook(gradient)` in each backward pass, and return a function that removes it.

        The hook may return a replacement, but must not change the gradient in place.
        """
        if not self._requires_grad:
            raise RuntimeError("a hook needs a Tensor that requires gradients")
        if self._call is None:
            hooks = self._hooks = self._hooks or []
        else:
            hooks = self._call._hooks = self._call._hooks or []
        hooks.append(hook)
        return lambda: hooks.remove(hook) if hook in hooks else None

    def __repr__(self) -> str:
        start = f"{type(self).__name__}("
        text = np.array2string(self.numpy(), separator=", ", prefix=start)
        if self.dtype.name not in ("float64", "int64", "bool", "complex128"):
            text += f", dtype={self.dtype}"
        if self.device != "cpu":
            text += f", device={self.device!r}"
        return start + text + (", requires_grad=True)" if self._requires_grad else ")")

    def __getstate__(self) -> Any:
        # Copies and pickles are leaves: a history cannot be moved.
        return self._data, self._requires_grad, self._grad, getattr(self, "__dict__", {})

    def __setstate__(self, state: Any) -> None:
        self._start(state[0], None)
        self._requires_grad, self._grad = state[1:3]
        getattr(self, "__dict__", {}).update(state[3])

    def __getitem__(self, index: Any) -> Tensor:
        return FUNCTIONS["subscript"](self, index)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        FUNCTIONS["assign"](self, index, value)

    def copy_(self, source: Any) -> Self:
        """Overwrite the values with those of `source`, broadcast and cast."""
        self[...] = source.to(self.device) if isinstance(source, Tensor) else source
        return self

    def _check_history(self, user: str) -> None:
        is_variable = self._requires_grad and self._call is None
        if not is_variable and recorded_writes.since(self._data, self._time):
            raise RuntimeError(
                f"{user} got a Tensor whose memory was changed in place through another view, "
                "so its history is out of date; take the view again, or change a copy"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._data.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._data.dtype

    @property
    def T(self) -> Tensor:
        """The Tensor with its axes reversed."""
        return FUNCTIONS["transpose"](self)

    @property
    def real(self) -> Tensor:
        """The real part."""
        return FUNCTIONS["real"](self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part."""
        return FUNCTIONS["imag"](self)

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
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """Permute the axes as NumPy does: name them all, or none to reverse them."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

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
        return FUNCTIONS["from_numpy"](getattr(ufunc, method), name, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return FUNCTIONS["from_numpy"](function, function.__name__, args, options)

    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _operators("add", operator.iadd)
    __sub__, __rsub__, __isub__ = _operators("subtract", operator.isub)
    __mul__, __rmul__, __imul__ = _operators("multiply", operator.imul)
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide", operator.itruediv)
    __pow__, __rpow__, __ipow__ = _operators("power", operator.ipow)
    __matmul__, __rmatmul__ = _operators("matmul", None)[:2]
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


class Parameter(Tensor):
    """A Tensor that requires gradients by default, and that a layer counts as its own.

    >>> Parameter([1.0, 2.0])
    Parameter([1., 2.], requires_grad=True)
    """

    def __init__(self, data: Any, requires_grad: bool = True, device: str = "cpu") -> None:
        super().__init__(data, requires_grad, device)
