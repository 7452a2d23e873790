"""The few things that a filter does to an array of any kind, besides running an `Op` on it.

NumPy's functions serve Tensors and Dask too. JAX and PyTorch have their own.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.geometry import Array
from convgrad.geometry.dtypes import check_dtype, result_type
from convgrad.geometry.operands import is_sparse
from convgrad.ops import dispatch, labels

DType = np.dtype[Any]

_ALL, _BACK = slice(None), slice(None, None, -1)


def is_from(package: str, name: str, array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get(package), name, ()))


def is_torch(array: Any) -> bool:
    return type(array) is not np.ndarray and is_from("torch", "Tensor", array)


def is_jax(array: Any) -> bool:
    return type(array) is not np.ndarray and is_from("jax", "Array", array)


def is_dask(array: Any) -> bool:
    return type(array) is not np.ndarray and is_from("dask.array", "Array", array)


def is_on_host(array: Any) -> bool:
    """Tell whether the CPU's kernels will serve an array."""
    device = getattr(array, "device", "cpu")
    return is_jax(array) or str(getattr(device, "type", device)) == "cpu"


def functions(array: Any) -> Any:
    """Return the module that has NumPy's functions for this array."""
    return sys.modules["torch" if is_torch(array) else "jax.numpy" if is_jax(array) else "numpy"]


def adopt(name: str, value: Any) -> Any:
    """Return an operand as an array of its own kind, without labels."""
    if type(value) is not np.ndarray:
        value = labels.bare(value)
        if is_from("numpy.ma", "MaskedArray", value) and not np.ma.is_masked(value):
            value = value.data  # netCDF4 gives these even where nothing is missing
        if is_sparse(value):
            raise TypeError(f"{name} is a scipy.sparse array; use .toarray()")
        if is_from("cupy", "ndarray", value):
            raise TypeError(f"{name} is a CuPy array; view it with torch.as_tensor({name})")
        if isinstance(value, list | tuple) and _wants_gradient(value):
            raise TypeError(f"{name} is a list of tensors, which would get no gradient; stack them")
        value = dispatch.find([value]).adopt(name, value, [value])
    if type(value) is not np.ndarray or value.dtype.char not in "fdBHhil":
        check_dtype(name, type_of(value))
    return value


def _wants_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not {int, float}.issuperset(map(type, value)) and any(map(_wants_gradient, value))
    return bool(getattr(value, "requires_grad", False))


def type_of(array: Any) -> DType:
    """Return the NumPy type of an array, in the machine's byte order."""
    dtype: DType = array.dtype
    return dtype if type(array) is np.ndarray and dtype.isnative else as_type(dtype)


def as_type(dtype: Any) -> DType:
    if not isinstance(dtype, np.dtype):
        if is_from("torch", "dtype", dtype):
            from convgrad.torch.host import numpy_type

            return numpy_type(dtype)
        dtype = np.dtype(dtype)
    native: DType = dtype if dtype.isnative else dtype.newbyteorder("=")
    return native


@functools.lru_cache(maxsize=256)
def promoted(*dtypes: DType) -> DType:
    """Return NumPy's promotion, in which integers stay integers."""
    if all(dtype.kind in "biu" for dtype in dtypes):
        return np.result_type(*dtypes)
    return result_type(**{f"operand {n}": dtype for n, dtype in enumerate(dtypes)})


def copied(array: Any) -> Any:
    return array.clone() if is_torch(array) else array.copy()


def zeros(shape: Sequence[int], like: Any) -> Any:
    values = np.zeros(shape, type_of(like))
    return dispatch.find([like]).adopt("zeros", values, [like])


def cast(array: Any, dtype: DType) -> Any:
    """Convert an array. JAX narrows a type that it has not been told to enable."""
    if type(array) is np.ndarray:
        return array.astype(dtype, copy=False)
    if is_torch(array):
        return array.to(getattr(sys.modules["torch"], dtype.name))
    if is_jax(array):
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
    return array if array.dtype == dtype else array.astype(dtype)


def beside(values: Any, array: Any) -> Any:
    """Return NumPy's or a like kind's values in a form that can be combined with `array`."""
    if is_torch(array) and not is_torch(values):
        return array.new_tensor(np.array(values, order="C"))
    return cast(values, type_of(array))


def flip(array: Any, axes: Sequence[int]) -> Any:
    if not axes:
        return array
    if is_torch(array):
        return array.flip(tuple(axes))
    return array[tuple([_BACK if a in axes else _ALL for a in range(array.ndim)])]


def conjugate(array: Any) -> Any:
    if type_of(array).kind != "c":
        return array
    if is_torch(array):
        return array.conj().resolve_conj()  # or it would only set a flag, which NumPy refuses
    return np.asarray(array.conj()) if type(array) is np.ndarray else array.conj()


def permute(array: Any, axes: Sequence[int]) -> Any:
    return array.permute(tuple(axes)) if is_torch(array) else array.transpose(tuple(axes))


def along(array: Any, axis: int, index: Any) -> Any:
    """Index one axis."""
    return array[(_ALL,) * axis + (index,)]


def known(array: Any) -> Array | None:
    """Return an array's values without their history, or None if they are not there yet."""
    if type(array) is np.ndarray:
        return array
    if is_dask(array):
        return None
    if is_jax(array):
        jax = sys.modules["jax"]
        array = jax.lax.stop_gradient(array)
        return None if isinstance(array, jax.core.Tracer) else np.asarray(array)
    if is_torch(array):
        try:
            return np.array(array.tolist(), type_of(array))
        except RuntimeError:  # under vmap, or on the meta device
            return None
    return np.asarray(array.numpy())


def without_gradient(
    function: Callable[..., Any], operands: Sequence[Any], shape: Sequence[int], dtype: DType
) -> Any:
    """Apply a function of NumPy or Dask arrays to any kind. Its result has this shape and type.

    That is an integer type, so no gradient is lost, and NumPy has the 64 bits that JAX may lack.
    """
    if not [each for each in operands if not (type(each) is np.ndarray or is_dask(each))]:
        return function(*operands)
    back_end = dispatch.find(operands)
    if any(is_jax(each) and dispatch.find([each]) is back_end for each in operands):
        return _called_back(function, operands, shape, dtype)
    return back_end.adopt("the result", function(*map(_in_memory, operands)), operands)


def _in_memory(array: Any) -> Array:
    if not is_torch(array):
        return np.asarray(array if (values := known(array)) is None else values)
    try:
        return np.asarray(dispatch.find([array]).as_numpy("x", array))
    except RuntimeError as error:
        raise TypeError(
            "an integer result needs the tensors' values, which they lack under torch.func or on "
            "the meta device; convert them to floats, or filter the batch with axes="
        ) from error


def _called_back(
    function: Callable[..., Any], operands: Sequence[Any], shape: Sequence[int], dtype: DType
) -> Any:
    jax = sys.modules["jax"]
    form = jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))
    constants = [None if is_jax(each) else np.asarray(each) for each in operands]  # not narrowed

    def on_host(*given: Any) -> Any:
        rest = map(np.asarray, given)
        y = function(*[next(rest) if each is None else each for each in constants])
        return y.astype(form.dtype)

    traced = [jax.lax.stop_gradient(each) for each in operands if is_jax(each)]
    return jax.pure_callback(on_host, form, *traced, vmap_method="sequential")
