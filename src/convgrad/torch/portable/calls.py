"""From an `Op` to the functions that compute it: the layouts and the types."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convgrad.geometry import GRADIENT_NAMES, Kind, Op, algebra
from convgrad.geometry.parsing import result_types
from convgrad.gpu.operands import declared, numpy_type, permuted, result_type, widened
from convgrad.torch.host import Tensor
from convgrad.torch.portable import cells, convolution, pooling
from convgrad.torch.portable.sizes import Axis, spatial_axes


def run(op: Op, tensors: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """Compute an op that was parsed on the example's sizes, from promoted operands."""
    result_types(op.kind, *[None if t is None else numpy_type(t.dtype) for t in tensors])
    axes = [] if op.kind is Kind.GRAD_BIAS else spatial_axes(op, tensors, options)
    if op.kind is not Kind.GRADIENTS:
        return (_pool if op.kind.pools else _convolve)(op, axes, *tensors)
    known = dict(zip(op.kind.roles, tensors, strict=True))

    def solve(part: Op, *operands: Tensor) -> Tensor:
        return _convolve(part, axes, *operands)

    return tuple(
        algebra.solve(solve, op, role, known) if role in op.wrt else None for role in GRADIENT_NAMES
    )


def _convolve(
    op: Op, axes: list[Axis], data: Tensor, other: Tensor = None, bias: Any = None
) -> Any:
    conv, kind = op.geometry, op.kind
    if kind is Kind.GRAD_BIAS:
        batch, _, *space = conv.data_axes
        return widened(data).sum((batch, *space)).to(result_type(data))
    data = permuted(data, conv.data_axes)
    if "weight" in kind.roles:
        weight = permuted(other, conv.weight_axes)
        weight = convolution.conjugate(weight) if kind is Kind.GRAD_INPUT else weight
        apply = convolution.forward if kind is Kind.CONV else convolution.transpose
        return declared(apply(data, weight, bias, axes, conv.groups), conv.data_axes)
    each = convolution.weight_gradients(data, permuted(other, conv.data_axes), axes, conv.groups)
    if kind is Kind.NORMS:
        return convolution.norms(widened(each)).to(data.dtype.to_real())
    if kind is Kind.GRAD_WEIGHT:
        return declared(each.sum(0), conv.weight_axes)
    return declared(each, (0, *(axis + 1 for axis in conv.weight_axes)))


def _pool(op: Op, axes: list[Axis], first: Tensor, x: Tensor = None, indices: Tensor = None) -> Any:
    order, kind = op.geometry.data_axes, op.kind
    if kind is Kind.IM2COL:
        return cells.to_columns(permuted(first, order), axes).flatten(1, 2)
    if kind is Kind.EXTREME:
        planes = permuted(first, order)
        if op.indices:
            return tuple(declared(t, order) for t in pooling.winners(planes, axes, op.largest))
        return declared(pooling.extreme(planes, axes, op.largest), order)
    wide = widened(first)
    if kind is Kind.COL2IM:
        taps = prod(op.geometry.kernel)
        columns = wide.reshape(wide.shape[0], wide.shape[1] // taps, taps, wide.shape[2])
        result = cells.from_columns(columns, axes)
    elif kind is Kind.EXTREME_GRAD:
        if indices is None:
            chosen = pooling.winners(permuted(x, order), axes, op.largest)[1]
        else:
            chosen = permuted(indices, order).long()
        result = cells.scattered(permuted(wide, order).flatten(2), chosen.flatten(2), axes)
    else:
        apply = pooling.average if kind is Kind.AVERAGE else pooling.average_grad
        result = apply(permuted(wide, order), axes, op.count_padding)
    return declared(result.to(result_type(first)), order)
