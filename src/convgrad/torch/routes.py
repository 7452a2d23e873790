"""The record of which layers went to which kernel."""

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


class Rows(list[tuple[str, str]]):
    """The layers of a compiled graph, each with the reason if it was left to PyTorch."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Tally:
    """Counts calls. Past a limit, new shapes share a row, so that memory stays bounded."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._graphs: Counter[Rows] = Counter()

    def add(self, operation: str, layer: str, reason: str, calls: int = 1) -> None:
        key = operation, layer, reason
        if len(self._counts) >= _MAX_ROUTES and key not in self._counts:
            key = operation, "other shapes", reason
        self._counts[key] += calls

    def add_graph(self, rows: Rows) -> None:
        """Count a call of a compiled graph, whose rows are only gone through for a report."""
        if len(self._graphs) >= _MAX_ROUTES:
            self._settle()
        self._graphs[rows] += 1

    def _settle(self) -> None:
        graphs, self._graphs = self._graphs, Counter()
        for rows, calls in list(graphs.items()):
            for layer, reason in rows:
                self.add("forward", layer, reason, calls)

    def report(self) -> Report:
        self._settle()
        return Report(
            Route(operation, layer, "pytorch" if reason else "convgrad", reason, calls)
            for (operation, layer, reason), calls in list(self._counts.items())
        )
