"""Which element types are accepted, the type of a result, and norms within its range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def row_norms(rows: NDArray[Any]) -> NDArray[Any]:
    """Return the L2 norm of each row of a real matrix, even if float64 cannot hold its square."""
    with np.errstate(all="ignore"):
        norms: NDArray[Any] = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        if rows.itemsize == 8:
            for at in np.flatnonzero((norms < 1e-140) | (norms == np.inf)):
                # With the largest magnitude at 1, the squares stay in range.
                if 0 < (peak := np.abs(rows[at]).max(initial=0)) < np.inf:
                    norms[at] = peak * np.sqrt(np.square(rows[at] / peak).sum())
    return norms
