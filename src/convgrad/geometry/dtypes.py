"""Which element types are accepted, and the type of a result."""

from typing import Any

import numpy as np

_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Recognise bfloat16 by name, so that the package that defines it stays optional."""
    return dtype.name == "bfloat16"


def check_dtype(name: str, dtype: np.dtype[Any]) -> None:
    """Refuse an element type that no kernel can read."""
    if dtype.kind in "biu" or dtype.name in _INEXACT:
        return
    hints = {
        "U": "; convert text to numbers first",
        "S": "; convert text to numbers first",
        "O": "; convert it with .astype(float)",
        "f": "; convert it with .astype('float64')",
        "c": "; convert it with .astype('complex128')",
    }
    raise TypeError(
        f"{name} has dtype {dtype}, but it must hold booleans, integers or one of "
        f"{', '.join(_INEXACT)}{hints.get(dtype.kind, '')}"
    )


def result_type(**operands: np.dtype[Any]) -> np.dtype[Any]:
    """Return NumPy's promotion of the operands, or float64 where that is not inexact.

    The keywords name the operands in errors. The result has native byte order.

    >>> result_type(x=np.dtype("uint8"), weight=np.dtype(">f4"))
    dtype('float32')
    """
    for name, dtype in operands.items():
        check_dtype(name, dtype)
    dtypes = [dtype if dtype.isnative else dtype.newbyteorder("=") for dtype in operands.values()]
    try:
        result = np.result_type(*dtypes)
    except TypeError:
        # NumPy has no rule for bfloat16 with some types; float32 holds every bfloat16.
        result = np.result_type(*(np.float32 if is_bfloat16(d) else d for d in dtypes))
    return np.dtype(np.float64) if result.kind in "biu" else result
