"""Work on arrays, recorded for tensors of certain forms and then replayed on any such tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from convgrad.cache import Cache
from convgrad.cpu.runtime.heap import HEAP, Life
from convgrad.cpu.runtime.memory import SMALL_BYTES
from convgrad.cpu.runtime.tapes import Place, Replay, Tape
from convgrad.geometry import Array
from convgrad.torch.host import Tensor, evaluated, to_array, view_of

Work = Callable[..., Sequence[Array | None]]
"""Takes a host, and an array or None for each tensor. Its results begin where their memory does."""
Lives = Callable[[int], Life]
"""For each result of a pass in training, by its number."""

_TYPES = {4: torch.float32, 8: torch.float64}


def _in_cells(place: Place) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return place.shape, tuple(step // place.dtype.itemsize for step in place.strides)


def _maker(tape: Tape, place: Place, life: Life | None) -> Callable[[], Tensor]:
    if not tape.is_whole(place):
        raise RuntimeError(f"internal error: a result is only a part of its memory: {place}")
    form, dtype, size = _in_cells(place), _TYPES[place.dtype.itemsize], place.span

    def plain() -> Tensor:
        return torch.empty_strided(*form, dtype=dtype, device="cpu")

    def in_heap() -> Tensor:
        assert life
        block = HEAP.take(size, life)
        return plain() if block is None else torch.from_numpy(place.over(block))

    return in_heap if life and size > SMALL_BYTES else plain


class _Recording:
    def __init__(self, work: Work, tensors: Sequence[Tensor], lives: Lives | None) -> None:
        tape, self._trains = Tape(), bool(lives)
        self._views = [(n, view_of(t)) for n, t in enumerate(tensors) if t is not None]
        given: list[Any] = [None] * len(tensors)
        for n, _ in self._views:
            array = to_array(tensors[n])
            given[n] = tape.stand_in(array.shape, array.dtype, array.strides)
        # The inputs are followed by the new tensors, and those by the views of either.
        owners = {tape.place(given[n]).buffer: n for n, _ in self._views}
        known = {tape.place(given[n]): n for n, _ in self._views}
        places = [None if a is None else tape.place(a) for a in work(tape, *given)]
        self._makers: list[Callable[[], Tensor]] = []
        self._aliases: list[tuple[int, Any]] = []
        for number, place in enumerate(places):
            if place and place.buffer not in owners:
                owners[place.buffer] = known[place] = len(tensors) + len(self._makers)
                self._makers.append(_maker(tape, place, lives(number) if lives else None))
        for place in filter(None, places):
            if place not in known:
                known[place] = len(tensors) + len(self._makers) + len(self._aliases)
                self._aliases.append((owners[place.buffer], _in_cells(place)))
        self._results = [known[place] if place else -1 for place in places]
        self._replay = Replay(tape, list(owners))
        self.nbytes = self._replay.nbytes

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        made = [make() for make in self._makers]
        addresses = [view.locate(tensors[n]) for n, view in self._views]
        arena = HEAP.take(self._replay.arena_bytes) if self._trains else None
        self._replay.run(addresses + [tensor.data_ptr() for tensor in made], arena)
        made = [*tensors, *made]
        made += [made[n].as_strided(*form) for n, form in self._aliases]
        made.append(None)
        return [made[n] for n in self._results]


class Recordings:
    """With `lives`, large results may lie in convgrad's heap, and then cannot be resized."""

    def __init__(self, max_bytes: int, lives: Lives | None = None) -> None:
        self._lives, self._kept = lives, Cache[_Recording](64, max_bytes)

    def play(self, work: Work, tensors: Sequence[Tensor], *terms: Hashable) -> list[Tensor]:
        """`terms` stand for all that the work depends on, besides the tensors' forms."""
        tensors = [None if tensor is None else evaluated(tensor) for tensor in tensors]
        key = terms, *[t is None or (t.shape, t.stride(), t.dtype) for t in tensors]
        found = self._kept.get(key) or self._kept.add(key, _Recording(work, tensors, self._lives))
        return found(tensors)
