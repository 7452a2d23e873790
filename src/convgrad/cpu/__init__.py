"""The CPU back end: one `Op` in, one `Program` out."""

from typing import Any

from convgrad.cpu.conv import calls
from convgrad.cpu.conv.planner import ALGORITHM_NAMES, check_name
from convgrad.cpu.conv.report import explain
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import PackedWeight, Plan
from convgrad.geometry import Array, Op

__all__ = ["ALGORITHM_NAMES", "PackedWeight", "Plan", "check_name", "empty", "explain", "plan"]


def plan(op: Op, *arrays: Array | None, kept: PackedWeight | None = None) -> Any:
    """Plan `op` for its operands and then its results, with None for those that are absent.

    Only their types, shapes and strides are read. `run(*arrays)` fills the results for arrays of
    the same forms. Results are dense, with their axes in any order.
    """
    if op.kind.pools:
        from convgrad.cpu.pooling import calls as pooling  # most programs never pool

        return pooling.plan(op, arrays)
    if op.kind.gathers:
        from convgrad.cpu import gathering

        return gathering.plan(op, arrays)
    return calls.plan(op, arrays, kept)
