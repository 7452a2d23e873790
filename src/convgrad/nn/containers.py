"""Modules that hold other modules, named by their positions."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self

from convgrad.nn.activations import ReLU
from convgrad.nn.basic import Linear
from convgrad.nn.convolution import Conv1d, Conv2d, Conv3d
from convgrad.nn.module import Module
from convgrad.nn.normalisation import BatchNorm1d, BatchNorm2d, BatchNorm3d
from convgrad.nn.pooling import MaxPool1d, MaxPool2d, MaxPool3d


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
        free = (str(n) for n in count(len(self)) if not hasattr(self, str(n)))  # slices have gaps
        self._add(next(free), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return len(list(self.children()))

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds Module instances, not {module!r}")
        setattr(self, [name for name, _ in self.named_children()][index], module)


class Sequential(ModuleList):
    """Modules applied in turn, given one by one or as a mapping from their names.

    >>> Sequential(BatchNorm1d(1, eps=0), ReLU())([[1.0], [5.0]]).numpy()
    array([[0.],
           [1.]])

    A BatchNorm layer and a ReLU just after it run as one pass, which stores nothing between them.
    Any other ReLU just before max pooling runs after it, on fewer cells, with the same result.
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
        layer: Any = None
        while waiting:
            # Nobody else holds such a result, so nobody could tell if ReLU overwrote it.
            private, layer = type(layer) in _FRESH, waiting.pop()
            if private and type(layer) is ReLU and layer.inplace:
                layer = _PLAIN_RELU
            following = waiting[-1] if waiting else None
            if type(layer) in _BATCH_NORMS and type(following) is ReLU:
                waiting.pop()
                x = layer._normalise(x, rectify=True)
            elif type(layer) is ReLU and not layer.inplace and _commutes_with_relu(following):
                x = layer(waiting.pop()(x))
            else:
                x = layer(x)
        return x


# Exact types only: a subclass may compute something else.
_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d)
_FRESH = (Conv1d, Conv2d, Conv3d, Linear)
_PLAIN_RELU = ReLU()
_MAX_POOLS = (MaxPool1d, MaxPool2d, MaxPool3d)


def _commutes_with_relu(layer: Any) -> bool:
    # ReLU would change indices, and the -inf of a window that holds only padding.
    if type(layer) not in _MAX_POOLS or layer.return_indices:
        return False
    return isinstance(layer.padding, int) and layer.padding == 0
