"""The back end for xarray: the call runs on the data, lazy or not, and the labels are put back."""

import sys
from collections.abc import Sequence
from typing import Any

from convgrad.geometry import Array, Kind, as_array
from convgrad.geometry.points import Links
from convgrad.ops import dispatch

_DATA = "input", "output"


def is_labelled(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def bare(value: Any) -> Any:
    return value.data if is_labelled(value) else value


def adopt_bare(name: str, value: Any, operands: Sequence[Any]) -> Any:
    """Return one of a call's operands as the kind of array that the call runs on."""
    operands = [bare(each) for each in operands]
    return dispatch.find(operands).adopt(name, bare(value), operands)


def as_numpy(name: str, value: Any) -> Array:
    return as_array(name, value.to_numpy())


def labelled(result: Any, like: Any, same_rows: bool = True) -> Any:
    """Give a result the names of `like`, and the coordinates along axes that kept their length."""
    if not is_labelled(like) or result is None:
        return result
    changed = {d for d, n in zip(like.dims, result.shape, strict=True) if n != like.sizes[d]}
    changed |= set() if same_rows else {like.dims[0]}
    kept = like.drop_vars([name for name, c in like.coords.items() if changed & set(c.dims)])
    # Not its encoding, whose packing into small integers may not suit the new values.
    return type(like)(result, kept.coords, like.dims, like.name, like.attrs)


def serve(
    back_end: Any, kind: Kind, operands: Sequence[Any], shared: Any, out: Any, own: dict[str, Any]
) -> Any:
    result = dispatch.call(kind, [bare(each) for each in operands], shared, **own)
    given = {r: each for r, each in zip(kind.roles, operands, strict=True) if is_labelled(each)}

    # Outside a submanifold the outputs are other points than the inputs, even if as many.
    same_rows = "links" not in own or Links(*own["links"]).submanifold

    def label(each: Any, role: str) -> Any:
        """After the operand with that role, or else the one with the same axes."""
        if role in given or role not in _DATA:
            return labelled(each, given.get(role))
        return labelled(each, next(map(given.get, given.keys() & _DATA), None), same_rows)

    if not isinstance(result, tuple):
        return label(result, kind.results[0])
    roles = kind.results * len(result)  # the winners' indices are like the output
    return tuple([label(each, role) for each, role in zip(result, roles, strict=False)])
