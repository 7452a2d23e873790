"""From a public call to its `Op`: the checks that every back end shares."""

import functools
from typing import Any

import numpy as np

from convgrad.geometry.deformable import describe_deformable
from convgrad.geometry.dtypes import check_dtype, result_type
from convgrad.geometry.layout import check_rank, parse_layouts
from convgrad.geometry.op import Epilogue, Kind, Op, Shapes
from convgrad.geometry.operands import parse_wrt
from convgrad.geometry.options import parse_algorithm, parse_flag, parse_shape
from convgrad.geometry.points import describe_points
from convgrad.geometry.pooling import describe_pooling, kept_type, ordered_type
from convgrad.geometry.shapes import describe, describe_transposed, pointwise

DType = np.dtype[Any]

_BIASED, _PLAIN = Epilogue(bias=True), Epilogue()


def parse(kind: Kind, shapes: Shapes, **options: Any) -> Op:
    """Check a call, given its operands' shapes and its other arguments by name.

    >>> parse(Kind.CONV, ((1, 3, 8), (4, 3, 3), None), stride=2).shapes
    ((1, 4, 3),)
    """
    for name, shape in zip(kind.operands, shapes, strict=True):
        if shape is None and name not in ("bias", "indices", "mask"):
            raise TypeError(f"{name} must be an array, not None")
    known: dict[str, Any] = dict(zip(kind.roles, shapes, strict=True))
    if kind is Kind.GRAD_BIAS:
        shape = parse_shape("grad", known["output"])
        check_rank("grad", shape)
        axes = parse_layouts(options.get("layout"), None, len(shape) - 2).data_axes
        return interned(Op(kind, pointwise(shape, axes)))
    if "input_shape" in options:
        known["input"] = options.pop("input_shape")
    if "weight_shape" in options:
        known["weight"] = options.pop("weight_shape")
    family = _pooling if kind.pools else _gathering if kind.gathers else _convolution
    op = family(kind, known, options)
    check_shapes(op, shapes)
    return interned(op)


@functools.lru_cache(maxsize=2048)
def interned(op: Op) -> Op:
    """Return one object for all equal ops, so that a cache compares them by identity."""
    return op


def _pooling(kind: Kind, shapes: dict[str, Any], options: dict[str, Any]) -> Op:
    largest = options.pop("largest", True)
    indices = parse_flag("return_indices", options.pop("return_indices", False))
    padded = parse_flag("count_padding", options.pop("count_padding", False))
    pool = describe_pooling(shapes["input"], **options)
    return Op(kind, pool, largest=largest, indices=indices, count_padding=padded)


def _gathering(kind: Kind, shapes: dict[str, Any], options: dict[str, Any]) -> Op:
    wrt = options.pop("wrt", frozenset())
    if "table" in shapes:
        return Op(kind, describe_points(shapes, **options), wrt=wrt)
    return Op(kind, describe_deformable(shapes, **options), wrt=wrt)


def _convolution(kind: Kind, shapes: dict[str, Any], options: dict[str, Any]) -> Op:
    algorithm = parse_algorithm(options.pop("algorithm", "auto"))
    wrt = parse_wrt(options.pop("wrt")) if kind is Kind.GRADIENTS else frozenset()
    if kind is Kind.GRAD_WEIGHT and parse_flag("per_example", options.pop("per_example", False)):
        kind = Kind.GRAD_WEIGHT_EACH
    if kind is Kind.TRANSPOSE:
        conv = describe_transposed(shapes["output"], shapes["weight"], **options)
    else:
        conv = describe(shapes["input"], shapes["weight"], **options)
    return Op(kind, conv, algorithm, wrt, _PLAIN if shapes.get("bias") is None else _BIASED)


def check_shapes(op: Op, shapes: Shapes) -> None:
    """Require each operand that is present to have the shape of its role."""
    for name, role, shape in zip(op.kind.operands, op.kind.roles, shapes, strict=False):
        if shape is None or shape == (wanted := op.shape_of(role)):
            continue
        shape = tuple(shape)
        if role == "bias":
            rule = f"shape {wanted}, one value per output channel, not {shape}"
        elif role in ("input", "weight"):
            rule = f"the shape {wanted} that the call was described with, not {shape}"
        elif op.kind.pools:
            rule = (
                f"the shape of the forward call's result, {wanted}, not {shape}; "
                f"pass that call's window and options unchanged"
            )
        else:
            rule = (
                f"the output's shape {wanted}, not {shape}; gradient calls take the forward "
                f"call's options unchanged, and these describe: {op.geometry}"
            )
        raise ValueError(f"{name} must have {rule}")


@functools.lru_cache(maxsize=256)
def result_types(kind: Kind, *dtypes: DType | None) -> tuple[DType, ...]:
    """Check the operands' types, and return that of each result the kind can have, by NumPy's rule.

    >>> result_types(Kind.NORMS, np.dtype("complex64"), np.dtype("int8"))
    (dtype('float32'),)
    """
    given = {name: t for name, t in zip(kind.operands, dtypes, strict=True) if t is not None}
    if kind.gathers:
        return (_gathered_type(kind, given),) * len(kind.results)
    indices, bias = given.pop("indices", None), given.pop("bias", None)
    if indices is not None and indices.kind not in "iu":
        raise TypeError(f"indices must hold integers, not {indices}")
    if kind is Kind.EXTREME:
        return ordered_type(given["x"]), np.dtype(np.int64)
    if kind in (Kind.IM2COL, Kind.GATHER):
        return (kept_type("x", given["x"]),)
    if kind is Kind.GRADIENTS:
        grad, x, weight = given.values()
        dx, dw = result_type(grad=grad, weight=weight), result_type(grad=grad, x=x)
        return dx, dw, result_type(grad=grad)
    if kind is Kind.EXTREME_GRAD:
        x = given.pop("x")
        if indices is None:
            ordered_type(x)
    dtype = result_type(**given)
    if bias is not None:
        check_dtype("bias", bias)
        if bias.kind == "c" and dtype.kind != "c":
            raise TypeError(
                f"bias is {bias}, but the result is {dtype}, which would drop its imaginary "
                f"part; make the input or the weight complex"
            )
    return (np.empty(0, dtype).real.dtype if kind is Kind.NORMS else dtype,)


def _gathered_type(kind: Kind, given: dict[str, DType]) -> DType:
    for name, dtype in given.items():
        check_dtype(name, dtype)
        if dtype.kind == "c":
            raise TypeError(f"{name} is {dtype}, but {kind.function} takes real numbers only")
    return result_type(**{name: t for name, t in given.items() if name not in ("bias", "pairs")})
