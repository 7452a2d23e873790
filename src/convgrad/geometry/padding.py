"""The `padding` option: its forms, and the cells that each name stands for."""

from typing import TypeAlias

from convgrad.geometry.options import SYNONYMS, as_items, parse_int, per_axis
from convgrad.geometry.window import MODES

AxisPadding: TypeAlias = str | tuple[int, int]

NAMES = ("valid", "same", "same_lower", "full", "causal")
SAME = ("same", "same_lower")


def parse_padding(padding: object, rank: int) -> list[AxisPadding]:
    """Return a name or a (before, after) pair for each spatial axis."""
    items = as_items(padding, "padding")
    if items is not None and len(items) == 2 * rank and all(map(_is_number, items)):
        numbers = [parse_int("padding", item) for item in items]
        pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
        raise ValueError(
            f"padding needs one entry for each of the {rank} spatial axes, but {padding!r} has "
            f"{len(items)}; for (before, after) pairs write {pairs}"
        )
    return [_parse_axis(item) for item in per_axis("padding", padding, rank)]


def resolve_padding(padding: AxisPadding, size: int, extent: int, stride: int) -> tuple[int, int]:
    """Return the cells before and after a dilated input of length `size`."""
    if not isinstance(padding, str):
        return padding
    if padding in SAME:
        outputs = -(-size // stride)
        total = max((outputs - 1) * stride + extent - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        return before, total - before
    reach = extent - 1
    return {"valid": (0, 0), "full": (reach, reach), "causal": (reach, 0)}[padding]


def _is_number(item: object) -> bool:
    return not isinstance(item, str) and as_items(item, "padding") is None


def _parse_axis(padding: object) -> AxisPadding:
    if isinstance(padding, str):
        if padding.lower() not in NAMES:
            mode = SYNONYMS.get(padding.lower(), padding.lower())
            hint = f"; did you mean padding='same', padding_mode={mode!r}?" if mode in MODES else ""
            raise ValueError(f"padding must be integers or one of {NAMES}, not {padding!r}{hint}")
        return padding.lower()
    pair = as_items(padding, "padding")
    if pair is None:
        pair = [padding, padding]
    if len(pair) != 2:
        raise ValueError(
            f"padding for one axis must be an integer or a (before, after) pair, not {padding!r}"
        )
    return parse_int("padding", pair[0]), parse_int("padding", pair[1])
