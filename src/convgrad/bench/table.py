"""Tables as aligned text or Markdown, and the formats of their numbers."""

import re
from dataclasses import dataclass


def duration(seconds: float | None) -> str:
    """
    >>> duration(0.01234)
    '12.3 ms'
    """
    if seconds is None:
        return "-"
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"


def mebibytes(count: int) -> str:
    return f"{count / 2**20:.1f}"


@dataclass
class Table:
    rows: list[dict[str, str]]

    def _lines(self) -> tuple[list[list[str]], list[bool]]:
        """Padded cells, and which columns hold numbers. Columns with nothing to say are dropped."""
        columns, numeric = [], []
        for title in self.rows[0]:
            cells = [row[title] for row in self.rows]
            filled = [cell for cell in cells if cell not in ("", "-")]
            if filled:
                right = all(re.fullmatch(r"[\d.]+(x|%| [um]?s)?|slow", cell) for cell in filled)
                width = max(3, *map(len, (title, *cells)))
                pad = str.rjust if right else str.ljust
                columns.append([pad(cell, width) for cell in (title, *cells)])
                numeric.append(right)
        return [list(line) for line in zip(*columns, strict=True)], numeric

    def text(self) -> str:
        return "\n".join("  ".join(line).rstrip() for line in self._lines()[0])

    def markdown(self) -> str:
        (titles, *body), numeric = self._lines()
        rule = [
            "-" * (len(title) - 1) + (":" if right else "-")
            for title, right in zip(titles, numeric, strict=True)
        ]
        lines = [[cell.replace("|", r"\|") for cell in line] for line in (titles, rule, *body)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


Report = list[Table | str]


def render(report: Report, markdown: bool = False) -> str:
    draw = Table.markdown if markdown else Table.text
    return "\n\n".join(part if isinstance(part, str) else draw(part) for part in report) + "\n"
