"""Modules that hold other modules, named by their positions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from convgrad.nn.activations import ReLU
from convgrad.nn.module import Module
from convgrad.nn.normalisation import BatchNorm1d, BatchNorm2d, BatchNorm3d


class ModuleList(Module):
    """A list whose modules are found by `parameters` and `state_dict`; a plain list's are not.

    >>> len(ModuleList([ReLU()]).append(ReLU()))
    2
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)

    def _add(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds Module instances, not {module!r}")
        if not name or "." in name or hasattr(self, name):
            raise ValueError(f"{name!r} cannot name a module: it is empty, dotted or in use")
        setattr(self, name, module)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        self._add(str(len(self)), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return len(list(self.children()))

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]


class Sequential(ModuleList):
    """Modules applied in turn, given one by one or as a mapping from their names.

    >>> Sequential(BatchNorm1d(1, eps=0), ReLU())([[1.0], [5.0]]).numpy()
    array([[0.],
           [1.]])

    A BatchNorm layer and a ReLU just after it run as one pass, which stores nothing between them.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for item in modules:
            if isinstance(item, Mapping):
                for name, module in item.items():
                    self._add(name, module)
            else:
                self.append(item)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self.named_children())[index]))
        return super().__getitem__(index)

    def forward(self, x: Any) -> Any:
        waiting: list[Any] = list(self)[::-1]
        while waiting:
            layer = waiting.pop()
            # Exact types only: a subclass may compute something else.
            if type(layer) in _BATCH_NORMS and waiting and type(waiting[-1]) is ReLU:
                waiting.pop()
                x = layer._normalise(x, rectify=True)
            else:
                x = layer(x)
        return x


_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d)
