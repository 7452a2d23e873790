import ml_dtypes
import numpy as np
import pytest

from convgrad.geometry import result_type


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("float32", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("float16", "float16", "float16"),
        ("uint8", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("int8", "int8", "float64"),
        ("bool", "bool", "float64"),
        ("complex64", "float64", "complex128"),
        (">f4", ">f4", "float32"),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, "float32", "float32"),
        (ml_dtypes.bfloat16, "float16", "float32"),
        (ml_dtypes.bfloat16, "int64", "float64"),
    ],
)
def test_promotion(first, second, expected):
    assert result_type(x=np.dtype(first), weight=np.dtype(second)) == np.dtype(expected)
    assert result_type(x=np.dtype(second), weight=np.dtype(first)) == np.dtype(expected)


@pytest.mark.parametrize(
    "dtype", ["U3", "S3", "O", "M8[s]", "m8[s]", "f4,f4", ml_dtypes.float8_e5m2, "g", "G"]
)
def test_other_types_are_refused_by_name(dtype):
    if np.dtype(dtype).name in ("float64", "complex128"):
        pytest.skip("long double is double on this platform")
    with pytest.raises(TypeError, match="weight has dtype"):
        result_type(x=np.dtype("float32"), weight=np.dtype(dtype))
