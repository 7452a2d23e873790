"""Named 64-bit words: how Python hands run-time arguments to a kernel."""

from __future__ import annotations

from typing import Any

from convgrad.jit.values import Pointer, Value


class Record:
    """A layout such as `Record("count steps:3 table*")`.

    In a kernel `count` is an integer, `steps` points at three words in the record, and `table`
    points at the words whose address was given.
    """

    def __init__(self, fields: str) -> None:
        self.fields: dict[str, tuple[int, int, bool]] = {}
        self.words = 0
        for field in fields.split():
            name, _, length = field.rstrip("*").partition(":")
            self.fields[name] = (self.words, int(length or 0), field.endswith("*"))
            self.words += int(length or 1)

    def pack(self, **values: Any) -> list[Any]:
        """The record's words. Fields left out are zero."""
        words: list[Any] = [0] * self.words
        for name, value in values.items():
            start, length, _ = self.fields[name]
            if length:
                words[start : start + length] = value
            else:
                words[start] = value
        if len(words) != self.words:
            raise ValueError("a field of the record has the wrong length")
        return words

    def read(self, base: Pointer) -> Fields:
        return Fields(self, base)

    def write(self, base: Pointer, **values: Value | int) -> None:
        """In a kernel, set the first word of some fields."""
        for name, value in values.items():
            base[self.fields[name][0]] = value


class Fields:
    """A record inside a kernel. Each mention of a field loads it."""

    def __init__(self, record: Record, base: Pointer) -> None:
        self._record, self._base = record, base

    def __getattr__(self, name: str) -> Any:
        start, length, is_table = self._record.fields[name]
        if length:
            return self._base + 8 * start
        return Pointer.at(self._base[start]) if is_table else self._base[start]
