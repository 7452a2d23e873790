"""A cache that is bounded in entries and in bytes."""

import os
import threading
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Entry = TypeVar("Entry", bound=_Sized)


class Cache(Generic[Entry]):
    """Keeps the newest entries, up to a count and a total size. Safe from many threads."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: dict[Hashable, Entry] = {}
        self._nbytes = 0
        self._lock = threading.Lock()
        # Reading a dict is atomic, so a hit takes no lock and records nothing.
        self.get = self._entries.get
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._recover)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Hashable, entry: Entry) -> Entry:
        """Store `entry`, dropping the oldest to make room, and return it."""
        # A signal handler would wait for ever on the lock of the call that it interrupted.
        if entry.nbytes > self._max_bytes or self._lock.locked():
            return entry
        with self._lock:
            old = self._entries.get(key)
            self._entries[key] = entry
            self._nbytes += entry.nbytes - (old.nbytes if old else 0)
            while len(self._entries) > self._max_entries or self._nbytes > self._max_bytes:
                self._nbytes -= self._entries.pop(next(iter(self._entries))).nbytes
        return entry

    def clear(self) -> None:
        """Drop every entry."""
        with self._lock:
            self._entries.clear()
            self._nbytes = 0

    def _recover(self) -> None:
        # A thread that was inside `add` at the fork does not exist in the child.
        self._lock = threading.Lock()
        self._nbytes = sum(entry.nbytes for entry in self._entries.values())
