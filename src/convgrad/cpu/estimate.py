"""From the bills of a grid to its time, and to the number of parts that suits it."""

from __future__ import annotations

from typing import NamedTuple

from convgrad.cpu import costs
from convgrad.cpu.costs import Bill
from convgrad.cpu.problem import Work

_PARTS_BYTES = 32 << 20


class Estimate(NamedTuple):
    """The bills of a grid of blocks and boxes. With no parts, each box is a chunk of its own."""

    blocks: int
    boxes: int
    work: Bill
    a_part: Bill  # to begin and finish every block once
    packing: Bill  # in a stage before the rest

    def _shares(self, parts: int) -> tuple[float, float]:
        """How much of `work`, and how many of `a_part`, fall to the busiest core."""
        chunks = self.blocks * (parts or self.boxes)
        uneven = -(-self.boxes // parts) * parts / self.boxes if parts else 1
        late = 1 + 0.1 * min(costs.CORES / chunks, 1)  # one core is always a little slower
        share = costs.share(chunks) * late
        return share * uneven, share * parts

    def bill(self, parts: int) -> Bill:
        """The busiest core's bill."""
        return costs.total(
            *zip(self._shares(parts), (self.work, self.a_part), strict=True),
            (1 / costs.CORES, self.packing),
            (1, {"launch": 1}),
        )

    def parts(self, work: Work) -> int:
        """To how many chunks a block's boxes are dealt. Each has its own copy of a gradient."""
        if work.per_example:
            return work.problem.batch
        size = work.problem.weights * work.dtype.itemsize if work.correlate else 1
        most = max(1, min(self.boxes, -(-costs.CHUNKS // self.blocks), _PARTS_BYTES // size))
        for_work, for_a_part = costs.cycles(self.work), costs.cycles(self.a_part)

        def cycles(parts: int) -> float:
            of_work, of_a_part = self._shares(parts)
            return of_work * for_work + of_a_part * for_a_part

        return min(range(1, most + 1), key=cycles)

    def timing(self, parts: int) -> Timing:
        bill = self.bill(parts)
        alone = costs.cycles(self.work) + parts * costs.cycles(self.a_part)
        return Timing(parts, alone * costs.CYCLE, costs.cycles(bill) * costs.CYCLE, bill)


class Timing(NamedTuple):
    parts: int
    alone: float  # seconds for the grid on one core
    seconds: float  # for the whole pass on all cores
    bill: Bill
