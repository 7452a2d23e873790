"""Running planned ops on PyTorch's tensors, in as little Python as can be.

Between the layers of a model the interpreter has left the caches, so each call of its own counts.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import call, itemgetter
from typing import Any

import torch

from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.plan import ENDED
from convgrad.ops import dense
from convgrad.torch.host import Tensor, View, apart, threads
from convgrad.torch.plans import Step

_LARGE_CELLS, _SLACK = 1 << 16, 128
_CPU = torch.device("cpu")


def _maker(shape: Sequence[int] | None, dtype: Any, order: Sequence[int]) -> Callable[[], Tensor]:
    """For a result in the memory format that PyTorch would give it."""
    if shape is None:
        return type(None)
    like = torch.empty_permuted(tuple(shape), order if shape[1:] else [0], device="meta")
    cells, strides, options = like.numel(), like.stride(), {"dtype": dtype, "device": _CPU}
    if cells < _LARGE_CELLS:
        return partial(torch.empty_strided, shape, strides, **options)
    # glibc puts an aligned block only in a hole that is larger. With a little slack, the hole that
    # this one leaves serves PyTorch's next tensor of the same size.
    return lambda: torch.empty(cells + _SLACK, **options).as_strided_(shape, strides)


def _nowhere(tensor: None) -> int:
    return 0


class Served:
    """Steps on three tensors like these, and on results of these shapes. None is one not wanted.

    The steps see the axes of each in `order`.
    """

    def __init__(
        self, order: Sequence[int], steps: list[Step], tensors: Sequence[Tensor], shapes: Any
    ) -> None:
        self._makers = [_maker(shape, tensors[0].dtype, order) for shape in shapes]
        every = *tensors, *(outs := list(map(call, self._makers))), None
        self._views = [None if t is None else View(t, order if t.ndim > 1 else None) for t in every]
        self._locators = [view.locate if view else _nowhere for view in self._views[:3]]
        self._locators += [_nowhere if t is None else torch.Tensor.data_ptr for t in every[3:]]
        self._picks = [itemgetter(*places) for _, places in steps]
        arrays, pairs = self._arrays(every), zip(steps, self._picks, strict=True)
        makers = [partial(dense.plan, op, *pick(arrays)) for (op, _), pick in pairs]
        is_large = any(out is not None and out.numel() >= _LARGE_CELLS for out in outs)
        with threads():
            self._plans: list[Any] = list(map(apart if is_large else call, makers))
        self.nbytes = sum(plan.nbytes for plan in self._plans)
        self._ready: tuple[object, Any] = None, None

    def _arrays(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [view and view(tensor) for view, tensor in zip(self._views, tensors, strict=True)]

    def _starter(self) -> Any:
        """A single brief plan can be run on bare addresses."""
        with threads():
            return self._plans[0].starter() if len(self._plans) == 1 else None

    def run(self, *tensors: Tensor) -> Any:
        every = *tensors, *map(call, self._makers), None
        now = torch.get_num_threads(), os.getpid(), hosts.current.get()
        terms, start = self._ready
        if terms != now:
            start = self._starter()
            self._ready = now, start
        if start:
            addresses = list(map(call, self._locators, every))
            if (status := start(*self._picks[0](addresses))) not in ENDED:
                with threads():
                    self._plans[0].finish(status, self._picks[0](self._arrays(every)))
        else:
            arrays = self._arrays(every)
            with threads():
                for plan, pick in zip(self._plans, self._picks, strict=True):
                    plan.run(*pick(arrays))
        return every[3] if len(self._makers) == 1 else every[3:-1]
