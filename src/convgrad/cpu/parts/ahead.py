"""The step that says which parts of the arrays to fetch between multiply-adds."""

from collections.abc import Sequence
from typing import NamedTuple

from convgrad.cpu.kernels.ahead import FORESEE, LIST_BYTES, REGION, STRETCH, foresee
from convgrad.cpu.parts.boxes import Box, Spread
from convgrad.cpu.parts.problem import Operand, Work
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.program import Program, Step
from convgrad.cpu.runtime.sizes import Size, where

_WORTH = 0.3  # the share of the data from main memory; hints for the caches only cost time


class Coming(NamedTuple):
    """A box whose place in its array will soon be read or written."""

    box: Box
    spreads: Sequence[Spread]
    is_next: bool = True  # or else it is the present one, which has yet to be scattered


def _region(work: Work, coming: Coming) -> list[Size]:
    side, spreads, stretches = coming.box.side, coming.spreads, []
    for a, (spread, positions) in enumerate(zip(spreads, side.box, strict=True)):
        low, extent, step = min(spread.origins), spread.extent(positions), spread.step
        if len(spread.origins) > 1:  # all that lies between its pieces, unless they are far apart
            hull = max(spread.origins) - low + (extent - 1) * step + 1
            extent, step = where(hull <= 2 * spread.cells(positions), hull, 0), 1
        stretches.append(
            STRETCH.pack(
                index=BOX_AXES - len(spreads) + a,
                origin=side.origins[a] + low,
                box_step=positions * side.advances[a],
                extent=extent,
                step=step,
                size=side.sizes[a],
                stride=side.strides[a],
            )
        )
    count = (side.group_block - 1) * side.channels + side.channel_block
    channels = STRETCH.pack(extent=count, step=1, size=count, stride=side.operand.strides[1])
    stretches.insert(len(stretches) if work.channels_last else 1, channels)
    stretches[:0] = [STRETCH.pack(extent=1, step=1, size=1)] * (BOX_AXES - len(spreads))
    words = [word for stretch in reversed(stretches) for word in stretch]
    return REGION.pack(array=side.ref.words, stretches=words, is_next=int(coming.is_next))


def foresee_steps(program: Program, work: Work, boxes: Sequence[Coming]) -> list[Step]:
    if not boxes:
        return []
    regions = [word for each in boxes for word in _region(work, each)]
    wanted = work.memory_share > _WORTH
    words = FORESEE.pack(
        lines=program.private("lines to fetch", LIST_BYTES * wanted).words,
        regions=program.record(regions),
        count=len(boxes) * wanted,
    )
    return [program.step(foresee, words)]


def foresee_weight(program: Program, weight: Operand, targets: int) -> Step:
    """The step for the weights of the next block, which is so many targets of one group."""
    ref = weight.ref.stepping(GROUP_BLOCK, weight.strides[0])
    ref = ref.stepping(TARGET_BLOCK, targets * weight.strides[1])
    axes = list(zip(weight.strides[1:], (targets, *weight.shape[2:]), strict=True))
    ref = ref.plus(sum(min(stride, 0) * (n - 1) for stride, n in axes))
    axes = sorted((abs(stride), n) for stride, n in axes)
    axes += [(0, 1)] * (1 + BOX_AXES - len(axes))
    words = [w for s, n in axes for w in STRETCH.pack(extent=n, step=1, size=n, stride=s)]
    region = REGION.pack(array=ref.words, stretches=words, is_next=1)
    lines = program.private("lines to fetch", LIST_BYTES)
    words = FORESEE.pack(lines=lines.words, regions=program.record(region), count=1)
    return program.step(foresee, words)
