"""The base of every layer: a tree of parameters, buffers and other modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from convgrad.autograd import Parameter, Tensor
from convgrad.autograd.devices import moved, parse_device
from convgrad.autograd.tensor import beside
from convgrad.geometry import Array
from convgrad.nn.arguments import assign
from convgrad.process import completely


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A function with state. Subclasses set attributes and define `forward`.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.gain = Parameter(np.full(2, 3.0))
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> Scale()(np.ones(2)).numpy()
    array([3., 3.])
    >>> Scale().state_dict()
    {'gain': array([3., 3.])}

    Attributes that hold a Parameter or a Module are found in the order they were first set.
    """

    training: bool = True
    _buffer_names: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, tensor: Any) -> None:
        """Add an attribute that is saved with the parameters but is not trained."""
        if not name or "." in name:
            raise ValueError(f"a buffer's name must not be empty or hold a dot: {name!r}")
        if name not in self._buffer_names:
            if hasattr(self, name):
                raise ValueError(f"{type(self).__name__} already has an attribute {name!r}")
            self._buffer_names = (*self._buffer_names, name)
        setattr(self, name, tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._buffer_names and not isinstance(value, Tensor | None):
            value = beside(value, vars(self).get(name))
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name} holds a Parameter, and a {type(value).__name__} would not be trained; "
                f"assign a Parameter, or set {name}[...] under no_grad"
            )
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules held directly by this one, with their attribute names."""
        return ((name, item) for name, item in vars(self).items() if isinstance(item, Module))

    def children(self) -> Iterator[Module]:
        """The modules held directly by this one."""
        return (child for _, child in self.named_children())

    def _walk(self, path: str = "") -> Iterator[tuple[str, Module]]:
        yield path, self
        for name, child in self.named_children():
            yield from child._walk(_join(path, name))

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters and buffers. One that is shared appears under each of its names."""
        for path, module in self._walk():
            held = vars(module)
            names = [name for name, item in held.items() if isinstance(item, Parameter)]
            names += [name for name in module._buffer_names if held[name] is not None]
            yield from ((_join(path, name), held[name]) for name in names)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and all those below it, each once."""
        return _once(self._walk())

    def modules(self) -> Iterator[Module]:
        """This module and all those below it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Every parameter once, under a dotted name such as "0.weight"."""
        return _once(pair for pair in self._state() if isinstance(pair[1], Parameter))

    def parameters(self) -> Iterator[Parameter]:
        """Every parameter, once."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Every buffer once, under a dotted name."""
        return _once(pair for pair in self._state() if not isinstance(pair[1], Parameter))

    def buffers(self) -> Iterator[Tensor]:
        """Every buffer, once."""
        return (buffer for _, buffer in self.named_buffers())

    def train(self, mode: bool = True) -> Self:
        """Put this module and those below it in training mode, or take them out of it."""
        if not isinstance(mode, bool):
            raise TypeError(f"mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off and use running statistics. Gradients are still recorded."""
        return self.train(False)

    def to(self, device: str | DTypeLike | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move the parameters, their gradients and the buffers to "cpu" or "cuda", or cast them.

        A type may also be given alone, as in `to("float64")`. Only real floats are cast.
        They stay the same objects, so sharing is kept and an existing optimiser goes on working.
        """
        if any(str(given).startswith("torch.") for given in (device, dtype)):
            raise TypeError("dtype must be NumPy's or a name such as 'float32', not PyTorch's")
        if dtype is None and _is_type(device):
            device, dtype = None, device
        target = None if device is None else parse_device(device)
        cast = None if dtype is None else np.dtype(dtype)
        if cast is not None and not _is_float(cast):
            raise TypeError(f"dtype must be a real floating type such as 'float32', not {cast}")

        def converted(array: Any) -> Any:
            if cast is not None and _is_float(array.dtype) and array.dtype != cast:
                array = array.astype(cast)
            return array if target is None else moved(array, target)

        # Copy everything first, so that running out of memory leaves the module where it was.
        tensors, copies = [], []
        for name, tensor in _once(self._state()):
            if (data := converted(tensor.data)) is tensor.data:
                continue
            if not tensor.is_leaf:
                raise ValueError(f"{name} has a recorded history and cannot move; detach it")
            tensors.append(tensor)
            copies.append((data, None if tensor.grad is None else converted(tensor.grad.data)))

        def take() -> None:
            for tensor, (data, grad) in zip(tensors, copies, strict=True):
                tensor.data, tensor.grad = data, grad

        completely(take)
        return self

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module below this one, children first, and then on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        """Forget the parameters' gradients."""
        for parameter in self.parameters():
            parameter.zero_grad()

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and buffers, as NumPy arrays."""
        return {name: np.array(tensor.numpy(), order="C") for name, tensor in self._state()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values in, or raise a ValueError that lists every mismatch and change nothing.

        Values are cast to the module's types. Unless `strict`, names on one side only are allowed.
        """
        own = dict(self._state())
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        problems = [f"{name} is missing" for name in missing if strict]
        problems += [f"{name} is unexpected" for name in unexpected if strict]
        values = {}
        for name, tensor in own.items():
            if name in state_dict:
                try:
                    values[name] = _converted(state_dict[name], tensor)
                except (TypeError, ValueError, FloatingPointError) as error:
                    problems.append(f"{name}: {error}")
        if problems:
            raise ValueError(
                f"the state does not fit {type(self).__name__}: " + "; ".join(problems)
            )
        completely(lambda: [assign(own[name], value) for name, value in values.items()])
        return IncompatibleKeys(missing, unexpected)

    def extra_repr(self) -> str:
        """The settings to print. By default, the attributes that are numbers, strings or tuples."""
        return ", ".join(
            f"{name}={item!r}"
            for name, item in vars(self).items()
            if isinstance(item, int | float | str | tuple) and name != "training" and name[0] != "_"
        )

    def __repr__(self) -> str:
        inside = self.extra_repr()
        if children := [f"({name}): {child!r}" for name, child in self.named_children()]:
            inside = (
                "\n".join(["", *filter(None, [inside]), *children]).replace("\n", "\n  ") + "\n"
            )
        return f"{type(self).__name__}({inside})"


def _is_type(value: Any) -> bool:
    try:
        np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        return False
    return value is not None


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in pairs:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _converted(value: Any, tensor: Tensor) -> Array:
    """A copy of `value` that can be written to `tensor` without fail."""
    array = np.asarray(value.numpy() if isinstance(value, Tensor) else value)
    if array.shape != tensor.shape:
        raise ValueError(f"its shape is {array.shape}, but the module's is {tensor.shape}")
    if not tensor.data.flags.writeable:
        raise ValueError("the module's array is read-only")
    with np.errstate(over="raise"):
        return array.astype(tensor.dtype, casting="same_kind")
