"""Changing a Tensor in place, with the history of its views kept right."""

from collections.abc import Callable
from typing import Any

from convgrad.autograd.indexing import frozen, setitem
from convgrad.autograd.memory import owner, recorded_writes, tick, writes
from convgrad.autograd.residence import shared_device
from convgrad.autograd.tensor import FUNCTIONS, Tensor, is_tracked

_VIEWS = frozenset({"getitem", "reshape", "transpose", "real", "imag"})


def assign(x: Tensor, index: Any, value: Any) -> Tensor:
    """Serve `x[index] = value`."""
    index = frozen(index)
    if _must_record(x, value):
        _take_over(x, setitem(x, value, index=index))
    else:
        writes.note(x._data)  # First, in case the write is cut short.
        x._data[index] = value._data if isinstance(value, Tensor) else value
    return x


def update(x: Tensor, other: Any, name: str, in_place: Callable[..., Any]) -> Tensor:
    """Serve `x += other` and its like, by our function `name` or by the array's own operator."""
    if _must_record(x, other):
        before = x.copy()  # The rule may need the values that are about to go.
        return x.copy_(FUNCTIONS[name](before, before if other is x else other))
    if isinstance(other, Tensor) and other.ndim and other._data.device != x._data.device:
        shared_device(in_place.__name__, [x._data, other._data])
    writes.note(x._data)
    in_place(x._data, other._data if isinstance(other, Tensor) else other)
    return x


def _must_record(x: Tensor, other: Any) -> bool:
    """Return whether a change by `other` must be recorded, and refuse it if it cannot be."""
    if not is_tracked((x, other)):
        return False
    if _shows_a_variable(x):
        raise RuntimeError(
            "a leaf that requires gradients, or a view of one, "
            "can only be changed in place under no_grad()"
        )
    view = x
    while not view._requires_grad and view._view_of is not None:
        view = view._view_of[0]
    if view._requires_grad and not x._requires_grad:
        raise RuntimeError(
            "this view has no history but its base has, as when it is taken under no_grad(); "
            "take the view again before changing it in place"
        )
    if x.dtype.kind in "biu":
        raise TypeError(f"a Tensor of {x.dtype} cannot hold values that need gradients")
    return True


def _shows_a_variable(x: Tensor) -> bool:
    """Return whether `x` is a leaf that requires gradients, or a recorded view of one."""
    node: Any = x._call or x
    while not isinstance(node, Tensor):
        if node._operation._name not in _VIEWS:
            return False
        node = node._parents[0]
    return node._requires_grad and owner(node._data) is owner(x._data)


def _take_over(x: Tensor, new: Tensor) -> None:
    """Give `x` the values and history of `new`, and pass them up to what it is a slice of."""
    if x._view_of is not None:
        base, index = x._view_of
        if owner(base._data) is owner(x._data):  # Its data may have been replaced.
            base[index] = new
    writes.note(x._data)
    recorded_writes.note(x._data)
    x._data[...] = new._data
    tensor: Tensor | None = x
    while tensor is not None:
        tensor._time = tick()
        tensor = tensor._view_of[0] if tensor._view_of else None
    x._call, x._requires_grad = new._call, True
