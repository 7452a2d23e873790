"""`convgrad filter`: a plain image, volume or signal, from a file to a file."""

import argparse
import math
import os
import re
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from convgrad.cli import casting, files, formats, slabs, windows
from convgrad.cli.formats import images, numerals
from convgrad.cli.formats.contents import Choices, Contents
from convgrad.cli.windows import Window
from convgrad.geometry import Array


def _sizes(text: str) -> list[float]:
    items = re.split("[,xX]", text)
    if not all(re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*", item) for item in items):
        raise argparse.ArgumentTypeError(f"must be sizes such as 3 or 3,5, got {text!r}")
    return [float(item) for item in items]


def _axes(text: str) -> list[int]:
    if not re.fullmatch(r"-?\d+(, *-?\d+)*", text):
        raise argparse.ArgumentTypeError(f"must be numbers such as 0 or 0,1, got {text!r}")
    return [int(item) for item in text.split(",")]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**31, got {text!r}")
    return int(text)


def _mode(text: str) -> str:
    if text in slabs.SIZES:  # scipy.signal calls these modes.
        raise argparse.ArgumentTypeError(f"is for what lies past the edges; use --size {text}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Filter an image, volume or signal as scipy.ndimage does."
    add = parser.add_argument
    add("input", type=Path, help="PNG, TIFF, WAV, CSV, .npy, .mat or MatrixMarket")
    text = f"ends in {', '.join(formats.OUTPUTS)}"
    add("-o", "--output", type=Path, metavar="FILE", required=True, help=text)

    group = parser.add_argument_group("the filter (sizes: one value, or one per axis as in 3,5)")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--kernel", metavar="K", help="a file, or numbers: '1,2;3,4' or --kernel=-1,0,1")
    add("--gaussian", type=_sizes, metavar="SIGMA", help="a blur; the standard deviation in cells")
    for name, text in (("box", "mean"), ("maximum", "greatest value"), ("minimum", "least value")):
        add(f"--{name}", type=_sizes, metavar="SIZE", help=f"the {text} in a window")
    add = group.add_argument
    add("--correlate", action="store_true", help="do not flip the kernel")
    add("--normalize", action="store_true", help="divide the kernel by its sum")
    add("--axes", type=_axes, metavar="A,B", help="filter along these only, counted from 0")
    text = "what lies past the edges (default reflect; constant with --size full or --cval)"
    add("--mode", type=_mode, choices=tuple(slabs.MODES), help=text)
    add("--cval", type=float, metavar="X", help="the constant (default 0)")
    add("--size", choices=slabs.SIZES, default="same", help="of the result (default same)")

    add = parser.add_argument_group("reading").add_argument
    add("--variable", metavar="NAME", help="of a .mat input")
    add("--kernel-variable", metavar="NAME", help="of a .mat kernel")
    add("--columns", metavar="A,B", help="CSV columns to filter, by title or number from 1")
    add("--header-rows", type=_count, metavar="N", help="lines above the data of a CSV input")
    add("--decimal", choices=numerals.DECIMALS, help="the mark, where a CSV file leaves it open")
    add("--allow-short", action="store_true", help="trust files that look cut off")

    group = parser.add_argument_group("writing")
    text = "such as uint8, uint16, int16, int24 or float32"
    group.add_argument("--dtype", choices=formats.TYPES, metavar="TYPE", help=text)
    add = group.add_mutually_exclusive_group().add_argument
    add("--clip", action="store_true", help="cut values off at the limits of the type")
    add("--rescale", action="store_true", help="stretch or shrink values to fill the type")
    group.add_argument("--rate", type=_count, metavar="HZ", help="for WAV from another format")


def _check_flags(args: argparse.Namespace, form: formats.Format) -> None:
    for name in ("correlate", "normalize", "kernel_variable"):
        if getattr(args, name) and args.kernel is None:
            raise ValueError(f"--{name.replace('_', '-')} needs --kernel")
    if args.cval is not None and args.mode not in (None, "constant"):
        raise ValueError(f"--cval is for --mode constant, not {args.mode}")
    if args.rate is not None and form.kind != "sound":
        raise ValueError("--rate is for a .wav output")


def _read(args: argparse.Namespace, path: Path, is_kernel: bool) -> Contents:
    choices = Choices(partial(files.warn, path), decimal=args.decimal, allow_short=args.allow_short)
    if is_kernel:
        return formats.read(path, replace(choices, is_kernel=True, variable=args.kernel_variable))
    own = {name: getattr(args, name) for name in ("variable", "columns", "header_rows")}
    return formats.read(path, replace(choices, **own))


def _kernel(args: argparse.Namespace, data: Contents) -> Array:
    if not os.path.exists(args.kernel) and (typed := windows.parse_kernel(args.kernel)) is not None:
        return typed
    kernel = _read(args, Path(args.kernel), is_kernel=True)
    values = kernel.values
    if kernel.rate and data.rate and kernel.rate != data.rate:
        raise ValueError(f"the input has {data.rate} Hz and the kernel {kernel.rate}; resample one")
    if kernel.opaque:
        values = values[..., :-1]
    if kernel.axes.endswith(("S", "C")) and kernel.kind != "table":
        if (values != values[..., :1]).any():
            raise ValueError(f"{args.kernel}: a kernel has one channel; save it as grey or mono")
        values = values[..., 0]
    return values


def _window(args: argparse.Namespace, data: Contents, kernel: Array | None) -> Window:
    if kernel is not None:
        axes = windows.choose_axes(data, args.axes, kernel.shape)
        return windows.kernel_window(kernel, axes, args.correlate, args.normalize)
    name, sizes = next((name, sizes) for name in windows.NAMED if (sizes := getattr(args, name)))
    if name in ("maximum", "minimum") and data.values.dtype.kind == "c":
        raise ValueError(f"complex numbers have no {name}")
    # Several sizes tell the rank, as a kernel's shape does.
    shape = [max(2, math.ceil(size)) for size in sizes] if len(sizes) > 1 else None
    axes = windows.choose_axes(data, args.axes, shape)
    return windows.named_window(name, sizes, axes, args.mode, args.cval)


def _without_copied(data: Contents) -> Contents:
    header = [[x for i, x in enumerate(row) if i not in data.copied] for row in data.header]
    return replace(data, header=header, copied={})


def run(args: argparse.Namespace) -> int:
    inputs = [Path(name) for name in (args.input, args.kernel) if name and os.path.exists(name)]
    form = formats.output_format(args.output, inputs)
    _check_flags(args, form)
    args.mode = args.mode or (
        "reflect" if args.cval is None and args.size != "full" else "constant"
    )
    args.cval = args.cval or 0.0
    data = _read(args, args.input, is_kernel=False)
    if args.rate and data.rate not in (None, args.rate):
        raise ValueError(f"the input has {data.rate} Hz, and --rate does not resample")
    data = replace(data, rate=data.rate or args.rate)
    kernel = None if args.kernel is None else _kernel(args, data)
    window = _window(args, data, kernel)
    with files.naming(args.output):
        form.check(data)
        is_complex = any(np.iscomplexobj(x) for x in (data.values, kernel) if x is not None)
        inexact = not (args.maximum or args.minimum) or args.rescale or args.cval != 0
        target = casting.choose(data, form, args.dtype, inexact, is_complex)

    # An edge filter would make an opaque picture invisible.
    keeps_alpha = data.opaque and form.kind == "image" and data.values.ndim - 1 not in window.reach
    values = data.values[..., :-1] if keeps_alpha else data.values
    spans = slabs.spans(values.shape, window, args.size)
    fit = "clip" if args.clip else "rescale" if args.rescale else None
    with closing(slabs.filtered(values, window, spans, args.mode, args.cval)) as parts:
        result = casting.collect(parts, tuple(map(len, spans)), target, fit)
    if keeps_alpha:
        result = np.insert(result, result.shape[-1], images.white(result.dtype), axis=-1)
    if form.kind == "sound" and result.dtype.kind == "f" and (peak := abs(result).max()) > 1:
        files.warn(args.output, f"its peak is {peak:.4g}, and players clip at 1; see --rescale")
    if data.copied and (form.kind != "table" or result.shape != values.shape):
        numbers = ", ".join(str(index + 1) for index in data.copied)
        files.warn(args.output, f"the input's unfiltered columns ({numbers}) are left out")
        data = _without_copied(data)
    formats.write(args.output, form, replace(data, values=result, stored=target.name))
    return 0
