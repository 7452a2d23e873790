"""Winograd's minimal filtering, fused so that transformed tiles never leave the cache."""

from __future__ import annotations

from functools import partial

from convgrad.cpu.problem import Offer, Work
from convgrad.cpu.winograd.estimate import timing
from convgrad.cpu.winograd.scheme import schemes
from convgrad.cpu.winograd.script import build


def offers(work: Work) -> list[Offer] | str:
    found = schemes(work)
    if isinstance(found, str):
        return found
    timed = [(scheme, timing(work, scheme)) for scheme in found]
    return [Offer(t.seconds, partial(build, work, scheme, t), t.bill) for scheme, t in timed]
