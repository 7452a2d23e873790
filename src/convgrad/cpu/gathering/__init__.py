"""Point and deformable convolution: `tile`, on cells gathered from where an operand says."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convgrad.cpu.gathering import deformable, points
from convgrad.cpu.parts.problem import DType, arithmetic_type
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Plan
from convgrad.geometry import Array, Op

Arrays = Sequence[Array | None]


class _Empty:
    """A call without one product to take. Its results are zeros, or the bias."""

    nbytes = 0

    def __init__(self, op: Op) -> None:
        self._roles = op.kind.roles

    def run(self, *arrays: Array | None) -> None:
        bias = dict(zip(self._roles, arrays, strict=False)).get("bias")
        for result in arrays[len(self._roles) :]:
            if result is not None:
                np.moveaxis(result, 1, -1)[...] = 0 if bias is None else bias


class _Converting:
    """A call with arrays of other types than the kernels', which work on copies of those."""

    def __init__(
        self, op: Op, arrays: Arrays, types: Sequence[DType | None], make: Callable[[Arrays], Plan]
    ) -> None:
        self._operands, self._types = len(op.kind.roles), types
        self._plan = make(self._stand_ins(arrays))
        self.nbytes = self._plan.nbytes

    def _stand_ins(self, arrays: Arrays) -> Arrays:
        pairs = zip(arrays, self._types, strict=True)
        return [a if a is None or dtype is None else empty(a.shape, dtype) for a, dtype in pairs]

    def run(self, *arrays: Array | None) -> None:
        copies = self._stand_ins(arrays)
        moves: list[Any] = list(zip(copies, arrays, strict=True))
        with np.errstate(all="ignore"):
            for copy, operand in moves[: self._operands]:
                if copy is not operand:
                    copy[...] = operand
            self._plan.run(*copies)
            for copy, result in moves[self._operands :]:
                if copy is not result:
                    result[...] = copy


def plan(op: Op, arrays: Arrays) -> Plan | _Empty | _Converting:
    roles, geometry = op.kind.roles, op.geometry
    results = [array for array in arrays[len(roles) :] if array is not None]
    if not results or 0 in (*geometry.input_shape, *geometry.weight_shape, *geometry.output_shape):
        return _Empty(op)
    dtype = arithmetic_type(results[0].dtype)
    types: list[DType | None] = [None if a is None or a.dtype == dtype else dtype for a in arrays]
    make = points.plan if "table" in roles else deformable.plan
    if "table" in roles:
        table = arrays[at := roles.index("table")]
        assert table is not None
        types[at] = None if table.dtype == np.int32 and table.strides == (4,) else np.dtype("i4")
    if any(each is not None for each in types):
        return _Converting(op, arrays, types, lambda copies: make(op, copies, dtype))
    return make(op, arrays, dtype)
