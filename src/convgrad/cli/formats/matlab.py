"""One variable of a MATLAB file."""

import io
import math

import numpy as np

from convgrad.cli.formats.contents import Choices, Contents

_TYPES = {"double": "float64", "single": "float32", "logical": "bool", "sparse": "float64"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read(data: bytes, choices: Choices) -> Contents:
    from scipy.io import loadmat, whosmat
    from scipy.sparse import issparse

    if data.startswith(b"MATLAB 7.3"):
        raise ValueError("version 7.3 files are not read; in MATLAB, save it again with -v7")
    try:
        listed = whosmat(io.BytesIO(data))
        loaded = loadmat(io.BytesIO(data), spmatrix=False)
    except Exception as error:  # Damage raises anything from IndexError to zlib's error.
        raise ValueError(f"the MATLAB file is cut off or damaged ({error})") from None
    types = {name: _TYPES[kind] for name, _, kind in listed if kind in _TYPES}
    # A lone number, such as a sampling rate, is not what anyone filters.
    names = [name for name, shape, _ in listed if name in types and math.prod(shape) > 1]
    name = choices.variable or (names[0] if len(names) == 1 else "")
    if name not in types:
        held = ", ".join(f"{name} ({kind} {shape})" for name, shape, kind in listed) or "nothing"
        flag = "--kernel-variable" if choices.is_kernel else "--variable"
        raise ValueError(f"it holds {held}; name a numeric array with {flag}")
    values = loaded[name].toarray() if issparse(loaded[name]) else loaded[name]
    # MATLAB stores whole doubles as bytes. SciPy's `mat_dtype` would drop imaginary parts.
    dtype = np.result_type(types[name], np.complex64) if values.dtype.kind == "c" else types[name]
    return Contents(values.astype(dtype, copy=False), variable=name)


def write(contents: Contents) -> bytes:
    from scipy.io import savemat

    if contents.values.nbytes >= 2**31:
        raise ValueError("a MATLAB variable holds under 2 GiB; use .npy or .tif")
    stream = io.BytesIO()
    savemat(stream, {contents.variable: contents.values}, oned_as="column")
    return stream.getvalue()
