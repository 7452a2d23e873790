"""Tables as aligned text or Markdown, and the formats of their numbers."""

import re

_NUMBER = re.compile(r"[*]*[\d.]+(x|%| [um]?s)?[*]*|slow|-?")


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


Table = list[dict[str, str]]  # Rows of cells, by their columns' titles.
Report = list[Table | str]


def draw(rows: Table, markdown: bool = False) -> str:
    """Numbers are aligned to the right, and columns with nothing to say are dropped.

    >>> print(draw([{"layer": "a|b", "step": "5 ms", "notes": "-"}], markdown=True))
    | layer   |   step |
    |:--------|-------:|
    | a\\|b    |   5 ms |
    """
    from tabulate import tabulate

    bar = r"\|" if markdown else "|"
    columns = {title: [row[title].replace("|", bar) for row in rows] for title in rows[0]}
    columns = {title: cells for title, cells in columns.items() if set(cells) - {"", "-"}}
    sides = ["right" if all(map(_NUMBER.fullmatch, each)) else "left" for each in columns.values()]
    style = "pipe" if markdown else "plain"
    return tabulate(columns, "keys", style, disable_numparse=True, colalign=sides)


def render(report: Report, markdown: bool = False) -> str:
    parts = (part if isinstance(part, str) else draw(part, markdown) for part in report)
    return "\n\n".join(parts) + "\n"
