"""Exact sums of integers, which wrap around as those of their type do.

Float64 holds sums below 2^53. Larger operands are cut into runs of bits whose sums it holds.
"""

from math import prod
from typing import Any

import numpy as np

from convgrad.filters import arrays, sliding
from convgrad.filters.arrays import DType
from convgrad.filters.borders import Borders

_SINGLE_BITS, _DOUBLE_BITS = 24, 53


def correlate(x: Any, kernel: Any, borders: Borders, dtype: DType) -> Any:
    def sums(x: Any, kernel: Any) -> Any:
        taps = prod(n for n, border in zip(kernel.shape, borders, strict=True) if border)
        room = _DOUBLE_BITS - (taps - 1).bit_length()
        bits = _bits(x), _bits(kernel)
        if sum(bits) <= room:
            is_small = sum(bits) <= room - (_DOUBLE_BITS - _SINGLE_BITS) and x.dtype.itemsize < 4
            y = sliding.correlate(x, kernel.astype(np.float32 if is_small else float), borders)
            return y != 0 if dtype.kind == "b" else _whole(y, is_small).astype(dtype, copy=False)
        width = min(bits[1], max(room // 2, room - bits[0]))
        terms = [
            _whole(sliding.correlate(a, b, borders)) << (i + j)
            for i, a in _limbs(x, bits[0], room - width)
            for j, b in _limbs(kernel, bits[1], width)
            if i + j < 8 * dtype.itemsize
        ]
        return sum(terms[1:], terms[0]).astype(dtype, copy=False)

    shape = sliding.result_shape(tuple(x.shape), tuple(kernel.shape), borders)
    return arrays.without_gradient(sums, (x, kernel), shape, dtype)


def _whole(y: Any, is_small: bool = False) -> Any:
    return y.astype(np.int32 if is_small else np.int64)


def _bits(array: Any) -> int:
    """Return n such that no magnitude is above 2^n."""
    if array.dtype.kind == "b":
        return 1
    if type(array) is not np.ndarray or (array.itemsize <= 2 and array.size > 4096):
        return int(8 * array.dtype.itemsize)
    return max(int(array.max()), -int(array.min()), 1).bit_length()


def _limbs(array: Any, bits: int, width: int) -> list[tuple[int, Any]]:
    """Return (shift, limb) pairs that add up to the array modulo 2^64. The last has the sign."""
    array, shifts = array.astype(np.int64), range(0, bits, width)
    low = [(shift, (array >> shift) & ((1 << width) - 1)) for shift in shifts[:-1]]
    return [*low, (shifts[-1], array >> shifts[-1])]
