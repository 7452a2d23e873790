"""Geometry's parsers with a memory, since parsing takes longer than a GPU needs for many layers."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from convgrad import geometry
from convgrad.geometry import pooling

Parameters = ParamSpec("Parameters")
Description = TypeVar("Description")


def _remembered(parse: Callable[Parameters, Description]) -> Callable[Parameters, Description]:
    cached = functools.lru_cache(maxsize=1024, typed=True)(parse)

    def call(*args: Parameters.args, **options: Parameters.kwargs) -> Description:
        try:
            keys = [_key(value) for value in args]
            named = {name: _key(value) for name, value in options.items()}
        except LookupError:
            return parse(*args, **options)
        return cached(*keys, **named)

    return call


def _key(value: Any, nested: bool = False) -> Any:
    """Take only exact types. Since 1 == 1.0 == True, a bad option could pass for a good one."""
    kind = type(value)
    if kind in (int, str, torch.Size) or value is None or (kind is bool and not nested):
        return value
    if kind is tuple or kind is list:
        return tuple([_key(item, True) for item in value])
    raise LookupError


describe = _remembered(geometry.describe)
describe_transposed = _remembered(geometry.describe_transposed)
describe_pooling = _remembered(pooling.describe_pooling)
