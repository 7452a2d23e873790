"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import re

_SPACES = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
_MARKS = {"point": (".", "," + _SPACES), "comma": (",", "." + _SPACES)}
_MINUS = "\N{MINUS SIGN}"
_FORMS = {
    name: re.compile(
        rf"[-+{_MINUS}]?(?:nan|inf|infinity|(?=[{mark}]?\d)"
        rf"(?:\d*|[1-9]\d{{0,2}}([{groups}])\d{{3}}(?:\1\d{{3}})*)"
        # A comma with no digit after it is a separator gone astray.
        rf"(?:[{mark}]\d{'*' if mark == '.' else '+'})?(?:e[-+{_MINUS}]?\d+)?)",
        re.IGNORECASE,
    )
    for name, (mark, groups) in _MARKS.items()
}
_TO_PLAIN = {
    name: str.maketrans(mark + _MINUS, ".-", groups) for name, (mark, groups) in _MARKS.items()
}
_PLAIN = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
DECIMALS = tuple(_MARKS)


def plain(cell: str, decimal: str) -> str | None:
    """The number as Python writes it, or None if it is no number with that decimal mark.

    >>> plain("1.234,5", "comma"), plain("1.234,5", "point")
    ('1234.5', None)
    """
    if decimal == "point" and _PLAIN.fullmatch(cell):  # nearly always, and far quicker
        return cell
    return cell.translate(_TO_PLAIN[decimal]) if _FORMS[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell)) or any(form.fullmatch(cell) for form in _FORMS.values())


def find_decimal(cells: list[tuple[int, str]], fallback: str | None) -> str:
    """The mark that the first telling cell shows. Cells come with their line numbers."""
    doubt = None
    for line, cell in cells:
        if "," in cell or "." in cell:
            fits = [name for name, form in _FORMS.items() if form.fullmatch(cell)]
            if len(fits) == 1:
                return fits[0]
            if fits and not doubt:
                doubt = line, cell
    if doubt and not fallback:
        line, cell = doubt
        raise ValueError(
            f"line {line}: {cell!r} is {plain(cell, 'point')} with --decimal point and "
            f"{plain(cell, 'comma')} with --decimal comma; pass one of them"
        )
    return fallback or "point"
