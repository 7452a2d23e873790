"""When an array's memory was last changed, through a Tensor or as the `out` of a call.

Changes are noted against the memory, so every view and every other Tensor over it is covered,
and operations that change nothing pay nothing.
"""

import functools
import itertools
import weakref
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from convgrad.geometry.operands import OUT_WATCHERS

# One clock orders the recorded calls and the changes, in all threads.
tick = itertools.count(1).__next__

_MOST_SPANS = 1024


def owner(array: Any) -> Any:
    """Return the last array along a chain of views that can be watched by a weak reference."""
    base = array
    while (base := getattr(base, "base", None)) is not None:
        if hasattr(base, "dtype") and type(base).__weakrefoffset__:
            array = base
    return array


class Changes(dict[int, tuple[int, object]]):
    """The time of the last change to each live block of memory, by the array that owns it."""

    def __init__(self) -> None:
        self.count = 0  # It differs after any change.
        self._spans: dict[tuple[int, int], tuple[int, weakref.ref[Any]]] = {}
        self._last_span = 0

    def note(self, array: Any, time: int | None = None) -> None:
        """Note that all of the block behind this array changes, by default now."""
        block = owner(array)
        # No Python code may run in the callback: a Ctrl-C that landed there would be dropped.
        watch = weakref.ref(block, functools.partial(self.pop, id(block)))
        self[id(block)] = max(time or tick(), self.get(id(block), (0,))[0]), watch
        self.count += 1

    def note_span(self, array: np.ndarray[Any, Any]) -> None:
        """Note a change to just these addresses, so that one buffer can hold many results.

        An address that is used again does no harm: what is saved there is saved later.
        """
        self._last_span = time = tick()
        self._spans[byte_bounds(array)] = time, weakref.ref(owner(array))
        self.count += 1
        if len(self._spans) > _MOST_SPANS:
            for span, (when, watch) in list(self._spans.copy().items())[: _MOST_SPANS // 2]:
                if (block := watch()) is not None:
                    self.note(block, when)
                self._spans.pop(span, None)

    def since(self, array: Any, time: int) -> bool:
        """Return whether this array's memory has changed after `time`."""
        if self._last_span > time and isinstance(array, np.ndarray) and array.size:
            low, high = byte_bounds(array)
            for (start, stop), (when, _) in self._spans.copy().items():
                if when > time and start < high and low < stop:
                    return True
        return self.get(id(owner(array)), (0,))[0] > time


# Every change: these spoil the values that earlier calls saved.
writes = Changes()
# The changes that were recorded: these also spoil the history of other Tensors over the memory.
recorded_writes = Changes()

OUT_WATCHERS.append(writes.note_span)
