"""When an array's memory was last changed through a Tensor.

Changes are noted against the array that owns the memory, so every view and every other Tensor
over it is covered, and operations that change nothing pay nothing.
"""

import itertools
import weakref
from typing import Any

# One clock orders the recorded calls and the changes, in all threads.
tick = itertools.count(1).__next__


def owner(array: Any) -> Any:
    """Return the last array along a chain of views."""
    base = array
    while (base := getattr(base, "base", None)) is not None:
        if hasattr(base, "dtype"):
            array = base
    return array


class Changes(dict[int, int]):
    """The time of the last change to each live block of memory."""

    def note(self, array: Any) -> None:
        """Note that this array's memory changes now."""
        block = owner(array)
        if id(block) not in self:
            weakref.finalize(block, self.pop, id(block), None).atexit = False
        self[id(block)] = tick()

    def since(self, array: Any, time: int) -> bool:
        """Return whether this array's memory has changed after `time`."""
        return self.get(id(owner(array)), 0) > time


# Every change: these spoil the values that earlier calls saved.
writes = Changes()
# The changes that were recorded: these also spoil the history of other Tensors over the memory.
recorded_writes = Changes()
