"""The derivatives and the batching rule of every `Op`, as other ops, for any kind of array.

`Re <conv(x, weight), grad>` is linear in each of its three arrays, and a pass computes one of them
from the other two. So to differentiate a pass, put the incoming gradient in the place of its result
and solve for an operand instead. Pooling and patches are linear once the winners are known, and
come in pairs that are each other's adjoint.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from convgrad.geometry import gathering
from convgrad.geometry.convolution import Convolution
from convgrad.geometry.op import Kind, Op
from convgrad.geometry.operands import GRADIENT_NAMES
from convgrad.geometry.parsing import interned
from convgrad.geometry.shapes import pointwise

Arrays = Sequence[Any]
MappedAxes = Sequence[int | None]

_PASSES = {"output": Kind.CONV, "input": Kind.GRAD_INPUT, "weight": Kind.GRAD_WEIGHT}
_STEPPED = (Kind.GRADIENTS, Kind.POINTS_GRADIENTS, Kind.EXTREME, Kind.EXTREME_GRAD)
_ADJOINTS = {Kind.AVERAGE: Kind.AVERAGE_GRAD, Kind.IM2COL: Kind.COL2IM, Kind.GATHER: Kind.SCATTER}
_ADJOINTS |= {second: first for first, second in _ADJOINTS.items()}


class Library(NamedTuple):
    """What the rules need of a kind of array, besides arithmetic, `reshape`, `conj` and `sum`."""

    run: Callable[..., Any]
    """`run(op, *arrays)`, itself differentiable."""
    moveaxis: Callable[[Any, int, int], Any]
    broadcast_to: Callable[[Any, tuple[int, ...]], Any]


@functools.lru_cache(maxsize=2048)
def related(op: Op, kind: Kind, **fields: Any) -> Op:
    """Return an op of another kind on the same geometry."""
    if kind is Kind.GRAD_BIAS:
        shape = op.shape_of("input" if op.kind is Kind.TRANSPOSE else "output")
        return interned(Op(kind, pointwise(shape, op.geometry.data_axes)))
    if kind is Kind.EXTREME:
        fields["largest"] = op.largest
    return interned(Op(kind, op.geometry, op.algorithm, count_padding=op.count_padding, **fields))


def solve(run: Callable[..., Any], op: Op, role: str, known: dict[str, Any]) -> Any:
    """Compute the array with one role from those that are `known`, which go by their roles."""
    kind = Kind.GRAD_BIAS if role == "bias" else _PASSES[role]
    return run(related(op, kind), *(None if r == "bias" else known[r] for r in kind.roles))


def apart(run: Callable[..., Any], op: Op, *arrays: Any) -> tuple[Any, ...]:
    """Run `GRADIENTS` as one op for each gradient."""
    known = dict(zip(op.kind.roles, arrays, strict=True))
    return tuple(solve(run, op, role, known) if role in op.wrt else None for role in GRADIENT_NAMES)


def needs_steps(op: Op, arrays: Arrays) -> bool:
    """Tell whether a call has no rules of its own, so that to record it takes `in_steps`."""
    if op.kind not in _STEPPED:
        return False
    return arrays[2] is None if op.kind is Kind.EXTREME_GRAD else not op.indices


def in_steps(run: Callable[..., Any], op: Op, *arrays: Any) -> Any:
    """Compute gradients one by one, and a pooling or its gradient by way of the indices."""
    if op.kind is Kind.GRADIENTS:
        return apart(run, op, *arrays)
    if op.kind is Kind.POINTS_GRADIENTS:
        return gathering.apart(run, op, *arrays)
    finding = related(op, Kind.EXTREME, indices=True)
    if op.kind is Kind.EXTREME:
        return run(finding, *arrays)[0]
    return run(op, *arrays[:2], run(finding, arrays[1])[1])


def reads(kind: Kind) -> tuple[int, ...]:
    """Return the positions of the operands that the rules read."""
    if kind.gathers:
        return tuple(place for place, role in enumerate(kind.roles) if role != "bias")
    if "indices" in kind.operands:
        return (len(kind.operands) - 1,)
    return (0, 1) if len(kind.operands) > 1 else ()


def _linear(op: Op, inputs: Arrays, kept: Any) -> tuple[Op, Arrays]:
    """Return a pooling as a linear op on its first operand, and that op's other operands."""
    if op.kind is Kind.EXTREME:
        return related(op, Kind.GATHER), [kept]
    if op.kind is Kind.EXTREME_GRAD:
        return related(op, Kind.SCATTER), inputs[2:]
    return op, inputs[1:]


