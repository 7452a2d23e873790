"""Convolution over points: the options of a search for neighbours, and the table that it fills.

A *pair* is an input point, an output point and the tap that joins them. The table is one int32
array with two *sides*, the first listing the pairs by output and the second by input. A side cuts
its own points, sorted by their coordinates, into *boxes*, and holds:

    order     the number of each of its points
    starts    where the pairs of each box and tap begin, and where the last ones end
    others    for each pair, the number of the other side's point
    places    for each pair, a byte with its own point's place in the box

A submanifold's second side would be the first with the taps reversed, so it has only one.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from convgrad.geometry.options import as_items, check_limit, parse_flag, parse_int, parse_ints
from convgrad.geometry.padding import SAME, resolve_padding
from convgrad.geometry.shapes import describe_layer
from convgrad.geometry.window import spread

BOX = 256
MOST_POINTS = MOST_PAIRS = 2**31 - 1
MOST_TAPS = 2**15


class Reach(NamedTuple):
    """One axis of a search. Output `o` and tap `k` read `o * stride + k * dilation - before`."""

    kernel: int
    stride: int
    dilation: int
    before: int
    inputs: int | None
    """The length of the inputs' grid, if it has ends."""
    outputs: int | None


def describe_search(
    rank: int, kernel_size: Any, submanifold: Any, spatial_shape: Any, **options: Any
) -> list[Reach]:
    """Check the options of `neighbours`."""
    kernel = parse_ints("kernel_size", kernel_size, rank, 1)
    if prod(kernel) > MOST_TAPS:
        raise ValueError(f"kernel_size {tuple(kernel)} is too large: it may have 2**15 taps")
    ends = spatial_shape is not None
    sizes = parse_ints("spatial_shape", spatial_shape, rank, 1) if ends else [None] * rank
    is_centred, reaches = parse_flag("submanifold", submanifold), []
    for axis, size in zip(describe_layer((1, 1, *kernel), options).axes, sizes, strict=True):  # type: ignore[arg-type]
        extent, where = spread(axis.kernel, axis.dilation), f"on axis {axis.letter}"
        check_limit(f"the kernel's extent (with dilation) {where}", extent)
        if is_centred:
            if axis.kernel % 2 == 0 or axis.stride > 1:
                raise ValueError(
                    f"a submanifold convolution needs an odd kernel_size and stride 1, but {where} "
                    f"they are {axis.kernel} and {axis.stride}"
                )
            if axis.padding not in (*SAME, (0, 0), (extent // 2, extent // 2)):
                raise ValueError(
                    f"a submanifold convolution is centred, which is padding {extent // 2} "
                    f"{where}, not {axis.padding!r}; leave padding out"
                )
            axis = replace(axis, padding="same")
        if size is None and axis.padding in SAME and axis.stride > 1:
            raise ValueError(f"padding {axis.padding!r} with a stride needs a spatial_shape")
        before = resolve_padding(axis.padding, size or 1, extent, axis.stride)[0]
        outputs = None if size is None else axis.window(size).output_size
        reaches.append(Reach(axis.kernel, axis.stride, axis.dilation, before, size, outputs))
    return reaches


def layer_shape(
    in_channels: Any, out_channels: Any, kernel_size: Any, transposed: bool
) -> tuple[int, ...]:
    """Check a layer's sizes, and return its weight's shape. One int is a kernel of three axes."""
    sizes = as_items(kernel_size, "kernel_size")
    if sizes is not None and not 1 <= len(sizes) <= 4:
        raise ValueError(f"kernel_size must have 1 to 4 axes, not {kernel_size!r}")
    channels = parse_int("out_channels", out_channels, 1), parse_int("in_channels", in_channels, 1)
    kernel = parse_ints("kernel_size", kernel_size, len(sizes) if sizes else 3, 1)
    return (*channels[:: -1 if transposed else 1], *kernel)


class Side(NamedTuple):
    """Where the parts of a side begin in the table, and where it ends."""

    order: int
    starts: int
    others: int
    places: int
    end: int

    @classmethod
    def at(cls, first: int, points: int, taps: int, pairs: int) -> "Side":
        others = first + points + (points + BOX - 1) // BOX * taps + 1
        return cls(first, first + points, others, others + pairs, others + pairs + (pairs + 3) // 4)


class Links(NamedTuple):
    """The sizes that a table's layout follows from."""

    inputs: int
    outputs: int
    pairs: int
    kernel: tuple[int, ...]
    submanifold: bool

    @property
    def sides(self) -> tuple[Side, Side]:
        first = Side.at(0, self.outputs, prod(self.kernel), self.pairs)
        if self.submanifold:
            return first, first
        return first, Side.at(first.end, self.inputs, prod(self.kernel), self.pairs)


@dataclass(frozen=True)
class PointConvolution:
    """A convolution along `links`, or against them if it is `transposed`.

    Its *input* and *output* are the call's. So the transpose has its input on the links' outputs,
    and that input's channels on the weight's first axis.
    """

    links: Links
    weight_shape: tuple[int, ...]
    transposed: bool

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.turned().output_shape

    @property
    def output_shape(self) -> tuple[int, int]:
        points = self.links.inputs if self.transposed else self.links.outputs
        return points, self.weight_shape[self.transposed]

    @property
    def out_channels(self) -> int:
        return self.output_shape[1]

    @property
    def table_shape(self) -> tuple[int]:
        return (self.links.sides[1].end,)

    def turned(self) -> "PointConvolution":
        """Return the transpose."""
        return replace(self, transposed=not self.transposed)


def check_links(links: Links, table_shape: Any) -> None:
    """Kernels trust these sizes, and pairs may have come from a file."""
    counts = *links[:3], *links.kernel
    if (
        not all(type(count) is int and 0 <= count <= MOST_PAIRS for count in counts)
        or (links.submanifold and links.inputs != links.outputs)
        or tuple(table_shape) != (links.sides[1].end,)
    ):
        raise ValueError("the pairs are damaged: their sizes disagree; call neighbours() again")


def describe_points(shapes: dict[str, Any], links: Any, transposed: bool) -> PointConvolution:
    """Check a call's shapes, which go by their roles, against its pairs."""
    links, weight = Links(*links), tuple(shapes["weight"])
    check_links(links, shapes["table"])
    if weight[2:] != links.kernel:
        raise ValueError(
            f"weight must be (out, in, *kernel) with the kernel {links.kernel} that the pairs were "
            f"found for, but its shape is {weight}"
        )
    conv = PointConvolution(links, weight, transposed)
    for name, role, end in (("features", "input", transposed), ("grad", "output", not transposed)):
        wanted = getattr(conv, role + "_shape")
        if role in shapes and tuple(shapes[role]) != wanted:
            raise ValueError(
                f"{name} must have the shape {wanted}, with a row for each of the pairs' "
                f"{'outputs' if end else 'inputs'} and a column for each channel on the weight's "
                f"{'first' if end else 'second'} axis, not {tuple(shapes[role])}"
            )
    return conv
