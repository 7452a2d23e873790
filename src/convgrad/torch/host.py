"""What we borrow from PyTorch: its tensors' memory and its threads."""

import contextvars
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from threading import Thread
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from convgrad.geometry import Array
from convgrad.jit.openmp import find_team
from convgrad.jit.threads import borrowing

Tensor: TypeAlias = Any
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_VIEWS = 4096


def untraced(function: Function) -> Function:
    """Keep `torch.compile` out of a function and of all that it calls.

    `torch.compiler.disable` is the second choice: it imports the compiler, and slows each call.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(Function, torch.compiler.disable(function))
    function.__dict__["_torchdynamo_disable"] = True
    return function


def _libraries() -> Iterator[str]:
    """Where PyTorch's OpenMP runtime may be found."""
    # A library's handle also finds the symbols of those that it depends on, except on Windows.
    yield torch._C.__file__
    yield from map(str, Path(torch.__file__).parent.glob("lib/libiomp5md.dll"))


_team = find_team(_libraries()) if torch.backends.openmp.is_available() else None


def _leave_team() -> None:
    global _team
    _team = None  # After a fork, libgomp would wait for ever on threads that stayed behind.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)


def threads() -> AbstractContextManager[None]:
    """Run the block's kernels on PyTorch's threads, which would otherwise spin beside ours."""
    return borrowing(torch.get_num_threads(), _team)


def apart(work: Callable[[], Result]) -> Result:
    """Make a plan on a thread of its own, and so with glibc in another heap.

    Its small lasting objects would lie between large tensors, and keep their holes from joining.
    """
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    if not sys.is_finalizing():
        with suppress(RuntimeError):  # The process may start no more threads.
            (thread := Thread(target=contextvars.copy_context().run, args=[run])).start()
        if thread.ident:
            return future.result()
    return work()


@functools.cache
def numpy_type(dtype: Any) -> np.dtype[Any]:
    if dtype == torch.bfloat16:
        import ml_dtypes  # noqa: F401  # It teaches NumPy the name.
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of {dtype} are not supported; convert with .float()") from None


def _address_of(tensor: Tensor) -> Any:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


address_of = getattr(torch.Tensor, "const_data_ptr", _address_of)
"""Locate a tensor. `data_ptr` counts as a write, so it would copy a copy-on-write tensor."""


class _Memory:
    """The base of an array over a tensor's memory, which it keeps alive."""

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, owner: Tensor, interface: dict[str, Any]) -> None:
        self._owner = owner
        self.__array_interface__ = interface


class View:
    """Shows tensors of one shape, strides and type as arrays, with their axes in `order`.

    `Tensor.numpy` will not do: it has no bfloat16, and it forbids ever resizing the storage.
    Write only to views of new tensors, since others may share their memory with a lazy copy.
    """

    def __init__(self, like: Tensor, order: Sequence[int] | None = None) -> None:
        order = range(like.ndim) if order is None else order
        shape, strides = like.shape, like.stride()
        self._dtype = numpy_type(like.dtype)
        self.shape = tuple([shape[axis] for axis in order])
        self._interface = {
            "shape": self.shape,
            "strides": tuple([strides[axis] * self._dtype.itemsize for axis in order]),
            "typestr": self._dtype.str,
            "version": 3,
        }
        last = sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)])
        self._cells = 0 if 0 in shape else last + 1

    def __call__(self, tensor: Tensor) -> Array:
        if not self._cells:
            return np.empty(self.shape, self._dtype)
        interface = {**self._interface, "data": (self.locate(tensor), False)}
        array = np.asarray(_Memory(tensor, interface))
        return array.view(self._dtype) if array.dtype.kind == "V" else array

    def locate(self, tensor: Tensor) -> Any:
        """The tensor's address, if all its cells are there."""
        needed = (tensor.storage_offset() + self._cells) * self._dtype.itemsize
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise ValueError(
                f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage "
                f"has been resized to {held}"
            )
        return address_of(tensor)


_views: dict[Hashable, View] = {}


def view_of(tensor: Tensor) -> View:
    if not (view := _views.get(form := (tensor.shape, tensor.stride(), tensor.dtype))):
        if len(_views) > _MOST_VIEWS:
            _views.clear()
        view = _views[form] = View(tensor)
    return view


def evaluated(tensor: Tensor) -> Tensor:
    """A CPU tensor whose memory holds its values. It is a copy only if that has to be."""
    # The function that `vjp` returns holds tensors wrapped by transforms that have ended.
    while (inner := torch._C._functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return tensor


def to_array(tensor: Tensor) -> Array:
    tensor = evaluated(tensor)
    return view_of(tensor)(tensor)


def to_tensor(array: Array) -> Tensor:
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)
