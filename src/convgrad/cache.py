"""Keeping what has been worked out, in ways that a fork cannot leave locked."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Entry = TypeVar("Entry", bound=_Sized)
Value = TypeVar("Value")


class Remembered(Generic[Value]):
    """A property that is worked out on first use. Two threads may both work it out.

    In Python 3.11 `functools.cached_property` holds one lock for all instances meanwhile.
    """

    def __init__(self, method: Callable[[Any], Value]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Value:
        value = vars(instance)[self._method.__name__] = self._method(instance)
        return value


class Cache(Generic[Entry]):
    """Keeps the newest entries, up to a count and a total size. Safe from many threads."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: dict[Hashable, Entry] = {}
        self._nbytes: int | None = 0  # None during a change, which a fork or Ctrl-C may cut short
        self._locks: dict[int, threading.Lock] = {}  # by process, so no fork inherits one held
        # Reading a dict is atomic, so a hit takes no lock and records nothing.
        self.get = self._entries.get

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Hashable, entry: Entry) -> Entry:
        """Store `entry`, dropping the oldest to make room, and return it."""
        # A signal handler would wait for ever on the lock of the call that it interrupted.
        if entry.nbytes > self._max_bytes or (lock := self._lock()).locked():
            return entry
        with lock:
            entries, nbytes, self._nbytes = self._entries, self._nbytes, None
            if nbytes is None:
                nbytes = sum(each.nbytes for each in entries.values())
            old, entries[key] = entries.get(key), entry
            nbytes += entry.nbytes - (old.nbytes if old else 0)
            while len(entries) > self._max_entries or nbytes > self._max_bytes:
                nbytes -= entries.pop(next(iter(entries))).nbytes
            self._nbytes = nbytes
        return entry

    def clear(self) -> None:
        """Drop every entry."""
        with self._lock():
            self._nbytes = None
            self._entries.clear()

    def _lock(self) -> "threading.Lock":
        return self._locks.setdefault(os.getpid(), threading.Lock())
