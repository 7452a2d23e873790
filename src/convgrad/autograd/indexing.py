"""Reading and writing by NumPy's indices."""

from types import EllipsisType
from typing import Any

import numpy as np

from convgrad.autograd.elementwise import where
from convgrad.autograd.precision import wide
from convgrad.autograd.rules import Call, operation
from convgrad.autograd.tensor import Tensor

_BASIC = int, np.integer, slice, EllipsisType, type(None)


def frozen(index: Any) -> tuple[Any, ...]:
    """Return an index as a tuple, copying its arrays so that later changes cannot reach it."""
    return tuple(map(_frozen_part, index if isinstance(index, tuple) else (index,)))


def _frozen_part(part: Any) -> Any:
    if isinstance(part, _BASIC):
        return part
    if isinstance(part, Tensor):
        return part.numpy().copy()
    return np.array(part, int if isinstance(part, list) and not part else None)


def is_basic(index: tuple[Any, ...]) -> bool:
    """Return whether an index selects a view."""
    return all(isinstance(part, _BASIC) and not isinstance(part, bool) for part in index)


def subscript(x: Tensor, index: Any) -> Tensor:
    """Serve `x[index]`. A view remembers its base, so that a change in place can reach it."""
    index = frozen(index)
    result: Tensor = getitem(x, index=index)
    if is_basic(index):
        result._view_of = x, index
    return result


@operation
def getitem(x: Any, *, index: tuple[Any, ...]) -> Any:
    """Return `x[index]`; a single cell is a view too."""
    return x[index if any(part is ... for part in index) else (*index, ...)]


@getitem.rule(saves="", fresh=True)
def _getitem_rule(grad: Tensor, call: Call) -> Any:
    return _spread(grad, index=call.options["index"], shape=call.shapes[0])


@operation
def _spread(values: Any, *, index: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    if is_basic(index):
        result = np.zeros(shape, values.dtype, like=values)
        result[index] = values
        return result
    terms = wide(values)
    result = np.zeros(shape, terms.dtype, like=values)
    np.add.at(result, index, terms)  # An array may name a cell twice.
    return result if terms is values else result.astype(values.dtype)


@_spread.rule(saves="", fresh=True)
def _spread_rule(grad: Tensor, call: Call) -> Any:
    return getitem(grad, index=call.options["index"])


@operation
def setitem(x: Any, values: Any, *, index: tuple[Any, ...]) -> Any:
    """Return a copy of `x` with `values` at `index`."""
    result = x.copy()
    result[index] = values
    return result


@setitem.rule(saves="", broadcasts=True, fresh=True)
def _setitem_rule(grad: Tensor, call: Call) -> tuple[Any, Any]:
    index, written = call.options["index"], None
    if call.needs[1]:
        written = getitem(grad, index=index)
        if not is_basic(index):
            # Of several values sent to one cell, only the last stays.
            order = np.arange(written.size).reshape(written.shape)
            last = np.empty(grad.shape, order.dtype)
            last[index] = order
            written = where(last[index] == order, written, 0)
        # Assignment drops leading axes of length 1.
        written = written[(None,) * (len(call.shapes[1]) - written.ndim)]
    return setitem(grad, 0, index=index) if call.needs[0] else None, written
