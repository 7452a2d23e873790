"""Winograd's minimal filtering, fused so that transformed tiles never leave the cache."""

from __future__ import annotations

from functools import partial

from convgrad.cpu.problem import Offer, Work
from convgrad.cpu.winograd.scheme import choose
from convgrad.cpu.winograd.script import build


def offer(work: Work) -> Offer | str:
    scheme = choose(work)
    if isinstance(scheme, str):
        return scheme
    return Offer(scheme.seconds, partial(build, work, scheme))
