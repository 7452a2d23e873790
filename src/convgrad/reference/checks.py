"""The reference checks a call as the public functions do."""

from typing import Any

from convgrad.geometry import Kind, as_array
from convgrad.geometry.parsing import parse, result_types


def checked(kind: Kind, *values: Any, **options: Any) -> tuple[Any, ...]:
    """Return the call's geometry, its first result's type, and its operands as arrays."""
    named = zip(kind.operands, values, strict=True)
    arrays = [None if value is None else as_array(name, value) for name, value in named]
    op = parse(kind, tuple(None if a is None else a.shape for a in arrays), **options)
    types = result_types(kind, *(None if a is None else a.dtype for a in arrays))
    return op.geometry, types[0], *arrays