def adjoint(
    library: Library, op: Op, outer: Any, inputs: Arrays, needs: Sequence[bool], kept: Any = None
) -> Arrays:
    """Return the gradient of each operand that `needs` one, given `outer`, that of the result.

    `kept` is the last result, which only `EXTREME` and `NORMS` read. The gradient of one factor of
    a product reads only the other factor. Complex factors are conjugated.
    """
    kind, run = op.kind, library.run
    if kind.gathers:
        return gathering.adjoint(run, op, outer, inputs, needs)
    if kind.pools:
        linear, rest = _linear(op, inputs, kept)
        first = run(related(linear, _ADJOINTS[linear.kind]), outer, *rest) if needs[0] else None
        return first, *[None] * (len(needs) - 1)
    if kind is Kind.CONV and sum(needs) > 1 and inputs[0] is not None and inputs[1] is not None:
        gradients: Arrays = run(_joint(op, *needs), outer, inputs[0], inputs[1])
        return gradients
    if kind is Kind.GRAD_BIAS:
        return (_over_channels(library, op, outer, "output"),)
    if kind is Kind.NORMS:
        outer = _directions(run, op, inputs, kept) * _per_example(outer, op)
    if kind in (Kind.NORMS, Kind.GRAD_WEIGHT_EACH):
        run = functools.partial(by_example, library)
    known = dict(zip(kind.roles, inputs, strict=True))
    known[kind.results[0] if kind.results[0] in _PASSES else "weight"] = outer
    if kind is Kind.TRANSPOSE:  # It is the input gradient with the weight conjugated.
        return (
            run(related(op, Kind.CONV), outer, inputs[1].conj(), None) if needs[0] else None,
            solve(run, op, "weight", known).conj() if needs[1] else None,
            run(related(op, Kind.GRAD_BIAS), outer) if needs[2] else None,
        )
    pairs = zip(kind.roles, needs, strict=True)
    return tuple(solve(run, op, role, known) if need else None for role, need in pairs)


@functools.lru_cache(maxsize=2048)
def _joint(op: Op, *needs: bool) -> Op:
    """One sweep over the output's gradient serves several operands."""
    wrt = frozenset(name for name, need in zip(GRADIENT_NAMES, needs, strict=True) if need)
    return related(op, Kind.GRADIENTS, wrt=wrt)


def tangent(library: Library, op: Op, inputs: Arrays, tangents: Arrays, kept: Any = None) -> Any:
    """Return the first result's change for the operands' changes. None stands for zero."""
    kind, run = op.kind, library.run
    if kind.gathers:
        return gathering.tangent(run, library.broadcast_to, op, inputs, tangents)
    if kind.pools or kind is Kind.GRAD_BIAS:
        linear, rest = _linear(op, inputs, kept)
        return None if tangents[0] is None else run(linear, tangents[0], *rest)
    if kind is Kind.NORMS:
        change = tangent(library, related(op, Kind.GRAD_WEIGHT_EACH), inputs, tangents)
        change = _directions(run, op, inputs, kept).conj() * change
        return change.real.sum(tuple(range(1, change.ndim)))
    product, no_bias = related(op, kind), [None] * (len(tangents) - 2)
    pairs = (tangents[0], inputs[1]), (inputs[0], tangents[1])
    terms = [run(product, a, b, *no_bias) for a, b in pairs if a is not None and b is not None]
    if no_bias and tangents[2] is not None:
        terms.append(_over_channels(library, op, tangents[2], kind.results[0]))
    return sum(terms[1:], terms[0]) if terms else None


def _over_channels(library: Library, op: Op, bias: Any, role: str) -> Any:
    shape, channels = op.shape_of(role), op.geometry.data_axes[1]
    column = bias.reshape([n if axis == channels else 1 for axis, n in enumerate(shape)])
    return library.broadcast_to(column, shape)


def _directions(run: Callable[..., Any], op: Op, inputs: Arrays, norms: Any) -> Any:
    """Return each example's weight gradient over its norm. A zero norm passes no gradient."""
    each = run(related(op, Kind.GRAD_WEIGHT_EACH), *inputs)
    return each / _per_example(norms + (norms == 0), op)


def _per_example(values: Any, op: Op) -> Any:
    return values.reshape([op.geometry.batch] + [1] * len(op.geometry.weight_axes))


def by_example(library: Library, op: Op, *arrays: Any) -> Any:
    """Run a pass whose weight, operand or result, has a leading axis of examples.

    Each example becomes a set of groups in a batch of one.
    """
    conv: Convolution = op.geometry
    one, batch = op.but(geometry=replace(conv, batch=1)), conv.data_axes[0]
    axes = [None if r == "bias" else 0 if r == "weight" else batch for r in op.kind.roles]
    arrays = tuple(
        array.reshape((*array.shape[: batch + 1], 1, *array.shape[batch + 1 :]))
        if role in ("input", "output")
        else array
        for array, role in zip(arrays, op.kind.roles, strict=True)
    )
    result, axis = _widened(library, one, arrays, axes, conv.batch)
    if op.kind is Kind.GRAD_WEIGHT:
        return library.moveaxis(result, axis, 0)
    return library.moveaxis(result, axis, batch).reshape(op.shapes[0])


