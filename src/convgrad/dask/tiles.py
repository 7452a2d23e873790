"""Splitting a convolution into smaller ones, along the cuts of its operands' chunks."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from convgrad.dask.axes import Cuts, finer, output_cuts, parts, ranges
from convgrad.dask.graph import Lazy, Region, cuts_of, region_of
from convgrad.geometry import Axes, Convolution


class _Channels(NamedTuple):
    groups: int
    inputs: range
    within_group: range
    outputs: range


class Tiling:
    """The tiles for whichever of the input, the weight and the output a call has, by role."""

    def __init__(self, conv: Convolution, arrays: dict[str, Lazy]) -> None:
        def cuts(role: str, axes: Axes) -> list[Cuts]:
            return cuts_of(arrays[role], axes) if role in arrays else [[]] * len(axes)

        of_x, of_y = cuts("input", conv.data_axes), cuts("output", conv.data_axes)
        of_weight = cuts("weight", conv.weight_axes)
        width = conv.in_channels // conv.groups
        in_each_group = [g * width + cut for cut in of_weight[1] for g in range(conv.groups)]
        inputs, outputs = finer(of_x[1], in_each_group), finer(of_y[1], of_weight[0])

        self._conv = conv
        self._channels = list(_split_channels(conv, inputs, outputs))
        self.batch = finer(of_y[0], of_x[0])
        self.inputs = [channels.inputs.start for channels in self._channels]
        self.outputs = [channels.outputs.start for channels in self._channels]
        self.space = [
            finer(own, output_cuts(window, carried))
            for window, own, carried in zip(conv.windows, of_y[2:], of_x[2:], strict=True)
        ]

    @property
    def cuts(self) -> list[Cuts]:
        """All that tells two tilings of one convolution apart."""
        return [self.batch, self.inputs, self.outputs, *self.space]

    @property
    def weight_cuts(self) -> list[Cuts]:
        """The cuts of a weight gradient, as (O, I, *kernel)."""
        within = [channels.within_group.start for channels in self._channels]
        return [self.outputs, within, *([] for _ in self.space)]

    def __iter__(self) -> Iterator[tuple[Convolution, dict[str, Region]]]:
        """Yield convolutions that add up to the whole, each with its arrays' regions by role."""
        conv, data = self._conv, self._conv.data_axes
        kernel = [range(window.kernel) for window in conv.windows]
        space = product(*map(parts, conv.windows, self.space))
        for batch, channels, axes in product(ranges(self.batch, conv.batch), self._channels, space):
            groups, inputs, within_group, outputs = channels
            weight = region_of(conv.weight_axes, outputs, within_group, *kernel)
            regions = {
                "input": region_of(data, batch, inputs, *(part.cells for part in axes)),
                "output": region_of(data, batch, outputs, *(part.outputs for part in axes)),
                "weight": weight,
                "weights": [(batch,), *weight],
            }
            if within_group.start == 0:  # This tile starts its output channels' sums.
                regions["bias"] = [(outputs,)]
            sizes = len(batch), len(inputs), len(outputs), groups
            windows = tuple(part.window for part in axes)
            yield Convolution(*sizes, windows, data, conv.weight_axes), regions


def _split_channels(conv: Convolution, inputs: Cuts, outputs: Cuts) -> Iterator[_Channels]:
    """Yield runs of whole groups, and the pieces of each group that a cut passes through."""
    in_width, out_width = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    between, in_cuts = _place(inputs, in_width)
    more, out_cuts = _place(outputs, out_width)
    for groups in ranges(between | more, conv.groups):
        columns = ranges(in_cuts.get(groups.start, ()), in_width)
        for within, rows in product(columns, ranges(out_cuts.get(groups.start, ()), out_width)):
            ins, outs = _across(groups, in_width, within), _across(groups, out_width, rows)
            yield _Channels(len(groups), ins, within, outs)


def _place(cuts: Cuts, width: int) -> tuple[set[int], dict[int, list[int]]]:
    """Sort cuts of a channel axis into those between groups and those inside each group."""
    between: set[int] = set()
    inside: dict[int, list[int]] = {}
    for cut in cuts if width else ():
        group, offset = divmod(cut, width)
        between.add(group)
        if offset:
            between.add(group + 1)
            inside.setdefault(group, []).append(offset)
    return between, inside


def _across(groups: range, width: int, within: range) -> range:
    return range(groups[0] * width + within.start, groups[-1] * width + within.stop)
