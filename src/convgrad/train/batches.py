"""Shuffled mini-batches whose place can be saved."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convgrad.process import completely
from convgrad.train import generators

# Set by a loop that resumes after an epoch's last batch. It tells `fit`, through whatever wraps
# the Batches, that an epoch without batches is no mistake.
resumed_at_end: ContextVar[bool] = ContextVar("resumed_at_end", default=False)


class Batches:
    """Mini-batches along the first axis of some arrays. Each loop over it is one epoch.

    >>> for x, y in Batches([1, 2, 3], [10, 20, 30], batch_size=2, shuffle=False):
    ...     print(x, y)
    [1 2] [10 20]
    [3] [30]

    A batch is a tuple with one new NumPy array for each array given. With `shuffle`, every epoch
    draws a new order from `rng`, a Generator or a seed. `drop_last` omits a final, short batch.
    """

    def __init__(
        self,
        *arrays: ArrayLike,
        batch_size: int = 32,
        shuffle: bool = True,
        drop_last: bool = False,
        rng: np.random.Generator | int | None = None,
    ) -> None:
        self._arrays = [np.asarray(array) for array in arrays]
        shapes = [array.shape for array in self._arrays]
        if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
            raise ValueError(
                f"Batches needs arrays whose first axes are equally long, but got shapes {shapes}"
                + (" (batch_size is passed by keyword)" if () in shapes else "")
            )
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, but is {batch_size!r}")
        self._examples: int = shapes[0][0]
        self._batch_size = int(batch_size)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._rng = np.random.default_rng(rng)
        # None between epochs. It is empty from an epoch's last batch until its loop ends.
        self._remaining: NDArray[np.int64] | None = None
        self._resuming = False

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        whole, rest = divmod(self._examples, self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[tuple[NDArray[Any], ...]]:
        order = self._remaining if self._resuming else None
        if order is None:
            order = self._new_order()
        elif not len(order):
            resumed_at_end.set(True)
        self._resuming = False
        while len(order):
            chosen, order = order[: self._batch_size], order[self._batch_size :]
            self._remaining = order
            try:
                yield tuple(array[chosen] for array in self._arrays)
            except GeneratorExit:
                # `islice` and `zip` drop a loop after its last batch, and never ask for more.
                # No call may stand here: Python would drop a Ctrl-C that landed in it.
                if self._remaining is order and not order.size:
                    self._remaining = None
                raise
        self._remaining = None

    def state_dict(self) -> dict[str, Any]:
        """The settings, the generator and the examples that the current epoch has yet to give."""
        return {
            **self._settings(),
            "generator": generators.state_of(self._rng),
            "inside_epoch": self._remaining is not None,
            "remaining": np.array([] if self._remaining is None else self._remaining, np.int64),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved place. If that is inside an epoch, the next loop finishes it.

        If it was saved inside a loop, after the last batch, that next loop is empty.
        """
        for name, value in self._settings().items():
            if state[name] != value:
                raise ValueError(
                    f"the saved batches have {name}={state[name]}, but these have {name}={value}"
                )
        remaining = np.array(state["remaining"], np.int64).ravel()
        if np.any((remaining < 0) | (remaining >= self._examples)):
            raise ValueError(f"the saved order goes outside the {self._examples} examples")
        inside = state.get("inside_epoch", False)
        if not isinstance(inside, bool | np.bool_):
            raise ValueError(f"the saved inside_epoch must be true or false, but is {inside!r}")
        generator = generators.checked(self._rng, state["generator"], "the batches")

        def take() -> None:
            self._rng.bit_generator.state = generator
            self._remaining = remaining if inside or len(remaining) else None
            self._resuming = True

        completely(take)

    def _bookmark(self) -> Callable[[], None]:
        """Return a function that comes back to this place, without copying the order."""
        place = self._remaining, self._resuming, self._rng.bit_generator.state

        def back() -> None:
            self._remaining, self._resuming, self._rng.bit_generator.state = place

        return back

    def _new_order(self) -> NDArray[np.int64]:
        order = np.arange(self._examples, dtype=np.int64)
        if self._shuffle:
            self._rng.shuffle(order)
        return order[: len(self) * self._batch_size]

    def _settings(self) -> dict[str, int]:
        return {
            "examples": self._examples,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
        }