def mapped(library: Library, op: Op, arrays: Arrays, axes: MappedAxes) -> tuple[Any, int]:
    """Run `op` along an extra axis of some operands, as one larger op.

    Returns the result or results, and the axis along which the calls lie in them.
    """
    count = next(a.shape[at] for a, at in zip(arrays, axes, strict=True) if at is not None)
    conv = op.geometry
    if op.kind is Kind.GRAD_WEIGHT and conv.batch == 1 and None not in axes:
        # This is `vmap(grad)` over single examples, which needs no channels to be moved.
        each = Op(Kind.GRAD_WEIGHT_EACH, replace(conv, batch=count), op.algorithm)
        pairs = zip(arrays, axes, strict=True)
        return library.run(each, *(fold(library, a, at, conv.data_axes[0]) for a, at in pairs)), 0
    return _widened(library, op, arrays, axes, count)


def _widened(
    library: Library, op: Op, arrays: Arrays, axes: MappedAxes, count: int
) -> tuple[Any, int]:
    operands = list(zip(op.kind.roles, arrays, axes, strict=True))
    if not count and not op.kind.pools:
        # There cannot be zero groups. A sum over nothing keeps the operands' derivatives alive.
        zeros = (array if at is None else array.sum(at) for _, array, at in operands)
        return library.run(op, *zeros)[None][:0], 0
    varying = {role for role, _, at in operands if at is not None}
    wide, places = _widening(op, varying | {*op.kind.results}, count)
    folded = []
    for role, array, at in operands:
        if array is not None and role in places:
            if at is None:
                array, at = library.broadcast_to(array[None], (count, *array.shape)), 0
            array = fold(library, array, at, *places[role])
        folded.append(array)
    result, (axis, groups) = library.run(wide, *folded), places[op.kind.results[0]]
    shape = op.shape_of(op.kind.results[0])
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]

    def unfold(array: Any) -> Any:
        if groups > 1:
            split = array.reshape((*before, groups, count, size // groups, *after))
            array = library.moveaxis(split, axis + 1, axis)
        return array.reshape((*before, count, size, *after))

    return tuple(map(unfold, result)) if isinstance(result, tuple) else unfold(result), axis


def _widening(op: Op, varying: set[str], count: int) -> tuple[Op, dict[str, tuple[int, int]]]:
    """Return the larger op. What does not vary decides what grows.

    Also return, for each role that grows, the axis that does and the number of groups along it.
    """
    conv = op.geometry
    batch, channels = conv.data_axes[:2]
    if not varying & {"weight", "bias"}:
        places = dict.fromkeys(("input", "output"), (batch, 1))
        places |= dict.fromkeys(("columns", "weights", "norms"), (0, 1))
        return op.but(geometry=replace(conv, batch=conv.batch * count)), places
    (outputs, inputs), groups = conv.weight_axes[:2], conv.groups
    more_inputs, more_outputs = conv.in_channels * count, conv.out_channels * count
    if "input" not in varying:
        conv = replace(conv, out_channels=more_outputs)
        places = {"weight": (outputs, groups), "output": (channels, groups), "bias": (0, groups)}
    elif "output" not in varying:
        conv = replace(conv, in_channels=more_inputs)
        places = {"input": (channels, groups), "weight": (inputs, 1), "bias": (0, groups)}
    else:
        conv = replace(
            conv, in_channels=more_inputs, out_channels=more_outputs, groups=groups * count
        )
        places = dict.fromkeys(("input", "output"), (channels, 1))
        places |= {"weight": (outputs, 1), "bias": (0, 1)}
    # An algorithm that was named for one call may not serve the wider one.
    return op.but(geometry=conv, algorithm="direct" if op.algorithm == "direct" else "auto"), places


def fold(library: Library, array: Any, source: Any, axis: int, groups: int = 1) -> Any:
    """Merge axis `source` into `axis` of the others, as (groups, source, the rest of `axis`)."""
    array = library.moveaxis(array, source, axis)
    shape = tuple(array.shape)
    before, (count, size), after = shape[:axis], shape[axis : axis + 2], shape[axis + 2 :]
    if groups > 1:
        split = array.reshape((*before, count, groups, size // groups, *after))
        array = library.moveaxis(split, axis, axis + 1)
    return array.reshape((*before, count * size, *after))
