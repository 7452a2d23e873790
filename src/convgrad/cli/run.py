"""`convgrad run`: one pass of a convolution, from files to a file."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

import convgrad as cg
from convgrad import geometry
from convgrad.cli import files
from convgrad.geometry import Array, Options
from convgrad.geometry.parsing import result_types

# The files that each pass needs, and those that it may also take.
PASSES = {
    "forward": (("input", "weight"), ("bias",)),
    "grad-input": (("grad", "weight"), ()),
    "grad-weight": (("grad", "input"), ()),
}
OPERANDS = {
    "input": "the input (forward, grad-weight)",
    "weight": "the filters (forward, grad-input)",
    "grad": "the output's gradient (grad-input, grad-weight)",
    "bias": "one value per output channel (forward; optional)",
}
SHAPE_FORMS = {"input": "N,C,H,W", "weight": "K,C,R,S"}


def _items(text: str) -> list[str]:
    """Split 2,3 or 2x3, or a shape pasted from Python or SystemDS with its brackets."""
    return [item.strip() for item in re.split("[,xX]", text.strip("()[] "))]


def _integers(text: str) -> list[int]:
    if not all(item.isdecimal() for item in _items(text)):
        raise argparse.ArgumentTypeError(f"must be whole numbers such as 2 or 2,1, got {text!r}")
    return [int(item) for item in _items(text)]


def _padding(text: str) -> list[str | tuple[int, int]]:
    axes: list[str | tuple[int, int]] = []
    for item in _items(text):
        if pair := re.fullmatch(r"(-?\d+)(?::(-?\d+))?", item):
            axes.append((int(pair[1]), int(pair[2] or pair[1])))
        elif item.isidentifier():
            axes.append(item)
        else:
            raise argparse.ArgumentTypeError(
                f"each axis takes a number, BEFORE:AFTER or a name such as same, got {text!r}"
            )
    return axes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Compute a convolution or a gradient from .npy or MatrixMarket files."
    parser.add_argument("which", choices=PASSES, type=str.lower, help="what to compute")
    add = parser.add_argument_group("files (a matrix has one example or filter a row)").add_argument
    for name, text in OPERANDS.items():
        add(f"--{name}", type=Path, metavar="FILE", help=text)
    suffixes = ", ".join(files.SUFFIXES)
    add("-o", "--output", type=Path, metavar="FILE", required=True, help=f"ends in {suffixes}")
    for name, form in SHAPE_FORMS.items():
        text = f"needed unless --{name} is a .npy file with all its axes"
        add(f"--{name}-shape", type=_integers, metavar=form, help=text)
    add("--allow-short", action="store_true", help="trust MatrixMarket files that look cut off")

    add = parser.add_argument_group("options (one value, or one per axis as in 2,1)").add_argument
    for name in ("stride", "dilation", "input-dilation"):
        add(f"--{name}", type=_integers, default="1", metavar="N", help="default 1")
    text = "N, BEFORE:AFTER, valid, same, same_lower, full or causal; --padding=-1,0 crops"
    add("--padding", type=_padding, default="0", metavar="P", help=text)
    text = f"{', '.join(geometry.MODES)} (default zeros)"
    add("--padding-mode", type=_items, default="zeros", metavar="MODE", help=text)
    add("--groups", type=int, default=1, metavar="N", help="default 1")
    add("--layout", metavar="AXES", help="of the input, output and gradient, such as NHWC")
    add("--weight-layout", metavar="AXES", help="such as OIHW or HWIO")
    add("--algorithm", default="auto", metavar="NAME", help="auto (default), direct or another")


def _paths(args: argparse.Namespace) -> dict[str, Path]:
    needed, optional = PASSES[args.which]
    paths = {name: path for name in OPERANDS if (path := getattr(args, name))}
    if missing := [f"--{name}" for name in needed if name not in paths]:
        raise ValueError(f"{args.which} needs {' and '.join(missing)}")
    for name in paths:
        if name not in (*needed, *optional):
            hint = f"; it takes --{name}-shape" if name in SHAPE_FORMS else ""
            raise ValueError(f"{args.which} does not read --{name}{hint}")
    return paths


def _shape(args: argparse.Namespace, name: str, array: Any) -> tuple[int, ...]:
    if shape := getattr(args, f"{name}_shape"):
        return tuple(shape)
    flag = f"--{name}-shape {SHAPE_FORMS[name]}"
    if array is None:
        raise ValueError(f"{args.which} needs {flag}")
    if array.ndim < 3:
        raise ValueError(
            f"{getattr(args, name)} has shape {array.shape}, without batch or filter, channel "
            f"and spatial axes; give them with {flag}, or, {files.USE_FILTER}"
        )
    return tuple(array.shape)


def _options(args: argparse.Namespace, rank: int) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in Options.__annotations__}
    for name in ("stride", "padding", "dilation", "input_dilation", "padding_mode"):
        if (count := len(options[name])) == 1:
            options[name] = options[name] * rank
        elif count != rank and rank > 0:
            hint = "; write an uneven padding as BEFORE:AFTER" if name == "padding" else ""
            raise ValueError(
                f"--{name.replace('_', '-')} takes one value, or one for each of the {rank} "
                f"spatial axes, got {count}{hint}"
            )
    return options


def _unflatten(array: Any, shape: tuple[int, ...], row_axis: int, label: str, source: str) -> Any:
    """Give a matrix all its axes. Its rows run along `row_axis`, and a sparse one stays sparse."""
    if array.shape == shape:
        return array
    rest = shape[:row_axis] + shape[row_axis + 1 :]
    flat = (shape[row_axis], math.prod(rest))
    if array.shape != flat:
        wanted = f"{shape}, or {flat[0]} x {flat[1]} as a matrix"
        hint = "; it looks transposed" if array.shape == flat[::-1] else ""
        raise ValueError(f"{label} has shape {array.shape}, but {source} {wanted}{hint}")
    if isinstance(array, np.ndarray):
        return np.moveaxis(array.reshape(flat[0], *rest), 0, row_axis)
    coords = list(np.unravel_index(array.col, rest))
    coords.insert(row_axis, array.row)
    return type(array)((array.data, tuple(coords)), shape=shape)


def _dense(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray) else array.toarray())


def _bias(array: Any, channels: int, dtype: np.dtype[Any], path: Path) -> Array:
    if array.shape not in ((channels,), (channels, 1), (1, channels)):
        raise ValueError(
            f"--bias {path} has shape {array.shape}, but it needs one value for each of the "
            f"{channels} output channels"
        )
    bias = _dense(array).ravel()
    result_types(geometry.Kind.CONV, dtype, dtype, bias.dtype)  # It refuses a complex one.
    with np.errstate(over="ignore"):
        lost = np.isfinite(bias) & ~np.isfinite(bias.astype(dtype))
    if lost.any():
        raise ValueError(
            f"--bias {path}: value {lost.argmax() + 1}, {bias[lost][0]:g}, is too large for "
            f"{dtype}, the type of the input and the weight"
        )
    return bias


def run(args: argparse.Namespace) -> int:
    paths = _paths(args)
    arrays = {name: files.read(path, args.allow_short) for name, path in paths.items()}
    input_shape, weight_shape = (_shape(args, name, arrays.get(name)) for name in SHAPE_FORMS)
    # Not sooner: someone with a plain image should hear of the other command first.
    files.check_output(args.output, paths.values())
    options = _options(args, len(input_shape) - 2)
    conv = geometry.describe(input_shape, weight_shape, **options)
    batch_axis, filter_axis = conv.data_axes[0], conv.weight_axes[0]
    for name, shape, axis, source in (
        ("input", input_shape, batch_axis, "--input-shape calls for"),
        ("weight", weight_shape, filter_axis, "--weight-shape calls for"),
        ("grad", conv.output_shape, batch_axis, "these shapes and options give an output of"),
    ):
        if name in arrays:
            arrays[name] = _unflatten(arrays[name], shape, axis, f"--{name} {paths[name]}", source)

    options["algorithm"] = args.algorithm
    if args.which == "forward":
        x, weight = arrays["input"], _dense(arrays["weight"])
        dtype = geometry.result_type(input=x.dtype, weight=weight.dtype)
        try:
            bias = _bias(arrays["bias"], conv.out_channels, dtype, args.bias) if args.bias else None
        except TypeError as error:  # A complex bias on real operands.
            raise ValueError(str(error)) from None
        result = cg.conv(x, weight, bias, **options)
    elif args.which == "grad-input":
        weight = _dense(arrays["weight"])
        result = cg.conv_grad_input(arrays["grad"], weight, input_shape, **options)
    else:
        result = cg.conv_grad_weight(arrays["grad"], arrays["input"], weight_shape, **options)
    files.write(args.output, result, filter_axis if args.which == "grad-weight" else batch_axis)
    return 0
