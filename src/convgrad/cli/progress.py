"""A bar on standard error for work that turns out to be long."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

DELAY = 1.0  # seconds


def bar(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    form = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(items, label, total, delay=DELAY, bar_format=form)
