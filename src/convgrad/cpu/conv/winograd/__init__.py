"""Winograd's minimal filtering.

Of the weights and the source's tiles, one is transformed once into shared scratch and the other by
each chunk as it goes. Many tiles suit sharing the weights, and many channels sharing the tiles.
"""

from functools import partial

from convgrad.cpu.conv.winograd import choice, estimate, script
from convgrad.cpu.parts.problem import Offer, Work


def offers(work: Work) -> list[Offer] | str:
    found = choice.schemes(work)
    if isinstance(found, str):
        return found
    return [
        Offer(str(each), estimate.bill(each), partial(script.write, each), each.fits)
        for each in found
    ]
