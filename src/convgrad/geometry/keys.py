"""Raw options as the keys of caches, so that a repeated call is not parsed again."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from math import prod
from typing import Any, ParamSpec, TypeVar

import numpy as np

from convgrad.geometry.options import as_items

Parameters = ParamSpec("Parameters")
Description = TypeVar("Description")

_PLAIN = frozenset({int, str, type(None)})

# No valid option holds more numbers than this, so anything longer is not worth a walk.
_LONGEST_OPTION = 16


def freeze(values: Iterable[object]) -> tuple[Hashable, ...]:
    """Return raw options as a key that equals another only if they mean the same.

    The raw values will not do: lists cannot be hashed, and since 1 == 1.0 == True,
    a bad option would find the plan of a good one.
    """
    try:
        return tuple([value if type(value) in _PLAIN else _freeze(value) for value in values])
    except (RecursionError, ValueError, TypeError):  # The parser will say what is wrong.
        return (object(),)


def _freeze_all(values: Iterable[object]) -> tuple[Hashable, ...]:
    return tuple([value if type(value) in _PLAIN else _freeze(value) for value in values])


def _freeze(value: Any) -> Hashable:
    if type(value) is tuple or type(value) is list:
        return _freeze_all(value)
    if type(value) is bool or type(value) is np.bool_:
        return bool, bool(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, set | frozenset):
        return frozenset(_freeze_all(value))
    if prod(getattr(value, "shape", ())) > _LONGEST_OPTION:
        return object()
    if (items := as_items(value)) is not None:
        return _freeze_all(items)
    try:
        return operator.index(value)
    except TypeError:
        return object()  # It equals nothing, so the call goes on to the parser and its error.


def remembered(parse: Callable[Parameters, Description]) -> Callable[Parameters, Description]:
    """Give a parser a memory."""

    @functools.lru_cache(maxsize=1024)
    def slot(names: tuple[str, ...], values: Hashable) -> list[Description]:
        """Where a call's description is kept. The parser needs the raw options, not their key."""
        return []

    def call(*args: Parameters.args, **options: Parameters.kwargs) -> Description:
        kept = slot(tuple(options), freeze((*args, *options.values())))
        if not kept:
            kept.append(parse(*args, **options))
        return kept[0]

    return call
