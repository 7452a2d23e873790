"""`vmap` as one larger call: the mapped axis joins the batch, or the groups if weights are mapped.

A tensor's role says where its axes lie: "data" follows `layout` and "weight" follows
`weight_layout`; "bias" has one axis of channels; "rows" has the batch first whatever the layout.
"""

from collections.abc import Callable, Sequence
from typing import Any

from convgrad.geometry.layout import check_rank, parse_layouts
from convgrad.geometry.options import parse_int, parse_shape
from convgrad.torch.host import Tensor


def mapped(
    function: Callable[..., Any],
    roles: Sequence[str],
    size: int,
    tensors: Sequence[Tensor],
    axes: Sequence[int | None],
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """Return the result of `size` calls, and the axis along which they lie in it."""

    def on_zeros() -> Any:
        """One call, on operands that are zero but stay connected to autograd."""
        pairs = zip(tensors, axes, strict=True)
        zeros = [t if at is None else t.narrow(at, 0, 0).sum(at, dtype=t.dtype) for t, at in pairs]
        return function(*zeros, **options)

    if not size:  # There cannot be zero groups.
        return _each_result(on_zeros(), lambda tensor: tensor[None][:0], 0)
    try:
        return _folded(function, roles, size, tensors, axes, options)
    except (ValueError, IndexError) as error:
        failure = error
    on_zeros()  # Its error has the caller's numbers rather than the folded ones.
    raise failure


def _each_result(result: Any, change: Callable[[Tensor], Tensor], axis: int) -> tuple[Any, Any]:
    if isinstance(result, tuple):
        return tuple(map(change, result)), (axis,) * len(result)
    return change(result), axis


def _folded(
    function: Callable[..., Any],
    roles: Sequence[str],
    size: int,
    tensors: Sequence[Tensor],
    axes: Sequence[int | None],
    options: dict[str, Any],
) -> tuple[Any, Any]:
    roles, result_role = roles[: len(tensors)], roles[-1]  # A bias may be left out.
    options = dict(options)
    if "input_shape" in options:
        shape = parse_shape("input_shape", options["input_shape"])
    else:
        shape = tuple(n for axis, n in enumerate(tensors[0].shape) if axis != axes[0])
    check_rank("the input", shape)
    layouts = parse_layouts(options.get("layout"), options.get("weight_layout"), len(shape) - 2)

    varying = {role for role, axis in zip(roles, axes, strict=True) if axis is not None}
    if {"weight", "bias"} & {*varying, result_role}:
        joins = {"data": layouts.data_axes[1], "weight": layouts.weight_axes[0], "bias": 0}
        options["groups"] = size * parse_int("groups", options.get("groups", 1), 1)
        # An algorithm that was named for one call may not serve the grouped one.
        if str(options.get("algorithm")).lower() != "direct":
            options["algorithm"] = "auto"
    else:
        joins = {"data": layouts.data_axes[0], "rows": 0}

    for name, role in (("input_shape", "data"), ("weight_shape", "weight")):
        if name in options and role in joins:
            sizes = enumerate(parse_shape(name, options[name]))
            options[name] = [n * size if axis == joins[role] else n for axis, n in sizes]
    folded = [
        _fold(tensor, axis, joins[role], size) if role in joins and tensor is not None else tensor
        for tensor, axis, role in zip(tensors, axes, roles, strict=True)
    ]
    result, at = function(*folded, **options), joins[result_role]
    return _each_result(result, lambda tensor: _unfold(tensor, at, size), at)


# These two use `reshape` because `is_grads_batched` knows neither `flatten` nor `unflatten`.
def _unfold(tensor: Tensor, at: int, size: int) -> Tensor:
    shape = tensor.shape
    return tensor.reshape(*shape[:at], size, shape[at] // size, *shape[at + 1 :])


def _fold(tensor: Tensor, axis: int | None, into: int, size: int) -> Tensor:
    if axis is None:
        tensor, axis = tensor.expand(size, *tensor.shape), 0
    tensor = tensor.movedim(axis, into)
    shape = tensor.shape
    return tensor.reshape(*shape[:into], size * shape[into + 1], *shape[into + 2 :])
