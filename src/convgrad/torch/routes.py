"""The record of which convolutions went to which kernel."""

from collections import Counter
from typing import NamedTuple

_MAX_ROUTES = 1024


class Route(NamedTuple):
    """Calls of one kind, and where they went."""

    operation: str
    """Either "forward" or "backward"."""
    layer: str
    """The shapes, options and type, for people to read."""
    kernel: str
    """Either "convgrad" or "pytorch"."""
    reason: str
    """Why PyTorch's kernel was used, for people to read; empty for ours."""
    calls: int


class Report(tuple[Route, ...]):
    """The routes in the order in which they were first taken. It prints as a table."""

    def calls(self, kernel: str) -> int:
        """Return the number of calls that went to "convgrad" or to "pytorch"."""
        if kernel not in ("convgrad", "pytorch"):
            raise ValueError(f"kernel must be 'convgrad' or 'pytorch', not {kernel!r}")
        return sum(route.calls for route in self if route.kernel == kernel)

    def __str__(self) -> str:
        lines = [f"{self.calls('convgrad')} calls on convgrad, {self.calls('pytorch')} on PyTorch"]
        for operation, layer, kernel, reason, calls in self:
            why = f" ({reason})" if reason else ""
            lines.append(f"{calls:>7}  {kernel:<8}  {operation:<8}  {layer}{why}")
        return "\n".join(lines)


class Tally:
    """Counts calls. Past a limit, new shapes share a row, so that memory stays bounded."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()

    def add(self, operation: str, layer: str, reason: str) -> None:
        key = operation, layer, reason
        if len(self._counts) >= _MAX_ROUTES and key not in self._counts:
            key = operation, "other shapes", reason
        self._counts[key] += 1

    def report(self) -> Report:
        return Report(
            Route(operation, layer, "pytorch" if reason else "convgrad", reason, calls)
            for (operation, layer, reason), calls in list(self._counts.items())
        )
